"""Each array with its grid of tiles, and which block reads or writes which."""

from typing import Any

import traitlets

from gpulab.measure.tile_map import tile_shapes, touches_of, visitors_of
from gpulab.notebook.launches import Launch
from gpulab.notebook.views.base import View, asset

_MAX_ARRAYS = 24


class MemoryView(View):
    """The page sets `block`, or `element` as [name, index]. `touched` and `visitors` answer."""

    _esm = asset("dom.js", "memory.js")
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
        super().__init__(grid=list(call.grid), arrays=arrays)
        self.block = [0] * len(call.grid)

    @traitlets.validate("block")
    def _inside_the_grid(self, proposal: Any) -> list[int]:
        pairs = zip([*proposal["value"], 0, 0, 0], self.grid, strict=False)
        return [min(max(int(i), 0), size - 1) for i, size in pairs]

    @traitlets.observe("block")
    def _find_tiles(self, _: Any) -> None:
        x, y, z = (*self.block, 0, 0)[:3]
        found, remark = touches_of(self._launch.call, (x, y, z), not self._launch.no_data)
        shown = {array["name"]: found[array["name"]] for array in self.arrays}
        self.touched = {
            "block": self.block,
            "remark": remark,
            "arrays": {
                name: {"reads": [*each.reads], "writes": [*each.writes], "complete": each.complete}
                for name, each in shown.items()
            },
        }

    @traitlets.observe("element")
    def _find_blocks(self, _: Any) -> None:
        name, index = self.element
        found, rank = visitors_of(self._launch.call, name, tuple(index)), len(self.grid)
        readers, writers = (
            [(*b, 0, 0)[:rank] for b in side] for side in (found.readers, found.writers)
        )
        self.visitors = {
            "name": name,
            "index": index,
            "read": {"blocks": readers, "count": found.reader_count},
            "written": {"blocks": writers, "count": found.writer_count},
            "complete": found.complete,
        }
        if (chosen := writers or readers) and tuple(self.block) not in chosen:
            self.block = list(chosen[0])
