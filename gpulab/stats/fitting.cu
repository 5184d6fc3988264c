// The loops of gl.minimize and gl.objective. DIMS is the number of parameters; with data, a row
// is WIDTH of ROW.

#ifdef ROW

constexpr int THREADS = 256;
extern "C" __device__ double objective(const double* p, const ROW* row);

struct Point {
  double p[DIMS];
};

// Writes the share of the sum that falls to one of `blocks` blocks.
__device__ __forceinline__ void sum_part(Point point, const ROW* __restrict__ data, long long rows,
                                         unsigned block, unsigned blocks, double* part) {
  double total = 0;
  for (long long i = block * THREADS + threadIdx.x; i < rows; i += blocks * THREADS)
    total += objective(point.p, data + i * WIDTH);

  __shared__ double warps[THREADS / 32];
  for (int reach = 16; reach; reach /= 2) total += __shfl_xor_sync(~0u, total, reach);
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = total;
  __syncthreads();
  if (threadIdx.x == 0) {
    for (int warp = 1; warp < THREADS / 32; ++warp) total += warps[warp];
    *part = total;
  }
}

// parts[point][block] is one block's share of the sum. The blocks that start together have
// the same rows and different points, so the rows come from the cache.
extern "C" __global__ void __launch_bounds__(THREADS)
    sums(const Point* __restrict__ points, const ROW* __restrict__ data, long long rows,
         double* __restrict__ parts) {
  double* part = parts + blockIdx.x * gridDim.y + blockIdx.y;
  sum_part(points[blockIdx.x], data, rows, blockIdx.y, gridDim.y, part);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    sum_at(Point point, const ROW* __restrict__ data, long long rows, double* __restrict__ parts) {
  sum_part(point, data, rows, blockIdx.x, gridDim.x, parts + blockIdx.x);
}

#else

constexpr int COUNT = 1;  // as in newton.py
extern "C" __device__ double objective(const double* p);
extern "C" __device__ void newton_point(double* s, double* m, long long dims, long long number,
                                        double* out);
extern "C" __device__ void newton_advance(double* s, double* m, long long dims, double* values);

// A whole search in each thread. newton.py bounds its steps and its tries, so it ends.
extern "C" __global__ void descend(double* s, double* m, const double* base, const long long* free,
                                   double* values, long long searches, long long dims,
                                   long long s_size, long long m_size, long long values_size) {
  long long search = blockIdx.x * blockDim.x + threadIdx.x;
  if (search >= searches) return;
  s += search * s_size, m += search * m_size, values += search * values_size;
  double p[DIMS], own[DIMS];
  for (int i = 0; i < DIMS; ++i) p[i] = base[i];
  while (int count = s[COUNT]) {
    for (int number = 0; number < count; ++number) {
      newton_point(s, m, dims, number, own);
      for (int i = 0; i < dims; ++i) p[free[i]] = own[i];
      values[number] = objective(p);
    }
    newton_advance(s, m, dims, values);
  }
}

#endif
