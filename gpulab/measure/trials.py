"""The worker's side of tuning: runs each candidate from the original inputs, and checks it."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from gpulab.backends.cpu import quietly
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cuda import tiles
from gpulab.backends.cuda.toolchain import Binary
from gpulab.measure import closeness, fresh
from gpulab.measure.closeness import Precision, Tolerance, wrong_elements
from gpulab.measure.copies import arrays_on, assign, without_data, writes_of
from gpulab.measure.expecting import Expected
from gpulab.measure.shipping import Shipment
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device, nothing
from gpulab.runtime.describing import describe
from gpulab.runtime.devices import host
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.transfer import numbers, to_numpy

T = TypeVar("T")


@dataclass(frozen=True)
class Verdict:
    right: bool
    message: str = ""


@dataclass(frozen=True)
class Candidate:
    """A call to try, with the names of the arrays that it changes.

    In those that are `steered` the data decides which elements are written, and in those that are
    `unordered` the order of atomics may decide what stands where.
    """

    layout: TileCall
    binary: Binary | None
    written: frozenset[str]
    write_only: frozenset[str]
    steered: frozenset[str]
    unordered: frozenset[str]

    @classmethod
    def of(cls, call: TileCall, binary: Binary | None) -> "Candidate":
        updated, write_only = writes_of(call)
        parameters = Parameters.of(call)
        groups = updated | write_only, write_only, parameters.steered(), parameters.unordered()
        return cls(
            without_data(call), binary, *(frozenset(a.name for a in each) for each in groups)
        )


def _poison(array: Array) -> int:
    """Returns the bits that it wrote."""
    # All ones is a NaN in every float type, but a likely value for an integer.
    pattern = b"\xa5" if array.dtype.kind in "biu" else b"\xff"
    array.bits()[...] = bits = int.from_bytes(pattern * array.dtype.itemsize, signed=True)
    return bits


class _Bench:
    def __init__(self, shipment: Shipment, precision: Precision) -> None:
        self.device, self.precision = shipment.device, precision
        self.comparing = self.device if self.device.has_xp else host()  # where answers are judged
        self.original, self.working = shipment.unpack(), shipment.unpack()
        self.arrays = arrays_on(self.working)
        self.answers: dict[str, tuple[Any, Tolerance]] = {}
        self.unsteady: list[str] = []
        # The elements of steered arrays that the last run, and the untuned call, left unwritten.
        self.skipped: dict[str, Any] = {}
        self.may_skip: dict[str, int] = {}
        # CuPy compiles its kernels at their first use, which must not fall in a trial's time.
        for name, array in self.arrays.items():
            _poison(describe(name, array))

    def with_fresh_data(self, names: frozenset[str], draw: fresh.Draw) -> "_Bench":
        """A bench with those inputs random, and no answers yet. It works in the same memory."""
        other = copy.copy(self)
        other.original, other.answers, other.unsteady = dict(self.original), {}, []
        for seed, span in enumerate(self.original):
            if (first := span.arrays[0]).name in names:
                other.original[span] = memory = span.allocate(self.device)
                fresh.fill(memory, self.device, first.dtype, draw, seed)
        return other

    def undefined(self, names: frozenset[str]) -> int:
        """How many of the elements that the last run left are infinite or NaN."""
        floats = (x for x in map(self.values, names) if x.dtype.kind == "f")
        return sum(int((~self.comparing.xp.isfinite(x)).sum()) for x in floats)

    def prepared(self, candidate: Candidate) -> TileCall:
        call = candidate.layout.on(self.arrays)
        if candidate.binary:
            tiles.adopt(call, self.device.arch, candidate.binary)
        call.prepare()
        return call

    def restore(self, names: frozenset[str] | None = None) -> None:
        for span, memory in self.working.items():
            if names is None or any(array.name in names for array in span.arrays):
                assign(memory, self.original[span])

    def run(self, candidate: Candidate) -> TileCall:
        call = self.prepared(candidate)
        self.restore()  # all of them: the last candidate may have written where it shouldn't
        poisons = {a: _poison(a) for a in call.arrays if a.name in candidate.write_only}
        with quietly():
            call.start()
        self.device.wait()
        self.skipped = {}
        for array in (each for each in poisons if each.name in candidate.steered):
            own, first = array.bits(), describe("", arrays_on(self.original)[array.name]).bits()
            bits, before = self._comparable(own), self._comparable(first)
            left = bits == poisons[array]
            bits[left], self.skipped[array.name] = before[left], left
            if bits is not own:
                own[...] = bits
        return call

    def _comparable(self, bits: Any) -> Any:
        return bits if self.device.has_xp else to_numpy(bits)

    def values(self, name: str) -> Any:
        array = describe(name, self.arrays[name])
        return numbers(self._comparable(array.bits()), array.dtype)

    def expect(self, name: str, expected: Expected) -> None:
        values = self.comparing.xp.asarray(expected.values)
        dtype = self.arrays[name].dtype
        self.answers[name] = (
            values,
            self.precision.tolerance(dtype, replace(expected, values=values)),
        )
        if values.size:  # likewise
            wrong = wrong_elements(self.values(name), *self.answers[name])
            wrong.sum(), wrong.argmax()

    def verdict(self, name: str, unordered: bool) -> Verdict:
        got, (expected, tolerance) = self.values(name), self.answers[name]
        left = self.skipped.get(name)
        if left is not None and (more := int(left.sum()) - self.may_skip.get(name, got.size)) > 0:
            return Verdict(
                False, f"It writes {more:,} fewer elements of `{name}` than the untuned call."
            )
        wrong = wrong_elements(got, expected, tolerance)
        if not (count := int(wrong.sum())):
            if factor := closeness.common_factor(got, expected, tolerance):
                return Verdict(
                    False, f"As a whole `{name}` is {closeness.times(factor)} the right answer."
                )
            return Verdict(True)
        if unordered and closeness.only_reordered(got, expected, tolerance, left):
            return Verdict(True, f"`{name}` has the right values, in the order of its atomics.")
        first = [int(i) for i in np.unravel_index(int(wrong.argmax()), wrong.shape)]
        found, right = (each[tuple(first)].item() for each in (got, expected))
        style = ".6g" if isinstance(found, float) else ""
        return Verdict(
            False,
            f"{count:,} of the {got.size:,} elements of `{name}` are wrong, first {first}: "
            f"{found:{style}}, not {right:{style}}.",
        )


_bench: _Bench | None = None
_fresh: _Bench | None = None


def _current() -> _Bench:
    assert _bench is not None
    return _bench


def warm_up(device: Device) -> None:
    device.sample(nothing, nothing, 0)


def open_bench(shipment: Shipment, precision: Precision, expected: dict[str, Expected]) -> None:
    global _bench
    _bench = _Bench(shipment, precision)
    for name, right in expected.items():
        _bench.expect(name, right)


def close_bench() -> None:
    global _bench, _fresh
    _bench = _fresh = None


def open_fresh(untuned: Candidate, names: frozenset[str], draw: fresh.Draw) -> bool:
    """Takes the untuned call's answer on random data. False if NaN would hide a difference there."""
    global _fresh
    bench, _fresh = _current(), None
    bench.run(untuned)
    usual = bench.undefined(untuned.written)
    _fresh = bench.with_fresh_data(names, draw)
    on_fresh(run_untuned, untuned)
    if _fresh.undefined(untuned.written) > usual:
        return False
    on_fresh(take_as_reference, untuned)
    return True


