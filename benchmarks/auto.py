"""From a first draft to the hardware's limit with gl.tune(call, "auto"), and gl.autotune. Needs a GPU."""

import collections
import itertools
import os
import tempfile
import time

import cuda.tile as ct
import drafts
import numpy as np
import report

import gpulab as gl
from gpulab.measure.auto.searching import GuidedSearch
from gpulab.measure.auto.sizes import tile_sizes
from gpulab.measure.judging import Judging
from gpulab.runtime.backend import nothing
from gpulab.runtime.tile_call import TileCall

GEMMS = {(4096, 4096, 4096): 0.85, (1024, 1024, 1024): 0.9, (16, 4096, 4096): 0.9}
STREAMS = {
    "softmax": drafts.softmax_call,
    "layer norm": drafts.layer_norm_call,
    "transpose": drafts.transpose_call,
    "stencil, by gather": drafts.stencil_call,
    "stencil, by slices": drafts.sliced_stencil_call,
}
searched = {}  # by name: the call, its winner, and the folder of its cache


def from_nothing(name, call):
    """With a new kernel object and an empty cache. Returns the winner."""
    call = TileCall(gl.kernel(call.kernel.function), call.given_grid, call.values)
    os.environ["GPULAB_CACHE_DIR"] = folder = tempfile.mkdtemp(dir=CACHE)
    start = time.perf_counter()
    tuning = gl.tune(call, "auto")
    seconds = time.perf_counter() - start
    statuses = dict(collections.Counter(trial.status for trial in tuning.trials))
    report.figure(f"{name}: seconds", seconds, f"{statuses} {tuning.config}", at_most=30)
    searched[name] = call, tuning.best, folder
    return tuning.best


def beside(name, call, peer, target):
    ours, theirs = report.in_turns(from_nothing(name, call), peer, turns=9)
    draft = gl.bench(call).median_us
    detail = f"{ours:.1f} µs against {theirs:.1f}; the draft {draft:.1f}"
    report.figure(f"{name}: speed", theirs / ours, detail, at_least=target)


def gemms():
    """A plain bf16 GEMM from 32-wide tiles, beside cuBLAS"""
    import torch

    for (m, n, k), target in GEMMS.items():
        a, b, out = (
            torch.randn(shape, device="cuda", dtype=torch.bfloat16)
            for shape in [(m, k), (k, n), (m, n)]
        )
        call = drafts.gemm_call(m, n, k).replace(a=a, b=b, out=out)
        beside(f"{m} × {n} × {k}", call, lambda: torch.matmul(a, b, out=out), target)  # noqa: B023


def streams():
    """First drafts over 16384 × 4096 float32, beside a copy"""
    x, y = (drafts.normal(drafts.ROWS, drafts.COLUMNS) for _ in range(2))
    for name, make in STREAMS.items():
        beside(name, make(), lambda: gl.xp.copyto(y, x), 0.9)


def unseen():
    """Kernels to which the estimate's costs weren't fitted"""
    from gpulab.examples import attention

    q, k, v, out = (drafts.normal(32, 2048, 64, dtype="bfloat16") for _ in range(4))
    tuned = attention.bind(q, k, v, out)
    draft = TileCall(gl.kernel(tuned.kernel.function), tuned.given_grid, tuned.values)
    beside("attention, beside the example's settings", draft.replace(TQ=32, TK=32), tuned, None)
    call = drafts.gemm_call(2048, 512, 8192)
    from_nothing("2048 × 512 × 8192", call)


def ranking():
    """What the search with no GPU chooses, as a share of the timed search's speed"""
    for name, (call, best, folder) in searched.items():
        os.environ["GPULAB_CACHE_DIR"] = folder
        search = GuidedSearch(sizes := tile_sizes(call), Judging({}, (None, None), None, False))
        search.timed = False  # it goes by the estimate alone; the GPU only checks the answers
        trials = sorted((t for t in search.run(0)[0] if t.estimate), key=lambda t: t.estimate)
        calls = [sizes.call.replace(**trial.config) for trial in trials]
        times = [np.median(call.device.sample(each, nothing, 0.004)) for each in calls]
        agreement = np.corrcoef(np.argsort(np.argsort(times)), range(len(times)))[0, 1]
        theirs, ours = report.in_turns(best, calls[0], turns=1)
        detail = f"rank correlation {agreement:.2f} over {len(times)} trials; {trials[0].config}"
        report.figure(name, theirs / ours, detail)


@gl.kernel
def add(a, b, out, T: ct.Constant[int]):
    i = (ct.bid(0),)
    ct.store(out, i, ct.load(a, i, (T,)) + ct.load(b, i, (T,)))


def launching():
    """The host time of an autotuned launch, over a plain kernel's"""
    fast, memory = gl.autotune(add, {"T": [1024]}), gl.xp.zeros((3, 2**16), "f4")
    cover = lambda args: ct.cdiv(args["out"].shape[0], args["T"])
    new_lengths = itertools.count(2**15 + 16, 16)

    def views(lengths):
        return [[row[16 * i :][:n] for row in memory] for i, n in enumerate(lengths)]

    def microseconds(kernel, follows, rows):
        gl.xp.cuda.Device().synchronize()
        start = time.perf_counter()
        for a, b, out in rows:
            kernel[cover if follows else -(-a.size // 256)](a, b, out, T=256)
        return (time.perf_counter() - start) / len(rows) * 1e6

    same, varied = views([50_000] * 400), views(range(40_000, 46_400, 16))
    cases = {
        "new addresses, a grid of numbers": (False, lambda: same, 1.3),
        "new addresses, a function for the grid": (True, lambda: same, 1.3),
        "400 lengths in turn": (True, lambda: varied, 1.3),
        "a length never seen before": (
            True,
            lambda: views(itertools.islice(new_lengths, 30)),
            None,
        ),
    }
    for name, (follows, rows, target) in cases.items():
        times = [[microseconds(k, follows, rows()) for k in (fast, add)] for _ in range(7)]
        ours, plain = np.median(times, 0)
        report.figure(name, ours / plain, f"{ours:.1f} µs against {plain:.1f}", at_most=target)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as CACHE:
        os.environ.update(GPULAB_CACHE_DIR=CACHE, CUPY_CACHE_DIR=f"{CACHE}/cupy")
        report.main(gemms, streams, unseen, launching, ranking)
