"""Finds the configuration for a launch, in the table or by a search, and sees that it fits."""

import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cuda.tile as ct

from gpulab import cache
from gpulab.errors import CompileError, LaunchError
from gpulab.frontend.hinting import HINTS
from gpulab.measure.auto.grids import DerivedGrid
from gpulab.measure.auto.pool import SEARCHED_HINTS
from gpulab.measure.auto.reach import reach_of
from gpulab.measure.auto.sizes import UNFIT, grid_for, reasons_to_hold
from gpulab.measure.autotuned.keys import key_of, stored
from gpulab.measure.autotuned.tables import FIELDS, ChoiceTable, Entry
from gpulab.measure.compilers import compiler_for
from gpulab.measure.pasting import keywords
from gpulab.measure.search import is_timed
from gpulab.measure.spaces import Config, configs_of, is_automatic
from gpulab.measure.straying import first_stray
from gpulab.measure.tuning import tune_as
from gpulab.runtime.kernel import Kernel
from gpulab.runtime.tile_call import TileCall


def compiler(call: TileCall) -> str:
    return f"{compiler_for(call.device).version()}, cuda-tile {ct.__version__}"


def _does_the_same(tuned: TileCall, given: TileCall) -> bool:
    reach = reach_of(tuned)
    return not (reach.differs_from(reach_of(given)) or (reach.guarded and first_stray(tuned)))


@dataclass
class Tuned:
    """A chosen configuration: the kernel with its hints, and the values of its constants."""

    kernel: Kernel
    constants: Config


class Chooser:
    """Chooses for the launches of one variant of one build, of which `call` is the first."""

    def __init__(self, call: TileCall, space: Any, table: ChoiceTable) -> None:
        self.table, self.space = table, space
        self.configs = None if is_automatic(space) else configs_of(call, space)
        if self.configs is None:
            sizes = [name for name, reason in reasons_to_hold(call).items() if not reason]
            self.tuned = [*sizes, *SEARCHED_HINTS]
        else:
            self.tuned = list(dict.fromkeys(name for config in self.configs for name in config))
        for name, annotation in zip(call.args, call.kernel.annotations, strict=True):
            if name in self.tuned and not annotation.constant and self.configs:
                raise LaunchError(
                    f"gl.autotune tunes constants and hints. Make `{name}` a ct.Constant."
                )
        listed = sorted(
            sorted((k, repr(stored(x))) for k, x in c.items()) for c in self.configs or ()
        )
        self.known = {
            "kernel": call.kernel.__name__,
            "source": call.kernel.build().frozen.fingerprint()[:16],
            "space": "auto"
            if self.configs is None
            else "hints"
            if space is None
            else cache.key(listed)[:16],
        }
        self.choices: dict[str, Tuned] = {}
        self.grid: DerivedGrid | None = None

    def tuned_call(self, call: TileCall, own_key: str | None) -> TileCall | None:
        """The call with its choice applied, or `call` itself if the choice may be wrong for it.

        With no choice, it is None on a GPU, where a later launch can search, and `call` on the CPU.
        """
        key = key_of(call, self.tuned, own_key)
        if key not in self.choices:
            if (entry := self._found(call, key) or self._searched(call, key)) is None:
                return None if is_timed(call) else call
            self.choices[key] = self._choice(call, entry["config"])
        choice = self.choices[key]
        values = tuple({**call.args, **choice.constants}.values())
        with suppress(*UNFIT):  # the given constants are right at any length, if any are
            tuned = TileCall(choice.kernel, self._following(call), values)
            if self._compiles(tuned, choice):
                same = all(call.args[name] == x for name, x in choice.constants.items())
                if same or _does_the_same(tuned, call):
                    return tuned
        return call

    def _compiles(self, tuned: TileCall, choice: Tuned) -> bool:
        try:
            tuned.prepare()
        except CompileError as error:
            config = keywords(choice.constants | choice.kernel.hints)
            warnings.warn(f"{config} doesn't compile here, and isn't used. {error}", stacklevel=2)
            return False
        return True

    def _following(self, call: TileCall) -> Any:
        """The call's grid, as a function of the tuned constants if one can be derived."""
        if callable(call.given_grid):
            return call.given_grid
        if not (grid := self.grid and self.grid.giving(call)):
            self.grid = (grid := grid_for(call, self.tuned)) or self.grid
        return grid or call.grid

    def _found(self, call: TileCall, key: str) -> Entry | None:
        """With no GPU, any GPU's entry serves."""
        wanted = self.known | {"key": key}
        if is_timed(call):
            wanted |= {"gpu": call.device.name, "compiler": compiler(call)}
        return next((e for e in self.table.entries() if wanted.items() <= e.items()), None)

    def _searched(self, call: TileCall, key: str) -> Entry | None:
        if not is_timed(call) or call.device.captures(call) or call.device.captures():
            return None
        # A process that has waited finds the other's entry, and doesn't disturb its timings.
        with self.table.locked() as refusal:
            if entry := self._found(call, key):
                return entry
            start = (
                call
                if self.configs is None
                else TileCall(call.kernel, self._following(call), call.values)
            )
            tuning = tune_as(start, start, {}, self.space, fresh=True)
            if tuning.interrupted:
                raise KeyboardInterrupt
            if (winner := tuning.winner) is None:
                raise LaunchError(f"{call.kernel.__name__} couldn't be tuned. {tuning}")
            entry = self.entry_for(call, key, winner.config, call.device.name)
            entry["median_us"] = round(winner.median_us or 0, 1)
            if refusal := self.table.add(entry, refusal):
                warnings.warn(
                    f"The choice isn't saved in {self.table.path}: {refusal}", stacklevel=2
                )
            return entry

    def entry_for(self, call: TileCall, key: str, config: Config, gpu: str) -> Entry:
        """The table's entry. It has every tuned name, so it holds whatever constants are given."""
        whole = {
            name: {**call.kernel.hints, **call.args, **config}.get(name) for name in self.tuned
        }
        given = {name: stored(x) for name, x in whole.items() if x is not None or name in call.args}
        found = self.known | {"key": key, "gpu": gpu, "compiler": compiler(call)}
        return {name: found[name] for name in FIELDS} | {"config": given}

    def _choice(self, call: TileCall, given: Mapping[str, Any]) -> Tuned:
        """Turns an entry's configuration from JSON back into values. One that can't fit raises."""
        config: Config = {name: None for name in self.tuned if name not in call.args}
        for name, value in given.items():
            others = [{**call.kernel.hints, **call.args}, *(self.configs or ())]
            offered = [each[name] for each in others if name in each and name in self.tuned]
            same = [x for x in offered if (type(stored(x)), stored(x)) == (type(value), value)]
            whole = name in self.tuned and type(value) is int and value > 0
            if not (same or whole or (value is None and name in config)):
                raise self.table.damaged(f"{self.known['kernel']} can't be given {name}={value!r}")
            config[name] = same[0] if same else value
        hints = {name: x for name, x in config.items() if name in HINTS and name not in call.args}
        hints |= {"opt_level": 3} if hints.get("opt_level", 3) is None else {}
        try:
            kernel = call.kernel.replace_hints(**hints)
        except CompileError as error:
            raise self.table.damaged(error.message.rstrip(".")) from None
        return Tuned(kernel, {name: x for name, x in config.items() if name in call.args})
