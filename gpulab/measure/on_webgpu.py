"""An adapter's roof. WebGPU tells no nominal rates, so they are measured."""

from functools import cache

from gpulab.backends.webgpu import yardsticks
from gpulab.backends.webgpu.backend import WebGpuDevice
from gpulab.measure.roofline import Roof
from gpulab.runtime.backend import Job, nothing

_BUDGET_S = 0.02


def roof(device: WebGpuDevice, unit: tuple[str, bool], gb_per_s: float, tflops: float) -> Roof:
    beyond = (
        "The roof is what two plain shaders reached, and not the hardware's limit. The count is of "
        "the kernel as written: the compiler may have dropped or shared work."
    )
    return Roof(*_rates(device), f"{device.name}: a measured copy and float32 arithmetic", beyond)


@cache
def _rates(device: WebGpuDevice) -> tuple[float, float]:
    """GB/s and TFLOP/s."""
    size, groups = (2**23, 16) if device.adapter.software else (device.cache_bytes, 2**13)
    size -= size % 2**20

    def best_us(job: Job) -> float:
        return min(device.sample(job, nothing, _BUDGET_S))

    copy_us = best_us(yardsticks.copying(device.connection, size))
    arithmetic_us = best_us(yardsticks.multiplying(device.connection, groups))
    return 2 * size / copy_us / 1e3, groups * yardsticks.GROUP_FLOPS / arithmetic_us / 1e6
