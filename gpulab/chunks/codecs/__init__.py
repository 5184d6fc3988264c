"""From the bytes in a Zarr store to values on a device, and back."""

from typing import Any

from gpulab.runtime.backend import Device


def coder_for(device: Device) -> Any:
    """on_cpu.py or on_cuda.py."""
    return device.backend.part_of(__name__)
