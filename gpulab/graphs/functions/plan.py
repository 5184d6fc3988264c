"""The plan of a graph of functions."""

import operator
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.errors import DeviceError, GraphError, LaunchError
from gpulab.frontend.integers import is_integer
from gpulab.frontend.pytorch import uncompiled
from gpulab.graphs.dag import brief
from gpulab.graphs.functions import columns, lowering, values
from gpulab.graphs.functions.arrays import ArraySlots
from gpulab.graphs.functions.choosing import Engines
from gpulab.graphs.functions.columns import Column
from gpulab.graphs.functions.program import TaskProgram, Wiring
from gpulab.graphs.plan import Plan, flat_keys, refuse_collection
from gpulab.runtime import devices
from gpulab.runtime.backend import Device
from gpulab.runtime.transfer import to_numpy

MAX_HISTORY_WORDS = 2**28
_MAX_STEPS = 2**62
_MAX_FEEDS = 8
_PLAIN_KEYS = {str, int, tuple}


class FunctionPlan(Plan):
    """The `gl.Plan` of a graph of functions. It has `run`, `map` and `iterate`."""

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
        self._frozen: dict[int, Any] = {}
        self._lock = forking.Lock()  # an engine has one set of buffers
        program = self._lower([], timeout_s)
        self.dag, self._defaults = program.dag, program.defaults
        # Each input's scalars, as their kinds and places among the inputs' words.
        self._places = {
            key: (program.form(value), (program.slots(value) - program.first_input).tolist())
            for key, value in ((key, program.values[key]) for key in self._inputs)
        }
        self._decoder = values.Decoder(program.form(_looked_up(keys, program)))
        self.engines = Engines(program, self._wiring(program, {}, ()), engine, device)
        self._feeds: dict[tuple, Engines] = {}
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
        if not arrays:
            raise GraphError("map needs an array for at least one input.")
        aligned = columns.Columns(arrays, self.engines.device, "map")
        program, device = self.engines.program, aligned.device
        if program.may_fail and device.captures():
            task = int(np.argmax(np.array([op.may_fail for op in program.ops])[program.op_numbers]))
            what = f"To see whether {self.dag.describe(task)} fails, plan.map"
            device.refuse_capture(what)

        def fill(flat: Mapping[int, Any], rows: Any) -> None:
            with self._lock:
                self.engines.for_elements(device, stepped=False).sweep(words, flat, rows, 1)

        return values.filled(self._decoder.form, iter(aligned.mapped(self._decoder.kinds, fill)))

    @uncompiled
    def iterate(
        self,
        steps: int,
        inputs: Mapping[Hashable, Any] | None = None,
        *,
        feed: Mapping[Hashable, Hashable] | None = None,
        streams: Mapping[Hashable, Any] | None = None,
        keep: str = "all",
    ) -> Any:
        steps, kept = _kept_steps(steps, keep)
        (device := self.engines.device).refuse_capture("plan.iterate")
        inputs = _mapping({} if inputs is None else inputs, "The inputs")
        feed = _mapping({} if feed is None else feed, "feed")
        words, arrays = self._starts(inputs)
        waves = self._waves({} if streams is None else streams, steps, inputs, feed)
        aligned = columns.Columns(arrays | waves, device, "iterate") if arrays or waves else None
        self._require_room(steps, kept, aligned.size if aligned else 1)
        with self._lock:
            engines = self._fed(feed, streamed := tuple(sorted(waves)))
        if aligned is None:
            with self._lock:
                history = engines.choose(steps)[0].iterate(words, steps, kept)
            with device.current():
                rows = device.xp.asarray(history).T
                return self._decoder.arrays(rows if keep == "all" else rows[:, 0])
        (device := aligned.device).refuse_capture("plan.iterate")

        def fill(flat: Mapping[int, Any], rows: Any) -> None:
            with self._lock:
                if aligned.shape:
                    engine = engines.for_elements(device, stepped=True)
                    engine.sweep(words, flat, rows, steps, aligned.shape)
                    return
                given = [flat[place].ravel() for place in streamed]
                history = engines.choose(steps)[0].iterate(words, steps, kept, given)
            rows[:, :, 0] = device.asarray(history).T

        found = aligned.mapped(self._decoder.kinds, fill, steps if keep == "all" else None)
        return values.filled(self._decoder.form, iter(found))

    def _require_room(self, steps: int, kept: int, simulations: int) -> None:
        if (count := kept * simulations * max(len(self._decoder.kinds), 1)) > MAX_HISTORY_WORDS:
            cure = (
                'Take fewer steps at a time, use keep="last"' if kept > 1 else "Run fewer at once"
            )
            raise GraphError(
                f"{steps:,} steps would return {count:,} numbers, and the limit is "
                f"{MAX_HISTORY_WORDS:,}. {cure}, or compile fewer keys."
            )

    def _starts(self, inputs: Mapping[Hashable, Any]) -> tuple[np.ndarray, dict[int, Column]]:
        """The first step's words, and the inputs that have one for each simulation."""
        words, arrays = self._defaults.copy(), {}
        for key, given in inputs.items():
            with _about_input(key):
                for place, kind, part in self._parts(key, given):
                    if not columns.is_column(part):
                        words[place] = values.word(part, kind)
                    elif (column := columns.checked(part, kind)).shape:
                        arrays[place] = column
                    else:
                        words[place] = values.word(to_numpy(column.array), kind)
        return words, arrays

    def _waves(
        self, streams: Mapping[Hashable, Any], steps: int, inputs: Mapping, feed: Mapping
    ) -> dict[int, Column]:
        """The streams as columns, by their places among the inputs' words."""
        waves = {}
        for key, given in _mapping(streams, "streams").items():
            with _about_input(key, "Stream"):
                if key in inputs or key in feed:
                    other = "feed" if key in feed else "inputs"
                    raise GraphError(f"it is in `{other}` too, and a stream gives all its values")
                for place, kind, part in self._parts(key, given):
                    waves[place] = columns.stream(part, kind, steps)
        return waves

    def _lower(self, more: Sequence[Hashable], timeout_s: float) -> TaskProgram:
        wanted = [*flat_keys(self._keys), *more]
        return lowering.lower(self._tasks, wanted, self._inputs, timeout_s, self._frozen)

    def _fed(self, feed: Mapping[Hashable, Hashable], streamed: tuple[int, ...]) -> Engines:
        """The engines for this feed and these streams.

        The graph is lowered again if the feed names a key that the plan doesn't compute.
        """
        with suppress(KeyError, TypeError):  # what can't be hashed is refused below
            return self._feeds[frozenset(feed.items()), streamed]
        for key, source in feed.items():
            self._require_feedable(key, source)
        program = self.engines.program
        if not all(source in program.values for source in feed.values()):
            program = self._lower(list(feed.values()), program.timeout_s)
        if len(self._feeds) >= _MAX_FEEDS:
            self._feeds.clear()
        wiring = self._wiring(program, feed, streamed)
        engines = Engines(program, wiring, self.engines.asked, self.engines.device)
        self._feeds[frozenset(feed.items()), streamed] = engines
        return engines

    def _require_feedable(self, key: Hashable, source: Any) -> None:
        refuse_collection(source)
        try:
            hash(source)
        except TypeError:
            given = f"`feed` gives {brief(key)} a {type(source).__name__}"
            raise GraphError(f"{given}. Give one key.") from None
        if key not in self._places and source in self._places:
            raise GraphError(
                f"Input {brief(key)}: the plan has no such input, but {brief(source)} is one. "
                "`feed` maps each input to the key that gives its next value."
            )

    def _wiring(
        self, program: TaskProgram, feed: Mapping[Hashable, Hashable], streamed: tuple[int, ...]
    ) -> Wiring:
        feeds = np.arange(program.first_input, program.first_result, dtype="i4")
        for key, source in feed.items():
            with _about_input(key):
                for place, kind, slot in self._parts(key, program.values[source]):
                    if any(type(each) is ArraySlots for each in values.leaves(slot)):
                        raise GraphError(f"{brief(source)} would feed it an array")
                    if (given := program.form(slot)) != kind:
                        raise GraphError(
                            f"it is of type {kind}, and {brief(source)} would feed it "
                            f"{'a tuple' if values.is_nested(given) else f'type {given}'}"
                        )
                    feeds[place] = program.renumbered[slot]
        return Wiring(
            program.slots(_looked_up(self._keys, program)), feeds, np.array(streamed, "i4")
        )

    def _parts(self, key: Hashable, given: Any) -> Iterator[tuple[int, str, Any]]:
        """For each scalar of an input: its place in the words, its kind and its part of `given`."""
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


def _kept_steps(steps: Any, keep: Any) -> tuple[int, int]:
    """The number of steps, and of those that are returned."""
    if not is_integer(steps) or operator.index(steps) < 0:
        raise GraphError(f"The number of steps must be an int, 0 or more, not {brief(steps)}.")
    if (steps := operator.index(steps)) > _MAX_STEPS:
        raise GraphError(f"{steps:,} steps are too many: the limit is {_MAX_STEPS:,}.")
    if not isinstance(keep, str) or keep not in ("all", "last"):
        raise GraphError(f'`keep` is "all" or "last", not {brief(keep)}.')
    if keep == "last" and not steps:
        raise GraphError('keep="last" needs at least one step.')
    return steps, 1 if keep == "last" else steps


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
def _about_input(key: Hashable, role: str = "Input") -> Iterator[None]:
    try:
        yield
    except (GraphError, LaunchError) as error:
        raise GraphError(f"{role} {brief(key)}: {error.message.removesuffix('.')}.") from None


def _device(engine: str) -> Device:
    if engine == "cuda-graph":
        raise DeviceError(
            'The cuda-graph engine runs recorded launches, not functions. Use engine="auto".'
        )
    if engine == "persistent" and (reason := devices.why_cpu()):
        raise DeviceError(f"The persistent engine needs a GPU, but {reason}.")
    return devices.host() if engine == "cpu" else devices.default_device()
