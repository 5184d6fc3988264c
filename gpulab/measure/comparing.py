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
    """`timings[name][size]`."""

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
    """Times `make(size)`, a Call or any callable, for each name and size."""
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
