"""How long `gl.profile` takes, and what it leaves behind. Needs a GPU and its counters."""

import statistics
import time

import report

import gpulab as gl
from gpulab.examples import softmax, twist


def normal(*shape, dtype="float32"):
    return gl.asarray(gl.xp.random.standard_normal(shape, "float32"), dtype)


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def timings(short, long):
    """In µs. The host's speed drifts, so a launch is set against a loop of plain Python."""
    launches = lambda: [short() for _ in range(200)]
    ratios = []
    for _ in range(100):
        short.device.wait()
        ratios.append(seconds(launches) / seconds(lambda: [str(n) for n in range(10_000)]))
    return statistics.median(ratios), *report.in_turns(short, long, turns=5)


def profiles():
    """gl.profile of the README's GEMM at 4096, and the times before and after it"""
    a, b, out = (normal(4096, 4096, dtype=t) for t in ("float8_e4m3fn", "bfloat16", "bfloat16"))
    gemm, short = twist.bind(a, b, out), softmax.bind(normal(1, 256), normal(1, 256))
    long = softmax.bind(normal(4096, 4096), normal(4096, 4096))
    gemm(), short(), long()
    before = timings(short, long)
    first = seconds(gl.profile, gemm)
    report.figure("the first in a process, s", first, "with the worker's start", at_most=2)
    for name, call in (("again", gemm), ("a new kernel of one block", short)):
        start, found = time.perf_counter(), gl.profile(call)
        report.figure(f"{name}, s", time.perf_counter() - start, found.method, at_most=2)
    after = timings(short, long)
    report.figure("a launch's host time, after over before", after[0] / before[0], at_most=1.05)
    both = lambda i: f"{before[i]:.2f} us, then {after[i]:.2f}"
    report.figure("gl.bench of one block, us more", after[1] - before[1], both(1), at_most=0.5)
    report.figure(
        "gl.bench of a softmax, after over before", after[2] / before[2], both(2), at_most=1.02
    )


report.main(profiles)
