"""Builds the backward program. Each region is computed again, and then its ops are taken back."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial

from gpulab.derive.gradients import rules
from gpulab.derive.gradients.activity import WRITES, last_values
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.parameters import DerivedParameters
from gpulab.derive.gradients.recipes import Recipe
from gpulab.derive.gradients.structuring import zeros
from gpulab.derive.gradients.terms import Term, constant, is_float, wide
from gpulab.derive.gradients.twins import TwinAccess
from gpulab.derive.inputs import identifier
from gpulab.derive.ownership import Sharing
from gpulab.tileir.counts import address_inputs
from gpulab.tileir.dataflow import carried, initial
from gpulab.tileir.ir import Op, Region, TileType, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.specs import ListSpec, ScalarSpec
from gpulab.tileir.printer.user_names import UserNames
from gpulab.tileir.rewriting import Rewriter

Values = Sequence[Value]


class Reverser(Rewriter):
    """Writes the whole backward program when it is constructed.

    `gradients` has, for a value of the forward program, the sum that it has got so far. `sums` has
    a made-up value for each deferred load, under which that load's gradient is summed.
    """

    def __init__(self, forward: Forward, recipe: Recipe) -> None:
        super().__init__(lambda _, op: self._again(op))
        self.forward, self.recipe = forward, recipe
        self.activity = forward.activity_beside(recipe.products)
        self.facts = self.activity.facts
        self.twins = {twin.place: twin for twin in recipe.twins}
        self.rings = dict(recipe.rings)
        self.gradients: dict[Value, Term] = {}
        self.sums = {op: Value(-1, op.type) for op in recipe.deferred}
        self.names = UserNames(self.facts)
        self.sum_names = {
            total: f"{identifier(forward.inputs[forward.places[op]].name)}_sum"
            for op, total in self.sums.items()
        }
        self.makers: dict[Value, Op] = {}
        self.grid: dict[str, Value] = {}  # what stands for the forward's block, and for their count
        self.given = DerivedParameters(self, forward, recipe)
        self._kernel()

    def add(self, op: Op, types: Iterable[TileType]) -> tuple[Value, ...]:
        results = super().add(op, types)
        self.makers.update(dict.fromkeys(results, self.last))
        return results

    def _kernel(self) -> None:
        """Writes the body: one sweep, or a loop over the forward's blocks and then the sums."""
        body, axis = self.forward.program.body, self.recipe.axis
        if axis is None:
            self._sweep(body, ())
            return
        places, counts = self.emit("get_tile_block_id"), self.emit("get_num_tile_blocks")
        self.block = Term(self, places[0])
        for along in range(1, self.recipe.rank):
            self.block = self.block * Term(self, counts[along]) + Term(self, places[along])
        self.grid["get_num_tile_blocks"] = self.given.blocks
        outer = self._taken_by(body.ops)

        def turn(block: Value, *sums: Value) -> Values:
            self.grid["get_tile_block_id"] = block
            return self._within(outer, sums, partial(self._sweep, body, ()))

        totals = self.for_(places[axis], self.given.blocks, counts[axis], self._all(outer), turn)
        self.last.attrs["counter"], self.grid["get_tile_block_id"] = "block", places[axis]
        self._take(outer, totals)
        needed = self.activity.flow.ancestors(v for op in self.sums for v in address_inputs(op))
        self.run(op for op in body.walk() if not needed.isdisjoint(op.results))
        for op, total in self.sums.items():
            self._place(op).add(self.gradients[total])
        for place in self.twins:
            if isinstance(self.forward.inputs[place].spec, ScalarSpec):
                self.given.add_to_scalar(place, self.gradients[body.parameters[place]])

    # The forward pass again.

    def _again(self, op: Op) -> Values | None:
        """The rule for copying a forward op. It drops writes, and uses the forward's block ids."""
        if op.kind in WRITES:
            return zeros(self, op.results)
        if stand_in := self.grid.get(op.name):
            return [stand_in if a == self.recipe.axis else v for a, v in enumerate(self.copy(op))]
        return None

    def _value(self, value: Value) -> Term:
        number = self.facts.number(value)
        if number is not None:
            return constant(self, number, value.type.element)
        return Term(self, self.new[self.facts.unbroadcast(value)])

    def _factor(self, value: Value, element: str) -> Term:
        """The value as a rule computes with it."""
        number = self.facts.number(value)
        if not is_float(value):
            return self._value(value)
        return (
            self._value(value).cast(element) if number is None else constant(self, number, element)
        )

    # Sums of gradients.

    def _give(self, value: Value, term: Term | None) -> None:
        """Adds a term to the value's gradient, if the value needs one."""
        if term and (value in self.activity.values or value in self.sums.values()):
            term = term.cast(wide(value.type.element))
            self.gradients[value] = (
                self.gradients[value] + term if value in self.gradients else term
            )

    def _of(self, value: Value) -> Term:
        return self.gradients.get(value) or constant(self, 0, wide(value.type.element))

    def _all(self, values: Values) -> list[Value]:
        whole = [self._of(value).spread(value.type.shape) for value in values]
        return [self._named(*pair).value for pair in zip(values, whole, strict=True)]

    def _take(self, values: Values, gradients: Values) -> None:
        """Sets the gradients of these values, in place of what they had."""
        self.gradients.update((v, Term(self, d)) for v, d in zip(values, gradients, strict=True))

    def _taken_by(self, ops: Sequence[Op]) -> list[Value]:
        sums = (self.sums[each] for op in ops for each in op.walk() if each in self.sums)
        return [*self.activity.taken_by(ops), *sums]

    def _within(
        self, outer: Values, sums: Values | None, work: Callable[[], Values | None]
    ) -> Values:
        """Runs `work` as the body of a branch or a loop.

        The gradients of the `outer` values start from `sums`, or else from what they are outside.
        It returns those gradients as they are afterwards, followed by the results of `work`.
        """
        outside = self.gradients
        self.gradients = {value: outside[value] for value in outer if value in outside}
        if sums is not None:
            self._take(outer, sums)
        more = work() or ()
        results, self.gradients = [*self._all(outer), *more], outside
        return results

    # Backwards.

    def _sweep(self, region: Region, seeds: Sequence[Term | None]) -> None:
        """Runs a region forwards, and then backwards from `seeds`, the gradients of its results."""
        *ops, end = region.ops
        for op in ops:
            if op in self.recipe.taped:
                self.substitute(op.results, self._record(op, self.inputs(op)[1]))
            else:
                self.run([op])
        for value, seed in zip(end.inputs, seeds, strict=True):
            self._give(value, seed)
        for op in filter(self.activity.holds, reversed(ops)):
            if op.kind is Kind.IF:
                self._branch(op)
            elif op.kind is Kind.FOR:
                self._loop(op)
            elif op.kind in WRITES:
                self._give(op.operand("value"), self._called("seed", self._seed(op)))
            elif op.kind is Kind.LOAD:
                self._load(op, self._of_result(op))
            elif op.results[0] in self.gradients:
                self._operation(op, self._of_result(op))

    def _of_result(self, op: Op) -> Term:
        return self._named(op.results[0], self._of(op.results[0]))

    def _named(self, value: Value, d: Term) -> Term:
        """The gradient of `x` is called `d_x`."""
        name = self.sum_names.get(value) or self.names.of_join(value)
        return self._called(f"d_{name}", d) if name else d

    def _called(self, name: str, term: Term) -> Term:
        maker = self.makers.get(term.value)
        if maker and not maker.kind & Kind.CONTROL and (term.number is None or term.shape):
            maker.attrs.setdefault("names", (name,))
        return term

    def _operation(self, op: Op, d: Term) -> None:
        meant = self.activity.meant(op)
        if rule := rules.ELEMENTWISE.get(meant.name):
            values = (self._factor(value, d.element) for value in (*op.results, *meant.inputs))
            gradients = rule(d, *values)
        elif op in self.activity.products:
            gradients = None, None, d
        else:
            step = rules.Reversal(op, d, self._value, self._may_be_masked)
            gradients = rules.WHOLE[op.name](step)
        for value, gradient in zip(meant.inputs, gradients, strict=False):
            self._give(value, gradient)

    def _may_be_masked(self, factor: Value, product: Op) -> bool:
        """False for data as it was loaded, if nothing later leaves out a part of the product."""
        op = self.facts.producer.get(factor)
        while op and op.kind in Kind.SHAPE | Kind.CAST and len(op.inputs) == 1:
            op = self.facts.producer.get(op.inputs[0])
        if not op or op.kind is not Kind.LOAD or getattr(op.attrs.get("view"), "padding", None):
            return True
        return self.activity.may_be_masked(product)

    def _place(self, op: Op) -> TwinAccess:
        place = self.forward.places[op]
        table = isinstance(self.forward.inputs[place].spec, ListSpec)
        twin, element = self.given.twin(place), self.twins[place].element
        return TwinAccess(self, self.facts, op, twin, element, table)

    def _seed(self, op: Op) -> Term:
        """Reads the seed of the elements that this op writes.

        If they may be stored more than once, it also zeroes that seed, so an earlier store gets
        none.
        """
        place, sharing = self._place(op), self.twins[self.forward.places[op]].sharing
        if op.kind is Kind.UPDATE or sharing is Sharing.ONCE:
            return place.read()
        nothing = constant(self, 0, place.element)
        if sharing is Sharing.SHARED:
            return place.exchange(nothing)
        seed = place.read()
        place.write(nothing)
        return seed

    def _load(self, op: Op, d: Term) -> None:
        for padding in op.operands.get("padding", ()) if "mask" in op.operands else ():
            self._give(padding, self._value(op.operand("mask")).where(0, d))
        if op in self.sums:
            self._give(self.sums[op], d)
        elif op in self.activity.loads:
            place, sharing = self._place(op), self.twins[self.forward.places[op]].sharing
            if sharing is Sharing.SHARED:
                place.add(d)
            else:
                place.write(d if sharing is Sharing.ONCE else place.read().cast(d.element) + d)

    def _branch(self, op: Op) -> None:
        outer, seeds = self._taken_by([op]), list(map(self.gradients.get, op.results))
        sweeps = (partial(self._sweep, side, seeds) for side in op.regions)
        sides = (partial(self._within, outer, None, sweep) for sweep in sweeps)
        self._take(outer, self.if_(self.new[op.inputs[0]], *sides))

    # Loops. Their sums are neither carried nor saved: no gradient depends on a partial sum.

    def _turn(self, loop: Op, counter: Value, state: Values, seeds: dict[int, Term]) -> None:
        [body], values = loop.regions, self.inputs(loop)[3:]
        for slot, value in zip(self.activity.kept(loop), state, strict=True):
            values[slot] = value
        self.substitute(body.parameters, (counter, *values))
        self._sweep(body, [seeds.get(slot) for slot in range(len(values))])

    def _loop(self, loop: Op) -> None:
        """If only sums have gradients, the order of the turns is free, and they run forwards."""
        seeds = {i: self._of(v) for i, v in enumerate(loop.results) if v in self.activity.values}
        for product in self.recipe.products:
            if product.loop is loop and not product.store:
                self.given.save_for(product, seeds[product.slot])
        outer = [v for v in self._taken_by(loop.regions[0].ops) if v not in carried(loop)]
        if loop in self.recipe.taped:
            seeds |= self._backwards(loop, outer, seeds)
        else:
            self._forwards(loop, outer, seeds)
        for slot, seed in seeds.items():
            self._give(initial(loop)[slot], seed)

    def _forwards(self, loop: Op, outer: Values, seeds: dict[int, Term]) -> None:
        (start, stop, step, *first), kept, count = (
            self.inputs(loop),
            self.activity.kept(loop),
            len(outer),
        )

        def work(counter: Value, state: Values) -> Values:
            self._turn(loop, counter, state, seeds)
            return [self.new[last_values(loop)[slot]] for slot in kept]

        def body(counter: Value, *values: Value) -> Values:
            return self._within(outer, values[:count], partial(work, counter, values[count:]))

        values = self.for_(start, stop, step, [*self._all(outer), *(first[i] for i in kept)], body)
        self.last.attrs["counter"] = loop.attrs.get("counter")
        self._take(outer, values[:count])

    def _backwards(self, loop: Op, outer: Values, seeds: dict[int, Term]) -> dict[int, Term]:
        """Takes a taped loop back, from its last turn to its first.

        It returns the gradients of the changing variables' first values, by slot.
        """
        start, stop, step = map(self._value, loop.inputs[:3])
        changing, count = self.activity.changing(loop), len(outer)
        variables = [carried(loop)[slot] for slot in changing]
        turns = self._turns_before(loop, stop, "up")

        def work(back: Term, gradients: Values) -> Values:
            turn = turns - 1 - back
            counter = turn if step.number == 1 else turn * step
            counter = counter if start.number == 0 else start + counter
            self.makers[counter.value].attrs["names"] = (loop.attrs.get("counter") or "turn",)
            if ring := self.rings.get(loop):
                spent = back.apply("andi", back, ring - 1).compared("eq", 0)
                again = lambda: self._record(loop, (counter + 1).value)[:0]
                self.if_(back.apply("andi", spent, back.compared("gt", 0)).value, again)
            index = self._on_tape(loop, turn)
            state = [self.given.restored(loop, slot, index) for slot in self.activity.kept(loop)]
            now = {slot: Term(self, d) for slot, d in zip(changing, gradients, strict=True)}
            self._turn(loop, counter.value, state, seeds | now)
            return self._all(variables)

        def body(back: Value, *values: Value) -> Values:
            return self._within(
                outer, values[:count], partial(work, Term(self, back), values[count:])
            )

        last = self._all([loop.results[slot] for slot in changing])
        zero, one = (self.constant(n, turns.element) for n in (0, 1))
        values = self.for_(zero, turns.value, one, [*self._all(outer), *last], body)
        self.last.attrs["counter"] = "back"
        self._take(outer, values[:count])
        return {slot: Term(self, d) for slot, d in zip(changing, values[count:], strict=True)}

    def _turns_before(self, loop: Op, counter: Term, rounding: str = "down") -> Term:
        start, _, step = map(self._value, loop.inputs[:3])
        way = counter if start.number == 0 else counter - start
        return way if step.number == 1 else way.apply("divi", way, step, rounding=rounding)

    def _on_tape(self, loop: Op, turn: Term) -> tuple[Value, Value]:
        row = turn.apply("andi", turn, self.rings[loop] - 1) if loop in self.rings else turn
        return self.block.value, row.cast("i32").value

    def _record(self, loop: Op, stop: Value) -> Values:
        """Runs the loop forwards, and saves its variables at the start of each turn."""
        [region], (start, _, step, *first) = loop.regions, self.inputs(loop)

        def body(counter: Value, *values: Value) -> Values:
            index = self._on_tape(loop, self._turns_before(loop, Term(self, counter)))
            for slot in self.activity.kept(loop):
                self.given.save(loop, slot, index, values[slot])
            self.substitute(region.parameters, (counter, *values))
            self.run(region.ops[:-1])
            return [self.new[value] for value in last_values(loop)]

        results = self.for_(start, stop, step, first, body)
        self.last.attrs["counter"] = loop.attrs.get("counter")
        return results
