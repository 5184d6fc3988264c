"""A launch as plain data, which wgpu or a browser can carry out: a shader, buffers and dispatches."""

import struct
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.shaders import Shader, shader_of
from gpulab.backends.webgpu.threads.interface import RUN, ParameterFacts, Signature
from gpulab.errors import LaunchError
from gpulab.frontend.grids import padded
from gpulab.runtime.arrays import Array, overlapping_groups
from gpulab.runtime.binding import Part, is_run_time_number, parts_of
from gpulab.runtime.describing import is_array
from gpulab.runtime.forms import as_float32
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind, Program
from gpulab.tileir.effects import accesses

BINDING_ALIGNMENT = 256  # of where a binding starts in its buffer
STATUS_BYTES = 16
_MOST_WORKGROUPS = 65535  # along each axis of a dispatch
_MOST_BYTES = 2**31  # a shader counts elements in an i32
_GRID_FORMAT = "<5i"
_FORMATS = {"i64": "q", "f32": "f"}


@dataclass(frozen=True)
class StoragePiece:
    """The `size` bytes from `address`, which hold `arrays`. They lie at `offset` in their binding.

    The offset and the address are equal modulo `BINDING_ALIGNMENT`. So a binding with one piece and
    no prefix can be the arrays' own buffer, from `address - offset`.
    """

    arrays: tuple[Array, ...]
    address: int
    size: int
    offset: int


@dataclass(frozen=True)
class Storage:
    """One storage binding, of a multiple of 16 bytes. It starts with the bytes `prefix`."""

    size: int
    writable: bool
    pieces: tuple[StoragePiece, ...] = ()
    prefix: bytes = b""


class Dispatch(NamedTuple):
    uniforms: bytes
    workgroups: tuple[int, int, int]


@dataclass(frozen=True)
class Submission:
    """In group 0, binding 0 holds a dispatch's uniforms, and `storages` follow it in order.

    `scalars` has the offset in the uniforms, and the `struct` format, of each of the call's own
    numbers. Nothing else depends on them.
    """

    shader: Shader
    storages: tuple[Storage, ...]
    dispatches: tuple[Dispatch, ...]
    scalars: tuple[tuple[int, str], ...]


class _Passed(NamedTuple):
    """One parameter of the program. A pointer's `value` is its array, or its list of arrays.

    With `aligns`, the shader may depend on whether its number is a multiple of `RUN`. With
    `scalar`, it is one of the call's own numbers, and not a length or a stride.
    """

    name: str
    value: Array | Sequence[Array] | int | float
    aligns: bool = False
    scalar: bool = False

    @property
    def arrays(self) -> Sequence[Array]:
        if isinstance(self.value, int | float):
            return ()
        return [self.value] if isinstance(self.value, Array) else self.value


def submission_of(
    call: TileCall,
    capabilities: Capabilities,
    buffer_of: Callable[[Array], Hashable] | None = None,
) -> Submission:
    """The call may be on any device. Only the layouts and addresses of its arrays are read.

    WebGPU won't bind one buffer twice if it is written, so arrays that `buffer_of` finds in one share
    a piece. By default, those that overlap do. What can't be compiled is a `CompileError`.
    """
    program, slots = call.program(), list(_slots(call))
    if buffer_of is None:
        groups = overlapping_groups(call.arrays)
        buffer_of = {a: number for number, group in enumerate(groups) for a in group}.__getitem__
    reports = capabilities.cuts_loops or bool(program.body.find(Kind.ASSERT))
    sharing = _sharing(program, slots, buffer_of, capabilities.bindings - reports)
    written = {p for each in accesses(program).values() if each.writes for p in each.parameters}
    words = {p: slot.value for p, slot in enumerate(slots) if isinstance(slot.value, int | float)}
    storages = []
    for places in sharing:
        storage, pointers = _storage(
            [slots[p] for p in places], buffer_of, bool(written & {*places})
        )
        if storage.size > (most := min(capabilities.binding_bytes, _MOST_BYTES)):
            names = " with ".join(f"`{slots[place].name}`" for place in places)
            raise LaunchError(
                f"{names} spans {storage.size:,} B, and this adapter binds at most "
                f"{most:,} B at once. Launch the kernel on smaller slices."
            )
        words.update(zip(places, pointers, strict=True))
        storages.append(storage)
    given = (words.get(place, 0) for place in range(len(slots)))
    numbers = [as_float32(number) if isinstance(number, float) else number for number in given]
    binding_of = {place: number for number, places in enumerate(sharing) for place in places}
    parameters = tuple(
        ParameterFacts(slot.name, binding_of.get(place), slot.aligns and number % RUN == 0)
        for place, (slot, number) in enumerate(zip(slots, numbers, strict=True))
    )
    shader = shader_of(program, Signature(call.kernel.__name__, parameters), capabilities)
    if shader.failures:
        storages.append(Storage(STATUS_BYTES, True))
    formats = "".join(_FORMATS.get(value.type.element, "i") for value in program.body.parameters)
    scalars = tuple(
        (struct.calcsize(_GRID_FORMAT + formats[:place]), f"<{formats[place]}")
        for place, slot in enumerate(slots)
        if slot.scalar
    )
    return Submission(shader, (*storages,), (*_dispatches(call.grid, formats, numbers),), scalars)


