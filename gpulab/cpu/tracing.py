"""Follows a launch's addresses and counts its FLOPs, without its data.

Only the arithmetic that addresses and branches need is run, so this is cheap even for a launch
that only a GPU could compute.
"""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from gpulab.cpu.batch import Batch
from gpulab.cpu.machine import Grid, Hang, Machine, Step
from gpulab.cpu.parameters import Parameters
from gpulab.cpu.plain import Plain, Transfer
from gpulab.cpu.sites import Site
from gpulab.errors import LaunchError
from gpulab.tileir import Op, Value
from gpulab.tileir.counts import DataDependence, address_inputs, control_inputs, flops
from gpulab.tileir.dataflow import EXITS, LOOPS

Observer = Callable[[Op, Batch, Site], None]

# The work that a trace may take, in lanes; a turn of a loop counts for many. Past it, give up.
_MAX_LANES = 2**26
_LANES_FOR_A_TURN = 2**11


class _TooLong(Exception):
    pass


@dataclass(frozen=True)
class Traced:
    """`unseen` holds the memory ops that the observer wasn't fully told about."""

    flops: int | None
    unseen: frozenset[Op]


def trace(
    grid: Grid, parameters: Parameters, observer: Observer, block: Grid | None = None
) -> Traced:
    """Tells `observer` of the accesses of every block, or of one."""
    blocks = 1 if block else grid[0] * grid[1] * grid[2]
    tracer = _Tracer(parameters, observer, blocks)
    try:
        tracer.spend(blocks)
        _run(Machine(tracer.code(), grid, parameters), block)
    except (_TooLong, Hang):
        return Traced(None, frozenset(tracer.accesses))
    known = not any(flops(op) for op in tracer.dependence.ops)
    return Traced(tracer.flops if known else None, frozenset(tracer.unseen))


def watch(grid: Grid, parameters: Parameters, observer: Observer, block: Grid) -> None:
    """Runs one block on the data, as far as it gets alone, and tells `observer` of its accesses."""
    with suppress(_TooLong, LaunchError):
        _run(Machine(_Watcher(parameters, observer).code(), grid, parameters), block)


def _run(machine: Machine, block: Grid | None) -> None:
    machine.run(block and [machine.batch_of(*(range(i, i + 1) for i in block))])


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
        return op.name != "print_tko"

    def each_turn(self, loop: Op) -> Iterable[Step]:
        return [lambda batch: self.spend(_LANES_FOR_A_TURN + batch.size // 4)]

    def transfer(self, op: Op) -> Transfer:
        move = super().transfer(op)

        def observed(batch: Batch, site: Site) -> None:
            self.observer(op, batch, site)
            move(batch, site)

        return move if self.parameters.is_lookup(op) else observed


class _Tracer(_Watcher):
    def __init__(self, parameters: Parameters, observer: Observer, blocks: int) -> None:
        super().__init__(parameters, observer)
        self.flops = 0
        self.dependence = dependence = DataDependence(self.program, parameters.is_lookup)
        self.unseen = {
            op
            for op in self.accesses
            if op in dependence.ops
            or not dependence.values.isdisjoint(address_inputs(op))
            or op.operand("pointer").type.size * blocks > _MAX_LANES // 4
        }
        known = [op for op in self.flow.ops if op not in dependence.ops and op not in self.unseen]
        roots = (value for op in known for value in (*address_inputs(op), *control_inputs(op)))
        self._needed = self.flow.ancestors(roots)
        # A `while` loop's variables also show whether it gets anywhere.
        variables = (v for op in known if op.name == "loop" for v in op.regions[0].parameters)
        self._needed |= self.flow.ancestors(set(variables) - dependence.values)

    def computes(self, value: Value) -> bool:
        return value in self._needed

    def keeps(self, op: Op) -> bool:
        if op.name == "yield" or (op.name in EXITS and op in self.dependence.ops):
            return True
        structural = op.name in ("if", *LOOPS, *EXITS) or op in self.accesses
        wanted = structural or flops(op) > 0 or any(map(self.computes, op.results))
        return wanted and op not in self.dependence.ops

    def before(self, op: Op) -> Iterable[Step]:
        return ()

    def operation(self, op: Op) -> Iterable[Step]:
        count = flops(op)

        def count_flops(batch: Batch) -> None:
            self.flops += count * batch.size

        steps: list[Step] = [count_flops] if count else []
        if op in self.accesses and not self.parameters.is_lookup(op):
            if op not in self.unseen:
                locate, lanes = self.locator(op), op.operand("pointer").type.size

                def observe(batch: Batch) -> None:
                    self.spend(lanes * batch.size // 4)
                    self.observer(op, batch, locate(batch))

                steps.append(observe)
        elif any(map(self.computes, op.results)):
            steps += super().operation(op)
        return steps
