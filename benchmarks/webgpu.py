"""Plain cuTile kernels on WebGPU, beside CUDA on the same card.

Needs an NVIDIA GPU with its Vulkan driver, wgpu and PyTorch. It takes under a minute.
"""

import os
import time
from functools import partial

import cuda.tile as ct
import numpy as np
import report
import torch

import gpulab as gl
from gpulab.backends.cpu.backend import seconds
from gpulab.backends.webgpu import yardsticks
from gpulab.backends.webgpu.launching import submission_for
from gpulab.examples import attention, gemm, layer_norm, softmax, stencil

os.environ["__GL_SHADER_DISK_CACHE"] = "0"  # or the driver might remember an earlier run
GEMM_SPACE = [
    {"TM": m, "TN": n, "TK": k}
    for m, n in ((128, 128), (128, 64), (64, 128), (64, 64))
    for k in (8, 16, 32)
]


@gl.kernel
def add(a, b, out, T: ct.Constant[int]):
    i = (ct.bid(0),)
    ct.store(out, i, ct.load(a, i, (T,)) + ct.load(b, i, (T,)))


@gl.kernel
def transpose(x, out, T: ct.Constant[int]):
    i, j = ct.bid(1), ct.bid(0)
    ct.store(out, (j, i), ct.load(x, (i, j), (T, T)).transpose())


def normal(*shape, dtype="float32"):
    return gl.asarray(torch.randn(shape, device="cuda"), dtype, device="webgpu")


def beside_a_copy(name, call, moved, target=None):
    """The copy moves as many bytes."""
    assert not call.device.adapter.software
    source = torch.empty(moved // 2, dtype=torch.uint8, device="cuda")
    copy = torch.empty_like(source)
    ours, theirs = report.in_turns(call, lambda: copy.copy_(source))
    detail = f"{ours:.1f} us, {moved / ours / 1e3:,.0f} GB/s; copy {theirs:.1f}"
    report.figure(name, theirs / ours, detail, at_least=target)


def bandwidth():
    """Bytes moved in a second, over a CUDA copy's"""
    n, rows = 2**26, (16384, 4096)
    a, b, out = normal(n), normal(n), normal(n)
    (call := add[n // 1024].bind(a, b, out, 1024))()
    np.testing.assert_array_equal(gl.to_numpy(out), gl.to_numpy(a) + gl.to_numpy(b))
    beside_a_copy("add, float32", call, 12 * n, 0.8)
    halves = [normal(n, dtype="bfloat16") for _ in range(3)]
    beside_a_copy("add, bfloat16", add[n // 2048].bind(*halves, 2048), 6 * n)
    x, out = a.reshape(rows), out.reshape(rows)
    (call := softmax.bind(x, out))()
    right = torch.softmax(torch.from_numpy(gl.to_numpy(x[-64:])), 1)
    np.testing.assert_allclose(gl.to_numpy(out[-64:]), right, 1e-5)
    beside_a_copy("softmax, 16384 x 4096", call, 8 * n, 0.8)
    beside_a_copy("layer norm", layer_norm.bind(x, normal(4096), normal(4096), out), 8 * n)
    beside_a_copy("transpose", transpose[64, 256].bind(x, out.reshape(rows[::-1]), 64), 8 * n)
    beside_a_copy("stencil", stencil.bind(x, out[2:, 2:]), 8 * n)


def gemm_call(n, dtype="float32"):
    a, b, out = (normal(n, n, dtype=dtype) for _ in range(3))
    return gemm.gemm[gemm.tile_count].bind(a, b, out, TM=128, TN=128, TK=16, GROUP=8, STAY=False)


def matmul():
    """float32 GEMM at 4096: its speed over cuBLAS's, which uses no tensor cores either"""
    torch.backends.cuda.matmul.allow_tf32 = False
    call = gemm_call(n := 4096)
    a, b = (torch.from_numpy(gl.to_numpy(call.args[name])).cuda() for name in "ab")
    tuning = gl.tune(call, GEMM_SPACE, expect={"out": (a @ b).cpu().numpy()})
    plain, tuned, theirs = report.in_turns(call, tuning.best, lambda: a @ b)
    rate = lambda us: f"{2e-6 * n**3 / us:.1f} TFLOP/s"
    report.figure("128 x 128 x 16", theirs / plain, f"{rate(plain)}; cuBLAS {rate(theirs)}")
    report.figure("tuned", theirs / tuned, f"{rate(tuned)}; {tuning.config}", at_least=0.35)


def pausing():
    """gl.bench after the card has idled, over its time in a row"""
    # A CUDA context would hold the clock up, so this section comes first and makes none.
    data = np.random.default_rng(0).standard_normal((2048, 2048), "f4")
    a, b, out = (gl.asarray(data, device="webgpu") for _ in range(3))
    call = gemm.gemm[gemm.tile_count].bind(a, b, out, TM=64, TN=64, TK=16, GROUP=8, STAY=False)
    steady = np.median([gl.bench(call).median_us for _ in range(3)])
    for pause in (1.7, 3.5):
        time.sleep(pause)
        cold_us, start = 1e6 * (seconds(call) + seconds(call.device.wait)), time.perf_counter()
        ours = gl.bench(call).median_us
        detail = (
            f"{ours:.1f} us against {steady:.1f}, found in {time.perf_counter() - start:.2f} s; "
            f"a launch before that took the host {cold_us:.0f} us"
        )
        report.figure(f"GEMM at 2048, after {pause} s", ours / steady, detail, at_most=1.05)


def compiling():
    """Seconds for a kernel's first launch"""
    add[1](*(normal(32) for _ in range(3)), 32)  # the process's first
    x, heads = normal(64, 2048), [normal(2, 512, 64, dtype="float16") for _ in range(4)]
    calls = {
        "add": add[1].bind(x[0], x[1], x[2], 2048),
        "softmax": softmax.bind(x, normal(64, 2048)),
        "GEMM, 128 x 128 x 16": gemm_call(256).replace(GROUP=4),
        "attention, 64 x 64": attention.bind(*heads).replace(TQ=64, TK=64),
    }
    for name, call in calls.items():
        lower = partial(submission_for, call, call.device.capabilities)
        front, ours, *rest = map(seconds, (call.program, lower, call, call.device.wait))
        detail = f"cuTile {front:.2f}, lowering {ours:.2f}, wgpu and the driver {sum(rest):.2f}"
        report.figure(name, front + ours + sum(rest), detail, at_most=1)


@gl.kernel
def scale(x, out, by):
    ct.store(out, 0, ct.load(x, 0, 256) * by)


def launching():
    """Microseconds of host time for a launch"""
    x, out, count = normal(256), normal(256), 500
    arrays, long = [normal(256) for _ in range(count)], normal(256 * count)
    bare = yardsticks.idling(x.device.connection)
    launches = {
        "wgpu alone": lambda i: bare(),
        "the same arguments": lambda i: scale[1](x, out, 2.0),
        "a new number": lambda i: scale[1](x, out, i / 2),
        "a new array": lambda i: scale[1](arrays[i], out, 2.0),
        "a new slice": lambda i: scale[1](long[256 * i :], out, 2.0),
    }
    for name, launch in launches.items():
        launch(0)
        x.device.wait()
        report.figure(name, 1e6 * np.median([seconds(partial(launch, i)) for i in range(count)]))


if __name__ == "__main__":
    report.main(pausing, compiling, launching, bandwidth, matmul)
