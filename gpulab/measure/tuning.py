"""`gl.tune`: the fastest configuration that gives the right answer."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from itertools import starmap
from threading import TIMEOUT_MAX
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab import __version__, cache, events
from gpulab.errors import Error, LaunchError
from gpulab.measure.auto.searching import BUDGET_S, GuidedSearch, most_trials
from gpulab.measure.auto.sizes import TileSizes, tile_sizes
from gpulab.measure.closeness import Precision
from gpulab.measure.compilers import compiler_for
from gpulab.measure.expecting import Expect, Expected, expectations
from gpulab.measure.judging import Judging
from gpulab.measure.pasting import code_for, keywords
from gpulab.measure.search import FIXED_GRID, Search, Trial, replaced
from gpulab.measure.spaces import Config, Space, configs_of, is_automatic
from gpulab.results import Result, clock_of, duration, table
from gpulab.runtime.call import Call, intercepted
from gpulab.runtime.tile_call import TileCall, require_tiled

_GUIDED = "automatic, version 2"  # raise it when a cached search may no longer hold
# A failure or a timeout may have come from outside, as when memory runs out, so it is tried again.
_LASTING = ("ok", "wrong", "skipped")


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """What `gl.tune` found. With no right trial, `best`, `config` and `winner` are None.

    Attributes:
        best: The winning Call, on your own arrays.
        config: Its constants and hints, as a dict.
        code: Python that launches the winner, in the names that the caller of `gl.tune` has for its
            arrays.
        trials: A `Trial` for each configuration, in the order of the space. `winner` is the best one.
        device: "cpu", or the GPU's or the adapter's name.
        cached: Whether trials were taken from the cache of an earlier search.
        interrupted: Whether an interrupt ended the search.
        notes: What an automatic search has left alone and why, and whether it stopped early.
        verdict: One line on the outcome.

    Example:
        >>> from gpulab.examples import stencil
        >>> call = stencil.bind(gl.xp.ones((10, 34), "float32"), gl.xp.empty((8, 32), "float32"))
        >>> tuning = gl.tune(call, {"TN": [16, 32]})
        >>> [trial.status for trial in tuning.trials], list(tuning.config)
        (['ok', 'ok'], ['TN'])
    """

    best: Call | None
    config: Config | None
    trials: tuple[Trial, ...]
    device: str
    cached: bool = False
    interrupted: bool = False
    code: str = ""
    notes: tuple[str, ...] = ()

    @property
    def winner(self) -> Trial | None:
        right = (trial for trial in self.trials if trial.status == "ok")
        return min(right, key=lambda trial: trial.score or 0, default=None)

    @property
    def verdict(self) -> str:
        if (winner := self.winner) is None:
            if self.interrupted:
                return "The search was interrupted before a candidate had passed."
            fixed = any(FIXED_GRID in trial.message for trial in self.trials)
            cause = f" {FIXED_GRID}, so it doesn't follow the constants: give it as a function."
            return "No candidate gave the right answer." + cause * fixed
        config = label_of(winner)
        if winner.estimate:
            return (
                f"With no GPU nothing was timed. The best by an estimate from the compiler's figures: "
                f"{config}, at about {winner.estimate:.2g}× the untuned time"
            )
        if not winner.median_us:
            return f"With no GPU nothing was timed. The first right one: {config}"
        so_far = " before the interrupt" * self.interrupted
        where = clock_of(self.device).where
        return f"Fastest{so_far}: {config}, {duration(winner.median_us)} {where}"

    def __str__(self) -> str:
        rows = [[label_of(t), t.status, t.figure, t.message] for t in self.trials]
        return "\n".join([self.verdict, *self.notes, table(rows)])


def label_of(trial: Trial) -> str:
    return keywords(trial.config) or "the call as it is"


@dataclass(frozen=True)
class TuningStarted(events.Event):
    """An automatic search may end before it has made `count` trials."""

    kernel: str
    count: int
    device: str


@dataclass(frozen=True)
class TuningDone(events.Event):
    """`tuning` is None if the search raised an error."""

    tuning: Tuning | None


def tune(
    call: Call,
    space: Space | None = None,
    *,
    expect: Expect | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout_s: float | None = None,
    seconds: float | None = None,
) -> Tuning:
    """Tries configurations of constants and hints on copies, and returns the fastest right one.

    On the CPU nothing is timed. The winner is then the first right one, or with "auto" the best by
    an estimate.

    Args:
        call: A Call of a tile kernel. If a constant changes the grid, give the grid as a function.
        space: A dict of lists or a list of dicts, all of which are tried. "auto" finds the tile sizes
            among the constants, and searches them and the hints. With None, hints alone are tuned.
        expect, rtol, atol: What an answer is checked against, as in `gl.check`. With no `expect`, it
            is checked against that of `call` as it is.
        timeout_s: A trial that runs for more seconds than this is stopped. By default it gets a
            generous multiple of the untuned time.
        seconds: Only for "auto", which starts no trial after this time, 25 by default. Nor does it
            start one once `call` as it is has failed to give `expect`.

    Returns:
        A `Tuning`, with the winner as a Call in `best`, its `config`, `code` to paste, and `trials`.

    Example:
        >>> from gpulab.examples import stencil
        >>> call = stencil.bind(gl.xp.ones((10, 34), "float32"), gl.xp.empty((8, 32), "float32"))
        >>> tuning = gl.tune(call, {"TN": [16, 32]})
        >>> tuning.best()  # launches the winner
    """
    call = require_tiled(call, "tune")
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    namespace = caller.f_globals | dict(caller.f_locals) if caller else {}
    return tune_as(call, call, namespace, space, expect, (rtol, atol), timeout_s, seconds)


def tune_as(
    call: TileCall,
    original: TileCall,
    namespace: Mapping[str, Any],
    space: Space | None,
    expect: Expect | None = None,
    tolerance: tuple[float | None, float | None] = (None, None),
    timeout_s: float | None = None,
    seconds: float | None = None,
    fresh: bool = False,
) -> Tuning:
    """Tunes `call`, which may be on a snapshot of `original`. The winner is on the original.

    With `fresh`, any space is also checked on random data, as an automatic one is.
    """
    for name, limit in {"timeout_s": timeout_s, "seconds": seconds}.items():
        if limit is not None and not (isinstance(limit, int | float) and 0 < limit <= TIMEOUT_MAX):
            raise LaunchError(f"`{name}` must be a positive number, and finite, not {limit!r}.")
    if seconds and not is_automatic(space):
        raise LaunchError('`seconds` is for the space "auto". Any other space is tried whole.')
    Precision.require_valid(*tolerance)
    sizes = tile_sizes(call) if is_automatic(space) else None
    configs = [] if sizes else configs_of(call, space)
    judging = Judging(expectations(call, expect), tolerance, timeout_s, fresh or bool(sizes))
    job, tuning = events.new_job(), None
    count = most_trials(sizes) if sizes else len(configs)
    events.emit(TuningStarted(call.kernel.__name__, count, call.device.name, job=job))
    try:
        with intercepted(None):
            if sizes:
                tuning = _guided(sizes, judging, seconds or BUDGET_S, job)
            else:
                tuning = _whole(call, configs, judging, job)
        if winner := tuning.winner:
            grid = sizes.call.given_grid if sizes else original.given_grid
            best = TileCall(original.kernel, grid, original.values).replace(**winner.config)
            config, code = dict(winner.config), code_for(best, namespace)
            tuning = replace(tuning, best=best, config=config, code=code)
        elif any(trial.status == "wrong" for trial in tuning.trials):
            caveats = (right.caveat(name) for name, right in judging.expected.items())
            tuning = replace(tuning, notes=(*tuning.notes, *filter(None, caveats)))
        return tuning
    finally:
        events.emit(TuningDone(tuning, job=job))


def _whole(call: TileCall, configs: list[Config], judging: Judging, job: int) -> Tuning:
    candidates, device = [replaced(call, config) for config in configs], call.device.name
    identity = _identity(call, candidates, judging.expected)
    key = cache.key("trials", device, identity, configs, judging[1:])
    stored = json.loads(cache.load(key) or "[]")
    known = {index: Trial(configs[index], *row) for index, *row in stored}
    if len(known) == len(configs):
        return Tuning(None, None, tuple(known.values()), device, cached=True)
    search = Search(call, configs, candidates, judging, known)
    trials, interrupted = search.run(job)
    if not interrupted and any(trial.status == "ok" for trial in trials):
        kept = ((i, t) for i, t in enumerate(trials) if t.status in _LASTING)
        rows = [(i, t.status, t.median_us, t.message) for i, t in kept]
        cache.store(key, json.dumps(rows).encode())
    notes = tuple(search.notes)
    return Tuning(None, None, tuple(trials), device, bool(known), interrupted, notes=notes)


def _guided(sizes: TileSizes, judging: Judging, budget_s: float, job: int) -> Tuning:
    device, start = sizes.call.device.name, sizes.call
    identity = _identity(start, [*sizes.probes.values()], judging.expected)
    key = cache.key(_GUIDED, device, identity, [*sizes.probes], judging[1:], float(budget_s))
    if stored := cache.load(key):
        rows, notes = json.loads(stored)
        trials, notes = list(starmap(Trial, rows)), (*sizes.notes, *notes)
        return Tuning(None, None, tuple(trials), device, cached=True, notes=notes)
    search = GuidedSearch(sizes, judging, budget_s)
    trials, interrupted = search.run(job)
    whole = not (interrupted or search.stopped or search.shaken)
    if whole and any(trial.status == "ok" for trial in trials):
        cache.store(key, json.dumps([list(map(astuple, trials)), search.notes]).encode())
    notes = (*sizes.notes, *search.notes)
    return Tuning(None, None, tuple(trials), device, interrupted=interrupted, notes=notes)


def _identity(
    call: TileCall, candidates: list[TileCall | Error], expected: dict[str, Expected]
) -> tuple:
    """All that a result depends on, but for the space and the data."""
    answers = {
        name: hashlib.sha256(np.ascontiguousarray(right.values).data).hexdigest()
        for name, right in expected.items()
    }
    build, compiler = call.kernel.build(), compiler_for(call.device)
    calls = [each for each in (call, *candidates) if not isinstance(each, Error)]
    # The code itself, for each set of constants, covers whatever the kernel reads and how.
    codes = []
    for binding in {each.binding.key: each.binding for each in calls}.values():
        with suppress(Error):
            codes.append(build.identity(binding, compiler.arch).digest)
    return (
        (codes, build.frozen.fingerprint(), call.binding.scalars),
        [(array.shape, array.strides) for array in call.arrays],
        [each.grid for each in calls],
        (answers, compiler.arch, compiler.version(), ct.__version__, __version__),
    )
