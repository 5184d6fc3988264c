"""Derived backward passes beside PyTorch's. Each time includes its allocations and all its launches.

Needs a GPU and PyTorch.
"""

import statistics
import time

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


def handwritten(x, w):
    """A `torch.library.custom_op` whose backward launches the derived kernels as plain ones."""
    call = rms_norm[len(x)].bind(x, w, torch.empty_like(x), N=4096)
    fill, derived = (each.kernel for each in gl.grad(call).calls({"out": torch.empty_like(x)}))
    blocks = 12 * torch.cuda.get_device_properties(0).multi_processor_count

    @torch.library.custom_op("benchmarks::rms", mutates_args=())
    def forward(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
        rms_norm[len(x)](x, w, out := torch.empty_like(x), N=4096)
        return out

    @torch.library.custom_op("benchmarks::rms_backward", mutates_args=())
    def backward(
        x: torch.Tensor, w: torch.Tensor, seed: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        dx, dw = torch.empty_like(x), torch.empty_like(w)
        fill[1](dw, 0.0)
        derived[min(len(x), blocks)](x, w, seed, dx, dw, len(x))
        return dx, dw

    forward.register_autograd(
        lambda ctx, seed: backward(*ctx.saved_tensors, seed),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return forward


def host_us(job, inputs):
    """For each input. The GPU keeps up, so this is the host's time."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for each in inputs:
        job(*each)
    return (time.perf_counter() - start) / len(inputs) * 1e6


def hosting():
    """RMSNorm of a few rows of 4096 as an operator, in eager mode: the host's time, in µs"""
    table, seeds = (normal(1024, 4096, dtype=torch.float32) for _ in range(2))
    w = normal(4096, dtype=torch.float32).requires_grad_()
    op = gl.torch_op(
        rms_norm[lambda args: args["x"].shape[0]],
        outputs=lambda args: {"out": torch.empty_like(args["x"])},
    )
    written = handwritten(table, w)
    forms = [
        lambda x: op(x, w, N=4096),
        lambda x: written(x, w),
        lambda x: functional.rms_norm(x, (4096,), w, 1e-6),
    ]
    batch = lambda lengths: [(table[:n].detach().requires_grad_(), seeds[:n]) for n in lengths]
    alone = [lambda x, seed, f=f: f(x) for f in forms]
    both = [lambda x, seed, f=f: torch.autograd.grad(f(x), (x, w), seed) for f in forms]
    for step in batch([1024, 1023, 64, 63]):  # compiles, and fills the allocator's pool
        *ours, expected = (job(*step) for job in both)
        assert all(error(a[i], expected[i].double()) < 1e-4 for a in ours for i in (0, 1))
    fixed, new = [batch([64] * 100)] * 7, [batch(range(65 + i, 765, 7)) for i in range(7)]
    cases = {
        "forward": (alone, fixed),
        "forward and backward": (both, fixed),
        "the same, at a new length each time": (both, new),
    }
    for name, (jobs, batches) in cases.items():
        turns = [[host_us(job, each) for job in jobs] for each in batches]
        ours, by_hand, theirs = map(statistics.median, zip(*turns, strict=True))
        detail = f"custom_op {by_hand:.0f} ({ours / by_hand:.2f}x); PyTorch's own {theirs:.0f}"
        report.figure(name, ours, detail)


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
    # With the forward's tiles of 128, each thread spills over 3 KB.
    back = gl.grad(attention.bind(q, k, v, out).replace(TQ=64, TK=64), ["q", "k", "v"])
    compare("speed", back, seed, {"PyTorch": peer}, None, 2e-2)
    detail = f"saved values {back.saved_bytes / 2**20:.0f}; PyTorch {peak_mib(peer):.0f}"
    report.figure("MiB at the peak", peak_mib(lambda: back({"out": seed})), detail)


if __name__ == "__main__":
    report.main(rows, narrow, matmul, hosting, causal)
