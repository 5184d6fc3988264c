"""Says in words what gave a NaN or an infinity."""

import math
from collections.abc import Sequence
from typing import NamedTuple, SupportsFloat

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.checker.findings import subscript
from gpulab.backends.cpu.debugger.journal import Turn, Turns
from gpulab.backends.cpu.debugger.origins import is_float, lane_of, serial_of
from gpulab.backends.cpu.debugger.recording import Done, Listener, Recording
from gpulab.backends.cpu.dtypes import dtype_of
from gpulab.backends.cpu.sites import Site
from gpulab.errors import Location
from gpulab.frontend.probes import LoopEvent
from gpulab.tileir import Kind, Op, Value

_WORDS = {
    "addf": "{} plus {}", "subf": "{} minus {}", "mulf": "{} times {}", "divf": "{} divided by {}",
    "fma": "{} times {} plus {}", "remf": "{} modulo {}", "sqrt": "the square root of {}",
    "fpowf": "{} to the power of {}", "fpowi": "{} to the power of {}",
    "bitcast": "the bits of {}", "unpack": "unpacked bytes",
}  # fmt: skip
_FMAS = {2: "{} times {} minus {}", 0: "{2} minus {0} times {1}"}  # by the operand that is negated


class Cause(NamedTuple):
    """`where` names the lane, and `infinities` has the marks of those among the op's operands."""

    value: float
    location: Location | None
    what: str
    where: str = ""
    turns: tuple[Turn, ...] = ()
    infinities: Sequence[int] = ()
    call_site: Location | None = None
    is_constant: bool = False


def number(x: SupportsFloat) -> str:
    return f"{float(x):.6g}"


class Inquiry(Listener):
    """Finds the `cause` of one mark. `step` is the first that shows it, in the lane `lane`."""

    def __init__(self, recording: Recording, mark: int) -> None:
        self.recording, self.mark, self._turns = recording, mark, Turns()
        self.cause: Cause | None = None
        self.step: int | None = None
        self.lane = 0
        if (serial := serial_of(mark)) < len(recording.given):
            value, location = recording.given[serial]
            what = f"the constant {value}" if location else f"an argument that is {value}"
            self.cause = Cause(value, location, what, is_constant=True)

    def loop(self, event: LoopEvent) -> None:
        self._turns.follow(event)

    def shown(self, index: int, tap: int, batch: Batch) -> None:
        for value in self.recording.taps[tap].values if self.cause else ():
            if (hits := self._tile(batch, value, origins=True) == self.mark).any():
                self.step, self.lane = index, int(hits.argmax())
                raise Done

    def _tile(self, batch: Batch, value: Value, origins: bool = False) -> np.ndarray:
        x = batch.values[(self.recording.origin if origins else self.recording.slot)(value)]
        return np.broadcast_to(0 if x is None else x[0, 0, 0], value.type.shape)

    def not_finite(self, serial: int, op: Op, batch: Batch, site: Site | None) -> None:
        if serial != serial_of(self.mark):
            return
        marks, result = next(
            (marks, result)
            for result in filter(is_float, op.results)
            if ((marks := self._tile(batch, result, origins=True)) == self.mark).any()
        )
        lane = tuple(map(int, np.unravel_index(lane_of(self.mark), marks.shape)))
        value = float(self._tile(batch, result)[lane])
        if site:
            what, infinities = _loaded(site, lane, marks.shape, value), list[int]()
        else:
            what, infinities = self._computed(op, batch, lane, value)
        alike = serial_of(marks) == serial
        turns = self._turns.path(self._turns.current)
        self.cause = Cause(
            value, op.location, what, _where(lane, alike), turns, infinities, op.call_site
        )

    def _computed(self, op: Op, batch: Batch, lane: tuple, value: float) -> tuple[str, list[int]]:
        """The words, and the marks of the operands that are infinite."""
        parts = [
            [_sources(op, place, self._tile(batch, x, origins), lane) for origins in (False, True)]
            for place, x in enumerate(op.inputs[:3])
        ]
        numbers = [x.astype("f8") for x, _ in parts]
        marks = [mark for _, each in parts if (mark := int(each.max()))]
        overflows = math.isinf(value) and not marks and all(x.all() for x in numbers)
        dtype = dtype_of(op.type.element).name
        if op.kind in Kind.FOLD | Kind.MATMUL:
            return _summed(op, numbers, dtype, value), marks
        words = _WORDS.get(op.name, f"{{}} as {dtype}" if op.kind is Kind.CAST else None)
        for place, subtracting in _FMAS.items() if len(numbers) == 3 else ():
            if self.recording.flow.operands_of(op.inputs[place], "negf"):
                words, numbers[place] = subtracting, -numbers[place]
                break
        words = words or f"{op.name} of {' and '.join(['{}'] * len(numbers))}"
        tail = f" overflows {dtype}" if overflows and op.kind is not Kind.BITCAST else ""
        return words.format(*map(number, numbers)) + tail, marks


def _sources(op: Op, place: int, tile: np.ndarray, lane: tuple) -> np.ndarray:
    """The elements of an operand that make that lane of the result."""
    if op.kind is Kind.MATMUL and place < 2:
        tile = np.broadcast_to(tile, op.type.shape[:-2] + tile.shape[-2:])[lane[:-2]]
        return tile[:, lane[-1]] if place else tile[lane[-2]]
    if op.kind in Kind.FOLD:
        axis = op.attrs["axis"]
        return tile[(*lane[:axis], slice(None), *lane[axis + (op.kind is Kind.SCAN) :])]
    return np.asarray(tile[lane] if tile.shape == op.type.shape else tile.flat[0])


def _summed(op: Op, numbers: list[np.ndarray], dtype: str, value: float) -> str:
    if op.kind is Kind.MATMUL:
        x, y, start = numbers
        what, terms = "matrix product", np.append(x * y, start)
        if (odd := np.isnan(x * y)).any():
            return f"{number(x[odd][0])} times {number(y[odd][0])} in a matrix product"
    else:
        fold = op.regions[0].ops[0].info.fold if len(op.regions[0].ops) == 2 else None
        what, terms = fold.what if fold else op.name, np.concatenate(numbers)
    if infinite := [str(x) for x in (math.inf, -math.inf) if x in terms]:
        return f"a {what} of values that include {' and '.join(infinite)}"
    return f"a {what} that overflows {dtype}" if math.isinf(value) else f"a {what} of finite values"


def _loaded(site: Site, lane: tuple, shape: tuple, value: float) -> str:
    elements, name = site.elements, site.buffer.name
    at = lambda x: np.broadcast_to(x[0, 0, 0], shape)[lane]
    if elements.active is not None and not at(elements.active):
        return f"`{name}` is padded with {value}"
    return f"{subscript(name, site.buffer.coordinates(int(at(elements.offsets))))} holds {value}"


def _where(lane: tuple, alike: np.ndarray) -> str:
    """Names the lane, or its row if the op has filled that."""
    while len(lane) > 2 and len(alike) == 1:
        lane, alike = lane[1:], alike[0]
    if len(lane) == 2:
        return f"row {lane[0]}" + f", column {lane[1]}" * (not alike[lane[0]].all())
    return f"element {lane[0] if len(lane) == 1 else lane}" if lane else ""
