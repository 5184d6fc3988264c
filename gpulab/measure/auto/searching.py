"""A search in rounds, each of which the guide chooses from the results of those before."""

import time
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from gpulab.errors import Error
from gpulab.measure.auto.guide import Guide
from gpulab.measure.auto.pool import Pool
from gpulab.measure.auto.reach import OVERHANGS, reach_of
from gpulab.measure.auto.sizes import TileSizes
from gpulab.measure.judging import Judging
from gpulab.measure.search import Search, Trial, is_timed, replaced
from gpulab.measure.spaces import Config
from gpulab.measure.trials import Candidate
from gpulab.runtime.tile_call import TileCall

_GAIN = 0.99  # a round that beats the best by less has found nothing
_TIE = 0.98  # an estimated gain that is smaller is no reason to leave the given tile sizes
_IDLE_ROUNDS = 3  # such rounds in a row end the search
_MAX_REFUSED = 64  # sets of tile sizes; each takes a run of cuTile's front end
_LAST_ROUND = 0.72  # of the budget: no round starts later, but for the first two
BUDGET_S = 25.0  # by default, no trial starts later, but for that of the call as it is
_OVERHANG_NOTE = (
    "Some tile sizes were skipped, since they go past an array's edge where that may change the "
    "answer. A mask, as in ct.where(column < n, t, 0), makes padding harmless. To try them as they "
    "are, give a space."
)


def _rounds(timed: bool) -> tuple[int, int]:
    """How many at most, and the trials in each. An estimate is too rough to be worth many."""
    return (7, 12) if timed else (3, 6)


def most_trials(sizes: TileSizes) -> int:
    rounds, each = _rounds(is_timed(sizes.call))
    return 1 + len(sizes.probes) + rounds * each


