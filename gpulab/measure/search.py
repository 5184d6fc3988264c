"""Compiles candidates side by side, and tries each in the worker as soon as it is ready."""

import os
import statistics
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from gpulab import events
from gpulab.cpu import Hang
from gpulab.errors import Error, LaunchError
from gpulab.measure import trials
from gpulab.measure.closeness import Expected, Precision
from gpulab.measure.cubin import figures
from gpulab.measure.occupancy import MAX_REGISTERS, WARP
from gpulab.measure.resources import arch_for
from gpulab.measure.spaces import Config
from gpulab.measure.trials import Candidate
from gpulab.runtime import cutile
from gpulab.runtime.architectures import architecture
from gpulab.runtime.safe import explained
from gpulab.runtime.shipping import shipped
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.worker import Fault, Timeout, Worker, lease
from gpulab.tileir.counts import MATRIX_PRODUCTS
from gpulab.tileir.ir import BITS

T = TypeVar("T")

_HEAVY_SPILL_BYTES = 512
_COMPILE_TIMEOUT_S = 120.0
_SET_UP_TIMEOUT_S = 300.0
_DEFAULT_TIMEOUT_S = 10.0
# Those within this factor of the fastest, at most this many, are timed again with care.
_CONTENDER_FACTOR, _MAX_CONTENDERS = 1.08, 6


@dataclass(frozen=True)
class Trial:
    """`status` is ok, wrong, failed, timeout or skipped, and `message` says why it isn't ok."""

    config: Config
    status: str
    median_us: float | None = None
    message: str = ""


@dataclass(frozen=True)
class TrialDone:
    """A contender's trial comes a second time, with a better figure."""

    index: int
    trial: Trial


