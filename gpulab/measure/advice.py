"""What holds a kernel back. A cause is read off the figures; its cure takes a compile."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from gpulab.backends.cuda.architectures import architecture
from gpulab.backends.cuda.native_call import NativeCall
from gpulab.backends.cuda.tiles import binary_of
from gpulab.measure import tensor_cores
from gpulab.measure.cures import Cures
from gpulab.measure.occupancy import WARP, accumulator_registers, curves, occupancy
from gpulab.results import listed
from gpulab.tileir import Kind

if TYPE_CHECKING:
    from gpulab.measure.resources import Resources

_FEW_REGISTERS = 48


@dataclass(frozen=True)
class Concern:
    """One thing that may slow a kernel down.

    `more` gives the text that takes time to find, such as a cure. Either text may be empty.
    """

    cause: str
    more: Callable[[], str] = str


def concerns(cures: Cures, found: "Resources", card: str, sms: int) -> Iterator[Concern]:
    call, arch = cures.call, architecture(found.arch)
    if found.spill_bytes:
        cause = f"{_spills(found)}, because its part of the tiles doesn't fit in {found.registers} registers."
        if (needed := accumulator_registers(call, arch)) >= arch.registers:
            cause += (
                f" The accumulator alone takes {needed:,} registers and an SM has "
                f"{arch.registers:,}, so no count of warps can hold it in one block."
            )
        yield Concern(cause, partial(cures.for_spills, found))
    products = call.program().body.find(Kind.MATMUL)
    served = tensor_cores.lines_served(binary_of(call, arch.name))
    missed = {op.location: op for op in products if op.location not in served}
    for op in missed.values():
        yield Concern(tensor_cores.cause(op), partial(tensor_cores.cure, op, arch.name))
    blocks = math.prod(call.grid) * (call.kernel.hints_for(arch.name).get("num_ctas") or 1)
    yield from _idle(blocks, card, sms, "tiles")
    if found.occupancy < 1:
        # Room for more blocks is of no use to a grid that has none waiting, and adds to spills.
        wanted = blocks > sms * found.blocks_per_sm and not found.spill_bytes
        note = "Tensor cores often run well at low occupancy." * bool(products and not missed)
        cause = f"{_occupancy(found)} {note}".strip()
        yield Concern(cause, partial(cures.for_occupancy, found) if wanted else str)
    if found.registers > _FEW_REGISTERS and not found.spill_bytes:
        yield Concern("", partial(_reserved, found))


def native_concerns(call: NativeCall, found: "Resources", card: str, sms: int) -> Iterator[Concern]:
    if found.spill_bytes:
        yield Concern(f"{_spills(found)}, beyond its {found.registers} registers.")
    if idle := -found.threads % WARP:
        yield Concern(
            f"Blocks of {found.threads} threads leave {idle} lanes of a warp idle. Use a multiple of 32."
        )
    yield from _idle(math.prod(call.grid), card, sms, "blocks")
    if found.occupancy < 1:
        # The launch chooses the threads, so another count needs no compile.
        needs = found.registers, found.shared_bytes
        shares = {n: occupancy(architecture(found.arch), n, *needs) for n in (128, 256, 512, 1024)}
        best = max(shares, key=shares.__getitem__)
        cure = f" If the kernel allows blocks of {best} threads, they give {shares[best]:.0%}."
        yield Concern(_occupancy(found) + cure * (shares[best] > found.occupancy))


def _idle(blocks: int, card: str, sms: int, pieces: str) -> Iterator[Concern]:
    if 0 < blocks < sms:
        yield Concern(
            f"The grid has {blocks} block{'s' * (blocks > 1)} and the {card} has {sms} SMs, so "
            f"{sms - blocks} of them stay idle. Use smaller {pieces} or a larger problem."
        )


def _spills(found: "Resources") -> str:
    return f"Each thread spills {found.spill_bytes:,} B to local memory"


def _reserved(found: "Resources") -> str:
    """Says so if the code uses far fewer registers than the compiler has reserved for it."""
    if "setmaxnreg" not in found.listings.ptx_text:  # only warps that trade registers reserve any
        return ""
    used = found.listings.registers_named
    if used > 0.75 * found.registers:
        return ""
    return (
        f"The code uses about {used} of its {found.registers} registers. "
        "The compiler has only reserved the rest."
    )


def _occupancy(found: "Resources") -> str:
    arch, blocks = architecture(found.arch), found.blocks_per_sm
    phrases = {
        "threads": f"{found.threads} threads for each block",
        "blocks": f"the SM's limit of {arch.blocks} blocks",
        "registers": f"{found.registers} registers for each thread",
        "shared": f"{found.shared_bytes:,} B of shared memory for each block",
        "tensor memory": f"{found.tensor_columns} of the {arch.tensor_columns} columns of tensor memory",
    }
    cause = (
        f"Occupancy is {found.occupancy:.0%} ({blocks} block{'s' * (blocks != 1)} for each SM), "
        f"limited by {listed([phrases[name] for name in found.limiters])}."
    )
    if not set(found.limiters) <= {"registers", "shared"}:
        return cause
    goals = []
    for name in found.limiters:
        # Set the other resource to 0, or its own limit would hide the gain from this one.
        registers = found.registers if name == "registers" else 0
        shared = found.shared_bytes if name == "shared" else 0
        steps = curves(arch, found.threads, registers, shared)[name]
        fits = max((amount for amount, share in steps if share > found.occupancy), default=0)
        if not fits:
            return cause
        goals.append(f"{fits} registers" if name == "registers" else f"{fits:,} B")
    return f"{cause} With {listed(goals)}, one more block would fit."
