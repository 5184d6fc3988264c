// One block runs the graph a round at a time, with a barrier after each. No block waits for another.

// Each thread copies its records ahead into a ring in shared memory, so that no round waits for one.
struct Prefetcher {
    unit* ring;
    const unit* records;
    unsigned end, source = 0, turn = 0;  // in units
    static constexpr int STRIDE = UNITS * LANES;

    __device__ Prefetcher(const Job& job, unit* memory)
        : ring(memory + threadIdx.x), records(job.records + threadIdx.x), end(job.rounds * STRIDE) {
        for (int n = 0; n < RING; ++n) fetch();
    }

    __device__ void fetch() {
        const unsigned target = __cvta_generic_to_shared(ring + turn);
#pragma unroll
        for (int n = 0; n < UNITS; ++n)
            asm volatile("cp.async.ca.shared.global.L2::256B [%0], [%1], 8;"
                         ::"r"(target + 8 * n * LANES), "l"(records + source + n * LANES) : "memory");
        asm volatile("cp.async.commit_group;" ::: "memory");
        turn = (turn + STRIDE) % (RING * STRIDE);
        source += STRIDE;
        if (source == end) source = 0;  // the next step starts over
    }

    __device__ Record oldest() const {
        asm volatile("cp.async.wait_group %0;" ::"n"(RING - 1) : "memory");
        return Record::load(ring + turn, LANES);
    }

    __device__ Record advance() {
        fetch();
        return oldest();
    }
};

constexpr int USUAL = 2;  // few tasks have more arguments, so the others skip those loads
// A warp takes its next records while its arguments load. But if warps outnumber an SM's four
// schedulers, a round is up to a fifth shorter when they take them after the task.
constexpr bool FETCHES_LAST = LANES > 128;
constexpr unsigned WARP = LANES >= 32 ? ~0u : (1u << LANES % 32) - 1;

__device__ __forceinline__ void barrier() {
    if (LANES > 32) __syncthreads();
    else if (LANES > 1) __syncwarp(WARP);
}

// A barrier that also tells each thread whether any wants to leave.
__device__ __forceinline__ bool anyone(bool leaving) {
    if (LANES > 32) return __syncthreads_or(leaving);
    barrier();
    return LANES > 1 ? __any_sync(WARP, leaving) : leaving;
}

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Job job) {
    extern __shared__ unit memory[];
    const int lane = threadIdx.x, rounds = job.rounds;
    start_watchdog(job);
    Prefetcher records(job, memory);
#if NARROW
    word* values = (word*)memory + RING * Prefetcher::STRIDE;
    for (int n = lane; n < job.constant_count; n += LANES) values[n] = job.constants[n];
#else
    word* values = job.values;
#endif
    word* inputs = values + job.constant_count;
    for (int n = lane; n < job.input_count; n += LANES) inputs[n] = first_input(job, n);
    barrier();
    Record record = records.oldest();
    bool leaving = false;
    for (word step = 0; step < job.steps; ++step) {
#pragma unroll 1
        for (int round = 0; round < rounds; ++round) {
            word in[ARGUMENTS], out[RESULTS] = {};
#pragma unroll
            for (int n = 0; n < ARGUMENTS; ++n) in[n] = n < USUAL ? values[record.argument(n)] : 0;
            if (ARGUMENTS > USUAL && record.argument(USUAL % ARGUMENTS)) {
#pragma unroll
                for (int n = USUAL; n < ARGUMENTS; ++n) in[n] = values[record.argument(n)];
            }
            int op = record.op();
            // Left as 16 bits, it is copied into a register that the fetch still reads. A lone thread
            // has no other work to hide that wait, which is an eighth of a light task's time.
            if (LANES == 1) asm volatile("" : "+r"(op));
            Record next;
            if (!FETCHES_LAST) next = records.advance();
            leaving = !perform(job, op, word(round) * LANES + lane, in, out, step);
#pragma unroll
            for (int n = 0; n < RESULTS; ++n)
                if (record.result(n)) values[record.result(n)] = out[n];
            record = FETCHES_LAST ? records.advance() : next;
            if (LOOPS && round % 8 == 0 && lane == 0) leaving |= must_end(job.control);
            if (!MAY_FAIL) barrier();
            else if ((leaving = anyone(leaving))) break;
        }
        if (MAY_FAIL && leaving) break;
        if (const word row = step - job.first_kept; row >= 0)
            for (int n = lane; n < job.output_count; n += LANES)
                job.history[row * job.output_count + n] = values[job.outputs[n]];
        if (step + 1 == job.steps) break;
        const auto fed = [&](int n) {
            const int feed = job.feeds[n];
            return STREAMS && feed < 0 ? streamed(job, feed, step + 1) : values[feed];
        };
        // An input may feed another, so all are read before any is written.
        const word own = lane < job.input_count ? fed(lane) : 0;
        for (int n = lane + LANES; n < job.input_count; n += LANES) job.carried[n] = fed(n);
        if (anyone(step % 32 == 31 && lane == 0 && must_end(job.control))) break;
        if (lane < job.input_count) inputs[lane] = own;
        for (int n = lane + LANES; n < job.input_count; n += LANES) inputs[n] = job.carried[n];
        barrier();
    }
    asm volatile("cp.async.wait_all;" ::: "memory");
}
