"""Python callbacks beside native C++, fits beside the CPU's and CuPy's. Needs a GPU and SciPy."""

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


def events():
    random = np.random.default_rng(0)
    tail = -3 * np.log1p(-random.random(7 * 10**6) * (1 - math.exp(-10 / 3)))
    return random.permutation(np.concatenate([random.normal(5, 0.5, 3 * 10**6), tail]))


def fit():
    """A fit to 10 million events, warm: the CPU peer's time over gl.minimize's"""
    x, start = events(), [4.5, 1.0, 0.5, 0.5]
    bounds = [(0, 10), (0.01, 5), (0, 1), (0.01, 5)]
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


def host_us(jobs, values):
    """The median time of each job, by name. They take turns, and each turn has a new value."""
    times = {name: [] for name in jobs}
    for value in values:
        for name, job in jobs.items():
            start = time.perf_counter()
            job(value)
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(each) * 1e6 for name, each in times.items()}


def cupy_costs(x):
    """`nll` in CuPy's two fused forms, with all that the events don't change found on the host."""
    given = "float64 x, float64 mean, float64 sharpness, float64 signal, float64 rest, float64 rate"
    z = "((x - mean) * sharpness)"
    term = f"-log(signal * exp(-0.5 * {z} * {z}) + rest * exp(-rate * x))"
    reduction = gl.xp.ReductionKernel(given, "float64 y", term, "a + b", "y = a", "0", "nll_rows")
    terms = gl.xp.ElementwiseKernel(given, "float64 y", f"y = {term}", "nll_terms")
    # A ReductionKernel gives each result to one block, so it needs rows to fill the GPU.
    rows, out = x.reshape(1000, -1), gl.xp.empty_like(x)

    def constants(p):
        mean, width, share, rate = p
        rest = (1 - share) * rate / (1 - math.exp(-10 * rate))
        return mean, 1 / width, share / (width * math.sqrt(2 * math.pi)), rest, rate

    return {
        "ReductionKernel": lambda p: float(reduction(rows, *constants(p), axis=1).sum()),
        "ElementwiseKernel and sum": lambda p: float(terms(x, *constants(p), out).sum()),
    }


def cost():
    """One cost(p) of 10 million events, until the host has the float"""
    x, points = gl.asarray(events()), np.linspace([4.5, 1, 0.5, 0.5], [5, 0.5, 0.3, 0.3], 300)
    ours, peers = gl.objective(nll, data=x), cupy_costs(x)
    for peer in peers.values():
        assert math.isclose(ours(points[0]), peer(points[0]), rel_tol=1e-11)
    times = host_us({"ours": ours} | peers, points)
    report.figure("gl.objective, us", mine := times.pop("ours"))
    detail = ", ".join(f"{name} {us:.0f} us" for name, us in times.items())
    report.figure("CuPy's best time over ours", min(times.values()) / mine, detail, at_least=1)


def bump(x, mean, width):
    return math.exp(-(((x[0] - mean) / width) ** 2) / 2) + 0.1


def normalisation():
    """An integral of a million samples at a new value, ms"""
    box, began = [(0, 10)], time.perf_counter()
    first = gl.integrate(bump, box, args=(5.0, 0.6), seed=0)
    report.figure("the first, with compilation", (time.perf_counter() - began) * 1e3)
    jobs = {
        "with new grids": lambda width: gl.integrate(bump, box, args=(5.0, width), seed=0),
        "with reuse": lambda width: gl.integrate(bump, box, args=(5.0, width), reuse=first),
    }
    for job in jobs.values():
        assert abs((found := job(0.5)).value - 0.5 * math.sqrt(2 * math.pi) - 1) < 5 * found.error
    times = host_us(jobs, np.linspace(0.4, 0.8, 50))
    for (name, us), most in zip(times.items(), (20, 1), strict=True):
        report.figure(name, us / 1e3, at_most=most)


def ridge(x, a):
    return math.exp(-(3 * x[0] ** 2 + a * x[1] ** 2) / 2 + 2 * x[0] * x[1]) + 0.002


def roughness():
    """How far the normalisation of 100,000 events strays from a polynomial in one parameter"""
    box, values, seeded = [(-4, 4)] * 2, np.linspace(2.97, 3.03, 100), {"samples": 1e5, "seed": 0}
    first = gl.integrate(ridge, box, args=(2.5,), **seeded)
    for name, options, most in ("seed", seeded, None), ("reuse", {"reuse": first}, 1e-6):
        costs = 1e5 * np.log([gl.integrate(ridge, box, args=(a,), **options).value for a in values])
        gap = abs(np.polynomial.Polynomial.fit(values, costs, 5)(values) - costs).max()
        report.figure(f"with {name}", gap, f"{gap:.1e}", at_most=most)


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
        report.figure(name, count / warm_seconds(job, 9)[0] / 1e6)


if __name__ == "__main__":
    report.main(inlining, fit, cost, normalisation, roughness, rates)
