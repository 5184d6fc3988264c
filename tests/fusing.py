"""Small kernels to fuse, and what the tests of fusion share."""

import linecache

import cuda.tile as ct
import pytest
from support import ZERO

import gpulab as gl
from gpulab.derive.fusion import on_cpu, on_cuda
from gpulab.examples import twist


@pytest.fixture(autouse=True)
def every_fusion_is_kept(request, monkeypatch):
    """On a GPU, the times of small arrays would leave it to chance which merged kernels are tested."""
    if "timed" not in request.node.name:
        monkeypatch.setattr(on_cuda, "variants", on_cpu.variants)
        monkeypatch.setattr(on_cuda, "fastest", on_cpu.fastest)


def source(call):
    return "".join(linecache.getlines(call.code().origin.file))


def over(tile):
    """A grid that covers `out` with such tiles."""
    return lambda args: tuple(ct.cdiv(n, t) for n, t in zip(args["out"].shape, tile, strict=True))


@gl.kernel
def add(a, b, out):
    i = ct.bid(0), ct.bid(1)
    ct.store(out, i, ct.load(a, i, (8, 32)) + ct.load(b, i, (8, 32)))


@gl.kernel
def exp(x, out):
    i = ct.bid(0), ct.bid(1)
    ct.store(out, i, ct.exp(ct.load(x, i, (4, 16)).astype(ct.float32)).astype(out.dtype))


@gl.kernel
def cast(x, out):
    i = ct.bid(0), ct.bid(1)
    ct.store(out, i, ct.load(x, i, (16, 16)).astype(out.dtype))


@gl.kernel
def gelu(x, out):
    i = ct.bid(0), ct.bid(1)
    ct.store(out, i, twist.gelu(ct.load(x, i, (16, 16)).astype(ct.float32)).astype(out.dtype))


@gl.kernel
def silu(x, out):
    i = ct.bid(0) * 256 + ct.arange(256, dtype=ct.int32)
    v = ct.gather(x, i)
    ct.scatter(out, i, v / (1 + ct.exp(-v)))


@gl.kernel
def rms_norm(x, weight, out, eps: float):
    row = ct.load(x, (ct.bid(0), 0), (1, 64), padding_mode=ZERO)
    scale = ct.rsqrt(ct.sum(row * row, 1, keepdims=True) / x.shape[1] + eps)
    ct.store(out, (ct.bid(0), 0), row * scale * ct.load(weight, (0,), (64,), padding_mode=ZERO))


@gl.kernel
def softmax(x, out):
    row = ct.load(x, (ct.bid(0), 0), (1, 64), padding_mode=ct.PaddingMode.NEG_INF)
    e = ct.exp(row - ct.max(row))
    ct.store(out, (ct.bid(0), 0), e / ct.sum(e))


ADD, EXP = add[over((8, 32))], exp[over((4, 16))]
CAST, GELU = cast[over((16, 16))], gelu[over((16, 16))]
SILU = silu[over((256,))]
RMS_NORM, SOFTMAX = (kernel[over((1, 64))] for kernel in (rms_norm, softmax))
