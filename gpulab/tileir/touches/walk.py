"""Runs a program on forms in place of numbers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from weakref import WeakKeyDictionary

from gpulab.tileir.counts import DataDependence, address_inputs
from gpulab.tileir.dataflow import carried, exits_of, initial
from gpulab.tileir.effects import accesses
from gpulab.tileir.ir import INTEGER_BITS, Op, Program, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.touches import rules
from gpulab.tileir.touches.forms import Atom, Form, call, constant, lane, symbol
from gpulab.tileir.touches.rules import ONE, ZERO, ceiling, limits, negated, small
from gpulab.tileir.touches.touch import Touch, TouchedAxis, Unknown

Forms = tuple[Form | None, ...]


def touches(program: Program) -> dict[Op, Touch | Unknown]:
    """For every memory op, in program order."""
    walk, data = _walked(program)
    return {
        op: walk.found.get(op)
        or (Unknown.OTHER if data.isdisjoint(address_inputs(op)) else Unknown.DATA)
        for op in accesses(program)
    }


def loop_counters(program: Program) -> dict[Op, Form | None]:
    """For every `for` loop, an atom whose arguments are its start, stop and step."""
    forms = _walked(program)[0].forms
    return {op: forms.get(op.regions[0].parameters[0]) for op in program.body.find(Kind.FOR)}


def integer_forms(program: Program) -> Mapping[Value, Form | None]:
    """Each value equals its form but for a multiple of 2**bits, where the form's provisos hold."""
    return _walked(program)[0].forms


_walks: WeakKeyDictionary[Program, tuple["_Walk", set[Value]]] = WeakKeyDictionary()


def _walked(program: Program) -> tuple["_Walk", set[Value]]:
    """The program's finished walk, and its values that depend on data. Both are cached."""
    if program not in _walks:
        _walks[program] = _walk(program)
    return _walks[program]


def _walk(program: Program) -> tuple["_Walk", set[Value]]:
    known = accesses(program)
    tables = {access.parameters for access in known.values() if access.in_list}
    dependence = DataDependence(
        program, lambda op: known[op].parameters in tables and not known[op].in_list
    )
    walk = _Walk(program, dependence)
    walk.run(program.body.ops, (), ())
    return walk, dependence.values


class _NoForm(Exception):
    pass


class _Departure(NamedTuple):
    """A way out of a region, the conditions on the path to it, and the values that it hands on."""

    kind: Kind
    when: Forms
    values: Forms


