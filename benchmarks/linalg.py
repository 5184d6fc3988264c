"""Cholesky beside the faster of PyTorch and CuPy, and beside a copy. Needs a GPU and PyTorch."""

import cupy as cp
import report
import torch
from cupyx.lapack import posv

from gpulab import linalg


def matrices(count, n, dtype="float32"):
    x = cp.random.default_rng(0).standard_normal((count, n, n), dtype)
    a = x @ x.swapaxes(1, 2) / n + cp.eye(n, dtype=dtype)
    return a if count > 1 else a[0]


def compare(name, a, ours, with_torch, with_cupy, target):
    assert float(abs(ours() - cp.from_dlpack(with_torch())).max()) < 1e-4
    room = cp.empty_like(a)
    copy_bytes = lambda: room.data.copy_from_device_async(a.data, a.nbytes)
    mine, *peers, copy = report.in_turns(ours, with_torch, with_cupy, copy_bytes, turns=1)
    detail = f"{mine:.1f} us; PyTorch {peers[0]:.0f}, CuPy {peers[1]:.0f}, copy {copy:.1f}"
    report.figure(name, min(peers) / mine, detail, at_least=target)
    return copy / mine


def factoring(count, n, dtype, target, check=False):
    t = torch.from_dlpack(a := matrices(count, n, dtype))
    over_copy = compare(
        f"{count:,} of n = {n}, {dtype}{', checked' * check}",
        a,
        lambda: linalg.cholesky(a, check=check),
        lambda: torch.linalg.cholesky_ex(t, check_errors=check).L,
        lambda: cp.linalg.cholesky(a),
        target,
    )
    if n == 32 and not check:
        report.figure("    its speed over a copy's", over_copy, at_least=0.8)


def batches():
    """Factoring a batch: the faster peer's time over ours"""
    for count, n, target in ((2**16, 8, 5), (2**16, 16, 5), (2**16, 32, 5), (2**14, 64, 2)):
        factoring(count, n, "float32", target)
        factoring(count, n, "float32", target, check=True)
        factoring(count, n, "float64", target)
    factoring(2**8, 256, "float32", None)


def solving():
    """Factoring and solving for one right-hand side: the faster peer's time over ours"""

    def measure(count, n, target):
        a, b = matrices(count, n), cp.random.rand(count, n, 1, dtype="float32")
        ta, tb = torch.from_dlpack(a), torch.from_dlpack(b)
        compare(
            f"{count:,} of n = {n}, float32",
            a,
            lambda: linalg.cholesky_solve(linalg.cholesky(a, check=False), b),
            lambda: torch.cholesky_solve(tb, torch.linalg.cholesky_ex(ta).L),
            lambda: posv(a, b),
            target,
        )

    for n in (8, 16, 32):
        measure(2**16, n, 3)
    measure(2**14, 64, None)


def single():
    """Factoring one matrix: the faster peer's time over ours"""
    factoring(1, 1024, "float32", None)
    factoring(1, 4096, "float32", 0.5)
    factoring(1, 4096, "float64", 0.5)
    factoring(1, 16384, "float32", None)


if __name__ == "__main__":
    report.main(batches, solving, single)
