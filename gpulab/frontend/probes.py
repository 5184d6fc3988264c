"""A kernel's program with probes: print ops that hand each variable to the CPU backend."""

import dataclasses
import inspect
import sys
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, MethodType
from typing import Any

import cuda.tile as ct

from gpulab import tileir
from gpulab.errors import CompileError, Location
from gpulab.frontend import cutile
from gpulab.frontend.build import Arguments, Build
from gpulab.frontend.exporting import export
from gpulab.frontend.probing import Prober, Spot, is_users
from gpulab.tileir import Kind, Op, Program
from gpulab.tileir.contraction import contracted

_TAG = "gpulab's probe "


@dataclass(frozen=True)
class Probe:
    """One tile or number of a variable, in one place where its function was inlined.

    `name` is the variable's, with any index or field, as in `pair[0]`. `parts` has one entry, or
    one for each item of a tuple of scalars: a tile's dtype by name, or a constant's value.
    """

    spot: Spot
    name: str
    parts: tuple[str | float, ...]
    is_tuple: bool = False


@dataclass(frozen=True)
class LoopEvent:
    """A step of a loop. `kind` is "enter", "turn" or "leave".

    For "turn", `number` is the index of the loop's `Spot`. For "leave", it counts the loops left.
    """

    kind: str
    number: int


@dataclass(frozen=True)
class Probed:
    """`source` has the lines of the kernel, then of its helpers, and `functions` their names."""

    program: Program
    probes: dict[Op, Probe | LoopEvent]
    spots: list[Spot]
    source: dict[Location, str]
    functions: dict[Location, str]


class _Compiling:
    def __init__(self) -> None:
        self.prober = Prober(sys.modules[__name__])
        self.twins: dict[FunctionType, FunctionType] = {}
        self.made: list[Probe | LoopEvent] = []


_compiling: ContextVar[_Compiling] = ContextVar("compiling")


def probed(build: Build, binding: Arguments) -> Probed:
    return build.once(("probed", binding.key), lambda: _compile(build, binding))


def _compile(build: Build, binding: Arguments) -> Probed:
    state = _Compiling()
    prober, token = state.prober, _compiling.set(state)
    try:
        kernel = ct.kernel(prober.rewritten(build.frozen.function, is_kernel=True))
        program = tileir.read_program(export(kernel, binding.constraints, build.symbol, None))
    except CompileError as error:
        raise CompileError(error.message, prober.original(error.location)) from None
    finally:
        _compiling.reset(token)
    for op in program.body.walk():
        op.location, op.call_site = map(prober.original, (op.location, op.call_site))
    program = contracted(program, _numbers(program))  # so that it rounds as the launch does
    probes = {op: state.made[number] for op, number in _numbers(program).items()}
    return Probed(program, probes, prober.spots, prober.source, prober.functions)


def _numbers(program: Program) -> dict[Op, int]:
    texts = {op: op.attrs["text"] for op in program.body.find(Kind.PRINT)}
    return {op: int(text.split()[2]) for op, text in texts.items() if text.startswith(_TAG)}


# Tile code, which the rewritten functions call.


def assigned(spot: int, value: Any) -> None:
    seen = cutile.evaluable(value)
    for text, tiles in ct.static_iter(_prints(spot, seen)):
        ct.printf(text, *tiles)


def mark(kind: str, number: int) -> None:
    for text in ct.static_iter(_noted(LoopEvent(kind, number))):
        ct.printf(text)


def returned(spot: int | None, loops: int, value: Any) -> Any:
    if spot is not None:
        assigned(spot, value)
    if loops:
        mark("leave", loops)
    return value


def callee(function: Any) -> Any:
    seen = cutile.evaluable(function)
    twin = ct.static_eval(_twin(seen))
    return function if twin is None else twin


# Plain Python, which runs while cuTile compiles.


def _twin(function: Any) -> Any:
    """The copy of a user's function that has probes, or None for any other callable."""
    if not is_users(function):
        return None
    if inspect.ismethod(function):
        return MethodType(_twin(function.__func__), function.__self__)
    state, function = _compiling.get(), cutile.unwrapped(function)
    if function not in state.twins:
        state.twins[function] = state.prober.rewritten(function)
    return state.twins[function]


def _noted(probe: Probe | LoopEvent) -> list[str]:
    """Numbers the probe, and gives its print op's text: none inside a reduce or a scan."""
    made = _compiling.get().made
    made.append(probe)
    return [] if cutile.compiles_a_fold() else [f"{_TAG}{len(made) - 1}"]


def _prints(number: int, value: Any) -> Iterator[tuple[str, tuple]]:
    spot = _compiling.get().prober.spots[number]
    for name, leaf in _leaves(spot.name, value):
        items = leaf if isinstance(leaf, tuple) else (leaf,)
        tiles = tuple(item for item in items if isinstance(item, ct.Tile))
        parts = tuple(item.dtype.name if isinstance(item, ct.Tile) else item for item in items)
        fields = "".join(" %f" if "float" in tile.dtype.name else " %d" for tile in tiles)
        for text in _noted(Probe(spot, name, parts, isinstance(leaf, tuple))):
            yield text + fields, tiles


def _is_scalar(value: Any) -> bool:
    return not value.shape if isinstance(value, ct.Tile) else type(value) in (bool, int, float)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The tiles and numbers in a value. A tuple of scalars, such as an index, stays whole."""
    if isinstance(value, ct.Tile) or _is_scalar(value):
        yield name, value
    elif isinstance(value, tuple) and value and all(map(_is_scalar, value)):
        yield name, tuple(value)
    elif isinstance(value, tuple):
        for place, item in enumerate(value):
            yield from _leaves(f"{name}[{place}]", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from _leaves(f"{name}.{field.name}", getattr(value, field.name))