class _Walk:
    """`forms` has each value's form, and `found` each memory op's touch.

    Its methods hand down the `counters` of the enclosing loops, and in `when` the conditions on the
    path. None stands for one that has no form.
    """

    def __init__(self, program: Program, dependence: DataDependence) -> None:
        self.flow = dependence.flow
        self.found: dict[Op, Touch | None] = {}
        self.forms: dict[Value, Form | None] = {}
        for position, value in enumerate(program.body.parameters):
            element = value.type.element
            if element == "ptr" or element in INTEGER_BITS:
                name = "array" if element == "ptr" else "parameter"
                self.forms[value] = symbol(name, position, *_range_of(value))

    def of(self, values: Sequence[Value]) -> Forms:
        return tuple(map(self.forms.get, values))

    def bind(self, values: Sequence[Value], forms: Sequence[Form | None]) -> None:
        self.forms.update(zip(values, forms, strict=True))

    def read(self, value: Value, signed: bool = True) -> Form:
        if (form := self.forms.get(value)) is None:
            raise _NoForm
        return rules.read(form, value.type.element, signed)

    def run(self, ops: list[Op], counters: Forms, when: Forms) -> list[_Departure]:
        departures = []
        for op in ops:
            self.bind(op.results, [None] * len(op.results))
            try:
                if op.kind in Kind.EXIT:
                    departures.append(_Departure(op.kind, when, self.of(op.inputs)))
                elif op.kind in Kind.CONTROL:
                    follow = {Kind.IF: self._if, Kind.FOR: self._for, Kind.WHILE: self._while}
                    ways = follow[op.kind](op, counters, when)
                    stay = [way for way in ways if way.kind is Kind.YIELD]
                    self.bind(op.results, _merged(stay, len(when), len(op.results)))
                    if len(stay) < len(ways):
                        departures += [way for way in ways if way.kind is not Kind.YIELD]
                        ends = [
                            way._replace(values=(constant(int(way.kind is Kind.YIELD)),))
                            for way in ways
                        ]
                        when += _merged(ends, len(when), 1)
                elif op.kind in Kind.MEMORY:
                    self.found[op] = None
                    self.found[op] = self._touch(op, counters, when)
                elif op.kind is Kind.GRID:
                    self.bind(op.results, [rules.GRID[op.name](axis) for axis in range(3)])
                elif op.kind is Kind.TILE_COUNT:
                    view, shape = op.attrs["view"], op.operands["shape"]
                    axes = zip(view.order, map(constant, view.steps), strict=True)
                    self.bind(op.results, [ceiling(self.read(shape[a]), n) for a, n in axes])
                elif len(op.results) == 1:
                    self.bind(op.results, [rules.result_of(op, self.of(op.inputs))])
            except _NoForm:
                pass
        return departures

    # Each of these three gives the ways out of its op. A yield is one that goes on after it.

    def _if(self, op: Op, counters: Forms, when: Forms) -> list[_Departure]:
        [condition] = self.of(op.inputs)
        sides = zip(op.regions, (condition, condition and negated(condition)), strict=True)
        return [way for side, c in sides for way in self.run(side.ops, counters, (*when, c))]

    def _while(self, op: Op, counters: Forms, when: Forms) -> list[_Departure]:
        # cuTile writes a helper with an early `return` as a loop that never repeats.
        repeats = any(exit.kind is Kind.CONTINUE for exit in exits_of(op))
        self.bind(carried(op), [None if repeats else form for form in self.of(initial(op))])
        ways = self.run(op.regions[0].ops, counters, when + (None,) * repeats)
        return [
            way._replace(kind=Kind.YIELD) if way.kind is Kind.BREAK else way
            for way in ways
            if way.kind is not Kind.CONTINUE
        ]

    def _for(self, op: Op, counters: Forms, when: Forms) -> list[_Departure]:
        body, variables = op.regions[0], carried(op)
        index, signed = body.parameters[0], not op.attrs["unsigned"]
        returns = [_Departure(Kind.RETURN, (*when, None), ())] * bool(body.find(Kind.RETURN))
        when += (None,) * len(returns)
        counter: Form | None = None
        now: Forms = (None,) * len(variables)
        last = now
        try:
            start, stop, step = (self.read(value, signed) for value in op.inputs[:3])
            passed = (stop + step - 1).within(-(2**64), limits(index.type.element, signed)[1])
            step = step.within(1, 2**64).provided(passed)
            counter = Atom("counter", index.number, (start, stop, step)).form
            gains = list(zip(self.of(initial(op)), self._gains(op, counter), strict=True))
            turns = (counter - start) // step, call("max", ceiling(stop - start, step), ZERO)
            now, last = (tuple(small(x and by and x + by * n) for x, by in gains) for n in turns)
        except _NoForm:
            pass
        self.bind(body.parameters, (counter, *now))
        self.run(body.ops, (*counters, counter), when)
        return [*returns, _Departure(Kind.YIELD, when, last)]

    def _gains(self, loop: Op, counter: Form) -> Iterator[Form | None]:
        """What each turn adds to each of the loop's variables, where that is always the same.

        It runs the body once on a symbol for each variable, and subtracts that from the new value.
        """
        body, variables = loop.regions[0], carried(loop)
        before = [
            first and Atom("variable", v.number, rules.lanes(v.type), _range_of(v)).form
            for v, first in zip(variables, self.of(initial(loop)), strict=True)
        ]
        self.bind(body.parameters, (counter, *before))
        ways = self.run(body.ops, (), ()) if any(before) else []
        after = _merged([way for way in ways if way.kind is Kind.CONTINUE], 0, len(before))
        own = {("variable", value.number) for value in variables}
        for old, new in zip(before, after, strict=True):
            gain = old and new and new - old
            forms = [gain, *(proviso.form for proviso in gain.provisos)] if gain else []
            varies = any((a.name, a.number) in own for form in forms for a in form.atoms())
            yield None if varies or not gain or counter.atom in set(gain.atoms()) else gain

    def _touch(self, op: Op, counters: Forms, when: Forms) -> Touch:
        pointer, masks = op.operand("pointer"), self._parts(op.operands.get("mask", ()), "andi")
        axes = self._view_axes(op) if "view" in op.attrs else []
        offset = None if "view" in op.attrs else self.flow.operands_of(pointer, "offset")
        if offset and offset[1].type.element == "i64":
            pointer = offset[0]
            axes = [self._gathered_axis(term, masks) for term in self._parts(offset[1:], "addi")]
        if (address := self.forms.get(pointer)) is None:
            raise _NoForm
        array = next((atom for atom in address.atoms() if atom.name == "array"), None)
        if not array or any(atom.name == "array" for atom in (address - array.form).atoms()):
            raise _NoForm
        when += self.of(masks)
        return Touch(
            array.number,
            address - array.form,
            tuple(axes),
            tuple(filter(None, counters)),
            tuple(form for form in when if form and (form != ONE or form.provisos)),
            None not in counters + when,
        )

    def _view_axes(self, op: Op) -> list[TouchedAxis]:
        view, axes = op.attrs["view"], {}
        for i, (axis, value) in enumerate(zip(view.order, op.operands["index"], strict=True)):
            index, place = self.read(value), lane(i, view.tile[i])
            sparse = i == view.sparse_axis
            axes[axis] = TouchedAxis(
                rules.moved(index, [place]) if sparse else index * view.steps[i] + place,
                self.read(op.operands["strides"][axis]),
                self.read(op.operands["shape"][axis]),
            )
        return [axes[axis] for axis in sorted(axes)]

    def _gathered_axis(self, term: Value, masks: list[Value]) -> TouchedAxis:
        """The axis for one term, `index * stride`, of a gather's offset.

        Its test of bounds is taken out of `masks`, and gives the size. cuTile tests both ends with
        one unsigned comparison.
        """
        factors = self.flow.operands_of(term, "muli")
        index, stride = map(self.read, factors) if factors else (self.read(term), ONE)
        for mask in masks:
            test = self.flow.operands_of(mask, "cmpi", predicate="lt", signed=False)
            if factors and test and test[0] is factors[0] and self.forms.get(test[1]):
                masks.remove(mask)
                return TouchedAxis(index, stride, self.read(test[1]).within(0, 2**63))
        return TouchedAxis(index, stride, None)

    def _parts(self, values: Sequence[Value], joined_by: str) -> list[Value]:
        parts = []
        for value in values:
            operands = self.flow.operands_of(value, joined_by)
            parts += self._parts(operands, joined_by) if operands else [value]
        return parts


def _range_of(value: Value) -> tuple[int, int]:
    return limits(value.type.element, value.type.element != "i1")


def _merged(ways: list[_Departure], shared: int, count: int) -> Forms:
    """The values after one of the `ways` was taken. Their first `shared` conditions hold."""
    values: Forms = ways[-1].values if ways else (None,) * count
    for way in ways[-2::-1]:
        taken: Form | None = ONE
        for condition in way.when[shared:]:
            taken = small(taken and condition and call("where", taken, condition, ZERO))
        values = tuple(
            x and y and (x.provided(y) if x == y else small(taken and call("where", taken, x, y)))
            for x, y in zip(way.values, values, strict=True)
        )
    return values
