"""Each array with its grid of tiles, and which block reads or writes which."""

from typing import Any

import traitlets

from gpulab.measure.tile_map import Box, tile_shapes, touches_of, visitors_of
from gpulab.notebook import markup
from gpulab.notebook.attempts import Attempt, answer
from gpulab.notebook.launches import Launch
from gpulab.notebook.views.base import View, asset

_MAX_ARRAYS = 24
_MAX_SAVED_BOXES = 4
_SIDES = ("written", "read")


class MemoryView(View):
    """The page sets `block`, or `element` as [name, index]. `touched` and `visitors` answer.

    Each answer repeats its question, so that the page never shows it beside another.
    """

    _esm = asset("memory.js")
    _css = asset("views.css")
    grid = traitlets.List[int]().tag(sync=True)
    arrays = traitlets.List[dict]().tag(sync=True)
    block = traitlets.List[int]().tag(sync=True)
    touched = traitlets.Dict().tag(sync=True)
    element = traitlets.List[Any]().tag(sync=True)
    visitors = traitlets.Dict().tag(sync=True)

    def __init__(self, launch: Launch) -> None:
        self._launch, call = launch, launch.call
        tiles = tile_shapes(call)
        arrays = [
            {"name": a.name, "dtype": a.dtype.name, "shape": a.shape, "tile": tiles.get(a.name)}
            for a in call.arrays[:_MAX_ARRAYS]
        ]
        super().__init__(grid=list(call.grid), arrays=arrays, block=[0] * len(call.grid))

    @traitlets.validate("block")
    def _inside_the_grid(self, proposal: Any) -> list[int]:
        pairs = zip([*proposal["value"], 0, 0, 0], self.grid, strict=False)
        return [min(max(int(i), 0), size - 1) for i, size in pairs]

    @traitlets.observe("block")
    def _find_tiles(self, _: Any) -> None:
        def give(found: Attempt[dict]) -> None:
            nothing = {"remark": found.problem, "arrays": {}}
            self.touched = {"block": self.block, **(found.value or nothing)}

        answer("Finding the block's tiles", self._tiles, give)

    def _tiles(self) -> dict:
        x, y, z = (*self.block, 0, 0, 0)[:3]
        found, remark = touches_of(self._launch.call, (x, y, z), not self._launch.no_data)
        shown = {array["name"]: found[array["name"]] for array in self.arrays}
        return {
            "remark": remark,
            "arrays": {
                name: {"reads": [*each.reads], "writes": [*each.writes], "complete": each.complete}
                for name, each in shown.items()
            },
        }

    @traitlets.observe("element")
    def _find_blocks(self, _: Any) -> None:
        def give(found: Attempt[dict]) -> None:
            self.visitors = {"element": self.element, **(found.value or {"problem": found.problem})}

        answer("Finding the element's blocks", self._blocks, give)
        chosen = next(
            filter(None, (self.visitors.get(side, {}).get("blocks") for side in _SIDES)), ()
        )
        if chosen and tuple(self.block) not in chosen:
            self.block = list(chosen[0])

    def _blocks(self) -> dict:
        name, index = self.element
        found, rank = visitors_of(self._launch.call, name, tuple(index)), len(self.grid)
        readers, writers = (
            [(*b, 0, 0)[:rank] for b in side] for side in (found.readers, found.writers)
        )
        return {
            "read": {"blocks": readers, "count": found.reader_count},
            "written": {"blocks": writers, "count": found.writer_count},
            "complete": found.complete,
        }

    def saved_form(self) -> str:
        block = f"block ({', '.join(map(str, self.touched['block']))})"
        rows = [["array", "", f"{block} reads", "writes"]]
        for array in self.arrays:
            if touched := self.touched["arrays"].get(array["name"]):
                sides = (
                    _in_words(touched[side], touched["complete"]) for side in ("reads", "writes")
                )
                rows.append([array["name"], f"{array['dtype']}{list(array['shape'])}", *sides])
        return markup.table(rows) + markup.aside(self.touched["remark"])


def _in_words(boxes: list[Box], complete: bool) -> str:
    slices = (
        ", ".join(f"{start}:{stop}" for start, stop in box) for box in boxes[:_MAX_SAVED_BOXES]
    )
    more = len(boxes) > _MAX_SAVED_BOXES or (boxes and not complete)
    return " ".join(f"[{each}]" for each in slices) + (" and more" if more else "")
