"""The best rates that a device offers: nominal for a GPU, measured with NumPy for the CPU."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpulab.backends.cuda import devices
from gpulab.backends.cuda.architectures import ARCHITECTURES, Architecture
from gpulab.measure import clocks
from gpulab.tileir import Kind, Program
from gpulab.tileir.counts import flops
from gpulab.tileir.ir import BITS


@dataclass(frozen=True)
class Roof:
    """`beyond` says how a kernel can pass it."""

    gb_per_s: float
    tflops: float
    label: str
    beyond: str


# Takes the GB/s and the TFLOP/s that a kernel has reached.
FindRoof = Callable[[float, float], Roof]


def unit_of(program: Program) -> tuple[str, bool]:
    """The element type that does the kernel's heaviest work, and whether that is a product."""
    if products := program.body.find(Kind.MATMUL):
        return max(products, key=flops).operand("x").type.element, True
    types = {op.inputs[-1].type.element for op in program.body.walk() if flops(op)}
    if types and types <= {"f16", "bf16"}:
        return min(types), False
    return "f64" if "f64" in types else "f32", False


def peak_flops(arch: Architecture, element: str, product: bool) -> int:
    """For one SM and one clock."""
    if element == "f64":
        return (product and arch.fp64_tensor_flops) or arch.fp64_flops
    if element == "f32":
        return arch.fp32_flops
    if not product:
        return 2 * arch.fp32_flops  # 16-bit values go in pairs
    return arch.tensor_flops * 16 // (32 if element == "tf32" else BITS[element])


def roof(device: int | None, unit: tuple[str, bool], gb_per_s: float, tflops: float) -> Roof:
    if device is None:
        return _host_roof(gb_per_s, tflops)
    gpu = devices.gpu(device)
    rate = peak_flops(ARCHITECTURES[gpu.arch], *unit) * gpu.sms * gpu.clock_hz
    beyond = (
        "The count is of the kernel as written: the compiler may have dropped or shared work. "
        "A time of a few µs is also rough, and writes may end in the L2 cache."
    )
    return Roof(gpu.bytes_per_s / 1e9, rate / 1e12, f"{gpu.name}, nominal {unit[0]}", beyond)


_best_on_host = [0.0, 0.0]  # GB/s and TFLOP/s


def _host_roof(gb_per_s: float, tflops: float) -> Roof:
    """A busy machine gives too low a roof, so one that a kernel beats is measured again."""
    if gb_per_s >= _best_on_host[0] or tflops >= _best_on_host[1]:
        source, target, side = np.ones(2**22, "f4"), np.ones(2**22, "f4"), 512
        square = np.ones((side, side), "f4")
        copy_us = min(clocks.sample(None, lambda: np.copyto(target, source), None, 0.02))
        product_us = min(clocks.sample(None, lambda: square @ square, None, 0.02))
        rates = 2 * source.nbytes / copy_us / 1e3, 2 * side**3 / product_us / 1e6
        _best_on_host[:] = map(max, _best_on_host, rates)
    beyond = (
        "The roof was measured again. Small arrays stay in the CPU's caches, and the CPU backend "
        "does work that blocks have in common only once."
    )
    return Roof(_best_on_host[0], _best_on_host[1], "this CPU: NumPy's copy and matmul", beyond)
