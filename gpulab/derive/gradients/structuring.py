"""Removes jumps, so that every region can be run backwards.

Afterwards each region has one exit, at its end, and no branch or loop hands on an array. The only
`while` loops left are those that count the turns of the `for` loops which replace them.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpulab.derive.gradients.refusals import refusal, repeats
from gpulab.tileir.dataflow import carried, exits_of, initial
from gpulab.tileir.ir import Op, Program, Region, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import Rewriter, rewrite

Values = Sequence[Value]
# What follows each kind of exit, and gives the results of the region that is being built. An exit
# whose kind is missing is known not to be taken.
Ends = Mapping[Kind, Callable[[Values], Values]]


def structured(program: Program) -> Program:
    program, b = _without_returns_in_loops(program), _Structurer()

    def body(*parameters: Value) -> Values:
        b.substitute(program.body.parameters, parameters)
        return b.block(program.body.ops, {Kind.RETURN: list}, ())

    region = b.region((value.type for value in program.body.parameters), body, "return")
    return replace(program, body=region, value_count=b.value_count)


def zeros(b: Rewriter, like: Values) -> list[Value]:
    """Zeros of the same types, to stand for values that nothing will read."""
    return [
        b.op("int_to_ptr", b.constant(0, "i64"), element="ptr")
        if value.type.element == "ptr"
        else b.constant(0, value.type.element, value.type.shape)
        for value in like
    ]


def _without_returns_in_loops(program: Program) -> Program:
    """Turns each `return` in a `while` into a `break` with a flag. cuTile does so in a `for`."""
    loops: list[Op] = []

    def leave(b: Rewriter) -> Values:
        if loops:
            return b.emit("break", *zeros(b, loops[-1].results), b.constant(True, "i1"))
        return b.emit("return")

    def rule(b: Rewriter, op: Op) -> Values | None:
        if op.kind is Kind.WHILE and op.regions[0].find(Kind.RETURN):
            loops.append(op)
            body = b.copy_region(op.regions[0])
            loops.pop()
            *results, returned = b.emit("loop", *b.inputs(op), regions=(body,))
            sides = b.region((), partial(leave, b), None), b.region((), tuple)
            b.emit("if", returned, regions=sides)
            return results
        if op.kind is Kind.BREAK and loops and op in exits_of(loops[-1]):
            return b.emit("break", *b.inputs(op), b.constant(False, "i1"))
        return leave(b) if op.kind is Kind.RETURN else None

    return rewrite(program, rule)


def _jumps(op: Op) -> bool:
    """Whether it is a branch that may end otherwise than by going on."""
    inner = (each for region in op.regions for each in region.ops)
    return op.kind is Kind.IF and any(
        (each.kind in Kind.EXIT and each.kind is not Kind.YIELD) or _jumps(each) for each in inner
    )


def _gives_array(op: Op) -> bool:
    return any(value.type.element == "ptr" for value in op.results)


def _can_end(ops: Sequence[Op], kinds: set[Kind]) -> bool:
    """Whether running these ops may reach an exit of one of these kinds."""
    for place, op in enumerate(ops):
        if op.kind in Kind.EXIT:
            return op.kind in kinds
        if _jumps(op):
            onward = {Kind.YIELD} if _can_end(ops[place + 1 :], kinds) else set()
            return any(_can_end(side.ops, kinds - {Kind.YIELD} | onward) for side in op.regions)
    return False


class _Structurer(Rewriter):
    def block(self, ops: Sequence[Op], ends: Ends, like: Values) -> Values:
        """Copies the ops without their jumps, and returns what `ends` makes of the exit they reach.

        The results have the same types as `like`.
        """
        for place, op in enumerate(ops):
            self.location, self.call_site = op.location, op.call_site
            if op.kind in Kind.EXIT:
                return ends[op.kind](self.inputs(op))
            if op.kind not in Kind.CONTROL:
                self.run([op])
                continue
            rest = ops[place + 1 :]
            go_on = partial(self._go_on, op, rest, ends, like)
            if op.kind is Kind.IF and (_jumps(op) or _gives_array(op)):
                inner = {kind: end for kind, end in ends.items() if kind is not Kind.YIELD}
                onward = {Kind.YIELD: go_on} if _can_end(rest, {*ends}) else {}
                return self._fork(op, inner | onward, like)
            if op.kind is Kind.WHILE and _gives_array(op):
                return self._while(op, go_on, like)
            if op.kind is Kind.IF:
                results = self._branch(op, {Kind.YIELD: list}, op.results)
            elif op.kind is Kind.FOR:
                results = self._for(op, self.inputs(op)[:3])
            else:
                results = self._while(op, list, op.results)
            self.substitute(op.results, results)
        raise AssertionError("A region ends with an exit.")

    def _go_on(self, op: Op, rest: Sequence[Op], ends: Ends, like: Values, given: Values) -> Values:
        self.substitute(op.results, given)
        return self.block(rest, ends, like)

    def _branch(self, op: Op, ends: Ends, like: Values) -> Values:
        sides = [side for side in op.regions if _can_end(side.ops, {*ends})]
        bodies = [partial(self.block, side.ops, ends, like) for side in sides]
        return self.if_(self.new[op.inputs[0]], *bodies) if len(bodies) == 2 else bodies[0]()

    def _fork(self, op: Op, ends: Ends, like: Values) -> Values:
        """What follows the branch moves into the side that goes on. If both do, a flag skips it."""
        if _gives_array(op) or Kind.YIELD not in ends or len([*exits_of(op)]) < 2:
            return self._branch(op, ends, like)

        def flagged(kind: Kind, given: Values) -> Values:
            if kind is Kind.YIELD:
                return self.constant(False, "i1"), *zeros(self, like), *given
            return self.constant(True, "i1"), *ends[kind](given), *zeros(self, op.results)

        both = [op.inputs[0], *like, *op.results]
        left, *values = self._branch(op, {kind: partial(flagged, kind) for kind in ends}, both)
        final, given = values[: len(like)], values[len(like) :]
        return self.if_(left, lambda: final, lambda: ends[Kind.YIELD](given))

    def _for(self, op: Op, bounds: Values) -> Values:
        """Writes either kind of loop as a `for`, which carries only the variables that change."""
        [region], state = op.regions, [self.new[value] for value in initial(op)]
        turns = [exit.inputs for exit in exits_of(op) if exit.kind is Kind.CONTINUE]
        places = [i for i, v in enumerate(carried(op)) if any(turn[i] is not v for turn in turns)]
        if any(state[i].type.element == "ptr" for i in places):
            raise refusal(
                op, "this loop changes an array variable. Slice or index it in each turn."
            )

        def moving(values: Values) -> Values:
            return [values[i] for i in places]

        def merged(values: Values) -> Values:
            new = dict(zip(places, values, strict=True))
            return [new.get(i, value) for i, value in enumerate(state)]

        def body(counter: Value, *values: Value) -> Values:
            counters = [counter] if op.kind is Kind.FOR else []
            self.substitute(region.parameters, [*counters, *merged(values)])
            return self.block(region.ops, {Kind.CONTINUE: moving}, values)

        start, stop, step = bounds
        results = self.for_(start, stop, step, moving(state), body)
        self.last.attrs["counter"] = op.attrs.get("counter")
        self.last.location = op.location
        return merged(results)

    def _while(self, op: Op, end: Callable[[Values], Values], like: Values) -> Values:
        """Writes a `for` loop for the whole turns, and then the last turn as far as its `break`."""
        [region] = op.regions
        if not _can_end(region.ops, {Kind.BREAK}):
            raise refusal(op, "this loop never ends.")
        state: Values = self.inputs(op)
        if repeats(op):
            zero, one = self.constant(0, "i32"), self.constant(1, "i32")
            state = self._for(op, (zero, self._turns(op, zero), one))
        self.substitute(region.parameters, state)
        return self.block(region.ops, {Kind.BREAK: end}, like)

    def _turns(self, loop: Op, zero: Value) -> Value:
        """Counts a `while` loop's whole turns, by running it without its writes."""
        region: Region = loop.regions[0]
        exits = set(exits_of(loop))

        def body(count: Value, *values: Value) -> Values:
            def rule(b: Rewriter, op: Op) -> Values | None:
                if op.kind in Kind.EFFECT:
                    return zeros(b, op.results)
                if op in exits and op.kind is Kind.CONTINUE:
                    more = b.op("addi", count, 1)
                    b.last.attrs["names"] = ("turns",)
                    return b.emit("continue", more, *b.inputs(op))
                return b.emit("break", count) if op in exits else None

            self.substitute(region.parameters, values)
            outer, self.rule = self.rule, rule
            self.run(region.ops)
            self.rule = outer
            return ()

        first = zero, *self.inputs(loop)
        counting = self.region((value.type for value in first), body, None)
        return self.op("loop", *first, regions=(counting,))
