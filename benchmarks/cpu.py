"""The CPU backend beside NumPy, and the checker beside the CPU backend. Needs no GPU."""

import os
import time
import tracemalloc

import cuda.tile as ct
import numpy as np
import report
from overheads import add

import gpulab as gl
from gpulab.examples import gemm

ZERO = ct.PaddingMode.ZERO


@gl.kernel
def softmax(x, out, N: ct.Constant[int]):
    t = ct.load(x, (ct.bid(0), 0), (1, N), padding_mode=ct.PaddingMode.NEG_INF)
    e = ct.exp(t - ct.max(t, 1, keepdims=True))
    ct.store(out, (ct.bid(0), 0), e / ct.sum(e, 1, keepdims=True))


@gl.kernel
def matmul(a, b, out):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((64, 64), ct.float32)
    for k in range(ct.cdiv(a.shape[1], 32)):
        x, y = (
            ct.load(a, (i, k), (64, 32), padding_mode=ZERO),
            ct.load(b, (k, j), (32, 64), padding_mode=ZERO),
        )
        acc = ct.mma(x, y, acc)
    ct.store(out, (i, j), acc)


@gl.kernel
def gather(table, index, out):
    ct.store(out, (ct.bid(0),), ct.gather(table, ct.load(index, (ct.bid(0),), (1024,))))


def normal(*shape):
    return np.random.default_rng(len(shape)).standard_normal(shape, "f4")


def add_job(scale=1):
    a, b, out = (normal(scale * 2**22) for _ in range(3))
    return add[a.size // 1024].bind(a, b, out, 1024), lambda: np.add(a, b, out=out)


def softmax_job(scale=1, length=1024):
    x, out = normal(scale * 4096, length), normal(scale * 4096, length)

    def numpy():
        e = np.exp(x - x.max(1, keepdims=True))
        return np.divide(e, e.sum(1, keepdims=True), out=out)

    return softmax[len(x)].bind(x, out, 1024), numpy


def matmul_job(scale=1, n=1024, swizzled=False):
    a, b, out = normal(scale * n, n), normal(n, n), normal(scale * n, n)
    call = matmul[ct.cdiv(len(a), 64), ct.cdiv(n, 64)].bind(a, b, out)
    if swizzled:
        call = gemm.bind(a, b, out).replace(TM=64, TN=64, TK=32)
    return call, lambda: np.matmul(a, b, out=out)


def gather_job():
    table, index, out = (
        normal(2**20),
        np.random.default_rng(0).integers(2**20, size=2**22, dtype="i4"),
        normal(2**22),
    )
    return gather[index.size // 1024].bind(table, index, out), lambda: table.take(index, out=out)


JOBS = {
    "add, 2^22": (add_job, 4),
    "softmax, 4096 x 1024": (softmax_job, 1.5),
    "matmul, 1024": (matmul_job, 4),
    "matmul, 1024, swizzled": (lambda: matmul_job(swizzled=True), 6),
    "gather, 2^22": (gather_job, None),
    "softmax, 4096 x 1000": (lambda: softmax_job(length=1000), None),
    "matmul, 1000": (lambda: matmul_job(n=1000), None),
}


def best_ms(*jobs, turns=9):
    best = [float("inf")] * len(jobs)
    for _ in range(turns):
        for number, job in enumerate(jobs):
            start = time.perf_counter()
            job()
            best[number] = min(best[number], (time.perf_counter() - start) * 1e3)
    return best


def speed():
    """Time as a multiple of NumPy's"""
    for name, (make, target) in JOBS.items():
        call, numpy = make()
        call()
        np.testing.assert_allclose(call.args["out"].copy(), numpy(), rtol=1e-4, atol=1e-3)
        ours, theirs = best_ms(call, numpy)
        report.figure(name, ours / theirs, f"{ours:.1f} ms against {theirs:.1f}", at_most=target)


def checker():
    """gl.check's time as a multiple of a plain run's"""
    for name, (make, _) in JOBS.items():
        call, _ = make()
        assert (gl.check(call).ok, gl.check(call).coverage) == (True, 1)
        checked, plain = best_ms(lambda call=call: gl.check(call), call, turns=5)
        report.figure(name, checked / plain, f"{checked:.0f} ms against {plain:.1f}", at_most=20)


def peak_mb(job):
    tracemalloc.start()
    job()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 1e6


def growth():
    """Ten times the size"""
    for make in (add_job, softmax_job, matmul_job):
        name, (small, _), (large, _) = make.__name__[:-4], make(), make(10)
        before, after = best_ms(small, large, turns=4)
        report.figure(f"{name}: time grows by", after / before, f"{after:.0f} ms", at_most=13)
        report.figure(f"{name}: extra MB", peak_mb(large), at_most=512)
        report.figure(
            f"{name}: extra MB in gl.check",
            peak_mb(lambda large=large: gl.check(large)),
            at_most=512,
        )


if __name__ == "__main__":
    os.environ["GPULAB_DEVICE"] = "cpu"
    report.main(speed, checker, growth, needs_gpu=False)
