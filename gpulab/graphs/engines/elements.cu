// plan.map: each thread runs the whole graph for one element at a time. Here `steps` counts the
// elements, and `given` has a pair for each input: the address of its array or 0, and its value.

__device__ __forceinline__ word input(const Job& job, int n, word element) {
    const word* column = (const word*)__ldg(job.given + 2 * n);
    return column ? __ldg(column + element) : __ldg(job.given + 2 * n + 1);
}

#ifndef FUSED
// Too large to write out as code. The threads of a warp read the same record, so none diverges.
__device__ __forceinline__ bool evaluate(const Job& job, word element) {
    const word stride = word(gridDim.x) * THREADS;
    const unsigned constants = job.constant_count;
    word* own = job.values + blockIdx.x * THREADS + threadIdx.x - constants * stride;
    const auto value = [&](unsigned slot) {
        return slot < constants ? job.constants[slot] : own[slot * stride];
    };
    for (int n = 0; n < job.input_count; ++n) own[(constants + n) * stride] = input(job, n, element);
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
__device__ __forceinline__ bool evaluate(const Job& job, word element) {
    FUSED
    return true;
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS) run(const __grid_constant__ Job job) {
    start_watchdog(job);
    const word stride = word(gridDim.x) * THREADS;
    for (word element = word(blockIdx.x) * THREADS + threadIdx.x; element < job.steps; element += stride)
        if ((STOPPABLE && must_end(job.control)) || !evaluate(job, element)) return;
}
