// Matrices wider than a warp, in tiles of 64 x 64 that are padded with the identity.
// A block holds a tile in registers: thread (ty, tx) has rows ty + 16p and columns tx + 16q.

constexpr int TILE = 64, THREADS = 256, VECTOR = 16 / sizeof(Real);
constexpr int DEPTH = 128 / sizeof(Real);  // columns of each factor in one round of a product
constexpr int LOADS = TILE * DEPTH / THREADS;
using Tile = Real[4][4];
struct alignas(16) Vector { Real at[VECTOR]; };

#define EACH(index, count) _Pragma("unroll") for (int index = 0; index < (count); ++index)
#define TX int(threadIdx.x % 16)
#define TY int(threadIdx.x / 16)

__device__ void load(Tile& t, Matrices a, Index m, int n, int top, int left) {
  EACH(p, 4) EACH(q, 4) {
    int i = top + TY + 16 * p, j = left + TX + 16 * q;
    t[p][q] = i < n && j <= i ? a(m, i, j) : Real(i == j);
  }
}

__device__ void store(const Tile& t, Real* l, int n, int top, int left) {
  EACH(p, 4) EACH(q, 4) {
    int i = top + TY + 16 * p, j = left + TX + 16 * q;
    if (i < n && j < n) l[Index(i) * n + j] = j <= i ? t[p][q] : 0;
  }
}

// This times rsqrt's `guess` is 1 / pivot. It is NaN where inverse_root is. With these two factors
// in place of the root twice, one product needn't wait for the correction.
__device__ inline Real cofactor(Real pivot, Real guess) {
  if (sizeof(Real) == 8) return inverse_root(pivot);
  return fma(fma(-pivot * guess, guess, Real(1)), guess, guess);
}

// One barrier for each column. The columns are scaled at the end, away from that chain.
template <int UNROLLED> __device__ void factor_tile(Tile& t, int width, int* failed) {
  __shared__ Real columns[2][TILE];
  Real scale[4] = {1, 1, 1, 1};
  EACH(group, 4) {
#pragma unroll UNROLLED
    for (int j = 0; j < 16 && 16 * group + j < width; ++j) {
      Real* column = columns[j % 2];
      if (TX == j) EACH(p, 4) if (p >= group) column[TY + 16 * p] = t[p][group];
      __syncthreads();
      const Real pivot = column[16 * group + j], root = inverse_root(pivot);
      const Real guess = rsqrt(pivot), rest = cofactor(pivot, guess);
      if (TX == j) scale[group] = root;
      EACH(q, 4) if (q > group || (q == group && TX > j)) {
        Real multiple = column[TX + 16 * q] * guess * rest;  // guess * rest alone may overflow
        EACH(p, 4) if (p >= q) t[p][q] -= column[TY + 16 * p] * multiple;
      }
    }
  }
  EACH(q, 4) {
    if (failed && scale[q] != scale[q]) *failed = 1;
    EACH(p, 4) t[p][q] *= scale[q];
  }
}

