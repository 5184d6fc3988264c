"""Which of a kernel's parameters each op reads and writes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

from gpulab.tileir.dataflow import Dataflow
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import Kind


@dataclass(frozen=True)
class Access:
    """One memory op. It may touch any of `parameters`, which count the program's own.

    A list of arrays is one parameter that points at a table. `in_list` says that the op touches
    the arrays in the table, not the table itself.
    """

    op: Op
    parameters: tuple[int, ...]
    in_list: bool
    result_used: bool

    @property
    def reads(self) -> bool:
        return self.op.kind is not Kind.STORE

    @property
    def writes(self) -> bool:
        return self.op.kind is not Kind.LOAD

    @property
    def tile(self) -> tuple[int, ...]:
        """The shape of what it loads or stores."""
        view = self.op.attrs.get("view")
        return view.tile if view else self.op.operand("pointer").type.shape

    @cached_property
    def atomic(self) -> bool:
        """Whether it is atomic as other blocks see it."""
        return self.op.attrs["order"] != "weak" and self.op.attrs.get("scope") != "block"

    @property
    def acquires(self) -> bool:
        # An acquire whose result is dropped may have run before the release: it orders nothing.
        return self.atomic and self.result_used and self.op.attrs["order"] in ("acquire", "acq_rel")

    @property
    def releases(self) -> bool:
        return self.atomic and self.op.attrs["order"] in ("release", "acq_rel")


_known: WeakKeyDictionary[Program, dict[Op, Access]] = WeakKeyDictionary()


def accesses(program: Program) -> dict[Op, Access]:
    """Every memory op of the program, in program order."""
    if program not in _known:
        flow = Dataflow(program)
        memory_ops = (op for op in flow.ops if op.kind in Kind.MEMORY)
        _known[program] = {op: _access(program, flow, op) for op in memory_ops}
    return _known[program]


def read_and_written(program: Program, targets: Mapping[Op, Sequence[Any]]) -> tuple[set, set]:
    """Which targets are read, and which written. `targets` has those that each op may touch."""
    known = accesses(program).values()
    return (
        {each for access in known if access.reads for each in targets[access.op]},
        {each for access in known if access.writes for each in targets[access.op]},
    )


def may_be_hoisted(flow: Dataflow, load: Op) -> bool:
    """Whether cuTile may have moved the load out of a loop, above a test that guards it there.

    That is so if only later loops use what it loads. A helper with an early `return` is a loop too.
    """
    later = flow.ops[flow.ops.index(load) + 1 :]
    in_loops = {inner for op in later if op.kind in Kind.LOOP for inner in op.regions[0].walk()}
    derived = set(load.results)
    for op in later:
        if op not in in_loops and not derived.isdisjoint(op.inputs):
            if op.kind in Kind.EFFECT | Kind.EXIT | Kind.LOOP:
                return False
            derived.update(op.results)
    return load.kind is Kind.LOAD and any(not derived.isdisjoint(op.inputs) for op in in_loops)


def _access(program: Program, flow: Dataflow, op: Op) -> Access:
    """Follows the op's pointer back to the parameters that it may come from."""

    def origins(value: Value) -> list[Value]:
        producer = flow.producer.get(value)
        if producer and producer.kind is Kind.LOAD:
            return [producer.operand("pointer")]
        if producer and (value.type.element != "ptr" or producer.kind is Kind.BITCAST):
            return list(producer.inputs[:1])  # an address on its way out of a list's table
        return [source for source in flow.sources[value] if source.type.element == "ptr"]

    chain = flow.ancestors([op.operand("pointer")], origins)
    return Access(
        op,
        parameters=tuple(i for i, value in enumerate(program.body.parameters) if value in chain),
        in_list=any(value.type.element != "ptr" for value in chain),
        result_used=any(flow.uses[result] for result in op.results),
    )
