"""Repeats an access on an array's twin: its gradient or its seed, which has strides of its own."""

from collections.abc import Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

from gpulab.derive.gradients.terms import Term, lanes
from gpulab.tileir.ir import Op, TileType, Value, ViewType
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.rewriting import Rewriter

_RELAXED = {"order": "relaxed", "scope": "device"}


class TwinAccess:
    """The elements of the twin where `op` touches the array.

    `twin` maps each of the array's parameters to the twin's. With `table`, the argument is a list,
    and its items' addresses are loaded from a table, so those loads are repeated too.
    """

    def __init__(
        self,
        b: Rewriter,
        facts: Facts,
        op: Op,
        twin: Mapping[Value, Value],
        element: str,
        table: bool,
    ) -> None:
        self.b, self.facts, self.op, self.element = b, facts, op, element
        self._moved = dict(twin)
        self._tables = set(twin) if table else set()
        keys = (key for key in ("shape", "strides", "mask", "pointer") if key in op.operands)
        self.address: dict[str, tuple[Value, ...]]
        self.address = {key: tuple(map(self._move, op.operands[key])) for key in keys}
        self.view: ViewType | None = None
        if view := op.attrs.get("view"):
            self.view = replace(view, element=element, padding=None)
            self.address["index"] = tuple(b.new[value] for value in op.operands["index"])
        self.tile = view.tile if view else op.operand("pointer").type.shape

    def _move(self, value: Value) -> Value:
        """Computes a part of the address again, if it comes from the array's own parameters."""
        if value not in self._moved:
            op, new = self.facts.producer.get(value), self.b.new
            self._moved[value] = new[value]
            in_table = op and op.kind is Kind.LOAD and op.operand("pointer") in self._tables
            if op and (in_table or op.kind in Kind.ELEMENTWISE | Kind.MOVE):
                operands = {k: tuple(map(self._move, group)) for k, group in op.operands.items()}
                if any(self._moved[each] is not new[each] for each in op.inputs):
                    again = replace(op, operands=operands, attrs=op.attrs | {"names": (None,)})
                    [self._moved[value]] = self.b.add(again, [value.type])
        return self._moved[value]

    def _access(self, verb: str, view: ViewType | None, **operands: tuple[Value, ...]) -> Op:
        attrs: dict[str, Any] = {"order": "weak", "hints": self.op.attrs.get("hints", {})}
        if view:
            attrs |= {"view": view, "inbounds": self.op.attrs["inbounds"]}
        return Op(f"{verb}_{'view' if view else 'ptr'}_tko", (), self.address | operands, attrs)

    def read(self) -> Term:
        """Lanes that the op doesn't touch get 0."""
        padded = self.view and not (self.tile and all(self.op.attrs["inbounds"]))
        view = replace(self.view, padding=0.0) if self.view and padded else self.view
        [tile] = self.b.add(self._access("load", view), [TileType(self.element, self.tile)])
        return Term(self.b, tile)

    def _whole(self, term: Term) -> Value:
        return term.cast(self.element).spread(self.tile).value

    def write(self, term: Term) -> None:
        self.b.add(self._access("store", self.view, value=(self._whole(term),)), [])

    def add(self, term: Term) -> None:
        """Adds atomically, through pointers.

        An atomic sum of whole tiles would use TMA, whose barriers can hang the GPU beside atomics.
        """
        self._atomic("addf", term)

    def exchange(self, term: Term) -> Term:
        """Lanes that the op doesn't touch get 0."""
        old, mask = self._atomic("xchg", term)
        return Term(self.b, mask).where(old, 0) if mask else old

    def _atomic(self, mode: str, term: Term) -> tuple[Term, Value | None]:
        address = self._pointers(self.view) if self.view else self.address
        operands = address | {"value": (self._whole(term),)}
        op = Op("atomic_rmw_tko", (), operands, _RELAXED | {"mode": mode})
        [old] = self.b.add(op, [TileType(self.element, self.tile)])
        return Term(self.b, old), next(iter(address.get("mask", ())), None)

    def _pointers(self, view: ViewType) -> dict[str, tuple[Value, ...]]:
        """The tile's pointers and mask, in the form of cuTile's gather, which the printer knows."""
        b, tile = self.b, self.tile
        if not tile:
            return {"pointer": self.address["pointer"]}
        offsets, tests = [], []
        for axis in range(len(tile)):
            along = view.order.index(axis)
            index = Term(b, self.address["index"][along]).cast("i64")
            if along == view.sparse_axis:
                place = index.reshaped((tile[along],) + (1,) * (len(tile) - 1 - along))
            elif self.facts.number(self.op.operands["index"][along]) == 0:
                place = lanes(b, tile, along, "i64")
            else:
                step = 1 if view.sparse_axis is not None else view.steps[along]
                place = index * step if step > 1 else index
                place = place + lanes(b, tile, along, "i64") if tile[along] > 1 else place
            place = place.spread(tile)
            size, stride = (
                Term(b, self.address[k][axis]).cast("i64") for k in ("shape", "strides")
            )
            tests.append(place.apply("cmpi", place, size, predicate="lt", signed=False))
            offsets.append(place * stride)
        base = Term(b, self.address["pointer"][0]).spread(tile).value
        pointers = b.op("offset", base, reduce(Term.__add__, offsets).value)
        mask = reduce(lambda x, y: x.apply("andi", x, y), tests)
        return {"pointer": (pointers,), "mask": (mask.value,)}
