"""Follows a launch's addresses and counts its FLOPs, without computing its answer.

Only the arithmetic that addresses and branches need is run, so this is cheap even for a launch
that only a GPU could compute. `trace` needs no data, and leaves out what depends on it.
`DataTrace` reads the arrays that steer the kernel, and takes a sample of a large grid.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import dataclass

from gpulab.backends.cpu.batch import Batch
from gpulab.backends.cpu.machine import Hang, Machine, Step
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.plain import Plain, Transfer
from gpulab.backends.cpu.sites import Site
from gpulab.errors import LaunchError
from gpulab.frontend.grids import Grid
from gpulab.runtime.arrays import Array, overlapping_groups
from gpulab.tileir import Kind, Op, Value
from gpulab.tileir.counts import DataDependence, address_inputs, control_inputs, flops
from gpulab.tileir.dataflow import Dataflow

Observer = Callable[[Op, Batch, Site], None]

# The work that a trace may take, in lanes; a turn of a loop counts for many. Past it, give up.
_MAX_LANES = 2**26
_LANES_FOR_A_TURN = 2**11
# A sample ends with the batch that takes it past this much work.
SAMPLE_LANES = 2**21
# Blocks that the data sends different ways run one by one, so a sample's batches are small.
_BLOCKS_IN_A_SAMPLED_BATCH = 32


class _TooLong(Exception):
    pass


@dataclass(frozen=True)
class Traced:
    """`unseen` holds the memory ops that the observer wasn't fully told about.

    `runs` says how often the blocks run each op that computes or moves, unless that isn't known.
    """

    flops: int | None
    unseen: frozenset[Op]
    runs: Mapping[Op, int]


def trace(
    grid: Grid, parameters: Parameters, observer: Observer, block: Grid | None = None
) -> Traced:
    """Tells `observer` of the accesses of every block, or of one."""
    blocks = 1 if block else math.prod(grid)
    dependence = DataDependence(parameters.program, parameters.is_lookup)
    unseen = {
        op
        for op in parameters.targets
        if dependence.steers(op) or op.operand("pointer").type.size * blocks > _MAX_LANES // 4
    }
    tracer = _Tracer(parameters, observer, dependence.ops | unseen)
    try:
        tracer.spend(blocks)
        _run(Machine(tracer.code(), grid, parameters), block)
    except (_TooLong, Hang):
        return Traced(None, frozenset(tracer.accesses), {})
    total = None if any(map(flops, dependence.ops)) else tracer.flops
    runs = {op: tracer.runs[op] for op in tracer.flow.ops if op not in dependence.ops}
    return Traced(total, frozenset(unseen), runs)


def watch(grid: Grid, parameters: Parameters, observer: Observer, block: Grid) -> None:
    """Runs one block on the data, as far as it gets alone, and tells `observer` of its accesses."""
    with suppress(_TooLong, LaunchError):
        _run(Machine(_Watcher(parameters, observer).code(), grid, parameters), block)


def _run(machine: Machine, block: Grid | None) -> None:
    machine.run(block and [machine.batch_of(*(range(i, i + 1) for i in block))])


def steering_arrays(parameters: Parameters) -> set[Array]:
    """The arrays that a `DataTrace` reads and may change. They must be copies, on the host."""
    _, made = _steering(parameters, Dataflow(parameters.program), frozenset())
    return {buffer for op in made for buffer in parameters.targets[op]}


class DataTrace:
    """After `run`, `flops` is the count for the share `coverage` of the blocks."""

    def __init__(self, grid: Grid, parameters: Parameters) -> None:
        self.grid, self.parameters = grid, parameters
        self.flops, self.coverage, self.batches = 0, 1.0, 0

    def run(self, observer: Observer) -> bool:
        """Returns False if even a sample is too long, or the kernel never ends."""
        tracer = _Tracer(self.parameters, observer, frozenset())
        code, blocks = tracer.code(), math.prod(self.grid)
        code.blocks_at_once = min(code.blocks_at_once, _BLOCKS_IN_A_SAMPLED_BATCH)
        machine = Machine(code, self.grid, self.parameters)
        # Blocks that share out their work as they go tell nothing about each other.
        whole = any(op.kind in Kind.LOOP and tracer.synchronizes(op) for op in tracer.flow.ops)

        def batches() -> Iterator[Batch]:
            for batch in machine.sample(lambda: not whole and tracer.lanes > SAMPLE_LANES, whole):
                self.batches += 1
                tracer.spend(4 * _LANES_FOR_A_TURN)
                yield batch

        try:
            machine.run(batches())
        except (_TooLong, Hang):
            return False
        self.flops, self.coverage = tracer.flops, machine.started / blocks if blocks else 1.0
        return True


def _steering(
    parameters: Parameters, flow: Dataflow, left_out: Set[Op]
) -> tuple[set[Value], set[Op]]:
    """The values that addresses and branches come from, and the memory ops that make them."""
    kept = [op for op in flow.ops if op not in left_out]
    roots = {value for op in kept for value in (*address_inputs(op), *control_inputs(op))}
    roots.update(op.regions[0].parameters[0] for op in kept if op.kind is Kind.FOR)
    group_of = {b: tuple(group) for group in overlapping_groups(parameters.buffers) for b in group}
    while True:
        needed = flow.ancestors(roots)
        made = {op for op in parameters.targets if not needed.isdisjoint(op.results)}
        read = {other for op in made for b in parameters.targets[op] for other in group_of[b]}
        made.update(op for op in parameters.writers if read.intersection(parameters.targets[op]))
        if needed.issuperset(inputs := [value for op in made for value in op.inputs]):
            return needed, made
        roots.update(inputs)


class _Watcher(Plain):
    def __init__(self, parameters: Parameters, observer: Observer) -> None:
        super().__init__(parameters.program)
        self.parameters, self.observer = parameters, observer
        self.lanes = 0

    def spend(self, lanes: int) -> None:
        self.lanes += lanes
        if self.lanes > _MAX_LANES:
            raise _TooLong

    def keeps(self, op: Op) -> bool:
        return op.kind is not Kind.PRINT

    def each_turn(self, loop: Op) -> Iterable[Step]:
        return [lambda batch: self.spend(_LANES_FOR_A_TURN + batch.size // 4)]

    def transfer(self, op: Op) -> Transfer:
        move = super().transfer(op)

        def observed(batch: Batch, site: Site) -> None:
            self.observer(op, batch, site)
            move(batch, site)

        return move if self.parameters.is_lookup(op) else observed


class _Tracer(_Watcher):
    def __init__(self, parameters: Parameters, observer: Observer, left_out: Set[Op]) -> None:
        super().__init__(parameters, observer)
        self.runs: Counter[Op] = Counter()
        self._left_out = left_out
        self._needed, self._made = _steering(parameters, self.flow, left_out)

    @property
    def flops(self) -> int:
        return sum(flops(op) * count for op, count in self.runs.items())

    def computes(self, value: Value) -> bool:
        return value in self._needed

    def keeps(self, op: Op) -> bool:
        if op.kind in Kind.EXIT:
            return True
        if op.kind in Kind.CONTROL:
            return op not in self._left_out
        return op in self.accesses or flops(op) > 0 or any(map(self.computes, op.results))

    def before(self, op: Op) -> Iterable[Step]:
        return ()

    def custom_fold(self, op: Op) -> Step:
        return Plain(self.program).custom_fold(op)  # `flops(op)` has counted its body

    def operation(self, op: Op) -> Iterable[Step]:
        def count(batch: Batch) -> None:
            self.runs[op] += batch.size

        steps: list[Step] = [count] if flops(op) or op in self.accesses else []
        if op in self._left_out:
            return steps
        if op in self.accesses:
            lanes = op.operand("pointer").type.size
            steps.append(lambda batch: self.spend(lanes * batch.size // 4))
            if op not in self._made:
                locate = self.locator(op)
                if not self.parameters.is_lookup(op):
                    steps.append(lambda batch: self.observer(op, batch, locate(batch)))
                return steps
        elif not any(map(self.computes, op.results)):
            return steps
        return [*steps, *super().operation(op)]
