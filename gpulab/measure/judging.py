"""Has the worker judge a search's candidates, and sets it up again after a fault or a hang."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from gpulab.backends.cpu.parameters import Parameters
from gpulab.errors import Error
from gpulab.measure import fresh, trials
from gpulab.measure.closeness import Precision
from gpulab.measure.expecting import Expected
from gpulab.measure.safe import explained
from gpulab.measure.shipping import Shipment
from gpulab.measure.trials import Candidate, Verdict
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.worker import Fault, Lease, Worker

T = TypeVar("T")

_SET_UP_TIMEOUT_S = 300.0
_DEFAULT_TIMEOUT_S = 10.0


class Judging(NamedTuple):
    """How trials are judged. `tolerance` is the user's rtol and atol.

    With `fresh`, a trial must also agree with the untuned call on random data.
    """

    expected: dict[str, Expected]
    tolerance: tuple[float | None, float | None]
    timeout_s: float | None
    fresh: bool


class Judge:
    """Asks the worker whether each candidate's answer is right.

    The search sets `shipment` to the call's arrays before the first trial. If `compares` is true,
    the untuned call's answer is needed, and the search also sets `reference` to that call's
    candidate.
    """

    def __init__(
        self,
        call: TileCall,
        calls: Sequence[TileCall | Error],
        judging: Judging,
        turn: Lease,
        notes: list[str],
    ) -> None:
        self.call, self._calls, self.turn, self.notes = call, calls, turn, notes
        self.expected, self.tolerance, self.given_timeout_s, on_random = judging
        self.timeout_s = judging.timeout_s or _DEFAULT_TIMEOUT_S
        self.compares = not self.expected or on_random or self._skips()
        # Which answers have their slack: False stands for the given data, and True for the random.
        self.has_slack: set[bool] = set()
        self.draws = list(fresh.DRAWS) * on_random  # the first is in use
        self.ready: Worker | None = None
        self.reference: Future[Candidate] | None = None
        self.shipment: Shipment | None = None

    def warm_up(self) -> None:
        self.turn.worker.call(trials.warm_up, self.call.device, timeout_s=_SET_UP_TIMEOUT_S)

    def close(self) -> None:
        if self.ready and self.ready.alive:
            self.ready.call(trials.close_bench)

    def verify(self, worker: Worker, call: TileCall, candidate: Candidate) -> Verdict:
        verdict = self._verify_on(False, worker, call, candidate)
        if not (verdict.right and self.draws):
            return verdict
        again = self._verify_on(True, worker, call, candidate)
        return verdict if again.right else Verdict(False, f"On random data: {again.message}")

    def _verify_on(
        self, random: bool, worker: Worker, call: TileCall, candidate: Candidate
    ) -> Verdict:
        """Tries the tight tolerance first, since finding the slack takes a run on the CPU."""

        def there(function: Callable[..., T]) -> Callable[..., T]:
            return partial(trials.on_fresh, function) if random else function

        verdict = self.ask(worker, there(trials.verify), candidate)
        if not (verdict.right or random in self.has_slack):
            self.has_slack.add(random)
            model = Candidate.of(self._model(), None)
            worker.call(there(trials.allow_for_rounding), model, timeout_s=_SET_UP_TIMEOUT_S)
            verdict = self.ask(worker, there(trials.verify), candidate)
        # A sum that is split over more blocks is rounded more often than the untuned call's.
        sums = any(op.is_atomic_float_add for op in call.program().body.walk())
        if not verdict.right and sums and call.grid != self.call.grid:
            verdict = self.ask(worker, there(trials.verify_with_own_rounding), candidate, runs=30)
        return verdict

    def _model(self) -> TileCall:
        """The call whose precision sets the tolerance: the untuned one, unless it can't compile."""
        for call in (self.call, *self._calls):
            with suppress(Error):
                if not isinstance(call, Error) and call.program():
                    return call
        return self.call

    def _skips(self) -> bool:
        """Whether the data may ask the untuned call to leave elements unwritten."""
        with suppress(Error):
            return bool(Parameters.of(self.call).steered())
        return False

    def ask(self, worker: Worker, function: Callable[..., T], *args: Any, runs: int = 1) -> T:
        try:
            return worker.call(function, *args, timeout_s=self.timeout_s * runs)
        except Fault as fault:
            raise explained(fault, worker.output()) from None

    def worker(self) -> Worker:
        """A worker that holds the inputs and the right answer. A fault or a hang takes a new one."""
        worker = self.turn.worker
        if worker is not self.ready:
            self.ready, self.has_slack = worker, set()
            precision = Precision.of(self._model().program(), *self.tolerance)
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
            if self.draws and worker.alive:
                self._draw(worker)
            worker.output()
        return worker if worker.alive else self.worker()

    def _take_reference(self, worker: Worker) -> None:
        assert self.reference is not None
        try:
            limit = self.given_timeout_s or _SET_UP_TIMEOUT_S
            untuned = self.reference.result()
            seconds = worker.call(trials.run_untuned, untuned, timeout_s=limit)
            if not self.expected:
                worker.call(trials.take_as_reference, untuned, timeout_s=_SET_UP_TIMEOUT_S)
        except Error as error:
            if self.expected:
                self.reference = None
                return
            cause = explained(error, worker.output()) if isinstance(error, Fault) else error
            raise type(cause)(
                f"The untuned call gives no answer to check against; mend it or pass `expect`. {cause.message}",
                cause.location,
            ) from None
        self.timeout_s = self.given_timeout_s or _DEFAULT_TIMEOUT_S + 30 * seconds

    def _draw(self, worker: Worker) -> None:
        """Finds random data that suits the untuned call. Other data may crash the worker."""
        names = fresh.replaceable(self.call) if self.reference else frozenset()
        while self.draws and names and self.reference and worker.alive:
            with suppress(Error):
                asked = self.reference.result(), names, self.draws[0]
                if self.ask(worker, trials.open_fresh, *asked, runs=4):
                    return
            del self.draws[0]
        if not (self.draws and names):
            self.draws = []
            reason = "the untuned call gives no answer on it"
            if self.reference and not names:
                reason = "no input's values are free to change"
            self.notes.append(f"Nothing was checked on random data: {reason}.")
