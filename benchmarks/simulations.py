"""Graphs as simulators: paths beside CuPy, the time to compile, and the cpu engine's threads.

Only `paths` and `waveform` need a GPU.
"""

import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cuda.tile as ct
import numpy as np
import report

import gpulab as gl
from gpulab.runtime import devices

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import graph_shapes as shapes

DRIFT, SPREAD = (0.05 - 0.2**2 / 2) / 250, 0.2 / math.sqrt(250)
ONE_LINERS = [
    "a + b", "a - b", "a * b", "a / (1 + b * b)", "max(a, b)", "min(a, b) + 1", "math.sin(a) + b",
    "math.exp(-a * a) * b", "abs(a - b)", "a if a > b else b * 0.5", "0.5 * (a + b)",
    "math.sqrt(a * a + b * b)", "a * a - b", "math.tanh(a + b)", "a % 3.0 + b", "(a + 1) * (b - 1)",
    "math.log(1 + a * a) - b", "a ** 2 + b ** 2", "float(a < b)", "math.floor(a) + b",
]  # fmt: skip


def seconds(job):
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def gpu_ms(job):
    """By the host's clock, until the GPU has finished."""

    def finished():
        job()
        gl.xp.cuda.Device().synchronize()

    finished()
    return 1e3 * statistics.median(seconds(finished) for _ in range(7))


def moved(spot, z):
    return spot * math.exp(DRIFT + SPREAD * z)


def paths():
    """A million paths of 250 steps in float64, from given noise: CuPy's time over gpulab's"""
    cupy, steps, count = gl.xp, 250, 10**6
    noise, spots = cupy.random.default_rng(0).standard_normal((steps, count)), cupy.ones(count)
    tasks = {"spot": 1.0, "peak": 1.0, "z": 0.0, "next": (moved, "spot", "z")}
    graph = gl.Graph(tasks | {"high": (max, "peak", "next")})
    whole, lookback = (graph.compile(key, inputs=["spot", "peak", "z"]) for key in ("next", "high"))

    def by_iterate(plan, keep, **feed):
        feed["spot"] = "next"
        return lambda: plan.iterate(
            steps, {"spot": spots}, feed=feed, streams={"z": noise}, keep=keep
        )

    def whole_by_steps():
        found, spot = cupy.empty_like(noise), spots
        for z, row in zip(noise, found, strict=True):
            spot = cupy.multiply(spot, cupy.exp(DRIFT + SPREAD * z), out=row)
        return found

    @cupy.fuse()
    def fused_step(spot, peak, z):
        spot = spot * cupy.exp(DRIFT + SPREAD * z)
        return spot, cupy.maximum(peak, spot)

    def lookback_by_steps():
        spot = peak = spots
        for z in noise:
            spot, peak = fused_step(spot, peak, z)
        return peak

    by_hand = cupy.ElementwiseKernel(
        "float64 start, raw float64 noise, int64 steps, float64 drift, float64 spread",
        "float64 peak",
        """double spot = start; peak = start;
        for (long long step = 0; step < steps; ++step)
            peak = max(peak, spot *= exp(drift + spread * noise[step * _ind.size() + i]))""",
    )
    every, last = by_iterate(whole, "all"), by_iterate(lookback, "last", peak="high")
    for name, ours, peer, theirs, target in [
        ("every step", every, "a loop of CuPy's operations", whole_by_steps, 1),
        (
            "every step",
            every,
            "cumprod",
            lambda: cupy.exp(DRIFT + SPREAD * noise).cumprod(axis=0),
            1,
        ),
        ("the peak", last, "a loop of cupy.fuse", lookback_by_steps, 1),
        (
            "the peak",
            last,
            "CUDA C++",
            lambda: by_hand(spots, noise.ravel(), steps, DRIFT, SPREAD),
            None,
        ),
    ]:
        assert float(abs(ours() / theirs() - 1).max()) < 1e-12
        ours_ms, theirs_ms = gpu_ms(ours), gpu_ms(theirs)
        detail = f"{theirs_ms:.2f} against {ours_ms:.2f} ms"
        report.figure(f"{name}: {peer}", theirs_ms / ours_ms, detail, at_least=target)


