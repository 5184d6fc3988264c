"""`gl.tune`: the fastest configuration that gives the right answer."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab import __version__, events
from gpulab.errors import Error, LaunchError
from gpulab.measure.closeness import Expected, Precision, expectations
from gpulab.measure.resources import arch_for
from gpulab.measure.results import Result, duration, require_call, table
from gpulab.measure.search import Search, Trial
from gpulab.measure.spaces import Config, Space, configs_of
from gpulab.runtime import cache, devices, toolchain
from gpulab.runtime.call import Call, intercepted
from gpulab.runtime.tile_call import TileCall


@dataclass(frozen=True, repr=False)
class Tuning(Result):
    """`trials` are in the order of the space. `device` is "cpu" or the GPU's name."""

    best: Call | None
    config: Config | None
    trials: tuple[Trial, ...]
    device: str
    cached: bool = False
    interrupted: bool = False

    @property
    def code(self) -> str:
        """The winner, to paste."""
        if self.best is None or self.config is None:
            return ""
        config, names = self.config, list(self.best.args)
        hints = keywords({name: value for name, value in config.items() if name not in names})
        # After the first constant that was tuned, the others go by keyword too.
        first = min((names.index(name) for name in config if name in names), default=len(names))
        rest = (f"{n}={_source(config[n]) if n in config else n}" for n in names[first:])
        kernel = self.best.kernel.__name__ + (f".replace_hints({hints})" if hints else "")
        return (
            f"{kernel}[{', '.join(map(str, self.best.grid))}]({', '.join([*names[:first], *rest])})"
        )

    @property
    def verdict(self) -> str:
        if self.config is None:
            return "No candidate gave the right answer."
        if self.device == "cpu":
            return f"With no GPU nothing was timed. The first right one: {keywords(self.config)}"
        best = min(trial.median_us for trial in self.trials if trial.median_us is not None)
        return f"Fastest: {keywords(self.config)}, {duration(best)} on the {self.device}"

    def __str__(self) -> str:
        rows = [
            [keywords(t.config), t.status, duration(t.median_us) if t.median_us else "", t.message]
            for t in self.trials
        ]
        return f"{self.verdict}\n{table(rows)}"


@dataclass(frozen=True)
class TuningStarted:
    kernel: str
    configs: list[Config]
    device: str


@dataclass(frozen=True)
class TuningDone:
    """`tuning` is None if the search raised an error."""

    tuning: Tuning | None


def keywords(config: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={_source(value)}" for name, value in config.items())


def _source(value: Any) -> str:
    if isinstance(value, ct.DType):
        return f"ct.{value.name}"
    if isinstance(value, ct.PaddingMode | ct.RoundingMode | ct.MemoryOrder | ct.MemoryScope):
        return f"ct.{value}"
    return f"ct.{value!r}" if isinstance(value, ct.ByTarget) else repr(value)


def tune(
    call: Call,
    space: Space | None = None,
    *,
    expect: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    timeout_s: float | None = None,
) -> Tuning:
    """Tries each configuration of constants and hints on copies, in the worker process.

    An answer is checked against `expect`, or else against that of `call` as it is. A trial that
    runs past `timeout_s` is stopped; by default it gets a generous multiple of the untuned time.
    """
    require_call(call, "tune")
    if not isinstance(call, TileCall):
        raise LaunchError("gl.tune takes a call of a tile kernel.")
    if timeout_s is not None and not (isinstance(timeout_s, int | float) and timeout_s > 0):
        raise LaunchError(f"`timeout_s` must be a positive number, not {timeout_s!r}.")
    configs, expected = configs_of(call, space), expectations(call, expect)
    Precision.require_valid(rtol, atol)
    candidates = [_replaced(call, config) for config in configs]
    device = "cpu" if call.device is None else devices.gpu(call.device).name
    key = cache.key(
        "tune", device, _identity(call, candidates, expected), configs, rtol, atol, timeout_s
    )
    events.emit(TuningStarted(call.kernel.__name__, configs, device))
    tuning, interrupted = None, False
    try:
        if stored := cache.load(key):
            trials = [Trial(c, *row) for c, row in zip(configs, json.loads(stored), strict=True)]
        else:
            with intercepted(None):
                search = Search(call, configs, candidates, expected, (rtol, atol), timeout_s)
                trials, interrupted = search.run()
            if not interrupted and any(trial.status == "ok" for trial in trials):
                cache.store(
                    key, json.dumps([(t.status, t.median_us, t.message) for t in trials]).encode()
                )
        tuning = Tuning(None, None, tuple(trials), device, bool(stored), interrupted)
        if right := [i for i, trial in enumerate(trials) if trial.status == "ok"]:
            winner = min(right, key=lambda i: trials[i].median_us or 0)
            tuning = replace(
                tuning, best=call.replace(**configs[winner]), config=dict(configs[winner])
            )
        return tuning
    finally:
        events.emit(TuningDone(tuning))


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
    return (
        (
            call.kernel.build().frozen.fingerprint(),
            call.kernel.hints,
            call.binding.key,
            call.binding.scalars,
        ),
        [(array.shape, array.strides) for array in call.arrays],
        [each.grid if isinstance(each, TileCall) else None for each in (call, *candidates)],
        (answers, arch_for(call), toolchain.compiler_version(), ct.__version__, __version__),
    )
