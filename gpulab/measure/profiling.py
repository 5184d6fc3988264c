"""`gl.profile`: which lines a kernel's warps spend their time on, and what they wait for there."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from gpulab.backends.cuda.cubin import routine_offsets
from gpulab.backends.cuda.watching import Watched, require_gpu, taking_turns, watch
from gpulab.errors import DeviceError, LaunchError, Location
from gpulab.measure.copies import Copy, arrays_on, require_repeatable, without_data, writes_of
from gpulab.measure.listings import Listings
from gpulab.measure.resources import inspect
from gpulab.measure.safe import explained
from gpulab.measure.sass import instructions_of
from gpulab.measure.shipping import Shipment, shipped
from gpulab.measure.stalls import Explainer, Reason
from gpulab.results import Result, percent, significant
from gpulab.runtime.backend import Job, nothing
from gpulab.runtime.call import Call, require_call
from gpulab.runtime.worker import Fault, lease

K = TypeVar("K")
_SHOWN_LINES, _SHOWN_REASONS, _SHOWN_SHARE = 8, 3, 0.01


class Stall(NamedTuple):
    """The samples that have one reason at one instruction. `row` is its line in the SASS."""

    location: Location
    row: int
    reason: Reason
    share: float


@dataclass(frozen=True, repr=False)
class Profile(Result):
    """Where a kernel's warps spend their time. `gl.profile` returns it.

    A sample is one warp at one moment. A share is of all `samples`, from 0 to 1, and the greatest
    comes first. `occupancy`, `gb_per_s` and `tensor_cores` are measured, and each is None where the
    counters don't give it.

    Attributes:
        kernel, device: The names of the kernel and of the GPU.
        lines: Each source line's share, by its `Location`.
        stalls: For each line, its share split by reason, as "waiting for the load on line 11".
        samples, launches: How many of each the shares rest on.
        stray_samples: How many more couldn't be placed in the kernel's code, and are left out.
        occupancy: The share of an SM's warps that were resident, on average, while it worked.
        gb_per_s: The traffic to and from the GPU's memory, in GB/s.
        tensor_cores: The share of the time in which the tensor cores worked.
        by_instruction, listings: The shares by instruction, and the code, which the view shows.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4096, 4096), "float32")
        >>> profile = gl.profile(softmax.bind(x, gl.xp.empty_like(x)))  # doctest: +SKIP
        >>> hottest = next(iter(profile.lines))  # doctest: +SKIP
        >>> print(hottest, profile.stalls[hottest])  # doctest: +SKIP
    """

    kernel: str
    device: str
    lines: dict[Location, float]
    stalls: dict[Location, dict[str, float]]
    samples: int
    launches: int
    stray_samples: int
    occupancy: float | None
    gb_per_s: float | None
    tensor_cores: float | None
    by_instruction: tuple[Stall, ...] = field(compare=False)
    listings: Listings = field(compare=False)

    @property
    def figures(self) -> list[tuple[str, str]]:
        """The value and the label of each figure that was measured."""
        pairs = []
        if self.occupancy is not None:
            pairs.append((percent(self.occupancy), "occupancy"))
        if self.gb_per_s is not None:
            pairs.append((significant(self.gb_per_s), "GB/s of memory traffic"))
        if (self.tensor_cores or 0) >= _SHOWN_SHARE:
            pairs.append((percent(self.tensor_cores or 0), "use of the tensor cores"))
        return pairs

    @property
    def method(self) -> str:
        launches = f"{self.launches:,} launch{'es' * (self.launches > 1)}"
        stray = f" ({self.stray_samples:,} more couldn't be placed)"
        stray *= self.stray_samples > _SHOWN_SHARE * self.samples
        return f"{self.samples:,} samples of warps{stray} in {launches} on the {self.device}"

    def hottest(self) -> dict[Location, dict[str, float]]:
        """The part of `stalls` that a summary shows."""
        return {
            line: _leading(self.stalls[line], _SHOWN_REASONS)
            for line in _leading(self.lines, _SHOWN_LINES)
        }

    def __str__(self) -> str:
        rows = [f"{self.kernel}: {self.method}", ", ".join(map(" ".join, self.figures))]
        for line, reasons in self.hottest().items():
            rows.append(
                f"{percent(self.lines[line]):>5}  {line}: {self.listings.source[line].strip()}"
            )
            rows += [f"{percent(share):>12}  {words}" for words, share in reasons.items()]
        return "\n".join(filter(None, rows))


def profile(call: Call) -> Profile:
    """Samples a launch on an NVIDIA GPU, and says where its warps are and what they wait for.

    Args:
        call: A Call of a tile kernel, of CUDA C++ or of `linalg`. It is repeated in the worker
            process, on copies and with a cold L2 cache, so its arrays don't change.

    Returns:
        A `Profile`. Its `lines` gives each source line's share of the samples, and `stalls` splits
        each share by reason, as "waiting for the load on line 11".

    Raises:
        DeviceError: It says why there can be no profile, as with no GPU, and how to get one.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4096, 4096), "float32")
        >>> profile = gl.profile(softmax.bind(x, gl.xp.empty_like(x)))  # doctest: +SKIP
        >>> hottest = next(iter(profile.lines))  # doctest: +SKIP
        >>> print(hottest, profile.stalls[hottest])  # doctest: +SKIP
    """
    require_call(call, "profile")
    gpu = require_gpu(call)
    gpu.refuse_capture("Profiling")
    if 0 in call.grid:
        raise LaunchError(f"The grid {call.grid} has no blocks, so there is nothing to profile.")
    call.prepare()
    require_repeatable(call)
    with lease(gpu) as turn, ThreadPoolExecutor(1) as pool:
        worker, listings = turn.worker, inspect(call).listings
        pool.submit(lambda: listings.sass)  # the disassembler takes as long as the sampling
        with shipped(call) as shipment:
            worker.output()
            try:
                watched = worker.call(
                    _watch, shipment, without_data(call), listings.cubin, listings.symbol
                )
            except Fault as fault:
                raise explained(fault, worker.output()) from None
    return profile_of(call, gpu.name, listings, watched)


def _watch(shipment: Shipment, layout: Call, cubin: bytes, symbol: str) -> Watched:
    """The worker's side."""
    call = layout.on(arrays_on(shipment.unpack()))
    reset: Job = nothing
    if writes_of(call).updated:
        copy = Copy(call)
        call, reset = copy.call, copy.reset
    with taking_turns():
        return watch(require_gpu(call), call, cubin, symbol, reset)


