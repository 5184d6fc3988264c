"""How long `gl.profile` takes, and what it leaves behind. Needs a GPU and its counters."""

import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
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


def in_a_new_process():
    """Prints the seconds of three profiles, and the timings before and after them."""
    a, b, out = (normal(4096, 4096, dtype=t) for t in ("float8_e4m3fn", "bfloat16", "bfloat16"))
    gemm, short = twist.bind(a, b, out), softmax.bind(normal(1, 256), normal(1, 256))
    long = softmax.bind(normal(4096, 4096), normal(4096, 4096))
    gemm(), short(), long()
    before, taken, methods = timings(short, long), [], []
    for call in (gemm, gemm, short):
        start, found = time.perf_counter(), gl.profile(call)
        taken.append(time.perf_counter() - start)
        methods.append(found.method)
    print(json.dumps([taken, methods, before, timings(short, long)]))


def profiles():
    """gl.profile of the README's GEMM at 4096, and the times before and after it, in five processes"""
    command = [sys.executable, "-c", "import profiling; profiling.in_a_new_process()"]
    runs = [
        json.loads(subprocess.check_output(command, cwd=Path(__file__).parent)) for _ in range(5)
    ]
    taken, methods, before, after = (np.array(each).T for each in zip(*runs, strict=True))

    def figure(name, values, detail, at_most):
        spread = f"{min(values):.2f} to {max(values):.2f}"
        report.figure(name, np.median(values), f"{spread}. {detail}", at_most=at_most)

    for i, name in enumerate(
        ("the first, with the worker's start", "again", "a new kernel of one block")
    ):
        figure(f"{name}, s", taken[i], methods[i, 0], 2)
    both = lambda i: f"{np.median(before[i]):.2f} us, then {np.median(after[i]):.2f}"
    figure("a launch's host time, after over before", after[0] / before[0], "", 1.05)
    figure("gl.bench of one block, us more", after[1] - before[1], both(1), 0.5)
    figure("gl.bench of a softmax, after over before", after[2] / before[2], both(2), 1.02)


if __name__ == "__main__":
    report.main(profiles)
