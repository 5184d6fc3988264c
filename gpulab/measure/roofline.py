"""The best rates that a device offers. Each backend's module in this package finds its own."""

from collections.abc import Callable
from dataclasses import dataclass

from gpulab.backends.cuda.architectures import Architecture
from gpulab.tileir import Kind, Program
from gpulab.tileir.counts import flops
from gpulab.tileir.ir import BITS


@dataclass(frozen=True)
class Roof:
    """A device's best rates. `beyond` explains to the user how a kernel can seem to exceed them."""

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
    """The FLOPs that one SM can do in one clock."""
    if element == "f64":
        return (product and arch.fp64_tensor_flops) or arch.fp64_flops
    if element == "f32":
        return arch.fp32_flops
    if not product:
        return 2 * arch.fp32_flops  # 16-bit values go in pairs
    return arch.tensor_flops * 16 // (32 if element == "tf32" else BITS[element])