def profile_of(call: Call, device: str, listings: Listings, watched: Watched) -> Profile:
    """Charges each sample to its instruction's source line, with the reason for its wait."""
    instructions, origin = instructions_of(listings), call.code().origin
    explainer = Explainer(instructions, origin.file)
    starts = routine_offsets(listings.cubin, listings.symbol)
    calls = {at: each for at, each in instructions.items() if each.matches(r"CALL\.ABS")}
    counts: Counter[tuple[int, Reason]] = Counter()
    for (function, offset, stall), count in [
        *watched.samples.items(),
        (("some other code", 0, ""), watched.elsewhere),
    ]:
        if function in starts and (offset := starts[function] + offset) in instructions:
            counts[offset, explainer.reason(offset, stall)] += count
        elif calls and count:  # to a function of relocatable code, or of another module
            site = max(calls, key=lambda at: f"({function})" in calls[at].text)
            counts[site, Reason("in a function that it calls")] += count
    if not (total := counts.total()):
        raise DeviceError(
            f"The GPU gave no samples in {watched.launches:,} launches. Another profiler may have "
            "its counters, or the kernel ends at once."
        )
    found = tuple(
        Stall((instructions[at].origins or [origin])[0], instructions[at].row, reason, n / total)
        for (at, reason), n in counts.items()
    )
    stalls: defaultdict[Location, defaultdict[str, float]] = defaultdict(lambda: defaultdict(float))
    for each in found:
        stalls[each.location][each.reason.words] += each.share
    lines = _ranked({line: sum(reasons.values()) for line, reasons in stalls.items()})
    read = watched.counters
    scaled = lambda name, by: read[name] / by if name in read and by else None
    return Profile(
        kernel=call.kernel.__name__,
        device=device,
        lines=lines,
        stalls={line: _ranked(stalls[line]) for line in lines},
        samples=total,
        launches=watched.launches,
        stray_samples=watched.samples.total() + watched.elsewhere - total,
        occupancy=scaled("warps_percent", 100),
        gb_per_s=scaled("memory_bytes", read.get("nanoseconds")),
        tensor_cores=scaled("tensor_percent", 100),
        by_instruction=found,
        listings=listings,
    )


def _ranked(shares: Mapping[K, float]) -> dict[K, float]:
    return dict(sorted(shares.items(), key=lambda pair: -pair[1]))


def _leading(ranked: Mapping[K, float], most: int) -> dict[K, float]:
    first, *rest = list(ranked.items())[:most]
    return dict([first, *(pair for pair in rest if pair[1] >= _SHOWN_SHARE)])