def _slots(call: TileCall) -> Iterator[_Passed]:
    names = _names(call.kernel.forms.parts(call.values))
    for name, argument in zip(names, call.binding.arguments, strict=True):
        yield _Passed(
            name, argument, isinstance(argument, Array), isinstance(argument, int | float)
        )
        if isinstance(argument, Array):
            axes = list(enumerate(zip(argument.shape, argument.strides, strict=True)))
            yield from (_Passed(f"{name}_shape{i}", n, stride == 1) for i, (n, stride) in axes)
            yield from (_Passed(f"{name}_stride{i}", stride, True) for i, (_, stride) in axes)
        elif not isinstance(argument, int | float):
            yield _Passed(f"{name}_length", len(argument))


def _names(parts: Iterable[Part]) -> Iterator[str]:
    """Of the run-time arguments."""
    for name, annotation, value in parts:
        if (inner := parts_of(name, annotation, value)) is not None:
            yield from _names(inner)
        elif (
            is_array(value)
            or isinstance(value, Array | list)
            or is_run_time_number(annotation, value)
        ):
            yield name


def _sharing(
    program: Program, slots: Sequence[_Passed], buffer_of: Callable[[Array], Hashable], most: int
) -> list[list[int]]:
    """For each of at most `most` bindings, the places of its pointers among the parameters.

    Pointers share a binding if one op may use either, or if their arrays are in one buffer.
    """
    groups: list[set[int]] = []

    def buffers(places: set[int]) -> set[Hashable]:
        return {buffer_of(array) for place in places for array in slots[place].arrays}

    def size(places: set[int]) -> int:
        return sum(a.end - a.address for place in places for a in slots[place].arrays)

    for places in dict.fromkeys(access.parameters for access in accesses(program).values()):
        joined, its_buffers = set(places), buffers(set(places))
        for group in [each for each in groups if its_buffers & buffers(each)]:
            groups.remove(group)
            joined |= group
        groups.append(joined)
    while len(groups) > most:  # the smallest are the cheapest to copy into one
        groups.sort(key=size)
        groups[:2] = [groups[0] | groups[1]]
    return sorted(map(sorted, groups))


def _storage(
    slots: Sequence[_Passed], buffer_of: Callable[[Array], Hashable], writable: bool
) -> tuple[Storage, list[int]]:
    """The binding for these parameters, and each one's pointer, in elements from its start.

    The tables of any lists come first in it.
    """
    lists = [slot.arrays for slot in slots if not isinstance(slot.value, Array)]
    end = sum(8 * (1 + 2 * len(array.shape)) for arrays in lists for array in arrays)
    together: dict[Hashable, list[Array]] = {}
    for array in (array for slot in slots for array in slot.arrays if array.size):
        together.setdefault(buffer_of(array), []).append(array)
    pieces = []
    start_of: dict[Array, int] = {}
    for arrays in together.values():
        address = min(array.address for array in arrays)
        offset = _rounded_up(end, BINDING_ALIGNMENT) + address % BINDING_ALIGNMENT
        pieces.append(
            StoragePiece((*arrays,), address, max(a.end for a in arrays) - address, offset)
        )
        start_of |= {a: (offset + a.address - address) // a.dtype.itemsize for a in arrays}
        end = offset + pieces[-1].size
    table: list[int] = []
    pointers = []
    for slot in slots:
        if isinstance(slot.value, Array):
            pointers.append(start_of.get(slot.value, 0))
        else:
            pointers.append(len(table))
            table += (n for a in slot.arrays for n in (start_of.get(a, 0), *a.shape, *a.strides))
    prefix = struct.pack(f"<{len(table)}q", *table)
    return Storage(_rounded_up(max(end, 1), 16), writable, tuple(pieces), prefix), pointers


def _dispatches(
    grid: tuple[int, ...], formats: str, numbers: Sequence[float]
) -> Iterator[Dispatch]:
    """The uniforms are a zero, the first block along x, the number of blocks, and the parameters."""
    x, y, z = padded(grid)
    for first in range(0, x if y * z else 0, _MOST_WORKGROUPS):
        uniforms = struct.pack(_GRID_FORMAT + formats, 0, first, x, y, z, *numbers)
        uniforms = uniforms.ljust(_rounded_up(len(uniforms), 16), b"\0")
        yield Dispatch(uniforms, (min(x - first, _MOST_WORKGROUPS), y, z))


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit
