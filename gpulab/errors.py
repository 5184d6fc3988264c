"""The errors that gpulab raises, and the source lines that they point at."""

import linecache
import os
from collections.abc import Callable
from dataclasses import dataclass, field

# Each may give a file a better name than its path: a notebook calls one "Cell 3".
source_namers: list[Callable[[str], str | None]] = []


@dataclass(frozen=True)
class Location:
    """A line of a file or of a cell. It prints as "Cell 3, line 5".

    Attributes:
        file: The file's path, or the name under which Python keeps the cell.
        line: The line's number, from 1.
        column: It counts from 0, and plays no part in equality.
        source: A short name for the file or the cell.
        text: The line itself, without its indentation.

    Example:
        >>> from gpulab.errors import Location
        >>> print(Location("kernels/gemm.py", 12))
        gemm.py, line 12
    """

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
    """The base of gpulab's errors.

    Attributes:
        message: What is wrong, without the source line.
        location: The source line at fault, or None.
        line: That line's number, or None.

    Example:
        >>> try:
        ...     gl.asarray([1.0], "float7")
        ... except gl.Error as error:
        ...     print(error.message)
        Unknown dtype 'float7'. Use one of NumPy's, or bfloat16, float8_e4m3fn, float8_e5m2.
    """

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
    """The code can't be compiled. Like any `gl.Error`, it has `message`, `location` and `line`.

    Example:
        >>> @gl.kernel
        ... def clear(out):
        ...     ct.store(out, (0,), ct.zeros((100,), out.dtype))  # 100 is not a power of two
        >>> try:
        ...     clear[1](gl.xp.empty(100))
        ... except gl.CompileError as error:
        ...     print(error.location.text)
        ct.store(out, (0,), ct.zeros((100,), out.dtype))  # 100 is not a power of two
    """


class LaunchError(Error):
    """The arguments or the grid don't fit the kernel, or the kernel failed while it ran.

    Like any `gl.Error`, it has `message`, `location` and `line`. `block` is a block in which the
    kernel failed, if the CPU backend saw that, and otherwise ().

    Example:
        >>> from gpulab.examples.softmax import softmax
        >>> try:
        ...     softmax(gl.xp.ones((4, 8)), gl.xp.empty((4, 8)), N=8)
        ... except gl.LaunchError as error:
        ...     print(error.message)
        A kernel needs a grid: write softmax[grid](...).
    """

    block: tuple[int, ...] = ()  # one in which it failed, if the CPU backend saw that


class DeviceError(Error):
    """The work needs a device, or a tool for one, that is missing or no longer usable.

    Like any `gl.Error`, it has `message`, `location` and `line`.

    Example:
        >>> try:
        ...     x = gl.asarray([1.0], device="gpu")
        ... except gl.DeviceError:
        ...     x = np.array([1.0])
    """


class GraphError(Error):
    """A task graph can't be built or run. Like any `gl.Error`, it has `message`, `location` and `line`.

    Example:
        >>> try:
        ...     gl.Graph({"a": (abs, "b"), "b": (abs, "a")}).compile("a")
        ... except gl.GraphError as error:
        ...     print("cycle" in error.message)
        True
    """
