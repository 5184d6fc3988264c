"""`gl.inspect`: what the compiled kernel needs from an SM."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

from gpulab.backends.cuda import architectures, gpus
from gpulab.backends.cuda.cubin import Figures, figures
from gpulab.backends.cuda.native_call import NativeCall, require_shared
from gpulab.backends.cuda.tiles import binary_of
from gpulab.errors import Location
from gpulab.measure.advice import Concern, concerns, native_concerns
from gpulab.measure.copies import without_data
from gpulab.measure.cures import Cures
from gpulab.measure.line_work import LineWork, work_by_line
from gpulab.measure.listings import Listings, NativeListings
from gpulab.measure.occupancy import block_limits, occupancy
from gpulab.results import Result, listed
from gpulab.runtime.call import Call, require_call
from gpulab.runtime.tile_call import TileCall


@dataclass(frozen=True, repr=False)
class Resources(Result):
    """What a compiled kernel needs from an SM. `gl.inspect` returns it.

    Attributes:
        arch: The architecture that it was compiled for, as in "sm_90".
        registers: The registers of one thread.
        spill_bytes: The bytes that one thread spills.
        threads: The threads of one block.
        shared_bytes: A block's shared memory, without the part that the system reserves.
        tensor_columns: A block's columns of tensor memory.
        blocks_per_sm: How many blocks fit on one SM at once.
        occupancy: The share of an SM's warps that those blocks fill, from 0 to 1.
        limiters: Every resource that allows no more than `blocks_per_sm`: "threads", "blocks",
            "registers", "shared" or "tensor memory". `limiter` is the first.
        causes: Sentences on what may slow the kernel down.
        advice: The causes with their cures, which are compiled when this is first read.
        tile_ir, ptx, sass: The code, as text.
        listings, concerns, count_work: What the code, the advice and the views are made from.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> resources = gl.inspect(softmax.bind(x, gl.xp.empty_like(x)), arch="sm_90")
        >>> resources.arch, resources.spill_bytes
        ('sm_90', 0)
    """

    arch: str
    registers: int
    shared_bytes: int
    spill_bytes: int
    threads: int
    blocks_per_sm: int
    occupancy: float
    limiters: tuple[str, ...]
    tensor_columns: int
    listings: Listings = field(compare=False)
    concerns: tuple[Concern, ...] = field(default=(), compare=False)
    count_work: Callable[[], dict[Location, LineWork]] | None = field(default=None, compare=False)

    @property
    def limiter(self) -> str:
        return self.limiters[0]

    @property
    def causes(self) -> tuple[str, ...]:
        """The part of the advice that needs no further compile."""
        return tuple(each.cause for each in self.concerns if each.cause)

    @cached_property
    def advice(self) -> tuple[str, ...]:
        """The causes with their cures, which are compiled when this is first read."""
        lines = (f"{each.cause} {each.more()}".strip() for each in self.concerns)
        return tuple(filter(None, lines))

    @property
    def tile_ir(self) -> str:
        return self.listings.tile_ir.text

    @property
    def ptx(self) -> str:
        return self.listings.ptx_text

    @property
    def sass(self) -> str:
        return self.listings.sass.text

    def __str__(self) -> str:
        return self.text_with(self.advice)

    def text_with(self, advice: Sequence[str]) -> str:
        head = (
            f"{self.arch}: {self.threads} threads, {self.registers} registers, "
            f"{self.shared_bytes:,} B shared, {self.spill_bytes:,} B spilled\n"
            f"occupancy {self.occupancy:.0%} ({self.blocks_per_sm} for each SM), "
            f"limited by {listed(self.limiters)}"
        )
        return "\n".join([head, *(f"- {line}" for line in advice)])


def inspect(call: Call, *, arch: str | None = None) -> Resources:
    """Compiles a call, and says what it needs from an SM. It launches nothing, and needs no GPU.

    Args:
        call: A Call of a tile kernel, of CUDA C++ or of `linalg`.
        arch: The architecture, as in "sm_100". By default it is the GPU's, or else sm_90.

    Returns:
        A `Resources`, with `registers`, `shared_bytes`, `spill_bytes`, `occupancy`, `advice`, and
        the code as text.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> resources = gl.inspect(softmax.bind(x, gl.xp.empty_like(x)))
        >>> resources.spill_bytes
        0
    """
    require_call(call, "inspect")
    target = architectures.architecture(gpus.arch_for(call.device) if arch is None else arch)
    gpu = gpus.gpu_for(call.device)
    card = (gpu.name, gpu.sms) if gpu and gpu.arch == target.name else (target.card, target.sms)
    if tiled := call.tiled:
        resources = _of_tile_call(target, tiled)
        # Cures are compiled later, when the globals may have changed, and must keep no array alive.
        cures = Cures(layout := without_data(tiled), partial(_of_tile_call, target))
        found_concerns = tuple(concerns(cures, resources, *card))
        return replace(resources, concerns=found_concerns, count_work=partial(work_by_line, layout))
    assert isinstance(call, NativeCall)
    code = call.machine_code(target.name)
    found = figures(code.cubin, code.symbol, target)
    require_shared(shared := found.shared_bytes + call.shared_bytes, target.name)
    found = replace(found, shared_bytes=shared, threads=math.prod(call.block))
    resources = _resources(target, found, NativeListings(code))
    return replace(resources, concerns=tuple(native_concerns(call, resources, *card)))


def _of_tile_call(target: architectures.Architecture, call: TileCall) -> Resources:
    build = call.kernel.build()
    binary = binary_of(call, target.name)
    found = figures(binary.cubin, build.symbol, target)
    return _resources(target, found, Listings(binary, build.symbol, build.frozen.functions))


def _resources(target: architectures.Architecture, found: Figures, listings: Listings) -> Resources:
    assert found.threads is not None
    needs = target, found.threads, found.registers, found.shared_bytes, found.tensor_columns
    limits = block_limits(*needs)
    blocks = min(limits.values())
    return Resources(
        arch=target.name,
        registers=found.registers,
        shared_bytes=found.shared_bytes,
        spill_bytes=found.spill_bytes,
        threads=found.threads,
        blocks_per_sm=blocks,
        occupancy=occupancy(*needs),
        limiters=tuple(name for name, allowed in limits.items() if allowed == blocks),
        tensor_columns=found.tensor_columns,
        listings=listings,
    )