class Search:
    def __init__(
        self,
        call: TileCall,
        configs: list[Config],
        calls: list[TileCall | Error],
        expected: dict[str, Expected],
        tolerance: tuple[float | None, float | None],
        timeout_s: float | None,
    ) -> None:
        self.call, self.configs, self.calls, self.expected = call, configs, calls, expected
        self.tolerance, self.given_timeout_s = tolerance, timeout_s
        self.timeout_s = timeout_s or _DEFAULT_TIMEOUT_S
        self.arch = architecture(arch_for(call))
        self.trials = [
            Trial(config, "skipped", None, "The search was interrupted.") for config in configs
        ]
        self.candidates: dict[int, Candidate] = {}
        self.verdicts: dict[tuple, str] = {}
        self.ready: Worker | None = None

    def run(self) -> tuple[list[Trial], bool]:
        """The trials, and whether an interrupt cut them short."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.pool = ThreadPoolExecutor(cores)  # each thread waits for a compiler process
        with lease() as self.turn:
            worker = self.turn.worker
            try:
                self.reference = None if self.expected else self.pool.submit(self._untuned)
                compiling = {
                    self.pool.submit(self._compile, i, True): i for i in range(len(self.calls))
                }
                with shipped(self.call) as self.shipment:
                    worker.call(trials.warm_up, self.call.device, timeout_s=_SET_UP_TIMEOUT_S)
                    doubtful = self._try_all(compiling)
                    if not any(trial.status == "ok" for trial in self.trials):
                        self._try_all(
                            {self.pool.submit(self._compile, i, False): i for i in doubtful}
                        )
                    self._time_contenders()
            except KeyboardInterrupt:
                return self.trials, True
            finally:
                self.pool.shutdown(wait=False, cancel_futures=True)
                if self.ready and self.ready.alive:
                    self.ready.call(trials.close_bench)
        return self.trials, False

    def _record(self, index: int, status: str, median_us: float | None, message: str = "") -> None:
        self.trials[index] = Trial(self.configs[index], status, median_us, message)
        events.emit(TrialDone(index, self.trials[index]))

    def _untuned(self) -> Candidate:
        call = self.call
        on_gpu = call.device is not None
        return Candidate.of(
            call, call.kernel.build().binary(call.binding, self.arch.name) if on_gpu else None
        )

    def _compile(self, index: int, choosy: bool) -> Candidate | str:
        """The candidate, or if `choosy`, perhaps the reason why it can't be the fastest."""
        call = self.calls[index]
        if isinstance(call, Error):
            raise call
        if choosy and (reason := self._too_large(call)):
            return reason
        build = call.kernel.build()
        binary = build.binary(call.binding, self.arch.name, timeout_s=_COMPILE_TIMEOUT_S)
        spilled = figures(binary.cubin, build.symbol, self.arch).spill_bytes
        if choosy and spilled > _HEAVY_SPILL_BYTES:
            return f"It spills {spilled:,} B for each thread."
        if call.device is None:
            call.prepare()
        return Candidate.of(call, binary)

    def _too_large(self, call: TileCall) -> str:
        """Accumulators that can't fit in registers are also the slowest to compile."""
        if int(self.arch.name[3:]) in range(100, 120):  # these keep them in tensor memory
            return ""
        hints = {
            name: cutile.for_target(value, self.arch.name)
            for name, value in call.kernel.hints.items()
        }
        products = (op.type for op in call.program().body.walk() if op.name in MATRIX_PRODUCTS)
        needed = max((tile.size * BITS[tile.element] // 32 for tile in products), default=0)
        room = self.arch.registers // (hints.get("occupancy") or 1)
        if warps := hints.get("num_worker_warps"):
            room = min(room, warps * WARP * MAX_REGISTERS)
        if needed < room * (hints.get("num_ctas") or 1):
            return ""
        return f"Its accumulator alone takes {needed:,} registers of the {room:,} that a block has."

    def _try_all(self, compiling: dict[Any, int]) -> Iterable[int]:
        """Returns the indices of those that were skipped."""
        skipped = []
        for future in as_completed(compiling):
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
        assert isinstance(call, TileCall)
        worker = self._worker(call)
        try:
            if call.device is None:
                # On the CPU hints change nothing, so one run serves all that differ only in them.
                key = (call.binding.key, call.grid, call.binding.scalars)
                if key not in self.verdicts:
                    self.verdicts[key] = self._ask(worker, trials.verify, candidate)
                wrong = self.verdicts[key]
            elif not (wrong := self._ask(worker, trials.verify, candidate)):
                [samples] = self._ask(worker, trials.time_in_turns, [candidate], 1, 0.002, runs=6)
                median_us = statistics.median(samples)
                self.candidates[index] = candidate
        except Error as error:
            self._record(
                index,
                "timeout" if isinstance(error, Timeout | Hang) else "failed",
                None,
                _one_line(error),
            )
        else:
            self._record(index, "wrong" if wrong else "ok", median_us, wrong)

    def _ask(self, worker: Worker, function: Callable[..., T], *args: Any, runs: int = 1) -> T:
        try:
            return worker.call(function, *args, timeout_s=self.timeout_s * runs)
        except Fault as fault:
            raise explained(fault, worker.output()) from None

    def _worker(self, example: TileCall) -> Worker:
        """A worker that holds the inputs and the right answer. A fault or a hang takes a new one."""
        worker = self.turn.worker
        if worker is not self.ready:
            self.ready = worker
            precision = Precision.of(
                example.program() if self.expected else self.call.program(), *self.tolerance
            )
            worker.call(
                trials.open_bench,
                self.shipment,
                precision,
                self.expected,
                timeout_s=_SET_UP_TIMEOUT_S,
            )
            worker.call(trials.warm_up, self.call.device, timeout_s=_SET_UP_TIMEOUT_S)
            if self.reference:
                self._take_reference(worker)
            worker.output()
        return worker

    def _take_reference(self, worker: Worker) -> None:
        assert self.reference is not None
        try:
            limit = self.given_timeout_s or _SET_UP_TIMEOUT_S
            untuned = self.reference.result()
            seconds = worker.call(trials.run_untimed, untuned, timeout_s=limit)
            worker.call(trials.take_as_reference, untuned.written, timeout_s=_SET_UP_TIMEOUT_S)
        except Error as error:
            cause = explained(error, worker.output()) if isinstance(error, Fault) else error
            raise type(cause)(
                f"The untuned call gives no answer to check against; mend it or pass `expect`. {cause.message}",
                cause.location,
            ) from None
        self.timeout_s = self.given_timeout_s or _DEFAULT_TIMEOUT_S + 30 * seconds

    def _time_contenders(self) -> None:
        times = {i: self.trials[i].median_us or 0 for i in self.candidates}
        ranked = sorted(times, key=times.__getitem__)
        contenders = [i for i in ranked if times[i] <= _CONTENDER_FACTOR * times[ranked[0]] + 1]
        contenders = contenders[:_MAX_CONTENDERS]
        if not contenders:
            return
        example = self.calls[contenders[0]]
        assert isinstance(example, TileCall)
        # If one fails only now, the first figures stand.
        with suppress(LaunchError):
            chosen = [self.candidates[i] for i in contenders]
            found = self._ask(
                self._worker(example), trials.time_in_turns, chosen, 3, 0.008, runs=100
            )
            for index, samples in zip(contenders, found, strict=True):
                self._record(index, "ok", statistics.median(samples))


def _one_line(error: Error) -> str:
    return f"{error.location}: {error.message}" if error.location else error.message
