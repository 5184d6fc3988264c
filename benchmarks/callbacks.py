"""Python callbacks beside native C++, and a large fit beside the CPU's. Needs a GPU and SciPy."""

import math
import statistics
import time
from importlib.util import find_spec

import numba
import numpy as np
import report
import scipy.optimize

import gpulab as gl

SOURCE = """
#ifdef NATIVE
__device__ double curve(double x) { return exp(-x * x) * sin(3 * x) + x * 0.5; }
#endif
#ifdef POINTER
#define curve(x) ((double (*)(double))address)(x)
#endif
__global__ void apply(const double* x, double* out, int n, const void* address) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i >= n) return;
  double y = x[i];
  for (int round = 0; round < ROUNDS; ++round) y = curve(y);
  out[i] = y;
}
"""


def inlining():
    """A linked Python function's time over that of the same function in C++"""

    @gl.cfunc("float64(float64)")
    def curve(x):
        return math.exp(-x * x) * math.sin(3 * x) + x * 0.5

    n = 2**24
    x, out = gl.xp.random.rand(n), gl.xp.empty(n)
    for rounds in (1, 16):

        def call(*options, rounds=rounds, **link):
            module = gl.CudaModule(SOURCE, link=link, options=[f"-DROUNDS={rounds}", *options])
            return module["apply"][n // 256, 256].bind(
                x, out, n, None if link else curve.gpu_address
            )

        native, linked, pointer = report.in_turns(
            call("-DNATIVE"), call(curve=curve), call("-DPOINTER", "-rdc=true")
        )
        label, against = f"{rounds} for each element", f"us against {native:.0f}"
        report.figure(f"inlined, {label}", linked / native, f"{linked:.0f} {against}", at_most=1.05)
        report.figure(f"through a pointer, {label}", pointer / native, f"{pointer:.0f} {against}")


def nll(p, x):
    mean, width, share, rate = p[0], p[1], p[2], p[3]
    signal = share / (width * math.sqrt(2 * math.pi))
    background = (1 - share) * rate / (1 - math.exp(-10 * rate))
    z = (x - mean) * (1 / width)
    return -math.log(signal * math.exp(-0.5 * z * z) + background * math.exp(-rate * x))


def warm_seconds(job, runs=3):
    job()
    times = []
    for _ in range(runs):
        start, result = time.perf_counter(), job()
        times.append(time.perf_counter() - start)
    return statistics.median(times), result


def fit():
    """A fit to 10 million events, warm: the CPU peer's time over gl.minimize's"""
    random, start = np.random.default_rng(0), [4.5, 1.0, 0.5, 0.5]
    bounds = [(0, 10), (0.01, 5), (0, 1), (0.01, 5)]
    tail = -3 * np.log1p(-random.random(7 * 10**6) * (1 - math.exp(-10 / 3)))
    x = random.permutation(np.concatenate([random.normal(5, 0.5, 3 * 10**6), tail]))
    term = numba.njit(nll, fastmath=True, error_model="numpy", inline="always")

    @numba.njit(parallel=True, fastmath=True, error_model="numpy")
    def total(p, x):
        result = 0.0
        for i in numba.prange(len(x)):
            result += term(p, x[i])
        return result

    def with_scipy():
        # The mean suits its tolerances better than the sum. It gives no errors.
        return scipy.optimize.minimize(lambda p: total(p, x) / len(x), start, bounds=bounds).x

    def with_iminuit():
        from iminuit import Minuit

        minuit = Minuit(lambda p: total(p, x), start)
        minuit.errordef, minuit.limits = 0.5, bounds
        return np.array(minuit.migrad().values)

    data, began = gl.asarray(x), time.perf_counter()
    gl.minimize(nll, start, data=data, bounds=bounds)
    report.figure("first fit, with compilation, s", time.perf_counter() - began)
    ours, found = warm_seconds(lambda: gl.minimize(nll, start, data=data, bounds=bounds))
    assert found.converged
    peers = {"SciPy": with_scipy} | ({"iminuit": with_iminuit} if find_spec("iminuit") else {})
    for name, peer in peers.items():
        theirs, answer = warm_seconds(peer)
        detail = (
            f"{ours * 1e3:.1f} ms against {theirs * 1e3:.0f} on {numba.get_num_threads()} threads; "
            f"they differ by {abs((answer - found.x) / found.errors).max():.2f} errors"
        )
        report.figure(f"against {name}", theirs / ours, detail, at_least=20)


def peak(x):
    distance = 0.0
    for each in x:
        distance += (each - 0.4) ** 2
    return math.exp(-distance / (2 * 0.02**2))


def rosenbrock(p):
    return 100 * (p[1] - p[0] ** 2) ** 2 + (1 - p[0]) ** 2


def rates():
    """Millions a second, warm"""
    box, starts = [(0, 1)] * 5, gl.xp.random.uniform(-3, 3, (10**5, 2))
    for name, count, job in (
        ("integrate, 5-D, samples", 10**9, lambda: gl.integrate(peak, box, samples=10**9)),
        ("sample, 5-D, points", 10**7, lambda: gl.sample(peak, box, 10**7)[-1].get()),
        ("minimize, Rosenbrock, starts", len(starts), lambda: gl.minimize(rosenbrock, starts)),
    ):
        report.figure(name, count / warm_seconds(job)[0] / 1e6)


if __name__ == "__main__":
    report.main(inlining, fit, rates)