// t = t * inverse(transpose(diagonal)). A row lies in half a warp, so no barrier is needed.
__device__ void solve_tile(Tile& t, const Real (*diagonal)[TILE + 1]) {
  EACH(group, 4) {
    Real inverse = 1 / diagonal[TX + 16 * group][TX + 16 * group];
#pragma unroll 4
    for (int j = 0; j < 16; ++j) {
      Real known[4];
      EACH(p, 4) known[p] = __shfl_sync(WARP, t[p][group] * inverse, j, 16);
      EACH(q, 4) if (q > group || (q == group && TX > j)) {
        Real entry = diagonal[TX + 16 * q][16 * group + j];
        EACH(p, 4) t[p][q] -= known[p] * entry;
      }
    }
    EACH(p, 4) t[p][group] *= inverse;
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    factor_one(Matrices a, Real* l, Index, Index n, int* failed) {
  Tile t;
  load(t, a, blockIdx.x, n, 0, 0);
  factor_tile<4>(t, n, failed);
  store(t, l + blockIdx.x * n * n, n, 0, 0);
}

extern "C" __global__ void clear(int* counters, Index count) {
  const Index i = Index(blockIdx.x) * blockDim.x + threadIdx.x;
  if (i < count) counters[i] = 0;
}

__device__ int acquire(const int* counter) {
  int value;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// Waits until two rows have `wanted` finished tiles, and returns how many both have.
__device__ int await(const int* first, const int* second, int wanted) {
  __shared__ int seen;
  if (threadIdx.x < 2) {
    int done;
    while ((done = acquire(threadIdx.x ? first : second)) < wanted) {}
    done = min(done, __shfl_xor_sync(3, done, 1));
    if (threadIdx.x == 0) seen = done;
  }
  __syncthreads();
  return seen;
}

// The whole left-looking factorisation in one launch: a block finishes one tile, as soon as the
// tiles to its left are there. progress[0] deals the tiles out column by column, so a block waits
// only for blocks that have started, and every wait ends. The rest count each row's finished tiles.
extern "C" __global__ void __launch_bounds__(THREADS, 2)
    factor(Matrices a, Real* l, Index count, Index size, int* failed, int* progress) {
  __shared__ union {
    Vector panels[2][2][TILE][DEPTH / VECTOR + 1];
    Real diagonal[TILE][TILE + 1];
  } shared;
  __shared__ int ticket;
  if (threadIdx.x == 0) ticket = atomicAdd(progress, 1);
  __syncthreads();
  const int n = size, side = (n + TILE - 1) / TILE, m = ticket % int(count);
  int row = ticket / int(count), column = 0;
  while (row >= side) row -= side - ++column;
  const int top = row * TILE, left = column * TILE;
  int* done = progress + 1 + m * side;
  l += Index(m) * n * n;

  Tile t = {};
  if (row != column) store(t, l, n, left, top);
  load(t, a, m, n, top, left);

  Tile product = {};
  Real fetched[2][LOADS];
  const int k = threadIdx.x % DEPTH, first = threadIdx.x / DEPTH, rounds = left / DEPTH;
  auto fetch = [&](int round) {
    EACH(panel, 2) EACH(i, LOADS) {
      int r = min((panel ? left : top) + first + i * (THREADS / DEPTH), n - 1);
      fetched[panel][i] = __ldcg(l + Index(r) * n + round * DEPTH + k);
    }
  };
  for (int round = 0; round < rounds;) {
    int ready = await(done + row, done + column, round * DEPTH / TILE + 1) * (TILE / DEPTH);
    fetch(round);
    for (ready = min(ready, rounds); round < ready; ++round) {
      auto panels = shared.panels[round % 2];
      EACH(panel, 2) EACH(i, LOADS)
        panels[panel][first + i * (THREADS / DEPTH)][k / VECTOR].at[k % VECTOR] = fetched[panel][i];
      __syncthreads();
      if (round + 1 < ready) fetch(round + 1);
      EACH(step, DEPTH / VECTOR) {
        Vector x[4], y[4];
        EACH(p, 4) x[p] = panels[0][TY + 16 * p][step], y[p] = panels[1][TX + 16 * p][step];
        EACH(e, VECTOR) EACH(p, 4) EACH(q, 4) product[p][q] += x[p].at[e] * y[q].at[e];
      }
    }
  }
  // Rows past the end repeated the last one.
  EACH(p, 4) EACH(q, 4) if (top + TY + 16 * p < n) t[p][q] -= product[p][q];

  if (row == column) {
    factor_tile<2>(t, n - left, failed);  // 4 is slower here
  } else {
    await(done + column, done + column, column + 1);
    EACH(p, 4) EACH(q, 4) {
      int i = TY + 16 * p, j = TX + 16 * q;
      if (q <= p) shared.diagonal[i][j] = __ldcg(l + Index(left + i) * n + left + j);
    }
    __syncthreads();
    solve_tile(t, shared.diagonal);
  }
  store(t, l, n, top, left);
  __syncthreads();
  if (threadIdx.x == 0)
    asm volatile("st.release.gpu.s32 [%0], %1;" : : "l"(done + row), "r"(column + 1) : "memory");
}

// Solves with l's lower triangle, or with its transpose, in place and 32 unknowns at a time.
template <bool TRANSPOSED> __device__ void substitute(Matrices l, Index m, int n, Real* x, Index stride) {
  __shared__ Real corner[32][33], known[32];
  const int steps = (n + 31) / 32, lane = threadIdx.x % 32;
  for (int step = 0; step < steps; ++step) {
    const int first = 32 * (TRANSPOSED ? steps - 1 - step : step), width = min(n - first, 32);
#pragma unroll 8
    for (int r = threadIdx.x / 32; r < 32; r += blockDim.x / 32)
      corner[r][lane] = lane <= r && r < width ? l(m, first + r, first + lane) : Real(r == lane);
    __syncthreads();
    if (threadIdx.x < 32) {
      Real value = lane < width ? x[(first + lane) * stride] : 0, inverse = 1 / corner[lane][lane];
      EACH(turn, 31) {
        int j = TRANSPOSED ? 31 - turn : turn;
        Real solved = __shfl_sync(WARP, value * inverse, j);
        if (TRANSPOSED ? lane < j && j < width : lane > j)
          value -= (TRANSPOSED ? corner[j][lane] : corner[lane][j]) * solved;
      }
      known[lane] = value *= inverse;
      if (lane < width) x[(first + lane) * stride] = value;
    }
    __syncthreads();
    for (int i = (TRANSPOSED ? 0 : first + 32) + threadIdx.x; i < (TRANSPOSED ? first : n); i += blockDim.x) {
      Real sum = 0;
      EACH(j, 32) if (j < width) sum += (TRANSPOSED ? l(m, first + j, i) : l(m, i, first + j)) * known[j];
      x[i * stride] -= sum;
    }
  }
}

// A block for each right-hand side of each matrix.
extern "C" __global__ void __launch_bounds__(512)
    solve(Matrices l, Matrices b, Real* x, Index, Index n, Index sides) {
  const Index m = blockIdx.x / sides, side = blockIdx.x % sides;
  x += m * n * sides + side;
  for (int i = threadIdx.x; i < n; i += blockDim.x) x[i * sides] = b(m, i, side);
  substitute<false>(l, m, n, x, sides);
  substitute<true>(l, m, n, x, sides);
}
