"""Runs one block of a probed program, with the blocks that it may wait for, and tells a listener."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.buffers import zeros_for
from gpulab.backends.cpu.checker.steps import Checking
from gpulab.backends.cpu.checker.undefined import Mark
from gpulab.backends.cpu.checker.watch import Watch
from gpulab.backends.cpu.debugger.origins import Rank, inheritance, is_float, marks_of
from gpulab.backends.cpu.machine import Machine, Step
from gpulab.backends.cpu.ops.table import whole
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.plain import Transfer
from gpulab.backends.cpu.sites import Site, Tiles
from gpulab.errors import Location
from gpulab.frontend.grids import Grid
from gpulab.frontend.probes import LoopEvent, Probe, Probed
from gpulab.frontend.probing import Spot
from gpulab.runtime.arrays import Argument, Array
from gpulab.tileir import Kind, Op, Value

_GIVEN = Rank.GIVEN_INFINITY, Rank.GIVEN_NAN
_WRITTEN = Rank.GIVEN_INFINITY, Rank.MADE_NAN  # in the source, as a constant or a padding mode
_MADE = Rank.MADE_INFINITY, Rank.MADE_NAN
_PASSING = Kind.CONTROL | Kind.EXIT
_PATIENCE = 16  # rounds of turns in which no block ends


class Done(Exception):
    """The listener has heard enough, or the block has ended."""


class Tap(NamedTuple):
    """A probe, with the program's values for its tiles. A store has one too.

    `call_site` is the kernel's own line, which for a helper's probe is where it is called.
    """

    probe: Probe
    values: tuple[Value, ...]
    call_site: Location | None


class Reading(NamedTuple):
    """One tile of a tap. `within` is False where the load that gave it reached past an edge."""

    value: np.ndarray
    undefined: Mark
    within: Mark


class Listener:
    """`index` counts the values that the block has shown, and `serial` its ops that give floats."""

    follows_origins = True

    def loop(self, event: LoopEvent) -> None:
        pass

    def shown(self, index: int, tap: int, batch: Batch) -> None:
        pass

    def not_finite(self, serial: int, op: Op, batch: Batch, site: Site | None) -> None:
        pass

    def stored(self, batch: Batch, site: Site, origins: Mark) -> None:
        pass


class Recording(Checking):
    """Beside its mark of what is undefined, each float has the marks of `origins.py`.

    `given` has the constants and parameters that aren't finite. They take the first serial numbers.
    """

    prints = False
    after_many_turns = "Only those are shown."

    def __init__(self, probed: Probed, grid: Grid, arguments: Sequence[Argument]) -> None:
        self.probed, self.grid = probed, grid
        self.parameters = Parameters(probed.program, arguments)
        watch = Watch(self.parameters, math.prod(grid), None)
        watch.shadows.clear()  # races are for the checker to find
        super().__init__(watch, True, math.inf)
        self._folding = Checking(watch, True, math.inf)  # a fold's body has no origins
        self._deferred = set()
        self._origins = len(self.values)
        self.values += [None] * self._marks
        self._within = {op.results[0]: self.new_slot() for op in self.accesses if op.results}
        self.taps: list[Tap] = []
        self.given: list[tuple[float, Location | None]] = []
        for value, x in zip(self.program.body.parameters, self.parameters.values(), strict=True):
            self._give(value, x, _GIVEN)
        for op in self.program.body.find(Kind.CONSTANT):
            self._give(op.results[0], self.values[self.slot(op.results[0])], _WRITTEN)
        self._code = self.code()
        self._listener = Listener()
        self._chosen: Batch | None = None
        self._index = self._serial = 0
        self._memory: dict[Array, np.ndarray] = {}

    def _give(self, value: Value, x: np.ndarray, ranks: tuple) -> None:
        if is_float(value) and not (finite := np.isfinite(x)).all():
            self.values[self.origin(value)] = marks_of(x, x.shape[3:], None, len(self.given), ranks)
            odd = float(x[~finite][0])
            self.given.append((odd, None if ranks is _GIVEN else self._first_use(value, odd)))

    def _first_use(self, constant: Value, x: float) -> Location | None:
        """cuTile moves a constant and drops its line. For a loop, it makes the first value anew."""
        flow, made = self.flow, self.flow.producer[constant]
        like = {op.results[0] for op in flow.ops if op.kind is made.kind and op.attrs == made.attrs}
        own = [op for op in flow.ops if constant in op.inputs and op.kind not in _PASSING]
        for op in own or flow.ops:
            probe = self.probed.probes.get(op)
            if isinstance(probe, Probe) and (x in probe.parts or not like.isdisjoint(op.inputs)):
                return probe.spot.location
            if own:
                return op.location
        return made.location

    def play(self, block: int, listener: Listener) -> None:
        """The arrays must hold their first values. `block` is a place in the grid."""
        machine = Machine(self._code, self.grid, self.parameters)
        self._listener, self._index, self._serial = listener, 0, len(self.given)
        self._memory = {}
        with suppress(Done):
            machine.run(self._batches(machine, block))

    def _batches(self, machine: Machine, block: int) -> Iterator[Batch | None]:
        """The earlier blocks, this one, and later ones for as long as it waits."""
        changing, targets = self.parameters.changing, self.parameters.targets
        depends = any(
            access.atomic and access.result_used and not changing.isdisjoint(targets[op])
            for op, access in self.accesses.items()
        )

        def others(start: int, stop: int) -> Iterator[Batch]:
            for first in range(start, stop if depends else 0, size := self._code.blocks_at_once):
                yield machine.batch_at(range(first, min(first + size, stop)))

        self._chosen = chosen = machine.batch_at(range(block, block + 1))
        yield from others(0, block)
        yield from _until_they_only_wait(machine)
        yield chosen
        for batch in others(block + 1, math.prod(self.grid)):
            if chosen not in machine.ready:
                raise Done
            yield batch

    def origin(self, value: Value) -> int:
        return self.slot(value) + self._origins

    def slots(self, values: Iterable[Value]) -> list[int]:
        return [s for v in values for s in (self.slot(v), self.mark(v), self.origin(v))]

    def read(self, tap: int, batch: Batch) -> list[Reading]:
        values = batch.values
        return [
            Reading(values[self.slot(v)], values[self.mark(v)], self._within_of(v, batch))
            for v in self.taps[tap].values
        ]

    def _within_of(self, value: Value, batch: Batch) -> Mark:
        shape = value.type.shape
        while (op := self.flow.producer.get(value)) and (
            op.kind is Kind.CAST or self.flow.operands_of(value, "reshape")
        ):
            value = op.inputs[0]
        mask = batch.values[self._within[value]] if value in self._within else None
        return None if mask is None else whole(mask, value.type.shape).reshape(1, 1, 1, *shape)

    def keeps(self, op: Op) -> bool:
        return op in self.probed.probes or super().keeps(op)

    def fold(self, op: Op) -> Step:
        return self._folding.fold(op)

    def operation(self, op: Op) -> Iterable[Step]:
        probe = self.probed.probes.get(op)
        if isinstance(probe, LoopEvent):
            return [lambda batch: self._listener.loop(probe) if batch is self._chosen else None]
        if probe:
            return [self._tap(Tap(probe, op.inputs, op.call_site))]
        steps = list(super().operation(op))
        if op.kind is Kind.STORE or op.is_atomic_float_add:
            return [self._tap(self._stored(op)), *steps]
        if op in self.accesses or not any(map(is_float, op.results)):
            return steps
        inherit, operands = inheritance(op), [self.slot(value) for value in op.inputs]
        marks = [self.origin(value) for value in op.inputs]

        def follow(batch: Batch) -> None:
            if batch is self._chosen and self._listener.follows_origins:
                values = batch.values
                inherited = lambda: inherit(
                    [values[s] for s in operands], [values[s] for s in marks]
                )
                self._mark(op, batch, None, inherited, _MADE)

        return [*steps, follow]

    def _stored(self, op: Op) -> Tap:
        target, place = self.parameters.targets[op][0], op.location or Location("", 0)
        spot = Spot(f"{target.name}[…]", self.probed.functions.get(place, ""), place)
        return Tap(
            Probe(spot, spot.name, (target.dtype.name,)), (op.operand("value"),), op.call_site
        )

    def _tap(self, tap: Tap) -> Step:
        number = len(self.taps)
        self.taps.append(tap)

        def show(batch: Batch) -> None:
            if batch is self._chosen:
                self._listener.shown(self._index, number, batch)
                self._index += 1

        return show

    def _mark(
        self, op: Op, batch: Batch, site: Site | None, inherited: Callable[[], Mark], ranks: tuple
    ) -> None:
        for result in filter(is_float, op.results):
            x, marks = batch.values[self.slot(result)], None
            self._serial += 1
            if x is not None and not np.isfinite(x).all():  # an atomic's may go unused
                marks = marks_of(x, result.type.shape, inherited(), self._serial, ranks)
                if (undefined := batch.values[self.mark(result)]) is not None:
                    marks = marks * (undefined == 0)
            batch.values[self.origin(result)] = marks
            if marks is not None:
                self._listener.not_finite(self._serial, op, batch, site)

    def transfer(self, op: Op) -> Transfer:
        move, none = super().transfer(op), np.zeros((1,) * (3 + len(self.accesses[op].tile)), "i8")

        def transfer(batch: Batch, site: Site) -> None:
            move(batch, site)
            if batch is not self._chosen:
                return
            if op.results:
                is_whole = isinstance(site, Tiles) and site.whole
                batch.values[self._within[op.results[0]]] = None if is_whole else site.elements.mask
            if not self._listener.follows_origins:
                return
            if self.accesses[op].writes:
                origins = batch.values[self.origin(op.operand("value"))]
                self._listener.stored(batch, site, origins)
                if op.kind is Kind.STORE and site.buffer in self.parameters.read:
                    self._remember(site, origins, none)
            memory = self._memory.get(site.buffer)
            self._mark(
                op, batch, site, lambda: None if memory is None else site.read(memory, none), _GIVEN
            )

        return transfer

    def _remember(self, site: Site, origins: Mark, none: np.ndarray) -> None:
        """Notes the origins of what is stored, so that a value that is loaded again keeps its own."""
        if origins is not None and site.buffer not in self._memory:
            self._memory[site.buffer] = zeros_for([site.buffer], site.buffer.span, "i8")
        if site.buffer in self._memory:
            site.write(self._memory[site.buffer], none if origins is None else origins)


def _until_they_only_wait(machine: Machine) -> Iterator[None]:
    """Gives the machine no new batch while blocks still end, as they do in a queue for a lock."""
    left, rounds = 0, 0
    while rounds < _PATIENCE and any(each.stuck_at != machine.version for each in machine.ready):
        now = sum(each.size for each in machine.ready)
        left, rounds = now, (rounds + 1) * (now == left)
        yield None
