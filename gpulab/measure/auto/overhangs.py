"""Along which axes of its array a load may overhang, with no change to the answer."""

from collections import defaultdict
from collections.abc import Container, Mapping

from gpulab.tileir import Kind, Op
from gpulab.tileir.edges import EdgeFlow, Overhang
from gpulab.tileir.padding import first_spoiled
from gpulab.tileir.touches import Form, Touch, Unknown
from gpulab.tileir.touches.forms import lane


class Overhangs:
    """Loads at one position of arrays that are equally long overhang together, as in `sum((a - b) ** 2)`."""

    def __init__(self, edges: EdgeFlow, touched: Mapping[Op, Touch | Unknown]) -> None:
        self._edges = edges
        # For each load and each axis of its array: its tile's axis, and the position along it.
        self._axes: dict[Op, dict[int, tuple[int, Form]]] = defaultdict(dict)
        # For each position: the loads that have it, with their arrays' lengths.
        self._together: dict[Form, dict[Overhang, Form]] = defaultdict(dict)
        self._verdicts: dict[Form, bool] = {}
        for op, touch in touched.items():
            axes = touch.axes if op.kind is Kind.LOAD and isinstance(touch, Touch) else ()
            for axis, (position, _, size) in enumerate(axes):
                lanes = {atom.number for atom in position.atoms() if atom.name == "lane"}
                if size is not None and len(lanes) == 1:
                    own, along_any = lanes.pop(), _along_any_axis(position)
                    self._axes[op][axis] = own, along_any
                    self._together[along_any][Overhang(op, own, edges.padding_of(op))] = size

    def harmless(self, load: Op, spoiled: Container[int | None]) -> dict[int, list[Form]]:
        """Each such axis, and the lengths that it must equal. `spoiled` has the tile's axes that do harm alone."""
        found: dict[int, list[Form]] = {}
        for axis, (own, position) in self._axes[load].items():
            if own not in spoiled:
                found[axis] = []
            elif self._is_harmless_together(position):
                found[axis] = [*self._together[position].values()]
        return found

    def _is_harmless_together(self, position: Form) -> bool:
        if position not in self._verdicts:
            loads = self._together[position]
            self._verdicts[position] = len(loads) > 1 and not first_spoiled(self._edges, loads)
        return self._verdicts[position]


def _along_any_axis(position: Form) -> Form:
    return position.replaced(lambda a: lane(0, a.bounds[1] + 1) if a.name == "lane" else None)
