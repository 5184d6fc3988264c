"""Which cell each run was of, and what to close when that cell runs again."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from IPython import get_ipython

from gpulab.errors import source_namers
from gpulab.notebook.cells import current_number


@dataclass(frozen=True)
class CellRun:
    """`cell_id` is None in a front end whose cells have none. `count` is the prompt's number."""

    cell_id: str | None
    count: int
    source: str


class CellRuns:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._closers: dict[str, list[Callable[[], None]]] = defaultdict(list)
        # This is made in the middle of a cell, which only the kernel's request tells of.
        request = getattr(shell, "parent_header", {})
        self._current = CellRun(
            request.get("metadata", {}).get("cellId"),
            current_number(shell),
            request.get("content", {}).get("code", ""),
        )
        self._runs = {self._current.count: self._current}
        shell.events.register("pre_run_cell", self._begin)

    def _begin(self, info: Any) -> None:
        if not info.store_history:  # a magic such as %%capture runs the rest of its own cell
            return
        cell_id = getattr(info, "cell_id", None)
        deleted = (getattr(info, "cell_meta", None) or {}).get("deletedCells", ())
        for gone in (cell_id, *deleted):
            for close in self._closers.pop(gone, ()):  # type: ignore[arg-type]
                close()
        count = len(self._shell.user_ns.get("In", ()))
        self._current = self._runs[count] = CellRun(cell_id, count, info.raw_cell)

    @property
    def current(self) -> CellRun:
        return self._current

    def when_replaced(self, close: Callable[[], None]) -> None:
        """Calls `close` once the running cell's outputs have left the page."""
        if self._current.cell_id:
            self._closers[self._current.cell_id].append(close)

    def named_values(self) -> list[Any]:
        """The values of the variables that the running cell spells."""
        names = set(re.findall(r"\w+", self._current.source))
        return [value for name, value in self._shell.user_ns.items() if name in names]

    def count_of(self, file: str) -> int | None:
        """The number of the last run whose code has this file name."""
        named = self._shell.compile.format_code_name(file)
        digits = "".join(filter(str.isdecimal, named[1])) if named else ""
        return int(digits) if digits else None

    def name_of(self, file: str) -> str | None:
        count = self.count_of(file)
        return None if count is None else f"Cell {count}"

    def run_of(self, file: str) -> CellRun | None:
        return self._runs.get(self.count_of(file) or -1)


def cell_runs(shell: Any = None) -> CellRuns:
    """Results are displayed without `%load_ext gpulab` too, so the first use begins to follow."""
    shell = shell or get_ipython()
    if "gpulab_runs" not in shell.meta:
        shell.meta["gpulab_runs"] = runs = CellRuns(shell)
        source_namers[:] = [runs.name_of]
    return shell.meta["gpulab_runs"]
