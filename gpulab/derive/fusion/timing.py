"""Times a merged launch beside the launches that it would replace, on copies of their arrays."""

import statistics
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from gpulab.derive.fusion.refusals import require_timeable
from gpulab.derive.fusion.stages import LaunchStage, Unfusable
from gpulab.errors import DeviceError
from gpulab.measure.copies import MemorySpan
from gpulab.results import duration
from gpulab.runtime.arrays import Array, overlapping_groups
from gpulab.runtime.backend import nothing
from gpulab.runtime.call import Call, intercepted
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import Rewriter, rewrite

_BUDGET_S = 0.02
_LARGE_TILE = 4096  # elements: 32 for each thread of the default four warps


def variants(stage: LaunchStage) -> list[LaunchStage]:
    """Each part's hints were chosen for less work, so the merged kernel tries others too.

    TMA stages each tile in shared memory. With several loads and no product to feed, that leaves
    room for few blocks, and plain loads are usually faster.
    """
    body = stage.program.body
    if body.find(Kind.MATMUL):
        return [stage]

    def without_tma(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if "view" not in op.attrs or op.kind not in Kind.LOAD | Kind.STORE:
            return None
        hints = op.attrs.get("hints", {}).get("default", {}) | {"allow_tma": False}
        return b.copy(replace(op, attrs=op.attrs | {"hints": {"default": hints}}))

    found = [plain := replace(stage, program=rewrite(stage.program, without_tma)), stage]
    largest = max(value.type.size for op in body.walk() for value in op.results)
    if largest >= _LARGE_TILE and not stage.hints:
        found.append(replace(plain, hints={"num_worker_warps": 8}))
    return found


def fastest(
    parts: Sequence[LaunchStage], merged: Sequence[Call], apart: Sequence[Call]
) -> tuple[int, str]:
    """The place of the best of `merged`, and its time in words.

    It must beat the launches `apart`, whose stages are `parts`.
    """
    for stage in parts:
        require_timeable(stage)
    separate, *times = times_us(apart, *([call] for call in merged))
    said = f"{duration(min(times))} merged, and {duration(separate)} apart"
    if min(times) >= separate:
        raise Unfusable(f"that is no faster: {said}")
    return times.index(min(times)), said


def times_us(*sequences: Sequence[Call]) -> list[float]:
    """The median time of each. They take turns, so that they share any drift."""
    calls = [call for sequence in sequences for call in sequence]
    device = calls[0].device
    device.refuse_capture("Timing a fusion", "Compile the graph before the capture.")
    with intercepted(None):
        copies = _on_copies(calls)

        def job(sequence: Sequence[Call]) -> list[float]:
            def launch() -> None:
                for call in sequence:
                    device.queue(copies[call])

            return device.sample(launch, nothing, _BUDGET_S)

        turns = [[job(sequence) for sequence in sequences] for _ in range(2)]
    return [statistics.median(first + second) for first, second in zip(*turns, strict=True)]


def _on_copies(calls: Sequence[Call]) -> dict[Call, Call]:
    """Arrays that share memory share its copy, within a call and between calls."""
    device, views = calls[0].device, dict[Array, Any]()
    with device.current():
        device.wait()
        for group in overlapping_groups(array for call in calls for array in call.arrays):
            span = MemorySpan(group)
            try:
                memory = span.allocate(device)
            except DeviceError:
                raise Unfusable(
                    "there is no room for the copies that it would be timed on"
                ) from None
            span.copy_to(memory)
            views |= {a: device.typed(span.view(memory, a, "u"), a.dtype) for a in group}
        device.wait()
    copies = {call: call.on({array.name: views[array] for array in call.arrays}) for call in calls}
    for copy in copies.values():
        copy.prepare()
    return copies
