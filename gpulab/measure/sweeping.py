"""`gl.sweep`: whether a kernel is right at every size."""

import inspect
import math
import time
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from gpulab.errors import CompileError, DeviceError, LaunchError
from gpulab.measure.checking import Report, check
from gpulab.measure.size_edges import Domains, Edges, Sizes, Tiling, at_least
from gpulab.measure.size_plans import MAX_ELEMENTS, domains_of, planned, shrunk
from gpulab.measure.size_trials import SizeTrial, Sweep, spelled
from gpulab.results import listed
from gpulab.runtime.call import Call, intercepted
from gpulab.runtime.tile_call import TileCall, require_tiled


def sweep(
    make: Callable[..., Call],
    sizes: Mapping[str, Any],
    *,
    expect: Callable[[dict[str, Any]], Mapping[str, Any]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Iterable[str] = (),
    trials: int = 100,
    seconds: float = 60,
    seed: int = 0,
) -> Sweep:
    """Runs `gl.check` at the edges of the kernel's tiles and at other sizes, and shrinks a failure.

    Args:
        make: A function that takes the sizes by keyword, and gives a Call.
        sizes: For each name, a pair (lowest, highest), a range, a list or one integer.
        expect: As in `gl.check`, but it must be a function.
        rtol, atol, ignore: As in `gl.check`.
        trials: The most sizes to try, up to 1,000. Shrinking may take as many again.
        seconds: No size starts after this time. Shrinking may take as long again.
        seed: It chooses some of the sizes.

    Returns:
        A `Sweep`, which is true if no size failed. It has `ok`, and `smallest_failure`, which is a
        dict of sizes or None.

    Example:
        >>> from gpulab.examples import softmax
        >>> def make(n):
        ...     x = gl.xp.random.randn(4, n).astype("float32")
        ...     return softmax.bind(x, gl.xp.empty_like(x))
        >>> def reference(args):
        ...     e = np.exp(args["x"])
        ...     return {"out": e / e.sum(1, keepdims=True)}
        >>> assert gl.sweep(make, sizes={"n": (100, 130)}, expect=reference, trials=6)
    """
    domains = domains_of(sizes)
    _require_valid(make, domains, expect, trials, seconds)
    ignore = [ignore] if isinstance(ignore, str) else list(ignore)
    run = _Sweeper(make, partial(check, expect=expect, rtol=rtol, atol=atol, ignore=ignore))
    run.allow(trials, seconds)
    edges = Edges(domains, run.look)
    plan, large = planned(edges, trials, seed)
    plan = [*run.suspects[:1], *plan][:trials]
    failed, notes = next(filter(run.fails, plan), None), []
    if failed is not None:
        run.allow(trials, seconds)
        failed = shrunk(edges, failed, run.fails)
        if run.spent:
            notes.append("A smaller size may fail too: raise `trials` or `seconds` to go on.")
        run.find_a_pass(edges, failed)
    elif run.spent:
        left = len(plan) - len(run.done)
        notes.append(f"After {seconds:g} s, the {left} largest were left out. Raise `seconds`.")
    if large and failed is None:
        notes.append(
            f"Sizes whose arrays hold over {MAX_ELEMENTS:,} elements were left out, as "
            f"{spelled(min(large, key=edges.elements))} does."
        )
    failure = None if failed is None else run.done[tuple(failed.values())]
    tiles = {name: tuple(lengths) for name, lengths in edges.tiles.items()}
    done = tuple(run.done.values())
    return Sweep(done, failure, tiles, (*notes, *_notes(done, failure, expect is not None)))


def _require_valid(make: Any, domains: Domains, expect: Any, trials: Any, seconds: Any) -> None:
    if isinstance(make, Call) or not callable(make):
        raise LaunchError(
            f"gl.sweep takes a function of {listed(list(domains))} that gives a Call, not a "
            f"{'Call' if isinstance(make, Call) else type(make).__name__}."
        )
    try:
        inspect.signature(make).bind(**domains)
    except TypeError as error:
        raise LaunchError(
            f"`make` must take {listed(list(domains))} by keyword: {error}."
        ) from None
    if expect is not None and not callable(expect):
        raise LaunchError(
            "`expect` must follow the sizes, so it is a function, as in "
            'lambda args: {"out": 2 * args["x"]}.'
        )
    if not isinstance(trials, int) or not 1 <= trials <= 1000:
        raise LaunchError(f"`trials` must be an integer from 1 to 1,000, not {trials!r}.")
    if not isinstance(seconds, int | float) or not seconds > 0:
        raise LaunchError(f"`seconds` must be a number above 0, not {seconds!r}.")


def _notes(done: tuple[SizeTrial, ...], failure: SizeTrial | None, compared: bool) -> list[str]:
    if failure is not None:
        cure = "If the kernel is only for some sizes, give those as a range or a list."
        return [cure] if failure.error and any(trial.ok for trial in done) else []
    reports = [trial.report for trial in done if trial.report is not None]
    notes = [note for note in reports[0].notes if all(note in each.notes for each in reports)]
    if not compared:
        notes = [note.replace("gl.check", "gl.sweep") for note in notes]
    if sampled := sum(report.coverage < 1 for report in reports):
        notes.append(f"At {sampled} of the sizes, only a sample of the blocks was watched.")
    return notes


class _Sweeper:
    """Checks each set of sizes once, within a budget. `done` has the trials so far."""

    def __init__(self, make: Callable[..., Call], checker: Callable[[Call], Report]) -> None:
        self._make, self._check = make, checker
        self.done: dict[tuple[int, ...], SizeTrial] = {}
        self.suspects: list[Sizes] = []  # that had no call to look at, or didn't compile

    def allow(self, count: int, seconds: float) -> None:
        """Starts a new budget. `spent` becomes true when a size is turned away for lack of it."""
        self._most, self._deadline = len(self.done) + count, time.monotonic() + seconds
        self.spent = False

    def _call(self, sizes: Sizes) -> TileCall | Exception:
        try:
            with intercepted(None):
                call = self._make(**sizes)
        except (DeviceError, MemoryError):
            raise
        except Exception as error:
            return error
        if not isinstance(call, Call):
            raise LaunchError(
                f"`make` gave {'None' if call is None else f'a {type(call).__name__}'}, not a "
                "Call. End it with: return kernel[grid].bind(...)"
            )
        return require_tiled(call, "sweep")

    def look(self, sizes: Sizes) -> Tiling | None:
        if time.monotonic() < self._deadline:
            with suppress(CompileError):
                if isinstance(call := self._call(sizes), TileCall):
                    return Tiling.of(call)
            self.suspects.append(sizes)
        return None

    def fails(self, sizes: Sizes) -> bool:
        """Whether the check fails at these sizes. It is False, untried, once the budget is spent.

        The sweep's first trial always runs.
        """
        if (key := tuple(sizes.values())) not in self.done:
            if self.done and (len(self.done) >= self._most or time.monotonic() > self._deadline):
                self.spent = True
                return False
            try:
                self.done[key] = self._trial(sizes)
            except Exception as error:
                error.add_note(f"gl.sweep was at {spelled(sizes)}.")
                raise
        return not self.done[key].ok

    def _trial(self, sizes: Sizes) -> SizeTrial:
        if isinstance(call := self._call(sizes), Exception):
            return _raised(sizes, call)
        try:
            return SizeTrial(sizes, self._check(call))
        except (CompileError, LaunchError) as error:
            if error.location is None and isinstance(error, LaunchError):
                raise  # of an option or of `expect`, and not of the kernel
            return _raised(sizes, error)

    def find_a_pass(self, edges: Edges, failed: Sizes) -> None:
        """If no size has passed, looks for one that does, to show which size is at fault.

        It rounds each size up to whole tiles in turn, and then all of them together.
        """
        whole = {
            name: at_least(edges.domains[name], max(math.ceil(failed[name] / n), 1) * n)
            for name, tiles in edges.tiles.items()
            for n in tiles[-1:]
        }
        if not any(trial.ok for trial in self.done.values()):
            tries = [*(failed | {name: n} for name, n in whole.items()), failed | whole]
            all(self.fails(sizes) for sizes in tries if edges.elements(sizes) <= MAX_ELEMENTS)


def _raised(sizes: Sizes, error: Exception) -> SizeTrial:
    traceback.clear_frames(error.__traceback__)  # they hold the arrays
    return SizeTrial(sizes, error=error)
