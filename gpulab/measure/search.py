"""Compiles candidates side by side, and tries each in the worker as soon as it is ready."""

import statistics
from collections.abc import Collection, Iterable
from concurrent.futures import Future, as_completed
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from gpulab import events
from gpulab.backends.cpu import Hang
from gpulab.backends.cpu.checker import Finding
from gpulab.backends.cuda.toolchain import compiler_pool
from gpulab.errors import Error, LaunchError
from gpulab.measure import trials
from gpulab.measure.auto.sizes import needs_no_other_grid
from gpulab.measure.compilers import compiler_for
from gpulab.measure.judging import Judge, Judging
from gpulab.measure.shipping import shipped
from gpulab.measure.spaces import Config
from gpulab.measure.straying import first_stray
from gpulab.measure.traffic import traffic_of
from gpulab.measure.trials import Candidate, Verdict
from gpulab.results import duration
from gpulab.runtime.devices import host
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.worker import Timeout, lease

_COMPILE_TIMEOUT_S = 120.0
# Those within this factor of the fastest, at most this many, are timed again with care.
_CONTENDER_FACTOR, _MAX_CONTENDERS = 1.08, 6
_SHORT_US = 30.0
FIXED_GRID = "The grid is fixed"


@dataclass(frozen=True)
class Trial:
    """One configuration, among the `trials` of `gl.tune`'s result.

    Attributes:
        config: Its constants and hints, as a dict.
        status: "ok", "wrong", "failed", "timeout" or "skipped".
        message: Why it has that status. It may be empty.
        median_us: Its time in µs, or None if it wasn't timed, as on the CPU.
        estimate: Only for an automatic search with no GPU: a guess, from the compiler's figures, at
            the time as a multiple of the untuned call's.

    Example:
        >>> from gpulab.examples import stencil
        >>> call = stencil.bind(gl.xp.ones((10, 34), "float32"), gl.xp.empty((8, 32), "float32"))
        >>> trial = gl.tune(call, {"TN": [16, 32]}).trials[0]
        >>> trial.config, trial.status
        ({'TN': 16}, 'ok')
    """

    config: Config
    status: str
    median_us: float | None = None
    message: str = ""
    estimate: float | None = None

    @classmethod
    def untried(cls, config: Config) -> "Trial":
        return cls(config, "skipped", None, "The search was interrupted.")

    @property
    def score(self) -> float | None:
        """The lower, the better."""
        return self.median_us or self.estimate

    @property
    def figure(self) -> str:
        if self.estimate:
            return f"estimated {self.estimate:.2g}×"
        return duration(self.median_us) if self.median_us else ""


@dataclass(frozen=True)
class TrialDone(events.Event):
    """A contender's trial comes a second time, with a better figure."""

    index: int
    trial: Trial


def is_timed(call: TileCall) -> bool:
    return call.device is not host()  # the CPU's times say nothing of a GPU's


def replaced(call: TileCall, config: Config) -> TileCall | Error:
    try:
        return call.replace(**config)
    except Error as error:
        return error
    except (ArithmeticError, TypeError, ValueError) as error:
        return LaunchError(f"The grid's function failed: {error}")


