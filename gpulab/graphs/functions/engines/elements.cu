// Each thread runs the whole graph for one element at a time: one step of it for plan.map, and
// with STEPPED all the steps of one simulation. `history` is by output, then step, then element.

// A pair for each input: the address of its array or 0, and its value. For a stream the second is 1
// if each element has its own, and else 0. If there are too many for a kernel's arguments,
// `job.given` points at them instead.
struct Inputs {
    word pairs[INLINE_WORDS ? INLINE_WORDS : 1];
};

// One element's way through the graph.
struct Element {
    const Job& job;
    const word* pairs;
    word index;

    __device__ word steps() const { return STEPPED ? job.steps : 1; }
    __device__ word first_kept() const { return STEPPED ? job.first_kept : 0; }
    __device__ word thread() const { return word(blockIdx.x) * THREADS + threadIdx.x; }
    __device__ word lists() const { return word(job.lists + thread() * LIST_WORDS); }

    __device__ word input(int n) const {
        return pairs[2 * n] ? __ldg((const word*)pairs[2 * n] + index) : pairs[2 * n + 1];
    }
    __device__ word stream(int n, word step) const {
        const word at = pairs[2 * n + 1] ? step * job.elements + index : step;
        return __ldg((const word*)pairs[2 * n] + at);
    }
    __device__ void output(int n, word step, word value) const {
        const word row = n * (steps() - first_kept()) + step - first_kept();
        job.history[row * job.elements + index] = value;
    }
};

#ifndef FUSED_STEP
// Too large to write out as code. The threads of a warp read the same record, so none diverges.
__device__ __forceinline__ bool evaluate(const Job& job, const Element& element) {
    const word stride = word(gridDim.x) * THREADS;
    const unsigned constants = job.constant_count;
    word* own = job.values + element.thread() - constants * stride;
    word* carried = job.carried + element.thread();
    const auto value = [&](unsigned slot) {
        if (LISTS && slot == LIST_SLOT) return element.lists();
        return slot < constants ? job.constants[slot] : own[slot * stride];
    };
    for (word step = 0; step < element.steps(); ++step) {
        if (step && must_end(job.control)) return false;
        for (int n = 0; n < job.input_count; ++n) {
            word& input = own[(constants + n) * stride];
            if (STEPPED && job.feeds[n] < 0) input = element.stream(n, step);
            else input = step ? carried[n * stride] : element.input(n);
        }
        for (int task = 0; task < job.rounds; ++task) {
            const Record record = Record::load(job.records + word(task) * UNITS, 1);
            word in[ARGUMENTS], out[RESULTS] = {};
#pragma unroll
            for (int n = 0; n < ARGUMENTS; ++n) in[n] = value(record.argument(n));
            if (!perform(job, record.op(), task, in, out, step, element.index)) return false;
#pragma unroll
            for (int n = 0; n < RESULTS; ++n)
                if (record.result(n)) own[record.result(n) * stride] = out[n];
        }
        if (step >= element.first_kept())
            for (int n = 0; n < job.output_count; ++n) element.output(n, step, value(job.outputs[n]));
        if (STEPPED)
            for (int n = 0; n < job.input_count; ++n)
                if (job.feeds[n] >= 0) carried[n * stride] = value(job.feeds[n]);
    }
    return true;
}
#else
__device__ __forceinline__ bool evaluate(const Job& job, const Element& element) {
    FUSED_START
    for (word step = 0; step < element.steps(); ++step) {
        if (step % 256 == 255 && must_end(job.control)) return false;
        FUSED_STEP
    }
    return true;
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) run(
    const __grid_constant__ Job job, const __grid_constant__ Inputs inputs) {
    start_watchdog(job);
    const word* pairs = INLINE_WORDS ? inputs.pairs : job.given;
    const word stride = word(gridDim.x) * THREADS;
    for (word index = word(blockIdx.x) * THREADS + threadIdx.x; index < job.elements; index += stride)
        if ((STOPPABLE && must_end(job.control)) || !evaluate(job, {job, pairs, index})) return;
}
