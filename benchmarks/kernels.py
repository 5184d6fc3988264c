"""gpulab.examples beside cuBLAS, PyTorch and a plain copy. Needs a GPU and PyTorch."""

import report
import torch
from torch.nn import functional

import gpulab as gl
from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, stencil, twist

GEMM_SPACE = [
    {
        "TM": m,
        "TN": n,
        "GROUP": group,
        "num_worker_warps": warps,
        "num_ctas": cluster,
        "occupancy": blocks,
    }
    for m, n, warps, cluster, blocks in (
        (256, 256, 8, 2, None),
        (128, 256, 8, 1, None),
        (256, 128, 8, 1, None),
        (128, 128, None, 1, 2),
        (128, 128, None, 2, None),
        (64, 128, None, 1, None),
        (128, 64, None, 1, None),
    )
    for group in (4, 8, 16)
]


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda").to(dtype)


def error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


def matmul():
    """Tuned bf16 GEMM: its speed over cuBLAS's"""

    def measure(m, n, k):
        a, b, out = normal(m, k), normal(k, n), normal(m, n)
        tuning = gl.tune(gemm.bind(a, b, out), GEMM_SPACE, expect={"out": a.float() @ b.float()})
        ours, theirs = report.in_turns(tuning.best, lambda: torch.matmul(a, b, out=out))
        rates = " against ".join(f"{2e-6 * m * n * k / us:.0f}" for us in (ours, theirs))
        target = 0.93 if m == n == k == 4096 else None
        report.figure(
            f"{m} x {n} x {k}", theirs / ours, f"{rates} TFLOP/s; {tuning.config}", at_least=target
        )

    for shape in ((4096,) * 3, (1024,) * 3, (8192,) * 3, (4000, 3000, 5000)):
        measure(*shape)


def fused():
    """The twist at 4096: its speed over PyTorch's cast, matmul and GELU"""
    a, b, out = (
        normal(4096, 4096, dtype=torch.float8_e4m3fn),
        normal(4096, 4096) / 64,
        normal(4096, 4096),
    )

    def unfused():
        return functional.gelu(a.to(torch.bfloat16) @ b, approximate="tanh")

    call = twist.bind(a, b, out)
    call()
    ours, theirs = report.in_turns(call, unfused)
    exact = functional.gelu(a.double() @ b.double(), approximate="tanh")
    report.figure("speed", theirs / ours, f"{ours:.1f} us against {theirs:.1f}", at_least=1.2)
    report.figure(
        "error against float64, x 1000",
        1e3 * error(out, exact),
        f"PyTorch {1e3 * error(unfused(), exact):.3f}",
    )


def rows():
    """Float32 kernels on 32768 x 4096: their bandwidth over a copy's"""
    x, out = (normal(32768, 4096, dtype=torch.float32) for _ in range(2))
    weight, bias = normal(2, 4096, dtype=torch.float32)

    def measure(name, call, rival, target):
        call()
        assert error(call.args["out"], rival().double()) < 1e-5
        ours, copy, theirs = report.in_turns(call, lambda: out.copy_(x), rival)
        detail = f"{ours:.1f} us; copy {copy:.1f} ({2e-3 * x.nbytes / copy:.0f} GB/s), PyTorch {theirs:.1f}"
        report.figure(name, copy / ours, detail, at_least=target)

    def diffused():
        return 0.2 * (x[1:-1, 1:-1] + x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:])

    measure("softmax", softmax.bind(x, out), lambda: x.softmax(1), 0.95)
    measure(
        "layer norm",
        layer_norm.bind(x, weight, bias, out),
        lambda: functional.layer_norm(x, (4096,), weight, bias),
        0.95,
    )
    measure("stencil", stencil.bind(x, out[:-2, :-2]), diffused, None)


def others():
    """Speed over PyTorch's"""
    q, k, v, out = (normal(4, 16, 4096, 128) for _ in range(4))
    call = attention.bind(*(each.flatten(0, 1) for each in (q, k, v, out)))
    call()

    def sdpa():
        return functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    assert error(out, sdpa().double()) < 1e-2
    ours, theirs = report.in_turns(call, sdpa)
    report.figure(
        "causal attention, 4 x 16 x 4096 x 128",
        theirs / ours,
        f"{ours:.0f} us against SDPA's {theirs:.0f}",
    )
    x = torch.randint(256, (2**26,), device="cuda", dtype=torch.int32)
    counts = torch.zeros((1024, 256), device="cuda", dtype=torch.int32)
    call = histogram.bind(x, counts)
    ours, total, theirs = report.in_turns(call, lambda: counts.sum(0), lambda: torch.bincount(x))
    report.figure(
        "histogram, 2^26 values in 256 bins",
        theirs / (ours + total),
        f"{ours + total:.0f} us against {theirs:.0f}",
    )


if __name__ == "__main__":
    report.main(matmul, fused, rows, others)
