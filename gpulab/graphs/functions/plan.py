"""The plan of a graph of functions."""

import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.errors import DeviceError, GraphError, LaunchError
from gpulab.frontend.pytorch import uncompiled
from gpulab.graphs.dag import brief
from gpulab.graphs.functions import columns, lowering, values
from gpulab.graphs.functions.choosing import Engines
from gpulab.graphs.functions.program import TaskProgram, Wiring
from gpulab.graphs.plan import Plan, flat_keys
from gpulab.runtime import devices
from gpulab.runtime.backend import Device

MAX_HISTORY_WORDS = 2**28
_MAX_FEEDS = 8
_PLAIN_KEYS = {str, int, tuple}


class FunctionPlan(Plan):
    def __init__(
        self,
        tasks: Mapping[Hashable, Any],
        keys: Any,
        inputs: Sequence[Hashable],
        engine: str,
        timeout_s: float,
    ) -> None:
        device = _device(engine)
        self._tasks, self._keys, self._inputs = tasks, keys, list(dict.fromkeys(inputs))
        self._functions: dict[int, Any] = {}
        self._lock = forking.Lock()  # an engine has one set of buffers
        program = self._lower([], timeout_s)
        self.dag, self._defaults = program.dag, program.defaults
        # Each input's scalars, as their kinds and places among the inputs' words.
        self._places = {
            key: (program.form(value), (program.slots(value) - program.first_input).tolist())
            for key, value in ((key, program.values[key]) for key in self._inputs)
        }
        self._decoder = values.Decoder(program.form(_looked_up(keys, program)))
        self.engines = Engines(program, self._wiring(program, {}), engine, device)
        self._feeds: dict[frozenset, Engines] = {}
        self._engine, self.reason = self.engines.choose(1)
        self.engine = self._engine.name

    def run(
        self,
        inputs: Mapping[Hashable, Any] | None = None,
        *,
        trace: bool = False,
        live: bool = False,
    ) -> Any:
        words = self._words(inputs)
        with self._lock:
            if not (trace or live):
                return self._decoder.scalars(self._engine.run(words))
            self._traced(lambda: self._engine.start_traced(words), live)
            return self._decoder.scalars(self._engine.traced_outputs())

    @uncompiled
    def map(self, inputs: Mapping[Hashable, Any]) -> Any:
        words, arrays = self._defaults.copy(), {}
        for key, given in _mapping(inputs, "map's inputs").items():
            with _about_input(key):
                for place, kind, part in self._parts(key, given):
                    if columns.is_column(part):
                        arrays[place] = columns.checked(part, kind)
                    else:
                        words[place] = values.word(part, kind)
        aligned = columns.Columns(arrays, self.engines.device)
        program, device = self.engines.program, aligned.device
        if program.may_fail and device.captures():
            task = int(np.argmax(np.array([op.may_fail for op in program.ops])[program.op_numbers]))
            what = f"To see whether {self.dag.describe(task)} fails, plan.map"
            device.refuse_capture(what)

        def fill(flat: Mapping[int, Any], rows: Any) -> None:
            with self._lock:
                self.engines.for_elements(device).map(words, flat, rows)

        return values.filled(self._decoder.form, iter(aligned.mapped(self._decoder.kinds, fill)))

    def iterate(
        self,
        steps: int,
        inputs: Mapping[Hashable, Any] | None = None,
        *,
        feed: Mapping[Hashable, Hashable],
    ) -> Any:
        words, width = self._words(inputs), max(len(self._decoder.kinds), 1)
        if not hasattr(steps, "__index__") or operator.index(steps) < 0:
            raise GraphError(f"The number of steps must be an int, 0 or more, not {brief(steps)}.")
        if (steps := operator.index(steps)) * width > MAX_HISTORY_WORDS:
            raise GraphError(
                f"{steps:,} steps would return {steps * width:,} numbers, and the limit is "
                f"{MAX_HISTORY_WORDS:,}. Take fewer steps at a time, or compile fewer keys."
            )
        (device := self.engines.device).refuse_capture("plan.iterate")
        with self._lock:
            history = self._fed(feed).choose(steps)[0].iterate(words, steps)
        with device.current():
            return self._decoder.arrays(device.xp.asarray(history).T)

    def _lower(self, more: Sequence[Hashable], timeout_s: float) -> TaskProgram:
        wanted = [*flat_keys(self._keys), *more]
        return lowering.lower(self._tasks, wanted, self._inputs, timeout_s, self._functions)

    def _fed(self, feed: Mapping[Hashable, Hashable]) -> Engines:
        flat_keys(list(_mapping(feed, "feed").values()))
        if (name := frozenset(feed.items())) not in self._feeds:
            program = self.engines.program
            if not all(source in program.values for source in feed.values()):
                program = self._lower(list(feed.values()), program.timeout_s)
            if len(self._feeds) >= _MAX_FEEDS:
                self._feeds.clear()
            wiring = self._wiring(program, feed)
            self._feeds[name] = Engines(program, wiring, self.engines.asked, self.engines.device)
        return self._feeds[name]

    def _wiring(self, program: TaskProgram, feed: Mapping[Hashable, Hashable]) -> Wiring:
        feeds = np.arange(program.first_input, program.first_result, dtype="i4")
        for key, source in feed.items():
            with _about_input(key):
                for place, kind, slot in self._parts(key, program.values[source]):
                    if (given := program.form(slot)) != kind:
                        raise GraphError(
                            f"it is of type {kind}, and {brief(source)} would feed it "
                            f"{'a tuple' if values.is_nested(given) else f'type {given}'}"
                        )
                    feeds[place] = program.renumbered[slot]
        return Wiring(program.slots(_looked_up(self._keys, program)), feeds)

    def _parts(self, key: Hashable, given: Any) -> Iterator[tuple[int, str, Any]]:
        if key not in self._places:
            raise GraphError("the plan has no such input. Name it in compile's `inputs`")
        form, places = self._places[key]
        for place, (kind, part) in zip(places, values.paired(form, given), strict=True):
            yield place, kind, part

    def _words(self, inputs: Mapping[Hashable, Any] | None) -> np.ndarray:
        if inputs is None:
            return self._defaults
        words = self._defaults.copy()
        for key, given in _mapping(inputs, "The inputs").items():
            with _about_input(key):
                for place, kind, part in self._parts(key, given):
                    words[place] = values.word(part, kind)
        return words


def _looked_up(keys: Any, program: TaskProgram) -> Any:
    if isinstance(keys, list):
        return [_looked_up(each, program) for each in keys]
    return program.values[keys]


def _mapping(given: Any, what: str) -> Mapping[Hashable, Any]:
    if not isinstance(given, Mapping):
        raise GraphError(f"{what} must be a dict by key, not a {type(given).__name__}.")
    for key in given.keys() if not _PLAIN_KEYS.issuperset(map(type, given)) else ():
        flat_keys(key)
    return given


@contextmanager
def _about_input(key: Hashable) -> Iterator[None]:
    try:
        yield
    except (GraphError, LaunchError) as error:
        raise GraphError(f"Input {brief(key)}: {error.message.removesuffix('.')}.") from None


def _device(engine: str) -> Device:
    if engine == "cuda-graph":
        raise DeviceError(
            'The cuda-graph engine runs recorded launches, not functions. Use engine="auto".'
        )
    if engine == "persistent" and (reason := devices.why_cpu()):
        raise DeviceError(f"The persistent engine needs a GPU, but {reason}.")
    return devices.host() if engine == "cpu" else devices.default_device()
