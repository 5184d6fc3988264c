"""gpulab.examples, each beside the best of PyTorch, `torch.compile`, cuDNN and CUB.

Needs a GPU, PyTorch and nvcc. Most of its two minutes go to `torch.compile`'s own searches.
"""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import report
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

import gpulab as gl
from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, stencil, twist

GEMM_SPACE = [
    {"TM": m, "TN": n, "GROUP": group, "STAY": stay, "num_worker_warps": warps, "num_ctas": cluster}
    for m, n, stay, warps, cluster in (
        (256, 256, True, 8, 2),
        (128, 256, True, 8, 1),
        (128, 128, True, None, 2),
        (64, 128, False, None, 1),
        (128, 64, False, None, 1),
    )
    for group in (4, 8, 16)
]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


def eager_and_compiled(function, *inputs):
    """Without CUDA graphs, which would copy the inputs."""
    torch.compiler.reset()
    compiled = torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)
    assert error(compiled(*inputs), function(*inputs).double()) < 1e-2
    return {"PyTorch": lambda: function(*inputs), "torch.compile": lambda: compiled(*inputs)}


def beside(name, job, peers, target, detail=""):
    """Reports the best peer's time over ours, and returns ours."""
    ours, *theirs = report.in_turns(job, *peers.values())
    times = ", ".join(f"{peer} {us:.1f}" for peer, us in zip(peers, theirs, strict=True))
    report.figure(name, min(theirs) / ours, f"{ours:.1f} us; {times}{detail}", at_least=target)
    return ours


def matmul():
    """Tuned bf16 GEMM: its speed over the best peer's"""
    for m, n, k in ((4096,) * 3, (1024,) * 3, (8192,) * 3, (4000, 3000, 5000)):
        a, b, out = normal(m, k), normal(k, n), normal(m, n)
        tuning = gl.tune(gemm.bind(a, b, out), GEMM_SPACE, expect={"out": a.float() @ b.float()})
        peers = eager_and_compiled(lambda a, b: a @ b, a, b)
        us = beside(f"{m} x {n} x {k}", tuning.best, peers, 0.95, f"; {tuning.config}")
        report.figure("    TFLOP/s", 2e-6 * m * n * k / us)


def fused():
    """The twist at 4096: its speed over the best peer's"""
    a, b = normal(4096, 4096, dtype=torch.float8_e4m3fn), normal(4096, 4096) / 64
    call = twist.bind(a, b, out := normal(4096, 4096))
    call()
    unfused = lambda a, b: functional.gelu(a.to(torch.bfloat16) @ b, approximate="tanh")
    beside("speed", call, eager_and_compiled(unfused, a, b), 1.1)
    exact = functional.gelu(a.double() @ b.double(), approximate="tanh")
    theirs = f"PyTorch {1e3 * error(unfused(a, b), exact):.3f}"
    report.figure("error against float64, x 1000", 1e3 * error(out, exact), theirs)


def rows():
    """Float32 kernels on 32768 x 4096: their speed over the best peer's, and over a copy's"""
    x, out = (normal(32768, 4096, dtype=torch.float32) for _ in range(2))
    weight, bias = normal(2, 4096, dtype=torch.float32)
    [copy] = report.in_turns(lambda: out.copy_(x))

    def measure(name, call, function, over_peer=None, over_copy=None):
        call()
        assert error(call.args["out"], function(x).double()) < 1e-5
        ours = beside(name, call, eager_and_compiled(function, x), over_peer)
        report.figure("    over a copy", copy / ours, f"{copy:.1f} us", at_least=over_copy)

    def normalized(x):
        return functional.layer_norm(x, (4096,), weight, bias)

    def diffused(x):
        return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])

    measure("softmax", softmax.bind(x, out), lambda x: x.softmax(1), over_copy=0.95)
    measure("layer norm", layer_norm.bind(x, weight, bias, out), normalized, over_copy=0.95)
    measure("stencil", stencil.bind(x, out[:-2, :-2]), diffused, over_peer=1)


def attend():
    """Causal attention, 4 x 16 x 4096 x 128: its speed over the best peer's"""
    q, k, v, out = (normal(4, 16, 4096, 128) for _ in range(4))
    call = attention.bind(*(each.flatten(0, 1) for each in (q, k, v, out)))
    call()

    def sdpa(q, k, v):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    def with_cudnn():
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return sdpa(q, k, v)

    assert error(out, with_cudnn().double()) < 1e-2
    beside("speed", call, eager_and_compiled(sdpa, q, k, v) | {"cuDNN": with_cudnn}, 0.95)


def count():
    """A histogram of 2^26 values in 256 bins: its speed over the best peer's"""
    x = torch.randint(256, (2**26,), device="cuda", dtype=torch.int32)
    counts, right = torch.zeros((1, 256), device="cuda", dtype=torch.int32), torch.bincount(x)
    call, values = histogram.bind(x, counts), gl.xp.from_dlpack(x)

    def ours():
        counts.zero_()
        call()
        return counts[0]

    cub = cub_histogram(values)
    assert ours().tolist() == cub().tolist() == right.tolist()
    beside("speed", ours, {"CUB": cub, "torch.histc": lambda: torch.histc(x, 256, 0, 256)}, 0.6)


def cub_histogram(values):
    """DeviceHistogram::HistogramEven, which is compiled here by nvcc."""
    with tempfile.TemporaryDirectory() as folder:
        library, source = Path(folder, "cub.so"), Path(__file__).with_name("cub_histogram.cu")
        flags = "-O3", "-arch=native", "-shared", "-Xcompiler=-fPIC"
        subprocess.run(["nvcc", *flags, "-o", library, source], check=True)
        run = ctypes.CDLL(str(library)).count
    run.argtypes = [ctypes.c_size_t] * 5
    counts, room = gl.xp.empty(256, "i4"), gl.xp.empty(2**24, "u1")

    def job():
        assert not run(room.data.ptr, room.size, values.data.ptr, values.size, counts.data.ptr)
        return counts

    return job


if __name__ == "__main__":
    report.main(matmul, fused, rows, attend, count)
