// Runs before each timed sample. Reading a buffer larger than the L2 cache evicts the last
// sample's data. The wait keeps the GPU busy until the host has queued the sample, so that the
// launch's cost on the host stays out of the time.

__device__ unsigned long long now_ns() {
  unsigned long long time;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
  return time;
}

extern "C" __global__ void settle(uint4* zeros, long long count, long long wait_ns) {
  unsigned long long start = now_ns();
  long long first = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  unsigned seen = 0;
  for (long long i = first; i < count; i += gridDim.x * (long long)blockDim.x) {
    uint4 value = zeros[i];
    seen |= value.x | value.y | value.z | value.w;
  }
  if (seen) zeros[0].x = 0;  // never happens, but keeps the loads
  if (first == 0) {
    for (int turn = 0; turn < (1 << 20) && now_ns() - start < wait_ns; ++turn) __nanosleep(200);
  }
}

extern "C" __global__ void empty() {}
