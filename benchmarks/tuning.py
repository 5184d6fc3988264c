"""gl.tune beside cuTile's own search, each with empty caches. Needs a GPU."""

import collections
import itertools
import os
import tempfile
import time

import report

import gpulab as gl

SPACE = {
    "TM": [64, 128],
    "TN": [128, 256],
    "TK": [32, 64, 128],
    "num_worker_warps": [None, 8],
    "occupancy": [None, 2],
}
HINTS = ("num_worker_warps", "occupancy")


def timed(job):
    start = time.perf_counter()
    return job(), time.perf_counter() - start


def search():
    """48 configurations of a bf16 GEMM at 4096"""
    import cuda.tile as ct

    from gpulab.examples import gemm

    a, b, out = (
        gl.asarray(gl.xp.random.randn(4096, 4096, dtype="f4"), "bfloat16") for _ in range(3)
    )
    call = gemm.gemm[gemm.grid].bind(a, b, out, TM=128, TN=128, TK=64, GROUP=8)
    ours, our_seconds = timed(lambda: gl.tune(call, SPACE))
    _, repeat_seconds = timed(lambda: gl.tune(call, SPACE))
    statuses = collections.Counter(trial.status for trial in ours.trials)
    report.figure("seconds for gl.tune", our_seconds, str(dict(statuses)))
    report.figure("seconds for a repeat", repeat_seconds, at_most=1)
    configs = [dict(zip(SPACE, row, strict=True)) for row in itertools.product(*SPACE.values())]
    theirs, their_seconds = timed(
        lambda: ct.tune.exhaustive_search(
            configs,
            gl.xp.cuda.get_current_stream(),
            lambda c: call.replace(**c).grid,
            ct.kernel(gemm.gemm.function),
            lambda c: tuple(call.replace(**c).args.values()),
            lambda c: {name: c[name] for name in HINTS},
            quiet=True,
        )
    )
    our_us, their_us = report.in_turns(ours.best, call.replace(**theirs.best.config), turns=5)
    detail = (
        f"{our_seconds:.1f} s against {their_seconds:.1f}, on {len(os.sched_getaffinity(0))} cores"
    )
    report.figure(
        "times faster than exhaustive_search", their_seconds / our_seconds, detail, at_least=4
    )
    report.figure(
        "our winner's time over theirs",
        our_us / their_us,
        f"{ours.config} and {theirs.best.config}",
        at_most=1.02,
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(GPULAB_CACHE_DIR=f"{folder}/ours", CUDA_TILE_CACHE_DIR=f"{folder}/theirs")
        report.main(search)
