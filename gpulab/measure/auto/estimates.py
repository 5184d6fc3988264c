"""A rough count of a launch's clocks, from its work and the compiler's figures.

It only ranks configurations of one kernel. Every function takes numbers, or arrays of them.
"""

from typing import Any, NamedTuple

import numpy as np

from gpulab.backends.cuda.architectures import Architecture
from gpulab.backends.cuda.cubin import figures
from gpulab.backends.cuda.toolchain import Binary
from gpulab.measure.auto.work import Work
from gpulab.measure.occupancy import MAX_REGISTERS, WARP, block_limits
from gpulab.measure.roofline import peak_flops
from gpulab.tileir import Kind

_MEMORY_BYTES = 13  # for each SM and clock
_COPYING_THREADS = 128  # that feed the workers of a kernel which uses TMA


class Costs(NamedTuple):
    """The model's constants, in clocks unless a comment says otherwise.

    The defaults were fitted to times on an H100.
    """

    start: float = 58  # of a block, on its SM
    latency: float = 2300  # from a block's start to its end, with no work
    turn: float = 260  # of a loop
    cached_byte: float = 0.02  # from L2 to an SM
    own_byte: float = 0.0038  # for a block that has an SM to itself
    stretch: float = 19  # bytes that are lost with each stretch of memory
    feeding: float = 8000  # the registers of an accumulator that gets half the tensor cores' rate
    scalar_flop: float = 0.061  # of a product with no tensor cores
    spilled: float = 170  # bytes for each thread, that double the time
    sharing: float = 1.1  # the factor for each further SM that a block takes
    overlap: float = 3.4  # the power in which the limits add up
    crowding: float = 0.44  # what a product loses if one turn's tiles fill the shared memory
    idling: float = 0.48  # what the memory loses while an SM's only block, with no loop, computes


class Needs(NamedTuple):
    """What compiled code asks of the GPU. `blocks` fit on an SM at once, each over `ctas` SMs."""

    blocks: Any
    ctas: Any
    spill_bytes: Any
    tensor_cores: bool
    tma: bool


def needs_of(binary: Binary, symbol: str, arch: Architecture, ctas: int) -> Needs:
    found = figures(binary.cubin, symbol, arch)
    taken = found.threads or WARP, found.registers, found.shared_bytes, found.tensor_columns
    blocks = max(min(block_limits(arch, *taken).values()), 1)
    passed = [part for part in binary.remarks.split("--- ") if part.startswith("!Passed")]
    uses = (any(word in part for part in passed) for word in ("RemarkTensorCore", "TMA"))
    return Needs(blocks, ctas, found.spill_bytes, *uses)


def guessed_needs(work: Work, arch: Architecture, tma: bool, hints: dict[str, Any]) -> Needs:
    """A guess at the needs before any compile. In `hints`, 0 stands for one that isn't given."""
    warps, ctas = (
        np.where(hints[k], hints[k], n) for k, n in [("num_worker_warps", 4), ("num_ctas", 1)]
    )
    products, loads = work.of_kind(Kind.MATMUL), work.of_kind(Kind.LOAD)
    threads = WARP * warps + _COPYING_THREADS * tma
    held = (
        sum(x[2] for x in products)
        if products
        else _most(x[0] for x in work.of_kind(Kind.MEMORY)) / 4
    )
    registers = 16 + held / (WARP * warps * ctas)
    wanted = np.minimum(np.maximum(hints["occupancy"], 1), arch.warps * WARP // threads)
    allowed = np.minimum(arch.registers / (threads * wanted), MAX_REGISTERS)
    staged = 1 + sum(size * (1 + bool(products)) for size, _, _ in loads) / ctas
    if tma:
        blocks = np.minimum(wanted, arch.shared_bytes // staged)
    else:
        blocks = np.minimum(
            arch.warps // warps, arch.registers // (threads * np.minimum(2 * registers, allowed))
        )
    spilled = 4 * np.maximum(registers - allowed, 0) + 1024 * (blocks < 1)
    small = _most(256 / accumulator for _, _, accumulator in products) >= 1
    return Needs(np.maximum(blocks, 1), ctas, 4 * spilled, (work.unit[0] != "f32") & ~small, tma)


def _most(numbers: Any) -> Any:
    return np.max(np.broadcast_arrays(0, *numbers), axis=0)


def clocks(work: Work, needs: Needs, arch: Architecture, sms: int, costs: Costs = Costs()) -> Any:  # noqa: B008
    """The estimated time of a launch, as a smooth maximum of five limits.

    They are the memory, the L2 cache, the products, the starts of blocks, and the latency of blocks
    that run one after another. Spills and crowded shared memory then add to the time.
    """
    each = np.ceil(np.maximum(work.blocks, 1) * needs.ctas / sms)  # blocks for each SM
    accesses = work.of_kind(Kind.MEMORY)
    asked = 1 + sum(size * runs for size, runs, _ in accesses)
    moved = 1 + sum(size * runs * (1 + costs.stretch / width) for size, runs, width in accesses)
    rate = peak_flops(arch, *work.unit)
    products = sum(
        flops
        * runs
        * np.where(
            needs.tensor_cores, (1 + costs.feeding * needs.ctas / held) / rate, costs.scalar_flop
        )
        for flops, runs, held in work.of_kind(Kind.MATMUL)
    )
    turns = sum(runs for _, runs, _ in work.of_kind(Kind.FOR))
    alone = costs.latency + costs.turn * turns + costs.own_byte * moved / needs.ctas
    idling = costs.idling / (needs.blocks**2 * (1 + turns))
    limits = (
        work.array_bytes / (_MEMORY_BYTES * sms) * moved / asked * (1 + idling),
        each * costs.cached_byte * moved / needs.ctas,
        each * products / needs.ctas,
        each * costs.start,
        np.ceil(each / needs.blocks) * alone,
    )
    together = sum(limit**costs.overlap for limit in limits) ** (1 / costs.overlap)
    if work.of_kind(Kind.MATMUL):  # few turns can then be loaded ahead
        staged = sum(size for size, _, _ in work.of_kind(Kind.LOAD)) / needs.ctas**0.5
        share = staged * np.minimum(needs.blocks, each) / arch.shared_bytes
        together = together * (1 + costs.crowding * share**3)
    return together * (1 + needs.spill_bytes / costs.spilled) * costs.sharing ** (needs.ctas - 1)