class Search:
    """`known` holds the trials, by index, that need not be made again.

    It is `shaken` once a trial has failed in the worker, which may have had a cause outside the kernel.
    """

    patience_s = _COMPILE_TIMEOUT_S  # for a candidate that may be ruled out

    def __init__(
        self,
        call: TileCall,
        configs: list[Config],
        calls: list[TileCall | Error],
        judging: Judging,
        known: dict[int, Trial],
    ) -> None:
        self.call, self.configs, self.calls = call, configs, calls
        self.judging = judging
        self.compiler = compiler_for(call.device)
        # It is settled now, since the pool's threads may have another current GPU.
        self.arch = self.compiler.arch
        self.timed = is_timed(call)
        self.trials = [
            known.get(index) or Trial.untried(config) for index, config in enumerate(configs)
        ]
        self.wanted = [index for index in range(len(configs)) if index not in known]
        self.candidates: dict[int, Candidate] = {}
        self.verdicts: dict[tuple, Verdict] = {}
        self.strays: dict[tuple, Finding | None] = {}
        self.notes: list[str] = []
        self.shaken = False

    def run(self, job: int) -> tuple[list[Trial], bool]:
        """The trials, and whether an interrupt cut them short. `job` is for the events."""
        self.job, self.pool = job, compiler_pool()
        with lease(self.call.device) as turn:
            self.judge = judge = Judge(self.call, self.calls, self.judging, turn, self.notes)
            try:
                judge.reference = self.pool.submit(self._untuned) if judge.compares else None
                with ExitStack() as self.resources:
                    self._explore()
                    self._time_contenders()
            except KeyboardInterrupt:
                return self.trials, True
            finally:
                self.pool.shutdown(wait=False, cancel_futures=True)
                judge.close()
        return self.trials, False

    def _explore(self) -> None:
        doubtful = self._try_together(self.wanted)
        if not any(trial.status == "ok" for trial in self.trials):
            self._try_together(doubtful, sure=doubtful)

    def _try_together(self, indices: Iterable[int], sure: Collection[int] = ()) -> list[int]:
        """Returns those that were skipped. The figures rule out none that are `sure`."""
        compiling = {self.pool.submit(self._compile, i, i not in sure): i for i in indices}
        if self.judge.shipment is None:  # while they compile
            self.judge.shipment = self.resources.enter_context(shipped(self.call))
            if len(compiling) == len(self.trials):  # else they may all fail to compile
                self.judge.warm_up()
        return self._try_all(compiling)

    def _completed(self, index: int, trial: Trial) -> Trial:
        return trial

    def _record(self, index: int, status: str, median_us: float | None, message: str = "") -> None:
        trial = Trial(self.configs[index], status, median_us, message)
        self.trials[index] = self._completed(index, trial)
        events.emit(TrialDone(index, self.trials[index], job=self.job))

    def _untuned(self) -> Candidate:
        return Candidate.of(self.call, self.compiler.compile(self.call) if self.timed else None)

    def _compile(self, index: int, may_skip: bool) -> Candidate | str:
        """The candidate. With `may_skip`, it may be the reason why that can't be the fastest."""
        call = self.calls[index]
        if isinstance(call, Error):
            raise call
        if may_skip and (reason := self.compiler.too_large(call)):
            return reason  # these are also the slowest to compile
        self._require_inside(call)
        limit = self.patience_s if may_skip else _COMPILE_TIMEOUT_S
        binary = self.compiler.compile(call, timeout_s=limit)
        if may_skip and (reason := self.compiler.wasteful(call)):
            return reason
        if not self.timed:
            call.prepare()
        return Candidate.of(call, binary if self.timed else None)

    def _require_inside(self, call: TileCall) -> None:
        """Such a launch may well give the right answer today, and crash tomorrow."""
        if (key := _work_of(call)) not in self.strays:
            self.strays[key] = first_stray(call)
        if stray := self.strays[key]:
            raise LaunchError(f"{self._fixed_grid(call)} {stray.message}".strip(), stray.location)

    def _fixed_grid(self, call: TileCall) -> str:
        """Says so if the candidate's tiles no longer fit a grid that didn't follow them."""
        own = self.call.args
        changed = [name for name, x in call.args.items() if isinstance(x, int) and x != own[name]]
        if callable(call.given_grid) or not changed:
            return ""
        with suppress(Error):  # the untuned call may not compile
            if needs_no_other_grid(self.call, call):
                return ""
            strays = self.strays.get(_work_of(call)) and not first_stray(self.call)
            if strays or traffic_of(call).bytes_moved != traffic_of(self.call).bytes_moved:
                return (
                    f"{FIXED_GRID} at {call.grid}, and doesn't follow {' and '.join(changed)}: "
                    "give it as a function of the arguments."
                )
        return ""

    def _in_turn(self, compiling: dict[Future, int]) -> Iterable[Future]:
        """Each is tried before the next is asked for."""
        return as_completed(compiling)

    def _try_all(self, compiling: dict[Future, int]) -> list[int]:
        """Returns the indices of those that were skipped."""
        skipped = []
        for future in self._in_turn(compiling):
            index = compiling[future]
            try:
                candidate = future.result()
            except Error as error:
                self._record(index, "failed", None, _one_line(error))
                continue
            if isinstance(candidate, str):
                self._record(index, "skipped", None, candidate)
                skipped.append(index)
            else:
                self._try(index, candidate)
        return skipped

    def _try(self, index: int, candidate: Candidate) -> None:
        call, median_us = self.calls[index], None
        assert not isinstance(call, Error)
        worker = self.judge.worker()
        try:
            # On the CPU hints change nothing, so one run serves all that differ only in them.
            if self.timed or _work_of(call) not in self.verdicts:
                self.verdicts[_work_of(call)] = self.judge.verify(worker, call, candidate)
            verdict = self.verdicts[_work_of(call)]
            if verdict.right and self.timed:
                [samples] = self.judge.ask(
                    worker, trials.time_in_turns, [candidate], 1, 0.002, runs=6
                )
                median_us = statistics.median(samples)
                self.candidates[index] = candidate
        except Error as error:
            status = "timeout" if isinstance(error, Timeout | Hang) else "failed"
            self._record(index, status, None, _one_line(error))
            self.shaken = True
            return
        if verdict.right:
            self._record(index, "ok", median_us, verdict.message)
        else:
            self._record(
                index, "wrong", None, f"{self._fixed_grid(call)} {verdict.message}".strip()
            )

    def _time_contenders(self) -> None:
        times = {i: self.trials[i].median_us or 0 for i in self.candidates}
        ranked = sorted(times, key=times.__getitem__)
        contenders = [i for i in ranked if times[i] <= _CONTENDER_FACTOR * times[ranked[0]] + 1]
        if not contenders:
            return
        # A short time is off by the same amount in all the samples of one turn.
        short = times[ranked[0]] < _SHORT_US
        contenders = contenders[: _MAX_CONTENDERS * (1 + short)]
        turns = (12, 0.003) if short else (3, 0.008)
        # If one fails only now, the first figures stand.
        with suppress(LaunchError):
            chosen = [self.candidates[i] for i in contenders]
            found = self.judge.ask(
                self.judge.worker(), trials.time_in_turns, chosen, *turns, runs=100
            )
            for index, samples in zip(contenders, found, strict=True):
                self._record(index, "ok", statistics.median(samples), self.trials[index].message)


def _work_of(call: TileCall) -> tuple:
    """Equal for calls that differ only in their hints."""
    return call.binding.key, call.grid, call.binding.scalars


def _one_line(error: Error) -> str:
    return f"{error.location}: {error.message}" if error.location else error.message
