"""From the bytes in a Zarr store to values on a device, and back."""

from typing import Any

from gpulab.runtime.backend import Device


def coder_for(device: Device) -> Any:
    """The module that decodes and encodes on this device: `on_cpu` or `on_cuda`."""
    return device.backend.part_of(__name__)
