"""What gpulab adds to a launch, and how true gl.bench is. Needs a GPU and PyTorch."""

import itertools
import statistics
import subprocess
import sys
import time

import cuda.tile as ct
import report

import gpulab as gl


@gl.kernel
def add(a, b, out, T: ct.Constant[int]):
    i = ct.bid(0)
    ct.store(out, (i,), ct.load(a, (i,), (T,)) + ct.load(b, (i,), (T,)))


def host_us(*jobs):
    best = [float("inf")] * len(jobs)
    for _, (number, job) in itertools.product(range(15), enumerate(jobs)):
        gl.xp.cuda.Device().synchronize()
        start = time.perf_counter()
        for _ in range(500):
            job()
        best[number] = min(best[number], (time.perf_counter() - start) / 500 * 1e6)
    return best


def launch():
    """Host time of a warm launch, as a multiple of ct.launch's"""
    import torch

    plain = ct.kernel(add.function)

    def measure(name, arrays, stream, bound_target, direct_target):
        a, b, out = arrays
        theirs, bound, direct = host_us(
            lambda: ct.launch(stream, (4,), plain, (a, b, out, 256)),
            add[4].bind(a, b, out, T=256),
            lambda: add[4](a, b, out, T=256),
        )
        detail = f"us against {theirs:.2f}"
        report.figure(
            f"call(), {name}", bound / theirs, f"{bound:.2f} {detail}", at_most=bound_target
        )
        report.figure(
            f"k[grid](...), {name}",
            direct / theirs,
            f"{direct:.2f} {detail}",
            at_most=direct_target,
        )

    measure(
        "CuPy",
        [gl.xp.ones(1024, "f4") for _ in range(3)],
        gl.xp.cuda.get_current_stream(),
        1.25,
        1.5,
    )
    measure(
        "PyTorch",
        [torch.ones(1024, device="cuda") for _ in range(3)],
        torch.cuda.current_stream(),
        None,
        None,
    )


def profiled_us(call, name):
    """The kernel's own duration as CUPTI records it, after a read that empties the L2 cache."""
    import torch

    large = torch.zeros(2**26, device="cuda")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(40):
            large.sum()
            call()
        torch.cuda.synchronize()
    return statistics.median([e.device_time for e in profile.events() if name in e.name][10:])


def accuracy():
    """gl.bench's time over the profiler's (CUPTI)"""
    from gpulab.examples import gemm

    def check(label, call):
        ours, theirs = gl.bench(call).median_us, profiled_us(call, call.kernel.__name__)
        detail, limit = f"{ours:.2f} us against {theirs:.2f}", 0.05 if theirs >= 50 else None
        report.figure(f"{label}: relative error", abs(ours / theirs - 1), detail, at_most=limit)

    for size in (2**10, 2**20, 14 * 2**20, 2**25, 2**27):
        a, b, out = (gl.xp.random.rand(size, dtype="f4") for _ in range(3))
        check(f"add of {size:,}", add[size // 1024].bind(a, b, out, 1024))
    check("add in place", add[size // 1024].bind(a, b, a, 1024))
    a = gl.asarray(gl.xp.random.randn(3072, 3072, dtype="f4"), "bfloat16")
    check("GEMM 3072", gemm.bind(a, a.copy(), a.copy()))


def importing():
    """Seconds to import gpulab"""
    script = "import time; t = time.perf_counter(); import gpulab; print(time.perf_counter() - t)"
    report.figure(
        "import gpulab", float(subprocess.check_output([sys.executable, "-c", script])), at_most=0.5
    )


if __name__ == "__main__":
    report.main(launch, accuracy, importing)
