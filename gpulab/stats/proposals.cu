// Draws points from a mixture of VEGAS grids. proposals.py has the same steps for the CPU.

using u64 = unsigned long long;
constexpr int THREADS = 256, MAX_BINS = 1024;
constexpr int EACH = 16;  // values for each thread of a block that sums them
enum { NOTHING, WEIGHTS, SCORES };

#ifdef ARGS
extern "C" __device__ double objective(const double* x, const double* reals,
                                       const long long* wholes);
#define VALUE_AT(x, args) objective(x, (const double*)(args), (const long long*)(args))
#else
extern "C" __device__ double objective(const double* x);
#define VALUE_AT(x, args) objective(x)
#endif

// DrawKey in proposals.py. `steps` is null unless the draws are even.
struct Key {
  u64 bits;
  const u64* steps;
};

// A kernel that needs the grids begins with these.
// `edges` has bins + 1 edges for each of a grid's DIMS axes.
#define MIXTURE \
  Key key, const double *__restrict__ edges, const double *__restrict__ chances, long long grids, \
      long long bins

// One of SplitMix64's outputs, strictly between 0 and 1. A draw has DIMS + 2 of them.
__device__ double uniform(Key key, u64 draw, int axis) {
  u64 z = key.bits + ((key.steps ? 0 : draw) * (DIMS + 2) + axis) * 0x9E3779B97F4A7C15ull;
  z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9ull;
  z = (z ^ z >> 27) * 0x94D049BB133111EBull;
  z ^= z >> 31;
  if (key.steps) z += draw * key.steps[axis];
  return ((z >> 12) + 0.5) * 0x1p-52;
}

__device__ int grid_of(Key key, u64 draw, const double* chances, int grids) {
  int grid = 0;
  if (grids > 1)
    for (double left = uniform(key, draw, DIMS + 1) - chances[0]; left > 0 && grid < grids - 1;)
      left -= chances[++grid];
  return grid;
}

// Fills x, and returns one over the density there. `bins` is a power of two.
__device__ __forceinline__ double place(Key key, const double* edges, const double* chances,
                                        int grids, int bins, u64 draw, double* x) {
  int own = grid_of(key, draw, chances, grids);
  double weight = 1;
#pragma unroll
  for (int axis = 0; axis < DIMS; ++axis) {
    double position = uniform(key, draw, axis) * bins;
    int bin = position;
    const double* edge = edges + (own * DIMS + axis) * (bins + 1) + bin;
    x[axis] = edge[0] + (position - bin) * (edge[1] - edge[0]);
    weight *= (edge[1] - edge[0]) * bins;
  }
  if (grids == 1 || weight == 0) return weight;
  double density = chances[own];
  for (int grid = 0; grid < grids; ++grid) {
    if (grid == own) continue;
    double other = 1;
#pragma unroll
    for (int axis = 0; axis < DIMS; ++axis) {
      const double* edge = edges + (grid * DIMS + axis) * (bins + 1);
      for (int reach = bins / 2; reach; reach /= 2) edge += edge[reach] <= x[axis] ? reach : 0;
      other *= (edge[1] - edge[0]) * bins;
    }
    density += chances[grid] * (weight / other);
  }
  return weight / density;
}

extern "C" __global__ void weigh(MIXTURE, const void* __restrict__ args, u64 first, long long count,
                                 double* values, long long extra, double* extras) {
  long long i = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (i >= count) return;
  double x[DIMS], weight = place(key, edges, chances, grids, bins, first + i, x);
  double value = values[i] = weight * VALUE_AT(x, args);
  if (extra == WEIGHTS) extras[i] = weight;
  if (extra == SCORES) extras[i] = value / uniform(key, first + i, DIMS);
}

// Gives each thread of the block the same total, or with LARGEST the same maximum.
template <bool LARGEST>
__device__ double over_block(double value) {
  __shared__ double warps[THREADS / 32];
  auto join = [](double a, double b) { return LARGEST ? fmax(a, b) : a + b; };
  for (int reach = 16; reach; reach /= 2) value = join(value, __shfl_xor_sync(~0u, value, reach));
  __syncthreads();  // an earlier call may still be reading
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = value;
  __syncthreads();
  value = warps[0];
  for (int warp = 1; warp < THREADS / 32; ++warp) value = join(value, warps[warp]);
  return value;
}