def on_fresh(function: Callable[..., T], *args: Any) -> T:
    """Any of the functions here, on the random data."""
    global _bench
    given, _bench = _bench, _fresh
    try:
        return function(*args)
    finally:
        _bench = given


def run_untuned(candidate: Candidate) -> float:
    """Returns the seconds that it took on the host, with its compilation."""
    bench, start = _current(), time.perf_counter()
    bench.run(candidate)
    bench.may_skip = {name: int(left.sum()) for name, left in bench.skipped.items()}
    return time.perf_counter() - start


def take_as_reference(untuned: Candidate) -> None:
    """Takes what the last run left as the right answer, where a second run leaves it too."""
    bench = _current()
    for name in sorted(untuned.written):
        bench.expect(name, Expected(bench.values(name).copy(), bench.arrays[name].dtype))
    if untuned.unordered:
        bench.run(untuned)
        if not all(bench.verdict(name, True).right for name in untuned.unordered):
            allow_for_rounding(untuned)
        bench.unsteady = [n for n in sorted(untuned.unordered) if not bench.verdict(n, True).right]


def allow_for_rounding(model: Candidate, further: bool = False) -> None:
    """Gives each answer the slack that this call's rounding explains, or with `further` adds it."""
    bench = _current()
    if bench.precision.atol is None:
        noise = closeness.noise_of(model.layout.on(arrays_on(bench.original)))
        for name, (values, tolerance) in bench.answers.items():
            slack = closeness.slack_for(noise, name, values)
            if further and tolerance.slack is not None:
                slack = tolerance.slack + (0 if slack is None else slack)
            bench.answers[name] = values, replace(tolerance, slack=slack)
            bench.verdict(name, False)  # for CuPy to compile its kernels now


def verify(candidate: Candidate) -> Verdict:
    bench = _current()
    bench.run(candidate)
    messages = [
        f"`{name}` wasn't compared: it differs between runs of the untuned call."
        for name in bench.unsteady
    ]
    for name in (name for name in bench.answers if name not in bench.unsteady):
        if not (verdict := bench.verdict(name, name in candidate.unordered)).right:
            return verdict
        messages.append(verdict.message)
    return Verdict(True, " ".join(filter(None, messages)))


def verify_with_own_rounding(candidate: Candidate) -> Verdict:
    bench = _current()
    answers = dict(bench.answers)
    allow_for_rounding(candidate, further=True)
    verdict, bench.answers = verify(candidate), answers
    return verdict


def time_in_turns(candidates: list[Candidate], turns: int, budget_s: float) -> list[list[float]]:
    """Samples for each candidate. Taking turns spreads any drift of the clocks over them all."""
    bench = _current()
    calls = [bench.prepared(candidate) for candidate in candidates]
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for candidate, call, taken in zip(candidates, calls, samples, strict=True):
            changed = candidate.written - candidate.write_only
            taken += bench.device.sample(call.start, partial(bench.restore, changed), budget_s)
    return samples
