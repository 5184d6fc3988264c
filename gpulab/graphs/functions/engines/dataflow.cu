// All blocks run the graph, and each task waits for its own arguments.
//
// It can't deadlock. The launch is cooperative, so every block is resident. A round is 32 tasks of
// one level, and each warp takes its rounds in rising order. So the lowest unfinished round has
// its arguments, and a warp that is free to run it.

// Each half holds 32 bits of the value under the step's number, so one load tells whether the
// value is this step's, with no fence and nothing to clear between runs.
struct Cell {
    unit low, high;

    __device__ static Cell load(const word* values, unsigned slot) {
        Cell cell;
        asm volatile("ld.relaxed.gpu.global.v2.u64 {%0, %1}, [%2];"
                     : "=l"(cell.low), "=l"(cell.high) : "l"(values + 2 * word(slot)) : "memory");
        return cell;
    }
    __device__ bool is_of(unsigned epoch) const { return low >> 32 == epoch && high >> 32 == epoch; }
    __device__ word value() const { return high << 32 | unsigned(low); }
};

__device__ __forceinline__ void publish(word* values, unsigned slot, word value, unsigned epoch) {
    const unit tag = unit(epoch) << 32;
    asm volatile("st.relaxed.gpu.global.v2.u64 [%0], {%1, %2};" ::"l"(values + 2 * word(slot)),
                 "l"(tag | unsigned(value)), "l"(tag | unit(value) >> 32) : "memory");
}

// No wait goes on for ever.
struct Patience {
    unsigned spins = 0;
    word since = 0;

    __device__ bool ended(const Job& job, word position) {
        if (++spins % 64) return false;
        const word time = now();
        if (since == 0) since = time;
        if (time - since > job.patience_ns) fail(job, STARVED, position, nullptr);
        return must_end(job.control);
    }
};

// Waits for this step's values of the slots. False if the run must end instead.
template <int COUNT>
__device__ __forceinline__ bool gather(
    const Job& job, const unsigned* slots, word* values, unsigned epoch, word position) {
    const unsigned constants = job.constant_count;
    for (Patience patience;;) {
        Cell cells[COUNT];
#pragma unroll
        for (int n = 0; n < COUNT; ++n) cells[n] = slots[n] ? Cell::load(job.values, slots[n]) : Cell{};
        bool ready = true;
#pragma unroll
        for (int n = 0; n < COUNT; ++n) {
            ready &= slots[n] < constants || cells[n].is_of(epoch);
            values[n] = cells[n].value();
        }
        if (ready) return true;
        if (patience.ended(job, position)) return false;
    }
}

// Between steps: no value may be replaced while a task of the last step still has to read it.
__device__ __forceinline__ bool all_blocks_arrive(const Job& job, word step, bool alive) {
    if (!__syncthreads_and(alive)) return false;
    if (threadIdx.x == 0) {
        const unsigned all = unsigned(step + 1) * gridDim.x;
        atomicAdd(&job.control->arrived, 1);
        for (Patience patience; alive;) {
            const unit both = *(volatile unit*)job.control;
            alive = unsigned(both) == 0 && !patience.ended(job, job.rounds * LANES);
            if (int(unsigned(both >> 32) - all) >= 0) break;
        }
    }
    return __syncthreads_and(alive);
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Job job) {
    // Neighbouring rounds go to different SMs.
    const int warp = threadIdx.x / 32 * gridDim.x + blockIdx.x, warps = THREADS / 32 * gridDim.x;
    const int lane = threadIdx.x % 32, thread = 32 * warp + lane, rounds = job.rounds;
    const auto record_of = [&](int round) {
        return Record::load(job.records + word(min(round, rounds - 1)) * UNITS * LANES + lane, LANES);
    };
    start_watchdog(job);
    const Record first = record_of(warp);
    for (word step = 0; step < job.steps; ++step) {
        const unsigned epoch = job.epoch + step;
        for (int n = thread; n < job.input_count; n += 32 * warps)
            publish(job.values, job.constant_count + n, step ? job.carried[n] : first_input(job, n), epoch);
        bool alive = true;
        Record record = first;
        for (int round = warp; alive && round < rounds; round += warps) {
            const Record next = record_of(round + warps);
            const word position = word(round) * LANES + lane;
            const bool ended = LOOPS && must_end(job.control);
            unsigned slots[ARGUMENTS];
            word in[ARGUMENTS], out[RESULTS] = {};
#pragma unroll
            for (int n = 0; n < ARGUMENTS; ++n) slots[n] = record.argument(n);
            alive = __all_sync(~0u, gather<ARGUMENTS>(job, slots, in, epoch, position) && !ended);
            // A long list is plain memory: its address, in a cell, says that it has been written.
            if (LISTS) __threadfence();
            alive = alive && perform(job, record.op(), position, in, out, step);
            if (LISTS) __threadfence();
#pragma unroll
            for (int n = 0; n < RESULTS; ++n)
                if (alive && record.result(n)) publish(job.values, record.result(n), out[n], epoch);
            alive = __all_sync(~0u, alive);
            record = next;
        }
        const auto copy = [&](const int* slots, word* target, int count) {
            for (int n = thread; alive && n < count; n += 32 * warps) {
                const unsigned slot = slots[n];
                word value;
                if (STREAMS && int(slot) < 0) value = streamed(job, int(slot), step + 1);
                else alive = gather<1>(job, &slot, &value, epoch, job.rounds * LANES);
                target[n] = value;
            }
        };
        const bool last = step + 1 == job.steps;
        if (!last) copy(job.feeds, job.carried, job.input_count);
        if (const word row = step - job.first_kept; row >= 0)
            copy(job.outputs, job.history + row * job.output_count, job.output_count);
        if (last || !all_blocks_arrive(job, step, alive)) return;
    }
}
