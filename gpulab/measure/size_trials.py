"""What a sweep found."""

import textwrap
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

from gpulab.errors import Error, Location
from gpulab.measure.checking import Report
from gpulab.measure.size_edges import Sizes
from gpulab.results import Result

_REPR_LENGTH = 240  # pytest cuts the middle out of a longer one


def spelled(sizes: Sizes) -> str:
    return ", ".join(f"{name}={value}" for name, value in sizes.items())


@dataclass(frozen=True)
class SizeTrial:
    """One set of sizes, among the `trials` of `gl.sweep`'s result.

    Attributes:
        sizes: Each size by its name.
        report: The `Report` of `gl.check` at these sizes, or None.
        error: The exception that kept it from giving one, or None.
        ok: Whether there is a report, and it has no findings.
        problems: The findings or the error, as text.

    Example:
        >>> from gpulab.examples import softmax
        >>> make = lambda n: softmax.bind(gl.xp.ones((4, n), "f4"), gl.xp.empty((4, n), "f4"))
        >>> [trial] = gl.sweep(make, sizes={"n": 100}).trials
        >>> trial.sizes, trial.ok
        ({'n': 100}, True)
    """

    sizes: Sizes
    report: Report | None = None
    error: Exception | None = None

    @property
    def ok(self) -> bool:
        return bool(self.report)

    @property
    def problems(self) -> list[str]:
        if self.report is not None:
            return list(map(str, self.report.findings))
        if isinstance(self.error, Error):
            where = f" ({self.error.location})" if self.error.location else ""
            return [f"{type(self.error).__name__}{where}: {self.error.message}"]
        assert self.error is not None
        frames = traceback.extract_tb(self.error.__traceback__)
        own = frames[min(1, len(frames) - 1)]  # the first is ours
        said = "".join(traceback.format_exception_only(self.error)).strip()
        return [f"`make` raised ({Location(own.filename, own.lineno or 0)}): {said}"]


@dataclass(frozen=True, repr=False)
class Sweep(Result):
    """What `gl.sweep` found. It is true if no size failed, so `assert gl.sweep(...)` works.

    Attributes:
        ok: Whether no size failed.
        trials: A `SizeTrial` for each set of sizes that ran.
        failure: The smallest of those that failed, or None.
        smallest_failure: Its sizes as a dict, or None.
        tiles: For each size's name, the lengths of the tiles that it meets.
        notes: Sentences on what wasn't tried or compared.
        verdict: One line, with the sizes that passed or the one that failed.

    Example:
        >>> from gpulab.examples.softmax import softmax
        >>> def make(n):
        ...     x = gl.xp.ones((4, n), "float32")
        ...     return softmax[4].bind(x, gl.xp.empty_like(x), N=128)
        >>> gl.sweep(make, sizes={"n": (127, 130)}).smallest_failure
        {'n': 129}
    """

    trials: tuple[SizeTrial, ...]
    failure: SizeTrial | None
    tiles: Mapping[str, tuple[int, ...]]
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return self.failure is None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def smallest_failure(self) -> Sizes | None:
        return dict(self.failure.sizes) if self.failure else None

    @property
    def verdict(self) -> str:
        if self.failure is None:
            spans = (sorted(trial.sizes[name] for trial in self.trials) for name in self.tiles)
            ends = (" to ".join(map(str, sorted({each[0], each[-1]}))) for each in spans)
            count = f"{len(self.trials)} size{'s' * (len(self.trials) != 1)}"
            return f"No findings at {count}: {', '.join(map('{}={}'.format, self.tiles, ends))}"
        failed = self.failure.sizes
        changes = [
            {name: n for name, n in trial.sizes.items() if n != failed[name]}
            for trial in self.trials
            if trial.ok
        ]
        distance = lambda change: (len(change), sum(abs(n - failed[k]) for k, n in change.items()))
        nearest = min(changes, key=distance, default=None)
        beside = f"passes at {spelled(nearest)}" if nearest else "no size that was tried passes"
        return f"Fails at {spelled(failed)} ({beside})"

    def __str__(self) -> str:
        problems = self.failure.problems if self.failure else ()
        return "\n".join([self.verdict, *(f"- {each}" for each in problems), *self.notes])

    def __repr__(self) -> str:
        """One line, which pytest shows whole."""
        rest = self.failure.problems[:1] if self.failure else self.notes
        return textwrap.shorten(
            " ".join([f"{self.verdict}.", *rest]), _REPR_LENGTH, placeholder=" …"
        )
