"""`gl.bench`: how long a call takes."""

import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from gpulab.backends.cpu import quietly
from gpulab.errors import LaunchError
from gpulab.measure.copies import Copy, writes_of
from gpulab.measure.roofline import FindRoof, unit_of
from gpulab.measure.traffic import traffic_of
from gpulab.results import Result, clock_of, duration, percent, significant
from gpulab.runtime import devices
from gpulab.runtime.backend import Device, loaded, nothing
from gpulab.runtime.call import Call, intercepted

_BUDGET_S = 0.2


@dataclass(frozen=True, repr=False)
class Timing(Result):
    """How long a call takes. `gl.bench` returns it. What can't be known is None.

    Attributes:
        device: "cpu", or the GPU's or the adapter's name.
        samples_us: The time of each run, in µs.
        median_us: Their median, in µs.
        bytes_moved: The least that memory must move. An element counts once if any block reads it,
            and once more if any writes it.
        flops: The floating-point operations of one launch, padding included.
        gb_per_s, tflops: Those two over the median time, in GB/s and TFLOP/s.
        speedup: The baseline's median time over this one.
        on_data: Whether `bytes_moved` and `flops` hold for this data alone.
        coverage: The share of the blocks that they were counted in. Below 1 they are estimates.
        find_roof: Gives the views the device's best rates.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> timing = gl.bench(softmax.bind(x, gl.xp.empty_like(x)))
        >>> timing.bytes_moved
        3200
    """

    device: str
    samples_us: tuple[float, ...]
    bytes_moved: int | None = None
    flops: int | None = None
    speedup: float | None = None
    find_roof: FindRoof | None = field(default=None, compare=False)
    on_data: bool = False
    coverage: float = 1.0

    @property
    def median_us(self) -> float:
        return statistics.median(self.samples_us)

    @property
    def gb_per_s(self) -> float | None:
        return None if self.bytes_moved is None else self.bytes_moved / self.median_us / 1e3

    @property
    def tflops(self) -> float | None:
        return None if self.flops is None else self.flops / self.median_us / 1e6

    @property
    def rates(self) -> list[str]:
        rates = [f"{significant(self.gb_per_s)} GB/s"] if self.gb_per_s else []
        if self.tflops:
            big = self.tflops >= 1
            rates.append(
                f"{significant(self.tflops * (1 if big else 1e3))} {'T' if big else 'G'}FLOP/s"
            )
        if self.speedup is not None:
            rates.append(f"{self.speedup:.3g}× the baseline's speed")
        return rates

    @property
    def counting(self) -> str:
        """How the bytes and FLOPs were found, unless they are exact for any data."""
        data = " on this data" * self.on_data
        if self.coverage < 1:
            return (
                f"Bytes and FLOPs are estimated{data}, from {percent(self.coverage)} of the blocks."
            )
        return data and f"Bytes and FLOPs were counted{data}."

    def __str__(self) -> str:
        where = clock_of(self.device).where
        spread = f"{duration(min(self.samples_us))} to {duration(max(self.samples_us))}"
        head = f"{duration(self.median_us)} {where} ({spread} in {len(self.samples_us)} runs)"
        return f"{', '.join([head, *self.rates])}\n{self.counting}".strip()


def bench(
    call: Call | Callable[[], Any], *, baseline: Call | Callable[[], Any] | None = None
) -> Timing:
    """Times a Call on copies, or any callable as it is.

    On a CUDA GPU the L2 cache is cold for each run, and the host's time is left out. A callable that
    launches kernels on WebGPU is timed there, and only the adapter's work counts.

    Args:
        call: A Call, or a function with no arguments.
        baseline: Another of either, which is timed too. It gives the result its `speedup`.

    Returns:
        A `Timing`, with `median_us`, and for a tile kernel `gb_per_s` and `tflops`.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> timing = gl.bench(softmax.bind(x, gl.xp.empty_like(x)), baseline=lambda: gl.xp.exp(x))
        >>> microseconds, speedup = timing.median_us, timing.speedup
    """
    for job in (call, call if baseline is None else baseline):
        if not callable(job):
            raise LaunchError(
                f"gl.bench takes a Call or a function, not {type(job).__name__}. "
                "Make a Call with kernel[grid].bind(...)."
            )
    with intercepted(None):
        timing = _time(call, devices.default_device)
        if baseline is None:
            return timing
        # A plain function is timed by the same clock as the call that it is compared with.
        beside = call.device if isinstance(call, Call) and call.device.has_xp else None
        other = _time(baseline, lambda: beside or devices.default_device())
    return replace(timing, speedup=other.median_us / timing.median_us)


def _time(job: Call | Callable[[], Any], plain_device: Callable[[], Device]) -> Timing:
    if not isinstance(job, Call):
        used = (backend.device_used_by(job) for backend in loaded)
        device = next(filter(None, used), None) or plain_device()
        return Timing(device.name, tuple(device.sample(job, nothing, _BUDGET_S)))
    job.prepare()
    copy = Copy(job)
    copy.call.prepare()
    with quietly():
        reset = copy.reset if writes_of(job).updated else nothing
        samples = job.device.sample(partial(job.device.queue, copy.call), reset, _BUDGET_S)
    return timing_of(job, samples)


def timing_of(call: Call, samples_us: Sequence[float]) -> Timing:
    device, samples = call.device, tuple(samples_us)
    if not (tiled := call.tiled):
        return Timing(device.name, samples)
    find_roof = partial(device.backend.part_of(__package__).roof, device, unit_of(tiled.program()))
    return Timing(device.name, samples, find_roof=find_roof, **vars(traffic_of(tiled)))
