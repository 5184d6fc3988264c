"""`gl.compare`: several ways to do one job, across sizes."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any

from gpulab.errors import LaunchError
from gpulab.measure.timing import Timing, bench
from gpulab.results import Result, clock_of, duration, table


@dataclass(frozen=True, repr=False)
class Comparison(Result):
    """The times of several ways to do one job. `gl.compare` returns it.

    Attributes:
        sizes: The sizes in the order given, each once.
        timings: `timings[name][size]` is a `Timing`.

    Example:
        >>> comparison = gl.compare({"fill": lambda n: lambda: gl.xp.ones(n)}, over=[1000])
        >>> microseconds = comparison.timings["fill"][1000].median_us
    """

    sizes: tuple[Any, ...]
    timings: Mapping[str, Mapping[Any, Timing]]

    @property
    def clock(self) -> str:
        used = {timing.device for row in self.timings.values() for timing in row.values()}
        return " and ".join(clock_of(device).title for device in sorted(used))

    def rows(self) -> list[list[str]]:
        """A header, then a row for each size, with each time as a multiple of the row's best."""
        rows = [["size", *map(str, self.timings)]]
        for size in self.sizes:
            times = [row[size].median_us for row in self.timings.values()]
            rows.append([str(size), *(f"{duration(t)} ({t / min(times):.2f}×)" for t in times)])
        return rows

    def __str__(self) -> str:
        return f"{self.clock}\n{table(self.rows())}"


def compare(makers: Mapping[str, Callable[[Any], Any]], *, over: Iterable[Any]) -> Comparison:
    """Times several ways to do one job at each of some sizes, as `gl.bench` does.

    Args:
        makers: A function for each name. `make(size)` returns what to time: a Call or any callable.
        over: The sizes, which may be numbers, tuples or strings.

    Returns:
        A `Comparison`, where `timings[name][size]` is a `Timing`. It prints as a table.

    Example:
        >>> from gpulab.examples import softmax
        >>> def rows(n):
        ...     x = gl.xp.ones((n, 100), "float32")
        ...     return softmax.bind(x, gl.xp.empty_like(x))
        >>> makers = {"default": rows, "occupancy=8": lambda n: rows(n).replace(occupancy=8)}
        >>> gl.compare(makers, over=[4, 8]).sizes
        (4, 8)
    """
    if not isinstance(makers, Mapping) or not makers or not all(map(callable, makers.values())):
        raise LaunchError("gl.compare takes a dict of names and functions: {name: make}.")
    given = list(over) if isinstance(over, Iterable) else []
    if not given or not all(isinstance(size, Hashable) for size in given):
        raise LaunchError("`over` must be a list of one or more sizes: numbers, tuples or strings.")
    sizes = tuple(dict.fromkeys(given))
    timings: dict[str, dict[Any, Timing]] = {name: {} for name in makers}
    for size in sizes:
        for name, make in makers.items():
            job = make(size)
            if not callable(job):
                raise LaunchError(
                    f"{name!r} returned {type(job).__name__} for size {size!r}. It must return "
                    "what to time: kernel[grid].bind(...), or a function."
                )
            timings[name][size] = bench(job)
            del job  # free its arrays before the next ones are made
    return Comparison(
        sizes, MappingProxyType({n: MappingProxyType(row) for n, row in timings.items()})
    )
