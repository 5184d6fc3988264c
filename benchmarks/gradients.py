"""Derived backward passes beside PyTorch's. Each time includes its allocations and all its launches.

Needs a GPU and PyTorch.
"""

import statistics
import timeit

import cuda.tile as ct
import report
import torch
from kernels import beside, error, normal
from torch.nn import functional

import gpulab as gl
from gpulab.examples import attention, gemm, layer_norm, softmax


@gl.kernel
def rms_norm(x, w, out, N: ct.Constant[int]):
    index = (ct.bid(0), 0)
    row = layer_norm.load_row(x, index, (1, N))
    scale = ct.rsqrt(ct.sum(row * row) / x.shape[1] + 1e-6)
    ct.store(out, index, row * scale * layer_norm.load_row(w, (0,), (N,)), allow_tma=False)


def backward_of(function, inputs, seed):
    """A job that runs autograd's backward alone."""
    leaves = [each.detach().requires_grad_() for each in inputs]
    out = function(*leaves)
    return lambda: torch.autograd.grad(out, leaves, seed, retain_graph=True)


def compiled(function):
    torch.compiler.reset()
    torch._functorch.config.donated_buffer = False  # the backward runs more than once
    return torch.compile(function, mode="max-autotune-no-cudagraphs", dynamic=False)


def compare(name, back, seed, peers, target, tolerance):
    ours = lambda: back({"out": seed})
    for peer in peers.values():
        for found, expected in zip(ours().values(), peer(), strict=True):
            assert error(found, expected.double()) < tolerance
    return beside(name, ours, peers, target)


def rows():
    """Float32 on 32768 x 4096: the derived backward's speed over the best peer's"""
    x, out, seed = (normal(32768, 4096, dtype=torch.float32) for _ in range(3))
    w = normal(4096, dtype=torch.float32)
    cases = {
        "RMSNorm": (
            rms_norm[len(x)].bind(x, w, out, N=4096),
            lambda x, w: functional.rms_norm(x, (4096,), w, 1e-6),
        ),
        "softmax": (softmax.bind(x, out), lambda x: x.softmax(1)),
    }
    for name, (call, function) in cases.items():
        back = gl.grad(call)
        inputs = [call.args[each] for each in back.wrt]
        forms = {"PyTorch": function, "torch.compile": compiled(function)}
        peers = {peer: backward_of(form, inputs, seed) for peer, form in forms.items()}
        compare(name, back, seed, peers, 0.9, 1e-4)


def narrow():
    """The softmax in bf16, as derived and with tuned hints"""
    x, out, seed = (normal(32768, 4096) for _ in range(3))
    back = gl.grad(softmax.bind(x, out))
    peers = {"torch.compile": backward_of(compiled(lambda x: x.softmax(1)), [x], seed)}
    [derived] = back.calls({"out": seed})
    hints = gl.tune(derived, {"num_worker_warps": [None, 8], "occupancy": [None, 4]}).config
    for name, each in {"as derived": back, str(hints): back.replace(**hints)}.items():
        compare(name, each, seed, peers, None, 2e-2)


def matmul():
    """The bf16 GEMM at 4096: the derived backward's speed over that of two cuBLAS calls"""
    a, b, out, seed = (normal(4096, 4096) for _ in range(4))
    peers = {"cuBLAS": lambda: (seed @ b.T, a.T @ seed)}
    compare("GEMM", gl.grad(gemm.bind(a, b, out)), seed, peers, 0.7, 1e-2)


def hosting():
    """RMSNorm of 64 x 4096 as an operator, in eager mode: the host's time, in µs"""
    x, w = (normal(*shape, dtype=torch.float32).requires_grad_() for shape in ((64, 4096), (4096,)))
    op = gl.torch_op(rms_norm[64], outputs=lambda args: {"out": torch.empty_like(args["x"])})
    forms = lambda: op(x, w, N=4096), lambda: functional.rms_norm(x, (4096,), w, 1e-6)
    seed = torch.ones_like(x)
    both = [lambda form=form: torch.autograd.grad(form(), (x, w), seed) for form in forms]
    for name, jobs in {"forward": forms, "forward and backward": both}.items():
        ours, theirs = (statistics.median(timeit.repeat(j, number=100)) * 1e4 for j in jobs)
        report.figure(name, ours, f"PyTorch's own {theirs:.0f}")


def peak_mib(job):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    job()
    return (torch.cuda.max_memory_allocated() - before) / 2**20


def causal():
    """Causal bf16 attention, 64 heads x 4096 x 128: the derived backward's speed and memory"""
    q, k, v, out, seed = (normal(64, 4096, 128) for _ in range(5))
    fused = lambda *qkv: functional.scaled_dot_product_attention(
        *(each[None] for each in qkv), is_causal=True
    )[0]
    peer = backward_of(fused, (q, k, v), seed)
    # With the forward's tiles of 128, it needs more shared memory than an H100 has.
    back = gl.grad(attention.bind(q, k, v, out).replace(TQ=64, TK=64), ["q", "k", "v"])
    compare("speed", back, seed, {"PyTorch": peer}, None, 2e-2)
    detail = f"saved values {back.saved_bytes / 2**20:.0f}; PyTorch {peak_mib(peer):.0f}"
    report.figure("MiB at the peak", peak_mib(lambda: back({"out": seed})), detail)


if __name__ == "__main__":
    report.main(rows, narrow, matmul, hosting, causal)
