"""Runs a launch with variances, or a sample of a large one."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.buffers import shaped, zeros_for
from gpulab.backends.cpu.machine import Machine, Step
from gpulab.backends.cpu.noise.rules import filled, half_ulp, literal, rounding, rule_for, wide
from gpulab.backends.cpu.ops.table import Function
from gpulab.backends.cpu.paired import WORK_OF_A_STEP, Paired, work_of
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.plain import Transfer
from gpulab.backends.cpu.sites import Site
from gpulab.errors import LaunchError
from gpulab.frontend.grids import Grid
from gpulab.runtime.arrays import Argument, Array
from gpulab.tileir import Kind, Op, Program
from gpulab.tileir.dataflow import carried
from gpulab.tileir.ir import FLOAT_BITS

# In elements computed: no further batch starts after the first, and the run ends at the second.
SAMPLE_WORK, _MAX_WORK = 2**25, 2**31
# Each block adds to a sum, and a sample misses those that few add to. So these get a longer run.
SUMS_WORK = 2**29
# A written element is told from the others by a variance of at least this.
_WRITTEN = np.finfo(np.float64).tiny
# For a loop's variable: the turns so far, a turn's relative error, and the sums of its peaks and
# of their squares.
_START = (0, 0.0, 0.0, 0.0)


@dataclass(frozen=True)
class Noise:
    """`variances` has, by name, those of each array's elements; 0 where the run wrote none.

    `summed` names the arrays that floats are added to atomically, where a sample gives only a part.
    """

    variances: dict[str, np.ndarray]
    summed: frozenset[str]
    coverage: float


def measure_noise(program: Program, grid: Grid, arguments: Sequence[Argument]) -> Noise:
    """Changes the arguments. What a launch that fails or is too long leaves out has no noise."""
    parameters = Parameters(program, arguments)
    noisy = _Noisy(parameters)
    machine = Machine(noisy.code(), grid, parameters)
    in_order = any(map(noisy.synchronizes, program.body.ops))
    updates = [op for op in parameters.writers if op.is_atomic_float_add]
    enough = SUMS_WORK if updates else SAMPLE_WORK
    with suppress(LaunchError):
        machine.run(machine.sample(lambda: noisy.work > enough, in_order))
    return Noise(
        {buffer.name: shaped(buffer, flat) for buffer, flat in noisy.memory.items()},
        frozenset(buffer.name for op in updates for buffer in parameters.targets[op]),
        machine.started / math.prod(grid) if all(grid) else 1.0,
    )


class _Noisy(Paired):
    elements_at_once = 2**16

    def __init__(self, parameters: Parameters) -> None:
        super().__init__(parameters.program)
        self._deferred = set()
        self.work = 0
        self._counters: dict[Op, list[int]] = {}
        self._squares: dict[Array, np.ndarray] = {}
        self.memory: dict[Array, np.ndarray] = {
            buffer: zeros_for([buffer], buffer.span, np.float64) for buffer in parameters.written
        }
        self._computed_on = {
            v for op in self.flow.ops if op.kind is not Kind.STORE for v in op.inputs
        }
        given = dict(zip(self.program.body.parameters, parameters.values(), strict=True))
        given |= {value: self.values[slot] for value, slot in self._fixed.items()}
        with np.errstate(all="ignore"):
            for value, number in given.items():
                if value.type.element in FLOAT_BITS:
                    self.values[self.mark(value)] = literal(number, value.type.element)

    def apply(self, op: Op, function: Function) -> Step:
        compute, [value] = super().apply(op, function), op.results
        rule = rule_for(op, only_stored=value not in self._computed_on)
        operands, marks = [self.slot(v) for v in op.inputs], [self.mark(v) for v in op.inputs]
        work = work_of(op)

        def step(batch: Batch) -> None:
            values = batch.values
            compute(batch)
            result = values[self.slot(value)]
            variance = rule([values[s] for s in operands], [values[s] for s in marks], result)
            values[self.mark(value)] = None if variance is None else _finite(variance)
            self.work += work * batch.size + WORK_OF_A_STEP

        return step

    def fold(self, op: Op) -> Step:
        fold = self.custom_fold(op)

        def step(batch: Batch) -> None:
            values = batch.values
            for value in op.inputs:
                values[self.mark(value)] = filled(
                    values[self.mark(value)], values[self.slot(value)]
                )
            self.work += op.inputs[0].type.size * len(op.regions[0].ops) * batch.size
            fold(batch)

        return step

    def transfer(self, op: Op) -> Transfer:
        move, access = super().transfer(op), self.accesses[op]

        def noted(batch: Batch, site: Site) -> None:
            values, memory = batch.values, self.memory.get(site.buffer)
            move(batch, site)
            if access.writes and memory is not None:
                value = op.operand("value")
                variance = filled(values[self.mark(value)], values[self.slot(value)]) + _WRITTEN
                if op.kind is Kind.STORE:
                    site.write(memory, variance)
                else:
                    shape = batch.shape + value.type.shape
                    offsets, added = site.elements.lanes(np.broadcast_to(variance, shape))
                    if op.is_atomic_float_add:
                        lanes = np.broadcast_to(values[self.slot(value)], shape)
                        sizes = self._partial_sums(site.buffer, *site.elements.lanes(lanes))
                        added = added + _finite(rounding(sizes, value.type.element))
                    np.add.at(memory, offsets, added)
            if op.results:
                none = np.zeros((1,) * (3 + len(op.type.shape)))
                found = None if memory is None else site.read(memory, none).copy()
                values[self.mark(op.results[0])] = found

        return noted

    def _partial_sums(self, buffer: Array, offsets: np.ndarray, terms: np.ndarray) -> np.ndarray:
        """How large atomic sums may be by now: in another order they take another random walk."""
        if buffer not in self._squares:
            self._squares[buffer] = zeros_for([buffer], buffer.span, np.float64)
        np.add.at(squares := self._squares[buffer], offsets, wide(terms) ** 2)
        sums = wide(buffer.flat.view(buffer.dtype)[offsets])
        return np.fmax(abs(sums), 1.5 * np.sqrt(squares[offsets]))

    def before(self, op: Op) -> Iterable[Step]:
        def start_counting(batch: Batch) -> None:
            for slot in self._counters[op]:
                batch.values[slot] = _START

        return [start_counting] if op.kind in Kind.LOOP else []

    def each_turn(self, loop: Op) -> Iterable[Step]:
        """Keeps the noise of a loop's variables from growing faster than each turn can add to it.

        In a recurrence such as `2 * u - previous` the errors are far from independent, and
        treating them so would soon excuse any answer.
        """
        inside = (value.type.element for op in loop.walk() for value in op.results)
        one = np.ones(())
        coarsest = float(max((half_ulp(one, e) for e in inside if e in FLOAT_BITS), default=0))
        drift = min(coarsest, float(half_ulp(one, "f32")))  # the part that may all go one way
        variables = [value for value in carried(loop) if value.type.element in FLOAT_BITS]
        slots = self._counters[loop] = [self.new_slot() for _ in variables]

        def limit(batch: Batch) -> None:
            values = batch.values
            self.work += WORK_OF_A_STEP
            if self.work > _MAX_WORK:
                raise LaunchError("The launch is too long to follow.")
            for value, slot in zip(variables, slots, strict=True):
                variance = values[self.mark(value)]
                peak = float(_finite(abs(wide(values[self.slot(value)]))).max())
                if variance is None or not peak:
                    continue
                turns, rate, peaks, squares = values[slot]
                if turns < 2:
                    rate = max(rate, coarsest, 2 * math.sqrt(variance.max()) / peak)
                peaks, squares = peaks + peak, squares + peak * peak
                values[slot] = turns + 1, rate, peaks, squares
                most = drift * peaks + rate * math.sqrt(squares)
                values[self.mark(value)] = np.minimum(variance, most * most)

        return [limit]


def _finite(x: np.ndarray) -> np.ndarray:
    return np.where(np.isfinite(x), x, 0)
