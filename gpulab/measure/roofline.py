"""The best rates that a device offers: nominal for a GPU, measured with NumPy for the CPU."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from gpulab.measure import clocks
from gpulab.runtime import devices
from gpulab.runtime.architectures import ARCHITECTURES
from gpulab.tileir import Program
from gpulab.tileir.counts import MATRIX_PRODUCTS, flops
from gpulab.tileir.ir import BITS


@dataclass(frozen=True)
class Roof:
    gb_per_s: float
    tflops: float
    label: str


def unit_of(program: Program) -> str:
    """The element type that does the kernel's heaviest work."""
    products = [op for op in program.body.walk() if op.name in MATRIX_PRODUCTS]
    if products:
        return max(products, key=flops).operand("x").type.element
    wide = any(flops(op) and op.inputs[-1].type.element == "f64" for op in program.body.walk())
    return "f64" if wide else "f32"


def roof(device: int | None, unit: str) -> Roof:
    if device is None:
        return _host_roof()
    gpu = devices.gpu(device)
    arch = ARCHITECTURES[gpu.arch]
    tensor_flops = arch.tensor_flops * 16 // (32 if unit == "tf32" else BITS[unit])
    rate = {"f32": arch.fp32_flops, "f64": arch.fp64_flops}.get(unit, tensor_flops)
    label = f"{gpu.name}, nominal {unit}"
    return Roof(gpu.bytes_per_s / 1e9, rate * gpu.sms * gpu.clock_hz / 1e12, label)


@cache
def _host_roof() -> Roof:
    source, target, side = np.ones(2**22, "f4"), np.ones(2**22, "f4"), 512
    square = np.ones((side, side), "f4")
    copy_us = min(clocks.sample(None, lambda: np.copyto(target, source), None, 0.01))
    product_us = min(clocks.sample(None, lambda: square @ square, None, 0.01))
    label = "this CPU: NumPy's copy and matmul"
    return Roof(2 * source.nbytes / copy_us / 1e3, 2 * side**3 / product_us / 1e6, label)
