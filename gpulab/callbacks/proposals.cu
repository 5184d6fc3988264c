// Draws points from a VEGAS grid. proposals.py has the same steps for the CPU.
// `edges` has bins + 1 edges for each of the DIMS axes.

using u64 = unsigned long long;
constexpr int THREADS = 256, MAX_BINS = 256;
enum { NOTHING, WEIGHTS, SCORES };
extern "C" __device__ double objective(const double* x);

// One of SplitMix64's outputs, strictly between 0 and 1. A draw has DIMS + 1 of them.
__device__ double uniform(u64 key, u64 draw, int axis) {
  u64 z = key + (draw * (DIMS + 1) + axis) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  return (((z ^ z >> 31) >> 12) + 0.5) * 0x1p-52;
}

// Fills x, and returns one over the density there.
__device__ double place(u64 key, u64 draw, const double* __restrict__ edges, int bins, double* x) {
  double weight = 1;
#pragma unroll
  for (int axis = 0; axis < DIMS; ++axis) {
    double position = uniform(key, draw, axis) * bins;
    int bin = position;
    const double* edge = edges + axis * (bins + 1) + bin;
    x[axis] = edge[0] + (position - bin) * (edge[1] - edge[0]);
    weight *= (edge[1] - edge[0]) * bins;
  }
  return weight;
}

extern "C" __global__ void weigh(u64 key, u64 first, long long count, const double* edges,
                                 long long bins, double* values, long long extra, double* extras) {
  long long i = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (i >= count) return;
  double x[DIMS], weight = place(key, first + i, edges, bins, x);
  double value = values[i] = weight * objective(x);
  if (extra == WEIGHTS) extras[i] = weight;
  if (extra == SCORES) extras[i] = value / uniform(key, first + i, DIMS);
}

extern "C" __global__ void locate(u64 key, const u64* draws, long long count, const double* edges,
                                  long long bins, double* points) {
  long long i = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (i < count) place(key, draws[i], edges, bins, points + i * DIMS);
}

// totals[axis][bin] sums the shares, which lie in [0, 1], and counts them. The sums are in fixed
// point, since floats that are added in any order would not repeat.
extern "C" __global__ void tally(u64 key, u64 first, long long count, const double* shares,
                                 long long bins, u64* totals) {
  __shared__ u64 own[2 * MAX_BINS];
  for (int i = threadIdx.x; i < 2 * bins; i += THREADS) own[i] = 0;
  __syncthreads();
  for (long long i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
    int bin = uniform(key, first + i, blockIdx.y) * bins;
    atomicAdd(own + 2 * bin, u64(shares[i] * 0x1p40));
    atomicAdd(own + 2 * bin + 1, 1ull);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * bins; i += THREADS)
    atomicAdd(totals + blockIdx.y * 2 * bins + i, own[i]);
}
