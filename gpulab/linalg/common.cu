// What small.cu and large.cu share. REAL is float or double.

using Real = REAL;
using Index = long long;
constexpr unsigned WARP = ~0u;

struct Matrices {
  const Real* data;
  Index matrix, row, column;  // strides, in elements

  __device__ Real operator()(Index m, Index i, Index j) const {
    return data[m * matrix + i * row + j * column];
  }
};

// NaN unless the pivot is positive and finite: at 0 and at infinity, the correction is 0 * inf.
__device__ inline float inverse_root(float pivot) {
  float guess = rsqrtf(pivot);
  return fmaf(fmaf(-pivot * guess, guess, 1), 0.5f * guess, guess);
}

__device__ inline double inverse_root(double pivot) {
  double root = rsqrt(pivot);
  return fma(pivot * root, 0.0, root);
}

