// Matrices up to LANES wide. Each takes LANES lanes of a warp, and is padded with the identity.

constexpr int THREADS = 128;

// Both ways take lane c's column of the matrix, and leave it that column of the factor, unscaled.
// They return its scale. Scaling at the end keeps the square root's result out of the exchanges.

// For narrow matrices, whose few shuffles cost less than the way through shared memory.
__device__ inline Real with_shuffles(Real (&column)[LANES], int c, int n) {
  Real scale = 1;
#pragma unroll
  for (int j = 0; j < LANES; ++j) {
    if (j >= n) break;
    Real root = inverse_root(__shfl_sync(WARP, column[j], j, LANES)), multiple = 0;
    if (c == j) scale = root;
#pragma unroll
    for (int r = j + 1; r < LANES; ++r) {
      Real entry = __shfl_sync(WARP, column[r], j, LANES);
      if (r == c) multiple = entry * root * root;
      column[r] -= entry * multiple;
    }
  }
  return scale;
}

// The padding puts the lanes' wide loads in different banks.
struct alignas(16) Line {
  Real at[LANES + 16 / sizeof(Real)];
};

// A lane works on a row, so each has one entry of the pivot's column. All then read that column
// from shared memory, 16 bytes at a time, where a shuffle would bring 4.
__device__ inline Real through_shared(Real (&x)[LANES], int c, int n) {
  __shared__ Line shared[THREADS];
  Line* own = shared + (threadIdx.x - c);
  Real scale = 1;
#pragma unroll
  for (int r = 0; r < LANES; ++r) own[r].at[c] = x[r];
  __syncwarp();
#pragma unroll
  for (int k = 0; k < LANES; ++k) x[k] = own[c].at[k];
  __syncwarp();
#pragma unroll
  for (int j = 0; j < LANES; ++j) {
    if (j % 8 == 0 && j >= n) break;  // a test at each step would keep the steps from overlapping
    own[j].at[c] = x[j];
    __syncwarp();
    const Real root = inverse_root(own[j].at[j]), multiple = x[j] * root * root;
    if (c == j) scale = root;
#pragma unroll
    for (int k = j + 1; k < LANES; ++k) x[k] -= own[j].at[k] * multiple;
  }
#pragma unroll
  for (int r = 0; r < LANES; ++r) x[r] = own[c].at[r];
  return scale;
}

// A lane loads and stores one column, so each load and store of the warp covers whole rows.
extern "C" __global__ void __launch_bounds__(THREADS)
    factor(Matrices a, Real* __restrict__ l, Index count, Index size, int* failed) {
  const int c = threadIdx.x % LANES, n = size;
  const Index m = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  const bool present = m < count && c < n;
  Real column[LANES];
  const Real* source = a.data + m * a.matrix + c * a.column;
#pragma unroll
  for (int r = 0; r < LANES; ++r, source += a.row)
    column[r] = present && c <= r && r < n ? *source : Real(r == c);

  const Real scale = LANES > 8 ? through_shared(column, c, n) : with_shuffles(column, c, n);

  if (!present) return;
  if (failed && scale != scale) *failed = 1;
  Real* target = l + m * n * n + c;
#pragma unroll
  for (int r = 0; r < LANES; ++r)
    if (r < n) target[r * n] = c <= r ? column[r] * scale : 0;
}

// A lane keeps one element of x. It needs its row of l on the way down and its column on the way up.
extern "C" __global__ void __launch_bounds__(THREADS)
    solve(Matrices l, Matrices b, Real* __restrict__ x, Index count, Index size, Index sides) {
  __shared__ Real shared[THREADS][LANES + 1];
  const int c = threadIdx.x % LANES, n = size;
  const Index m = Index(blockIdx.x) * (THREADS / LANES) + threadIdx.x / LANES;
  const bool present = m < count && c < n;
  auto own = shared + (threadIdx.x - c);
  const Real* source = l.data + m * l.matrix + c * l.column;
#pragma unroll
  for (int r = 0; r < LANES; ++r, source += l.row)
    own[r][c] = present && c <= r && r < n ? *source : Real(r == c);
  __syncwarp();

  const Real inverse = 1 / own[c][c];
  for (Index side = blockIdx.y; side < sides; side += gridDim.y) {
    Real value = present ? b(m, c, side) : 0;
#pragma unroll
    for (int j = 0; j < LANES - 1; ++j) {
      Real known = __shfl_sync(WARP, value * inverse, j, LANES);
      if (c > j) value -= own[c][j] * known;
    }
    value *= inverse;
#pragma unroll
    for (int j = LANES - 1; j > 0; --j) {
      Real known = __shfl_sync(WARP, value * inverse, j, LANES);
      if (c < j && j < n) value -= own[j][c] * known;
    }
    if (present) x[(m * n + c) * sides + side] = value * inverse;
  }
}
