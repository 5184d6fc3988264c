"""Copies programs with changes. No program is changed in place, since analyses are cached by it."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace

from gpulab.tileir.builder import Builder
from gpulab.tileir.counts import control_inputs
from gpulab.tileir.dataflow import Dataflow, carried, exits_of, initial
from gpulab.tileir.ir import Op, Program, Region, Value
from gpulab.tileir.kinds import Kind

# Takes an op of the old program. Returns the values that replace its results, or None to copy it.
Rule = Callable[["Rewriter", Op], Sequence[Value] | None]


class Rewriter(Builder):
    """A builder that also copies ops. `new` has what stands for each old value."""

    def __init__(self, rule: Rule = lambda rewriter, op: None) -> None:
        super().__init__()
        self.rule = rule
        self.new: dict[Value, Value] = {}

    def inputs(self, op: Op) -> list[Value]:
        return [self.new[value] for value in op.inputs]

    def substitute(self, old: Sequence[Value], new: Sequence[Value]) -> None:
        before, after = ([value.type for value in values] for values in (old, new))
        if before != after:
            raise ValueError(f"Values of the types {after} can't stand for {before}.")
        self.new.update(zip(old, new, strict=True))

    def copy(self, op: Op) -> tuple[Value, ...]:
        """Adds a copy of the op, on the new values. Only the ops in its regions go to the rule."""
        operands = {key: tuple(self.new[v] for v in group) for key, group in op.operands.items()}
        regions = tuple(map(self.copy_region, op.regions))
        copy = replace(op, operands=operands, attrs=dict(op.attrs), regions=regions)
        return self.add(copy, (value.type for value in op.results))

    def run(self, ops: Iterable[Op]) -> None:
        """Gives each op to the rule. What that builds gets the op's lines."""
        outer = self.location, self.call_site
        for op in ops:
            self.location, self.call_site = op.location, op.call_site
            results = self.rule(self, op)
            self.substitute(op.results, self.copy(op) if results is None else results)
        self.location, self.call_site = outer

    def inline(self, program: Program, arguments: Sequence[Value]) -> None:
        """Adds a whole program, so that more can follow it."""
        *ops, end = program.body.ops
        if early := [op for op in program.body.find(Kind.RETURN) if op is not end]:
            raise ValueError(
                f"A kernel that returns early, at {early[0].location}, can't be inlined."
            )
        self.substitute(program.body.parameters, arguments)
        self.run(ops)

    def copy_region(self, region: Region) -> Region:
        def body(*parameters: Value) -> Sequence[Value]:
            self.substitute(region.parameters, parameters)
            self.run(region.ops)
            return ()

        return self.region((value.type for value in region.parameters), body, None)


def rewrite(program: Program, rule: Rule = lambda rewriter, op: None) -> Program:
    """A program with the same parameters and hints."""
    rewriter = Rewriter(rule)
    body = rewriter.copy_region(program.body)
    return replace(program, body=body, value_count=rewriter.value_count)


def without_dead_code(program: Program) -> Program:
    """Drops the ops, loop variables and results of branches that no effect depends on."""
    flow = Dataflow(program)
    live, needed = live_parts(program, flow)
    targets = {
        exit: carried(op) if exit.kind is Kind.CONTINUE else op.results
        for op in program.body.find(Kind.CONTROL)
        for exit in exits_of(op)
    }

    def kept(values: Sequence[Value], targets: Sequence[Value]) -> tuple[Value, ...]:
        return tuple(v for v, target in zip(values, targets, strict=True) if target in needed)

    def pruned(op: Op) -> Op:
        if op in targets:
            return replace(op, operands={"values": kept(op.inputs, targets[op])})
        if op.kind not in Kind.CONTROL:
            return op
        operands = op.operands
        if op.kind in Kind.LOOP:
            operands = {"values": control_inputs(op) + kept(initial(op), carried(op))}
        results = kept(op.results, carried(op) if op.kind is Kind.FOR else op.results)
        regions = tuple(Region(kept(r.parameters, r.parameters), inside(r)) for r in op.regions)
        return replace(op, results=results, operands=operands, regions=regions)

    def inside(region: Region) -> list[Op]:
        return [
            pruned(op)
            for op in region.ops
            if op in live
            or op.kind is Kind.YIELD
            or (op.kind is Kind.ASSUME and op.inputs[0] in needed)
        ]

    return rewrite(replace(program, body=Region(program.body.parameters, inside(program.body))))


def live_parts(
    program: Program, flow: Dataflow, without: Collection[Op] = ()
) -> tuple[set[Op], set[Value]]:
    """The ops and values that the program's effects depend on, ignoring the ops in `without`."""
    ops = [op for op in program.body.walk() if op not in without]
    live = {op for op in ops if op.orders_accesses or op.kind is Kind.RETURN}
    while True:
        roots: list[Value] = []
        for op in live:
            if op.kind in Kind.CONTROL:
                roots += control_inputs(op) + op.regions[0].parameters[: op.kind is Kind.FOR]
            elif op.kind not in Kind.EXIT:
                roots += (value for inner in op.walk() for value in inner.inputs)
        needed = flow.ancestors(roots)
        more = {
            op for op in ops if not (needed.isdisjoint(op.results) and live.isdisjoint(op.walk()))
        }
        more.update(exit for op in live if op.kind in Kind.LOOP for exit in exits_of(op))
        if more <= live:
            return live, needed
        live |= more