// Each block writes a row of moments.py, for EACH * THREADS of the values or for those that remain.
extern "C" __global__ void __launch_bounds__(THREADS)
    moments(const double* __restrict__ values, long long count, double* __restrict__ rows) {
  long long start = blockIdx.x * (long long)(EACH * THREADS);
  int size = count - start < EACH * THREADS ? count - start : EACH * THREADS;
  double own[EACH], peak = 0, sum = 0, scatter = 0;
#pragma unroll
  for (int i = 0; i < EACH; ++i) {
    int index = i * THREADS + threadIdx.x;
    own[i] = index < size ? values[start + index] : 0;
    peak = fmax(peak, fabs(own[i]));
  }
  peak = over_block<true>(peak);
#pragma unroll
  for (int i = 0; i < EACH; ++i) sum += own[i] /= peak > 0 ? peak : 1;
  double mean = over_block<false>(sum) / size;
#pragma unroll
  for (int i = 0; i < EACH; ++i)
    if (i * THREADS + threadIdx.x < size) scatter += (own[i] - mean) * (own[i] - mean);
  scatter = over_block<false>(scatter);
  if (threadIdx.x == 0) {
    double* row = rows + 4 * blockIdx.x;
    row[0] = size, row[1] = peak, row[2] = mean, row[3] = scatter;
  }
}

extern "C" __global__ void locate(MIXTURE, const u64* draws, long long count, double* points) {
  long long i = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (i < count) place(key, edges, chances, grids, bins, draws[i], points + i * DIMS);
}

// Writes the logarithms of the draws' shares. Each block also writes a row: the largest of its
// logarithms, and in units of that share, the sum of its shares and that of their squares.
extern "C" __global__ void __launch_bounds__(THREADS)
    temper(const double* __restrict__ values, const double* __restrict__ weights, long long count,
           double exponent, double* __restrict__ logs, double* __restrict__ rows) {
  long long start = blockIdx.x * (long long)(EACH * THREADS);
  long long end = min(start + EACH * THREADS, count);
  double top = -1e300, sum = 0, squares = 0;  // finite, for a block whose values are all 0
#pragma unroll 2
  for (long long i = start + threadIdx.x; i < end; i += THREADS) {
    double weight = log(fmax(weights[i], 0x1p-1074)), height = log(fabs(values[i])) - weight;
    top = fmax(top, logs[i] = exponent * height + fmax(exponent, 1.0) * weight);
  }
  top = over_block<true>(top);
#pragma unroll 2
  for (long long i = start + threadIdx.x; i < end; i += THREADS) {
    double share = exp(logs[i] - top);
    sum += share, squares += share * share;
  }
  sum = over_block<false>(sum), squares = over_block<false>(squares);
  if (threadIdx.x == 0) {
    double* row = rows + 3 * blockIdx.x;
    row[0] = top, row[1] = sum, row[2] = squares;
  }
}

extern "C" __global__ void share(const double* logs, long long count, double top, double whole,
                                 u64* shares) {
  long long i = blockIdx.x * (long long)THREADS + threadIdx.x;
  if (i < count) shares[i] = exp(logs[i] - top) * whole;
}

// `reached` is the running sum of the shares of `draws` draws. places[axis][pick] are the uniform
// numbers of those that reach `count` evenly spaced marks.
extern "C" __global__ void pick(Key key, u64 first, const u64* reached, long long draws,
                                long long count, double* places) {
  long long i = blockIdx.x * THREADS + threadIdx.x, low = 0;
  if (i >= count) return;
  u64 mark = (2 * i + 1) * (reached[draws - 1] / (2 * count));
  for (long long high = draws - 1; low < high;) {
    long long middle = (low + high) / 2;
    if (reached[middle] < mark) low = middle + 1;
    else high = middle;
  }
#pragma unroll 1
  for (int axis = 0; axis < DIMS + 2; ++axis)
    places[axis * count + i] = uniform(key, first + low, axis);
}

// totals[grid][axis][bin] sums the shares, and counts them.
extern "C" __global__ void tally(MIXTURE, u64 first, long long count, const u64* shares,
                                 u64* totals) {
  __shared__ u64 own[2 * MAX_BINS];
  for (int i = threadIdx.x; i < 2 * bins; i += THREADS) own[i] = 0;
  __syncthreads();
  for (long long i = blockIdx.x * THREADS + threadIdx.x; i < count; i += gridDim.x * THREADS) {
    if (grid_of(key, first + i, chances, grids) != blockIdx.z) continue;
    int bin = uniform(key, first + i, blockIdx.y) * bins;
    atomicAdd(own + 2 * bin, shares[i]);
    atomicAdd(own + 2 * bin + 1, 1ull);
  }
  __syncthreads();
  for (int i = threadIdx.x; i < 2 * bins; i += THREADS)
    atomicAdd(totals + (blockIdx.z * DIMS + blockIdx.y) * 2 * bins + i, own[i]);
}
