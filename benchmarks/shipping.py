"""Exported kernels, in a process that can't import gpulab. Needs a GPU and PyTorch."""

import importlib
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import report

import gpulab as gl

APART = """
import importlib, sys, torch
sys.modules["gpulab"] = None  # so that importing it fails
for name in sys.argv[1:]:
    args = torch.load(f"{name}.before")
    importlib.import_module(name).launch(torch.cuda.current_stream(), *args)
    torch.cuda.synchronize()
    torch.save(args, f"{name}.after")
"""


def calls():
    import torch

    from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, stencil, twist

    def normal(*shape, dtype=torch.bfloat16):
        return torch.randn(shape, device="cuda").to(dtype)

    m, n, k, f32 = 1560, 912, 432, torch.float32
    values = torch.randint(256, (m * n,), device="cuda", dtype=torch.int32)
    return {
        "gemm": gemm.bind(normal(m, k), normal(k, n), normal(m, n)),
        "twist": twist.bind(normal(m, k, dtype=torch.float8_e4m3fn), normal(k, n), normal(m, n)),
        "attention": attention.bind(*(normal(3, m, 128) for _ in range(4))),
        "softmax": softmax.bind(normal(512, 1000), normal(512, 1000)),
        "layer_norm": layer_norm.bind(
            normal(512, 1000), normal(1000), normal(1000), normal(512, 1000)
        ),
        "stencil": stencil.bind(normal(m + 2, n + 2, dtype=f32), normal(m, n, dtype=f32)),
        "histogram": histogram.bind(
            values, torch.zeros((4, 256), device="cuda", dtype=torch.int32)
        ),
    }


def given(call):
    pairs = zip(call.args.values(), call.kernel.annotations, strict=True)
    return [value for value, annotation in pairs if not annotation.constant]


def bits():
    """The examples, launched by gpulab and by their exports"""
    import torch

    launched = calls()
    with tempfile.TemporaryDirectory() as folder:
        for name, call in launched.items():
            Path(folder, f"{name}.py").write_text(gl.export(call), encoding="utf-8")
            torch.save(given(call), f"{folder}/{name}.before")
        subprocess.run([sys.executable, "-c", APART, *launched], cwd=folder, check=True)
        for name, call in launched.items():
            call()
            pairs = zip(given(call), torch.load(f"{folder}/{name}.after"), strict=True)
            arrays = [
                [x.view(torch.uint8) for x in pair] for pair in pairs if torch.is_tensor(pair[0])
            ]
            differing = sum(int((ours != theirs).sum()) for ours, theirs in arrays)
            detail = f"of {sum(ours.numel() for ours, _ in arrays):,}"
            report.figure(f"bytes that differ, {name}", differing, detail, at_most=0)


def host_time():
    """An exported launch of the twist, with its tests of the arguments"""
    import cuda.tile as ct
    import torch

    call, stream = calls()["twist"], torch.cuda.current_stream()
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "exported_twist.py").write_text(gl.export(call), encoding="utf-8")
        sys.path.insert(0, folder)
        module, args = importlib.import_module("exported_twist"), given(call)
        grid, values = module.prepare(*args)
        jobs = {
            "launch": lambda: module.launch(stream, *args),
            "ct.launch alone": lambda: ct.launch(stream, grid, module.twist, values),
        }
        times = {name: [] for name in jobs}
        for _ in range(11):
            for name, job in jobs.items():
                torch.cuda.synchronize()
                start = time.perf_counter()
                for _ in range(400):
                    job()
                times[name].append((time.perf_counter() - start) / 400 * 1e6)
    for name, each in times.items():
        report.figure(f"µs for {name}", statistics.median(each))


if __name__ == "__main__":
    report.main(bits, host_time)
