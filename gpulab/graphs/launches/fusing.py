"""Fusion as a plan sees it: checked options in, and the remaining launches with their graph out."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from gpulab.derive.fusion import grouping
from gpulab.derive.fusion.extents import Extent
from gpulab.errors import GraphError, LaunchError
from gpulab.graphs.launches import recording
from gpulab.graphs.launches.recording import LaunchDag, Merger
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device
from gpulab.runtime.call import Call
from gpulab.runtime.describing import describe, is_array

_TOO_FAR = f"they are more than {grouping.WINDOW} launches apart"


def scratch_arrays(scratch: Sequence[Any], device: Device) -> list[Array]:
    arrays = []
    for place, value in enumerate(scratch):
        name = f"scratch[{place}]"
        if not is_array(value):
            raise GraphError(f"`{name}` is a {type(value).__name__}, not an array.")
        try:
            arrays.append(array := describe(name, value))
        except LaunchError as error:
            raise GraphError(error.message) from None
        if array.size and array.device is not device:
            raise GraphError(
                f"`{name}` is on {array.device.place}, and the launches are on {device.place}."
            )
    return arrays


def require_used(scratch: Sequence[Array], calls: Sequence[Call]) -> None:
    """An array that no launch takes is most likely a copy of the one that was meant."""
    taken = {Extent.of(array) for call in calls for array in call.arrays if array.size}
    for array in scratch:
        used = not array.size or any(map(Extent.of(array).overlaps, taken))
        if not (used or any(call.hidden_effects() for call in calls)):
            raise GraphError(
                f"No launch uses `{array.name}`, which is {array.dtype.name}"
                f"{list(array.shape)}. Give the array that the launches were recorded with, or "
                "take it out of `scratch`."
            )


def fused(
    calls: Sequence[Call], keys: Sequence[Hashable], scratch: Sequence[Array]
) -> tuple[list[Call], LaunchDag]:
    """A merged launch's key is the tuple of its parts' keys."""
    fusion = grouping.fuse(calls, keys, partial(recording.conflicts, every=False), scratch)
    remaining, names, mergers = [], [], {}
    for task, group in enumerate(fusion.groups):
        members = sorted(group.members)
        if len(members) == 1:
            remaining.append(calls[members[0]])
            names.append(keys[members[0]])
            continue
        remaining.append(group.launch.call)
        names.append(tuple(keys[member] for member in members))
        kernels = tuple(calls[member].kernel.__name__ for member in members)
        mergers[task] = Merger(kernels, group.launch.timed)
    dag = recording.launch_dag(remaining, names)
    edges = zip(dag.sources.tolist(), dag.targets.tolist(), strict=True)
    refusals = [fusion.refusals.get(edge, _TOO_FAR) for edge in edges]
    return remaining, replace(dag, mergers=mergers, refusals=refusals)


def summary(before: int, after: int) -> str:
    if before == after:
        return "No launches could be merged."
    return f"Fusion made {after:,} launch{'es' * (after != 1)} of {before:,}."