class GuidedSearch(Search):
    """The search for "auto". `stopped` is true if it left a round unfinished; a note says why."""

    patience_s = 20.0  # a compile that takes longer is one that spills

    def __init__(self, sizes: TileSizes, judging: Judging, budget_s: float = BUDGET_S) -> None:
        super().__init__(sizes.call, [], [], judging, {})
        self.sizes, self.reach = sizes, reach_of(sizes.call)
        self.start, self.budget_s, self.stopped = time.monotonic(), budget_s, False
        self.differences: dict[tuple, str] = {}  # by tile sizes: why their answer may differ, or ""

    def _explore(self) -> None:
        pool = self.compiler.pool(self.sizes)
        guide, (rounds, count) = Guide(pool.places, pool.guesses), _rounds(self.timed)
        # One constant at a time: if that changes the answer, the IR didn't show its whole part.
        probes = {
            name: pool.configs.index(config)
            for name, probe in self.sizes.probes.items()
            if (config := pool.configs[0] | {name: probe.args[name]}) in pool.configs
        }
        first = [0, *probes.values()]
        guide.open[first] = False
        best, idle = float("inf"), 0
        allowed = lambda place: self._is_worth_a_trial(pool.configs[place])
        for turn in range(rounds):
            found = self._round(pool, [*first * (turn == 0), *guide.propose(count, allowed)])
            for place, trial in found.items():
                guide.tell(place, trial.score)
            for name, place in probes.items() if turn == 0 else ():
                if (found[0].status, found[place].status) == ("ok", "wrong"):
                    guide.open &= [each[name] == self.call.args[name] for each in pool.configs]
                    self._leave_alone(name)
            now = min(filter(None, (trial.score for trial in self.trials)), default=best)
            best, idle = now, 0 if now < _GAIN * best else idle + 1
            late = turn and self._elapsed_s() > _LAST_ROUND * self.budget_s
            if self.stopped or late or not found or idle >= _IDLE_ROUNDS:
                break
        if any(reason.startswith(OVERHANGS) for reason in [*self.differences.values()]):
            self.notes.append(_OVERHANG_NOTE)

    def _is_worth_a_trial(self, config: Config) -> bool:
        """Once some tile sizes have been skipped, others are looked at before they get a trial."""
        if 0 < sum(map(bool, self.differences.values())) < _MAX_REFUSED:
            with suppress(Error):  # its trial will show the error
                call = replaced(self.call, config)
                return not (isinstance(call, TileCall) and self._difference(call))
        return True

    def _difference(self, call: TileCall) -> str:
        if (key := tuple(call.args[name] for name in self.sizes.probes)) not in self.differences:
            self.differences[key] = reach_of(call).differs_from(self.reach)
        return self.differences[key]

    def _elapsed_s(self) -> float:
        return time.monotonic() - self.start

    def _round(self, pool: Pool, places: list[int]) -> dict[int, Trial]:
        indices = range(len(self.trials), len(self.trials) + len(places))
        for config in map(pool.configs.__getitem__, places):
            self.configs.append(config)
            self.calls.append(replaced(self.call, config))
            self.trials.append(Trial.untried(config))
        self._try_together(indices, sure={0})
        return {place: self.trials[index] for place, index in zip(places, indices, strict=True)}

    def _in_turn(self, compiling: dict[Future, int]) -> Iterator[Future]:
        waiting = {index: future for future, index in compiling.items()}
        # The call as it is comes first, however late, so that there is a verified result.
        if 0 in waiting:
            yield waiting.pop(0)
            # The others must agree with it on random data, so they would be wrong too.
            if self.judging.expected and self.trials[0].status == "wrong":
                self._stop(
                    "The search stopped at its first trial: the call as it is gives a wrong answer. "
                    f"{self.trials[0].message} Mend the kernel or `expect`; `gl.check` shows more."
                )
        while waiting and not self.stopped:
            left_s = self.budget_s - self._elapsed_s()
            if left_s > 0 and (ready := wait(waiting.values(), left_s, FIRST_COMPLETED).done):
                yield waiting.pop(min(map(compiling.__getitem__, ready)))
            else:
                self._stop(
                    f"The search stopped early: its {self.budget_s:g} s were up. Another gets further, "
                    "since compiled code is kept, and gl.tune's `seconds` gives it longer."
                )
        for index in waiting:
            self._record(index, "skipped", None, "The search stopped before it.")

    def _stop(self, note: str) -> None:
        self.stopped = True
        self.notes.append(note)

    def _time_contenders(self) -> None:
        if not self.stopped:  # on a busy GPU it takes as long as several trials
            super()._time_contenders()

    def _leave_alone(self, name: str) -> None:
        self.notes.append(f"`{name}` is left alone: another value changes the answer.")
        for index, trial in enumerate(self.trials):
            if trial.status == "ok" and trial.config[name] != self.call.args[name]:
                self.candidates.pop(index, None)
                self._record(index, "skipped", None, f"`{name}` changes the answer.")

    def _compile(self, index: int, may_skip: bool) -> Candidate | str:
        call = self.calls[index]
        if isinstance(call, TileCall) and (reason := self._difference(call)):
            return reason
        return super()._compile(index, may_skip)

    def _require_inside(self, call: TileCall) -> None:
        """A candidate with the untuned call's exact reach is in bounds if that call is."""
        reach = reach_of(call)
        super()._require_inside(self.call if reach.exact and not reach.guarded else call)

    @cached_property
    def _own_estimate(self) -> float:
        return self.compiler.estimate(self.call)

    def _completed(self, index: int, trial: Trial) -> Trial:
        call = self.calls[index]
        if self.timed or trial.status != "ok" or not isinstance(call, TileCall):
            return trial
        share = float(self.compiler.estimate(call) / self._own_estimate)
        if share > _TIE and any(call.args[k] != self.call.args[k] for k in self.sizes.probes):
            share = max(share, 1.001)
        # Of two that look alike, the one with fewer hints wins.
        share *= 1.002 ** (len(call.kernel.hints) - len(self.call.kernel.hints))
        return replace(trial, estimate=share)
