"""The errors that gpulab raises, and the source lines that they point at."""

import linecache
import os
from collections.abc import Callable
from dataclasses import dataclass, field

# Each may give a file a better name than its path: a notebook calls one "Cell 3".
source_namers: list[Callable[[str], str | None]] = []


@dataclass(frozen=True)
class Location:
    """A line of a file or of a cell. `column` counts from 0, and plays no part in equality."""

    file: str
    line: int
    column: int = field(default=0, compare=False, repr=False)

    @property
    def source(self) -> str:
        names = (namer(self.file) for namer in source_namers)
        return next(filter(None, names), os.path.basename(self.file))

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{self.source}, line {self.line}"


class Error(Exception):
    """The base of gpulab's errors. `location` is the source line at fault, if there is one."""

    def __init__(self, message: str, location: Location | None = None) -> None:
        super().__init__(message, location)
        self.message = message
        self.location = location

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    def __str__(self) -> str:
        if self.location is None:
            return self.message
        quoted = self.location.text
        return f"{self.location}: {self.message}" + (f"\n    {quoted}" if quoted else "")

    def _render_traceback_(self) -> list[str]:
        """What IPython shows in place of the library's frames."""
        return [f"\x1b[31m{type(self).__name__}\x1b[0m: {self}"]


class CompileError(Error):
    """The code can't be compiled."""


class LaunchError(Error):
    """The arguments or the grid don't fit the kernel, or the kernel failed while it ran."""

    block: tuple[int, ...] = ()  # one in which it failed, if the CPU backend saw that


class DeviceError(Error):
    """The work needs a device, or a tool for one, that is missing or no longer usable."""


class GraphError(Error):
    """A task graph can't be built or run."""
