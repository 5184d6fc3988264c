"""The worker's side of tuning: runs each candidate from the original inputs, and checks it."""

import contextlib
import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.measure import clocks
from gpulab.measure.closeness import Expected, Precision, numbers, wrong_elements
from gpulab.runtime import devices
from gpulab.runtime.arrays import Array, describe
from gpulab.runtime.copies import arrays_on, assign, regions
from gpulab.runtime.shipping import Shipment
from gpulab.runtime.tile_call import TileCall
from gpulab.runtime.toolchain import Binary


@dataclass(frozen=True)
class Candidate:
    """A call to try, by the names of the arrays that it changes and that it only writes."""

    blueprint: Callable[[Any], TileCall]
    binary: Binary | None
    written: frozenset[str]
    write_only: frozenset[str]

    @classmethod
    def of(cls, call: TileCall, binary: Binary | None) -> "Candidate":
        read, written = call.effects()
        unread = (region for region in regions(call, written) if read.isdisjoint(region.arrays))
        write_only = (
            array.name for region in unread for array in region.arrays if array in written
        )
        return cls(
            call.blueprint(), binary, frozenset(a.name for a in written), frozenset(write_only)
        )


def _poison(array: Array) -> None:
    # All ones is a NaN in every float type, but a likely value for an integer.
    pattern = b"\xa5" if array.dtype.kind in "biu" else b"\xff"
    array.bits()[...] = int.from_bytes(pattern * array.dtype.itemsize, signed=True)


class _Bench:
    def __init__(self, shipment: Shipment, precision: Precision) -> None:
        self.device, self.precision = shipment.device, precision
        self.original, self.working = shipment.unpack(), shipment.unpack()
        self.arrays = arrays_on(self.working)
        self.answers: dict[str, tuple[Any, float, float]] = {}
        # CuPy compiles its kernels at their first use, which must not fall in a trial's time.
        for name, array in self.arrays.items() if self.device is not None else ():
            _poison(describe(name, array))

    def prepared(self, candidate: Candidate) -> TileCall:
        call = candidate.blueprint(self.arrays)
        if candidate.binary and self.device is not None:
            call.kernel.build().adopt(call.binding, devices.gpu(self.device).arch, candidate.binary)
        call.prepare()
        return call

    def restore(self, names: frozenset[str] | None = None) -> None:
        for region, memory in self.working.items():
            if names is None or any(array.name in names for array in region.arrays):
                assign(memory, self.original[region])

    def run(self, candidate: Candidate) -> TileCall:
        call = self.prepared(candidate)
        self.restore()  # all of them: the last candidate may have written where it shouldn't
        for array in call.arrays:
            if array.name in candidate.write_only:
                _poison(array)
        with contextlib.redirect_stdout(io.StringIO()):
            call.start()
        devices.synchronize(self.device)
        return call

    def expect(self, name: str, expected: Expected) -> None:
        values = expected.values if self.device is None else devices.cupy().asarray(expected.values)
        tolerance = self.precision.tolerance(self.arrays[name].dtype, values, expected.dtype)
        self.answers[name] = (values, *tolerance)
        if self.device is not None and values.size:  # likewise
            wrong = self.mismatches(describe(name, self.arrays[name]))
            wrong.sum(), wrong.argmax()

    def mismatches(self, array: Array) -> Any:
        return wrong_elements(numbers(array.bits(), array.dtype), *self.answers[array.name])

    def verdict(self, array: Array) -> str:
        wrong = self.mismatches(array)
        if not (count := int(wrong.sum())):
            return ""
        first = [int(i) for i in np.unravel_index(int(wrong.argmax()), wrong.shape)]
        return (
            f"{count:,} of the {array.size:,} elements of `{array.name}` are wrong, first {first}."
        )


_bench: _Bench | None = None


def _current() -> _Bench:
    assert _bench is not None
    return _bench


def warm_up(device: int | None) -> None:
    if device is not None:
        clocks.sample(device, lambda: None, None, 0)


def open_bench(shipment: Shipment, precision: Precision, expected: dict[str, Expected]) -> None:
    global _bench
    _bench = _Bench(shipment, precision)
    for name, right in expected.items():
        _bench.expect(name, right)


def close_bench() -> None:
    global _bench
    device, _bench = _bench and _bench.device, None
    if device is not None:
        devices.cupy().get_default_memory_pool().free_all_blocks()


def run_untimed(candidate: Candidate) -> float:
    """Returns the seconds that it took on the host, with its compilation."""
    start = time.perf_counter()
    _current().run(candidate)
    return time.perf_counter() - start


def take_as_reference(names: frozenset[str]) -> None:
    """Takes what the last run left in these arrays as the right answer."""
    bench = _current()
    arrays = [describe(name, bench.arrays[name]) for name in names]
    for array in arrays:
        bench.expect(array.name, Expected(numbers(array.bits(), array.dtype).copy(), array.dtype))


def verify(candidate: Candidate) -> str:
    """What is wrong with the candidate's answer, if anything."""
    bench = _current()
    checked = (array for array in bench.run(candidate).arrays if array.name in bench.answers)
    return next(filter(None, map(bench.verdict, checked)), "")


def time_in_turns(candidates: list[Candidate], turns: int, budget_s: float) -> list[list[float]]:
    """Samples for each candidate. Taking turns spreads any drift of the clocks over them all."""
    bench = _current()
    calls = [bench.prepared(candidate) for candidate in candidates]
    samples: list[list[float]] = [[] for _ in calls]
    for _ in range(turns):
        for candidate, call, taken in zip(candidates, calls, samples, strict=True):
            changed = candidate.written - candidate.write_only
            reset = (lambda names=changed: bench.restore(names)) if changed else None
            taken += clocks.sample(bench.device, call.start, reset, budget_s)
    return samples
