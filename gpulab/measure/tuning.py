"""`gl.tune`: the fastest configuration that gives the right answer."""

import hashlib
import inspect
import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab import __version__, cache, events
from gpulab.backends.cuda import gpus, toolchain
from gpulab.errors import Error, LaunchError
from gpulab.measure.closeness import Precision
from gpulab.measure.expecting import Expect, Expected, expectations
from gpulab.measure.pasting import code_for, keywords
from gpulab.measure.search import FIXED_GRID, Search, Trial
from gpulab.measure.spaces import Config, Space, configs_of
from gpulab.results import Result, duration, table
from gpulab.runtime.call import Call, intercepted
from gpulab.runtime.tile_call import TileCall, require_tiled

# A failure or a timeout may have come from outside, as when memory runs out, so it is tried again.
_LASTING = ("ok", "wrong", "skipped")


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """`trials` are in the order of the space. `device` is "cpu" or the GPU's name.

    `code` launches the winner, in the names that the caller of `gl.tune` has for its arrays.
    """

    best: Call | None
    config: Config | None
    trials: tuple[Trial, ...]
    device: str
    cached: bool = False
    interrupted: bool = False
    code: str = ""

    @property
    def verdict(self) -> str:
        if self.config is None:
            if self.interrupted:
                return "The search was interrupted before a candidate had passed."
            fixed = any(FIXED_GRID in trial.message for trial in self.trials)
            cause = f" {FIXED_GRID}, so it doesn't follow the constants: give it as a function."
            return "No candidate gave the right answer." + cause * fixed
        times = [trial.median_us for trial in self.trials if trial.median_us is not None]
        if not times:
            return f"With no GPU nothing was timed. The first right one: {keywords(self.config)}"
        best = min(times)
        so_far = " before the interrupt" * self.interrupted
        return f"Fastest{so_far}: {keywords(self.config)}, {duration(best)} on the {self.device}"

    def __str__(self) -> str:
        rows = [
            [keywords(t.config), t.status, duration(t.median_us) if t.median_us else "", t.message]
            for t in self.trials
        ]
        return f"{self.verdict}\n{table(rows)}"


@dataclass(frozen=True)
class TuningStarted(events.Event):
    kernel: str
    configs: list[Config]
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
) -> Tuning:
    """Tries each configuration of constants and hints on copies, in the worker process.

    An answer is checked against `expect`, which is as in `gl.check`, or else against that of `call`
    as it is. A trial that runs past `timeout_s` is stopped; by default it gets a generous multiple
    of the untuned time.
    """
    call = require_tiled(call, "tune")
    caller = inspect.currentframe().f_back  # type: ignore[union-attr]
    namespace = caller.f_globals | dict(caller.f_locals) if caller else {}
    return tune_as(call, call, namespace, space, expect, (rtol, atol), timeout_s)


def tune_as(
    call: TileCall,
    original: TileCall,
    namespace: Mapping[str, Any],
    space: Space | None,
    expect: Expect | None = None,
    tolerance: tuple[float | None, float | None] = (None, None),
    timeout_s: float | None = None,
) -> Tuning:
    """Tunes `call`, which may be on a snapshot of `original`. The winner is on the original."""
    if timeout_s is not None and not (isinstance(timeout_s, int | float) and timeout_s > 0):
        raise LaunchError(f"`timeout_s` must be a positive number, not {timeout_s!r}.")
    configs, expected = configs_of(call, space), expectations(call, expect)
    Precision.require_valid(*tolerance)
    candidates = [_replaced(call, config) for config in configs]
    device = call.device.name
    job = events.new_job()
    events.emit(TuningStarted(call.kernel.__name__, configs, device, job=job))
    tuning, interrupted = None, False
    try:
        identity = _identity(call, candidates, expected)
        key = cache.key("trials", device, identity, configs, tolerance, timeout_s)
        stored = json.loads(cache.load(key) or "[]")
        known = {index: Trial(configs[index], *row) for index, *row in stored}
        trials = list(known.values())
        if len(known) < len(configs):
            with intercepted(None):
                search = Search(call, configs, candidates, expected, tolerance, timeout_s, known)
                trials, interrupted = search.run(job)
            if not interrupted and any(trial.status == "ok" for trial in trials):
                kept = ((i, t) for i, t in enumerate(trials) if t.status in _LASTING)
                rows = [(i, t.status, t.median_us, t.message) for i, t in kept]
                cache.store(key, json.dumps(rows).encode())
        tuning = Tuning(None, None, tuple(trials), device, bool(known), interrupted)
        if right := [i for i, trial in enumerate(trials) if trial.status == "ok"]:
            config = dict(configs[min(right, key=lambda i: trials[i].median_us or 0)])
            best = original.replace(**config)
            tuning = replace(tuning, best=best, config=config, code=code_for(best, namespace))
        return tuning
    finally:
        events.emit(TuningDone(tuning, job=job))


def _replaced(call: TileCall, config: Config) -> TileCall | Error:
    try:
        return call.replace(**config)
    except Error as error:
        return error
    except (ArithmeticError, TypeError, ValueError) as error:
        return LaunchError(f"The grid's function failed: {error}")


def _identity(
    call: TileCall, candidates: list[TileCall | Error], expected: dict[str, Expected]
) -> tuple:
    """All that a result depends on, but for the space and the data."""
    answers = {
        name: hashlib.sha256(np.ascontiguousarray(right.values).data).hexdigest()
        for name, right in expected.items()
    }
    build, arch = call.kernel.build(), gpus.arch_for(call.device)
    calls = [each for each in (call, *candidates) if not isinstance(each, Error)]
    # The code itself, for each set of constants, covers whatever the kernel reads and how.
    codes = []
    for binding in {each.binding.key: each.binding for each in calls}.values():
        with suppress(Error):
            codes.append(build.identity(binding, arch).digest)
    return (
        (codes, build.frozen.fingerprint(), call.binding.scalars),
        [(array.shape, array.strides) for array in call.arrays],
        [each.grid for each in calls],
        (answers, arch, toolchain.compiler_version(), ct.__version__, __version__),
    )
