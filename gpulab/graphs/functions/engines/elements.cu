// plan.map: each thread runs the whole graph for one element at a time. Here `steps` counts the
// elements.

// A pair for each input: the address of its array or 0, and its value. If there are too many for
// a kernel's arguments, `job.given` points at them instead.
struct Inputs {
    word pairs[INLINE_WORDS ? INLINE_WORDS : 1];
};

__device__ __forceinline__ word input(const Job& job, const Inputs& inputs, int n, word element) {
    const word* pair = (INLINE_WORDS ? inputs.pairs : job.given) + 2 * n;
    return pair[0] ? __ldg((const word*)pair[0] + element) : pair[1];
}

#ifndef FUSED
// Too large to write out as code. The threads of a warp read the same record, so none diverges.
__device__ __forceinline__ bool evaluate(const Job& job, const Inputs& inputs, word element) {
    const word stride = word(gridDim.x) * THREADS;
    const unsigned constants = job.constant_count;
    word* own = job.values + blockIdx.x * THREADS + threadIdx.x - constants * stride;
    const auto value = [&](unsigned slot) {
        return slot < constants ? job.constants[slot] : own[slot * stride];
    };
    for (int n = 0; n < job.input_count; ++n)
        own[(constants + n) * stride] = input(job, inputs, n, element);
    for (int task = 0; task < job.rounds; ++task) {
        const Record record = Record::load(job.records + word(task) * UNITS, 1);
        word in[ARGUMENTS], out[RESULTS] = {};
#pragma unroll
        for (int n = 0; n < ARGUMENTS; ++n) in[n] = value(record.argument(n));
        if (!perform(job, record.op(), task, in, out)) return false;
#pragma unroll
        for (int n = 0; n < RESULTS; ++n)
            if (record.result(n)) own[record.result(n) * stride] = out[n];
    }
    for (int n = 0; n < job.output_count; ++n)
        job.history[n * job.steps + element] = value(job.outputs[n]);
    return true;
}
#else
__device__ __forceinline__ bool evaluate(const Job& job, const Inputs& inputs, word element) {
    FUSED
    return true;
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) run(
    const __grid_constant__ Job job, const __grid_constant__ Inputs inputs) {
    start_watchdog(job);
    const word stride = word(gridDim.x) * THREADS;
    for (word element = word(blockIdx.x) * THREADS + threadIdx.x; element < job.steps; element += stride)
        if ((STOPPABLE && must_end(job.control)) || !evaluate(job, inputs, element)) return;
}
