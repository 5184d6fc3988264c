"""What holds a kernel back, and the cure."""

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import yaml

from gpulab.errors import Location
from gpulab.measure.occupancy import WARP, curves
from gpulab.runtime import cutile
from gpulab.runtime.architectures import architecture
from gpulab.runtime.native_call import NativeCall
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Op
from gpulab.tileir.counts import MATRIX_PRODUCTS

if TYPE_CHECKING:
    from gpulab.measure.resources import Resources


def advise(call: TileCall, found: "Resources", remarks: str, card: str, sms: int) -> Iterator[str]:
    hints = {
        name: cutile.for_target(value, found.arch) for name, value in call.kernel.hints.items()
    }
    products = [op for op in call.program().body.walk() if op.name in MATRIX_PRODUCTS]
    if found.spill_bytes:
        yield _spills(found, hints)
    served = _lines_with_tensor_cores(remarks)
    missed = {op.location: op for op in products if op.location not in served}
    yield from map(_no_tensor_cores, missed.values())
    yield from _idle(math.prod(call.grid) * (hints.get("num_ctas") or 1), card, sms, "tiles")
    if found.occupancy < 1:
        note = " Tensor cores often run well at low occupancy, so time both."
        hint = f"Try the hint occupancy={found.blocks_per_sm + 1} or smaller tiles."
        hint += note if products and not missed else ""
        cures = {
            "blocks": "Use larger tiles, so that blocks have more threads.",
            "threads": "Try another num_worker_warps.",
        }
        yield f"{_occupancy(found)} {cures.get(found.limiter, hint)}"


def advise_native(call: NativeCall, found: "Resources", card: str, sms: int) -> Iterator[str]:
    if found.spill_bytes:
        yield (
            f"Each thread spills {found.spill_bytes:,} B to local memory, beyond its "
            f"{found.registers} registers. Loosen __launch_bounds__, or keep fewer values alive."
        )
    if idle := -found.threads % WARP:
        yield f"Blocks of {found.threads} threads leave {idle} lanes of a warp idle. Use a multiple of 32."
    yield from _idle(math.prod(call.grid), card, sms, "blocks")
    if found.occupancy < 1:
        cures = {
            "blocks": "Use more threads in each block.",
            "threads": "Try blocks of 128 or 256 threads.",
            "registers": f"Try __launch_bounds__({found.threads}, {found.blocks_per_sm + 1}).",
            "shared": "Use less of it, or more threads in each block.",
        }
        yield f"{_occupancy(found)} {cures[found.limiter]}"


def _idle(blocks: int, card: str, sms: int, pieces: str) -> Iterator[str]:
    if 0 < blocks < sms:
        yield (
            f"The grid has {blocks} block{'s' * (blocks > 1)} and the {card} has {sms} SMs, so "
            f"{sms - blocks} of them stay idle. Use smaller {pieces} or a larger problem."
        )


def _spills(found: "Resources", hints: dict) -> str:
    warps = hints.get("num_worker_warps") or 4
    cure = "Use smaller tiles"
    if (hints.get("occupancy") or 1) > 1:
        cure = (
            f"Lower occupancy={hints['occupancy']}, which caps the registers, or use smaller tiles"
        )
    elif warps < 16:
        cure = f"Share the tiles among more threads with num_worker_warps={2 * warps}, or use smaller tiles"
    return (
        f"Each thread spills {found.spill_bytes:,} B to local memory, because its part of the tiles "
        f"doesn't fit in its {found.registers} registers. {cure}."
    )


def _lines_with_tensor_cores(remarks: str) -> set[Location]:
    passed = (
        part.partition("\n")[2] for part in remarks.split("--- ") if part.startswith("!Passed")
    )
    entries = (yaml.safe_load(part) for part in passed if "RemarkTensorCore" in part)
    places = (entry["DebugLoc"] for entry in entries if "DebugLoc" in entry)
    return {Location(str(place["File"]), place["Line"]) for place in places}


def _no_tensor_cores(op: Op) -> str:
    x, y = op.operand("x").type, op.operand("y").type
    cause = f"Its tiles are {x.shape} and {y.shape}: make each side 16 or more, and 64 if you can"
    if x.element == "f32":
        cause = (
            "They don't take float32: cast both inputs with .astype(ct.tfloat32), or use bfloat16"
        )
    elif min(x.shape[-2:] + y.shape[-2:]) >= 16:
        cause = f"This architecture has none for {x.element}: use bfloat16 or float16 inputs"
    return f"The matmul on line {op.location and op.location.line} got no tensor cores. {cause}."


def _occupancy(found: "Resources") -> str:
    blocks = found.blocks_per_sm
    state = f"occupancy to {found.occupancy:.0%} ({blocks} block{'s' * (blocks != 1)} for each SM)"
    if found.limiter == "blocks":
        return f"The SM's limit on blocks holds {state}."
    if found.limiter == "threads":
        return f"Blocks of {found.threads} threads limit {state}."
    arch = architecture(found.arch)
    curve = curves(arch, found.threads, found.registers, found.shared_bytes)[found.limiter]
    fits = max((amount for amount, share in curve if share > found.occupancy), default=None)
    cause, unit = f"{found.registers} registers for each thread limit", ""
    if found.limiter == "shared":
        cause, unit = f"{found.shared_bytes:,} B of shared memory for each block limit", " B"
    goal = f" With {fits:,}{unit}, one more block would fit." if fits else ""
    return f"{cause} {state}.{goal}"
