"""What the checker reports."""

from dataclasses import dataclass, field

import numpy as np

from gpulab.errors import Location

KINDS = ("undefined", "race", "bounds", "unwritten", "mismatch", "hang")


@dataclass(frozen=True)
class Finding:
    """One mistake, among the `findings` of `gl.check`'s report.

    Attributes:
        kind: "undefined", "race", "bounds", "unwritten", "mismatch" or "hang".
        location: The source line at fault, or None. `line` is its number.
        argument: The name of the array, or None.
        message: What is wrong. It ends with the cure.
        element, blocks: An example of the mistake: an index into the array, or None, and the blocks
            that take part.
        count: For a mismatch, the number of wrong elements.
        heat: For a mismatch, a small map of where they are: the share of wrong elements in each cell.

    Example:
        >>> from gpulab.examples.softmax import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> [finding] = gl.check(softmax[3].bind(x, gl.xp.empty_like(x), N=128)).findings
        >>> finding.kind, finding.argument, finding.element
        ('unwritten', 'out', (3, 0))
    """

    kind: str
    location: Location | None
    argument: str | None
    message: str
    element: tuple[int, ...] | None = None
    blocks: tuple[tuple[int, ...], ...] = ()
    count: int | None = None
    heat: np.ndarray | None = field(default=None, compare=False, repr=False)

    @property
    def line(self) -> int | None:
        return self.location.line if self.location else None

    def __str__(self) -> str:
        where = f" ({self.location})" if self.location else ""
        return f"{self.kind}{where}: {self.message}"


def subscript(name: str, element: tuple[int, ...]) -> str:
    return f"{name}[{', '.join(map(str, element)) or '()'}]"


def line_of(other: Location | None, here: Location | None) -> str:
    """Names another line, as seen from `here`."""
    if other is None or here is None:
        return "another line"
    return f"line {other.line}" if other.file == here.file else str(other)


def first_lane(lanes: np.ndarray, *values: np.ndarray) -> list[int]:
    """What each of `values` is in the first lane that is set. All broadcast together."""
    lanes, *arrays = np.broadcast_arrays(lanes, *values)
    place = np.unravel_index(lanes.argmax(), lanes.shape)
    return [int(array[place]) for array in arrays]
