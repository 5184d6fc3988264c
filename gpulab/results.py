"""What all results share."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

SOFTWARE = "software adapter"  # starts the name of a WebGPU device that runs on the CPU


class Result:
    """Prints as text, and shows as a widget."""

    def __repr__(self) -> str:
        return str(self)

    def _ipython_display_(self) -> None:
        from gpulab.notebook.cell_runs import cell_runs
        from gpulab.notebook.showing import show

        cell_runs()  # which gives cells their names, if `%load_ext gpulab` hasn't
        show(self)


class Clock(NamedTuple):
    """The words that describe a device's times, and how much those times vary.

    Two times count as equal if they differ by less than the share `noise`, or than `noise_us`.
    """

    kind: str
    name: str
    where: str
    title: str
    noise: float
    noise_us: float


def clock_of(device: str) -> Clock:
    """The clock for a result's `device`, which is "cpu" or the name of a GPU or an adapter."""
    if device == "cpu":
        return Clock("CPU", "CPU", "of CPU time", "CPU time", 0.15, 0)
    if device.startswith(SOFTWARE):
        where, title = f"of CPU time on the {device}", f"CPU time on the {device}"
        return Clock(SOFTWARE, device, where, title, 0.15, 0)
    return Clock("GPU", device, f"on the {device}", f"Time on the {device}", 0.02, 0.5)


def duration(microseconds: float) -> str:
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if microseconds >= scale:
            return f"{significant(microseconds / scale)} {unit}"
    return f"{significant(microseconds)} µs"


def significant(number: float) -> str:
    if number >= 100:
        return f"{number:,.0f}"
    return np.format_float_positional(number, 3, fractional=False, trim="-")


def percent(share: float) -> str:
    """A share as a percentage. It is never rounded to 0% or to 100%."""
    if 0 < share < 0.095:
        return f"{np.format_float_positional(100 * share, 2, fractional=False, trim='-')}%"
    return "99%" if 0.99 < share < 1 else f"{share:.0%}"


def quoted(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def listed(phrases: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(phrases[:-1]), *phrases[-1:])))


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