def waveform():
    """A circuit of 50 layers of 1,000 gates, in µs a step"""
    tasks, keys, feed = shapes.circuit(1000, 50)
    plan, steps = gl.Graph(tasks).compile(keys, inputs=feed, engine="persistent"), 2000
    waves = {(0, n): gl.xp.arange(steps) // (n + 1) % 2 == 0 for n in range(8)}
    rest = {key: source for key, source in feed.items() if key not in waves}
    free = gpu_ms(lambda: plan.iterate(steps, feed=feed))
    driven = gpu_ms(lambda: plan.iterate(steps, feed=rest, streams=waves))
    report.figure(
        "driven by 8 streams", 1e3 * driven / steps, f"with none {1e3 * free / steps:.1f}"
    )


def compile_twenty(engine):
    """Runs in a new process. Prints the seconds of the imports, and of the rest by two clocks."""
    tasks = {"x": 0.5, ("t", -1): 0.25}
    for n, body in enumerate(ONE_LINERS):
        tasks["t", n] = (eval(f"lambda a, b: {body}"), ("t", n - 1), "x")
    graph = gl.Graph(tasks)
    imports = seconds(lambda: __import__("gpulab.graphs.functions.plan"))
    if engine != "cpu":
        imports += seconds(lambda: gl.xp.empty(1))  # CuPy, and the GPU's context
    busy = time.process_time()
    elapsed = seconds(lambda: graph.compile(("t", 19), engine=engine).run())
    print(json.dumps([imports, elapsed, time.process_time() - busy]))


def compiling():
    """Twenty one-line functions in a new process: seconds from `compile` to the first answer"""
    for engine in ["cpu"] + ["persistent"] * (not devices.why_cpu()):
        with tempfile.TemporaryDirectory() as folder:
            code = f"import simulations; simulations.compile_twenty({engine!r})"
            for name, limit in (("an empty cache", 3), ("from the cache", 0.5)):
                imports, elapsed, busy = json.loads(
                    subprocess.check_output(
                        [sys.executable, "-c", code],
                        cwd=Path(__file__).parent,
                        env=os.environ | {"GPULAB_CACHE_DIR": folder},
                    )
                )
                detail = f"{busy:.2f} s of CPU time, after {imports:.2f} s of imports"
                report.figure(f"{engine}: {name}", elapsed, detail, at_most=limit)


def on_cores(count, job):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(allowed)[:count])
    try:
        return seconds(job)
    finally:
        os.sched_setaffinity(0, allowed)


def cores():
    """The cpu engine: the time on one core over that on two, each the best of 15 in turns"""

    def wide(width, depth, turns):
        tasks, keys = shapes.busy(width, depth, turns)
        return gl.Graph(tasks).compile(keys, inputs=["x"], engine="cpu")

    (probe := wide(1, 1, 10**7)).run()
    turns_in_1_ms = int(1e4 / min(seconds(probe.run) for _ in range(5)))
    chain = gl.Graph({"spot": 1.0, "z": 0.0, "next": (moved, "spot", "z")})
    chain = chain.compile("next", inputs=["spot", "z"], engine="cpu")
    options = {"feed": {"spot": "next"}, "streams": {"z": np.linspace(-1, 1, 250)}, "keep": "last"}
    for name, job, target in [
        ("16 × 4 tasks of 1 ms", wide(16, 4, turns_in_1_ms).run, 1.6),
        ("16 × 400 tasks of 10 µs", wide(16, 400, turns_in_1_ms // 100).run, None),
        ("16 × 1,000 tasks of 2 µs", wide(16, 1000, turns_in_1_ms // 500).run, None),
        ("16 × 4,000 tasks of 0.1 µs", wide(16, 4000, turns_in_1_ms // 10_000).run, None),
        ("20,000 paths", lambda: chain.iterate(250, {"spot": np.ones(20_000)}, **options), None),
    ]:
        job()
        one, two = np.min([[on_cores(n, job) for n in (1, 2)] for _ in range(15)], axis=0)
        detail = f"{1e3 * one:.1f} against {1e3 * two:.1f} ms"
        report.figure(name, one / two, detail, at_least=target)


@gl.kernel
def softmax(x, out):
    row = ct.load(x, (ct.bid(0), 0), (1, 1024))
    powers = ct.exp(row - ct.max(row, axis=1, keepdims=True))
    ct.store(out, (ct.bid(0), 0), powers / ct.sum(powers, axis=1, keepdims=True))


def launches():
    """Eight independent softmaxes on the CPU backend: launched in turn, over a plan's best run"""
    for rows in (64, 512, 4096):
        calls = [softmax[rows].bind(*np.ones((2, rows, 1024), "f4")) for _ in range(8)]
        launch = lambda calls=calls: [call() for call in calls]
        with gl.Graph.record() as graph:
            launch()
        plan = graph.compile()
        theirs, ours = np.min([[seconds(launch), seconds(plan.run)] for _ in range(12)], axis=0)
        plan.run(trace=True)
        detail = f"{1e3 * theirs:.1f} against {1e3 * ours:.1f} ms; threads: {plan.trace.capacity}"
        report.figure(f"{rows} rows", theirs / ours, detail)


if __name__ == "__main__":
    report.main(
        paths, waveform, compiling, cores, launches,
        needs_gpu=not {"compiling", "cores", "launches"}.issuperset(sys.argv[1:] or ["all"]),
    )  # fmt: skip
