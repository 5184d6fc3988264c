"""Prints each figure beside its target, and gives the exit status."""

import platform
import subprocess
import sys
from contextlib import suppress
from importlib import metadata

import gpulab as gl
from gpulab.backends.cuda import gpus
from gpulab.runtime import devices

_LIBRARIES = {
    "cuda-tile", "nvidia-cuda-tileiras", "nvidia-cuda-nvrtc", "cupy-cuda13x", "numpy", "numba",
    "torch", "triton", "scipy", "dask", "zarr", "tensorstore", "nvidia-nvcomp-cu13", "wgpu",
}  # fmt: skip
_missed = []


def versions():
    """What a figure should be quoted with."""
    found = [f"Python {platform.python_version()}"]
    if not devices.why_cpu():
        query = "nvidia-smi --id=0 --query-gpu=driver_version --format=csv,noheader"
        found.append(f"driver {subprocess.getoutput(query)}")
    for name in sorted(_LIBRARIES):
        with suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def heading(text):
    device = "CPU " + platform.machine() if devices.why_cpu() else gpus.gpu(0).name
    print(f"\n{text} ({device})")


def figure(name, value, detail="", *, at_least=None, at_most=None):
    target = ""
    if at_least is not None or at_most is not None:
        met = value >= at_least if at_most is None else value <= at_most
        bound = f">= {at_least}" if at_most is None else f"<= {at_most}"
        target = f"{bound} {'met' if met else 'MISSED'}"
        _missed.extend([] if met else [name])
    print(f"  {name:46} {value:9.3f}  {target:15} {detail}", flush=True)


def main(*sections, needs_gpu=True):
    """Runs the sections that the command line names, or else all."""
    names = [section.__name__ for section in sections]
    if unknown := [word for word in sys.argv[1:] if word not in names]:
        sys.exit(f"There is no section {unknown[0]}. Choose among {', '.join(names)}.")
    if needs_gpu and devices.why_cpu():
        sys.exit(f"This benchmark needs a GPU: {devices.why_cpu()}.")
    print(versions())
    for section in sections:
        if section.__name__ in sys.argv[1:] or not sys.argv[1:]:
            heading(section.__doc__)
            section()
    sys.exit(f"Missed: {', '.join(_missed)}" if _missed else 0)


def in_turns(*jobs, turns=3):
    """The median time of each job, in µs. They take turns, so that they share any drift."""
    times = [[gl.bench(job).median_us for job in jobs] for _ in range(turns)]
    return [sorted(column)[turns // 2] for column in zip(*times, strict=True)]
