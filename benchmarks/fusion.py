"""Small recorded kernels, fused, beside `torch.compile` and a kernel that was written by hand.

Needs a GPU and PyTorch.
"""

import time

import cuda.tile as ct
import report
import torch
from kernels import error, normal
from torch.nn import functional

import gpulab as gl
from gpulab.examples import gemm, twist

TILE = 32, 128


@gl.kernel
def add(a, b, out):
    index = ct.bid(0), ct.bid(1)
    ct.store(out, index, ct.load(a, index, TILE) + ct.load(b, index, TILE))


@gl.kernel
def rms_norm(x, weight, out, eps: float, N: ct.Constant[int]):
    row = ct.load(x, (ct.bid(0), 0), (1, N), padding_mode=gemm.ZERO)
    scale = ct.rsqrt(ct.sum(row * row) / x.shape[1] + eps)
    ct.store(out, (ct.bid(0), 0), row * scale * ct.load(weight, (0,), (N,)))


@gl.kernel
def silu(x, out):
    index = ct.bid(0), ct.bid(1)
    tile = ct.load(x, index, TILE)
    ct.store(out, index, tile / (1 + ct.exp(-tile)))


@gl.kernel
def cast(x, out):
    index = ct.bid(0), ct.bid(1)
    ct.store(out, index, ct.load(x, index, TILE).astype(out.dtype))


@gl.kernel
def gelu(x, out):
    index = ct.bid(0), ct.bid(1)
    ct.store(out, index, twist.gelu(ct.load(x, index, TILE)).astype(out.dtype))


def tiles(args):
    return tuple(map(ct.cdiv, args["out"].shape, TILE))


def plans(graph, scratch):
    """Unfused, and fused. It reports what the fusion did."""
    apart, start = graph.compile(), time.perf_counter()
    plan = graph.compile(fuse=True, scratch=scratch)
    report.figure("seconds to fuse", time.perf_counter() - start)
    said = [*(merger.timed for merger in plan.dag.mergers.values()), *plan.dag.refusals]
    hints = [f"{call.kernel.__name__} {call.kernel.hints}" for call in plan.calls]
    report.figure("launches left of 3", len(plan.calls), "; ".join(hints + said))
    return apart, plan


def rows():
    """Add, RMSNorm and SiLU over 16384 x 4096 float32"""
    x, residual, t, u, out = (normal(16384, 4096, dtype=torch.float32) for _ in range(5))
    weight = normal(4096, dtype=torch.float32)
    with gl.Graph.record() as graph:
        add[tiles](x, residual, t)
        rms_norm[len(x)](t, weight, u, 1e-5, 4096)
        silu[tiles](u, out)
    apart, plan = plans(graph, [t, u])

    def chain(x, residual, weight):
        return functional.silu(functional.rms_norm(x + residual, (4096,), weight, 1e-5))

    compiled = torch.compile(chain, mode="max-autotune-no-cudagraphs", dynamic=False)
    plan.run()
    assert error(out, compiled(x, residual, weight).double()) < 1e-5
    ours, unfused, theirs = report.in_turns(
        plan.run, apart.run, lambda: compiled(x, residual, weight)
    )
    times = f"{ours:.1f} us; unfused {unfused:.1f}, torch.compile {theirs:.1f}"
    report.figure("speed over torch.compile's", theirs / ours, times, at_least=0.9)


def product():
    """A cast from fp8, a bf16 GEMM and a GELU at 4096"""
    a, b = normal(4096, 4096, dtype=torch.float8_e4m3fn), normal(4096, 4096) / 64
    t, out, by_hand = (normal(4096, 4096) for _ in range(3))
    u = normal(4096, 4096, dtype=torch.float32)
    with gl.Graph.record() as graph:
        cast[tiles](a, t)
        call = gemm.gemm[gemm.tile_count].bind(t, b, u, TM=128, TN=256, TK=64, GROUP=8, STAY=False)
        call.replace(num_worker_warps=8)()
        gelu[tiles](u, out)
    apart, plan = plans(graph, [t, u])
    written = twist.bind(a, b, by_hand)
    plan.run()
    written()
    assert error(out, by_hand.double()) < 1e-3
    ours, unfused, theirs = report.in_turns(plan.run, apart.run, written)
    times = f"{ours:.1f} us; unfused {unfused:.1f}, the twist {theirs:.1f}"
    report.figure("time over the twist's", ours / theirs, times, at_most=1.1)


if __name__ == "__main__":
    report.main(rows, product)
