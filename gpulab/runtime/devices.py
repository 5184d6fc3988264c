"""Decides where work goes."""

import os
from collections.abc import Sequence

from gpulab.errors import DeviceError, LaunchError
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device, backend_named, device_named

_BACKENDS = {"cpu": "cpu", "gpu": "cuda", "webgpu": "webgpu"}


def host() -> Device:
    return device_named("cpu", 0)


def why_no_gpu() -> str | None:
    return backend_named("cuda").why_unusable()


def why_cpu() -> str | None:
    """Why work with no arrays goes to the CPU, or None if it goes to the GPU."""
    choice = os.environ.get("GPULAB_DEVICE", "").strip().lower()
    if choice not in ("", "cpu", "gpu"):
        raise DeviceError(f"GPULAB_DEVICE is {choice!r}. Set it to cpu or gpu, or unset it.")
    if choice == "cpu":
        return "GPULAB_DEVICE is cpu"
    if choice == "gpu" and why_no_gpu():
        raise DeviceError(f"GPULAB_DEVICE is gpu, but {why_no_gpu()}.")
    return why_no_gpu()


def default_device() -> Device:
    """The device of `gl.xp`, where work with no arrays goes."""
    return host() if why_cpu() else backend_named("cuda").device()


def device_called(name: str | None) -> Device:
    """The device that a user names with `device=`. None means that of `gl.xp`."""
    if name is None:
        return default_device()
    if not isinstance(name, str) or name not in _BACKENDS:
        raise LaunchError(
            f'`device` is {name!r}. Give "cpu", "gpu" (NVIDIA\'s, through CUDA), "webgpu", or None '
            "for that of gl.xp."
        )
    if name == "gpu" and why_no_gpu():
        raise DeviceError(
            f'`device` is "gpu", but {why_no_gpu()}. For any other GPU, give "webgpu".'
        )
    return backend_named(_BACKENDS[name]).device()


def common_device(arrays: Sequence[Array]) -> Device:
    places = {array.device: array.name for array in reversed(arrays)}
    if len(places) > 1:
        where = (f"`{name}` is on {device.place}" for device, name in places.items())
        number = next((a.name for a in arrays if not a.shape and not a.device.queues), None)
        cure = f" If `{number}` is a number, pass {number}.item()." if number else ""
        if not all(device.has_xp for device in places):
            cure = f' Its device="webgpu" moves one to WebGPU.{cure}'
        raise LaunchError(
            f"{' but '.join(where)}. Put the arrays on one device, with gl.asarray.{cure}"
        )
    return next(iter(places)) if places else default_device()
