"""Chooses which launches to merge, two at a time, and keeps the reason for each pair that stays."""

import warnings
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import count, islice
from typing import Any

from gpulab.derive.fusion import merging
from gpulab.derive.fusion.candidates import MergeCandidate, candidates_of
from gpulab.derive.fusion.forwarding import forwarded, without_scratch
from gpulab.derive.fusion.places import Survey
from gpulab.derive.fusion.printing import call_of
from gpulab.derive.fusion.refusals import require_apart
from gpulab.derive.fusion.scratch import MAX_MERGED, ScratchUse
from gpulab.derive.fusion.stages import LaunchStage, Unfusable
from gpulab.errors import CompileError, LaunchError
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call
from gpulab.tileir.kinds import Kind

WINDOW = 64  # how far back a launch looks for another to merge with


@dataclass(frozen=True, eq=False)
class MergedGroup:
    """`members` are places among the given launches, and `waits` those that they must follow."""

    members: frozenset[int]
    waits: frozenset[int]
    launch: MergeCandidate

    def follows(self, other: "MergedGroup") -> bool:
        return not self.waits.isdisjoint(other.members)

    def reads_from(self, other: "MergedGroup") -> bool:
        return any(ours.overlaps(x) for ours in self.launch.read for x in other.launch.written)


@dataclass(frozen=True)
class Fusion:
    """`groups` are in an order in which they can run. `refusals` is by their places, earlier first."""

    groups: Sequence[MergedGroup]
    refusals: dict[tuple[int, int], str]


def fuse(
    calls: Sequence[Call],
    keys: Sequence[Hashable],
    conflicts: Callable[[Sequence[Call]], Sequence[Collection[int]]],
    scratch: Sequence[Array],
) -> Fusion:
    """Merges launches in sweeps, until a sweep merges none. Messages call launches by their `keys`.

    `conflicts` gives, for each call, enough earlier ones to imply all that it must follow.
    """
    launches = candidates_of(calls)
    grouper = _Grouper(use := ScratchUse(launches, keys, scratch))
    for place in islice(use.idle(), 1):
        warnings.warn(
            f"Launch {keys[place]} ({calls[place].kernel.__name__}) writes only to `scratch`, and "
            "no later launch reads that, so its work may be dropped. Take any result out of `scratch`.",
            stacklevel=7,
        )
    groups = [MergedGroup(frozenset([i]), frozenset(), each) for i, each in enumerate(launches)]
    # Launches that pass data on come first, since another merger gains less and may block theirs.
    for sweep in count():
        # A merged launch no longer touches its scratch arrays, so it may wait for less.
        earlier = conflicts([group.launch.call for group in groups])
        before = [
            replace(group, waits=frozenset(min(groups[i].members) for i in waits))
            for group, waits in zip(groups, earlier, strict=True)
        ]
        groups = grouper.sweep(before, only_flows=sweep == 0)
        if sweep and len(groups) == len(before):
            break
    places = {min(group.members): place for place, group in enumerate(groups)}
    return Fusion(groups, {(places[a], places[b]): why for a, b, why in grouper.refusals})


def require_written_first(
    calls: Sequence[Call], keys: Sequence[Hashable], scratch: Sequence[Array]
) -> None:
    """Raises a GraphError if a launch is sure to read scratch that nothing has written."""
    ScratchUse(candidates_of(calls), keys, scratch)


class _Grouper:
    def __init__(self, scratch: ScratchUse) -> None:
        self.scratch = scratch
        self.refusals: list[tuple[int, int, str]] = []
        self._tried: dict[tuple, MergeCandidate | str] = {}
        self._verdicts: dict[tuple, tuple[int | None, str]] = {}

    def sweep(self, groups: Sequence[MergedGroup], only_flows: bool) -> list[MergedGroup]:
        """Merges each group with earlier ones, or with `only_flows` those that it reads from."""
        self.refusals = []
        done: list[MergedGroup] = []
        for group in groups:
            done.append(group)
            place: int | None = len(done) - 1
            while place is not None:
                place = self._merge_back(done, place, only_flows)
        return done

    def _merge_back(self, groups: list[MergedGroup], place: int, only_flows: bool) -> int | None:
        """Merges the group there with an earlier one if it can, and returns the result's place."""
        second = groups[place]
        ancestors, indirect = set(second.waits), set[int]()
        for start in range(place - 1, max(place - WINDOW, 0) - 1, -1):
            first = groups[start]
            direct, through = second.follows(first), not indirect.isdisjoint(first.members)
            if not ancestors.isdisjoint(first.members):
                ancestors |= first.waits
                indirect |= first.waits
            if only_flows:
                wanted = direct and second.reads_from(first)
            else:
                wanted = direct or not (through or first.launch.read.isdisjoint(second.launch.read))
            if not wanted:
                continue
            try:
                if through:
                    raise Unfusable("another launch must run between them")
                merged = self._merged(first, second)
            except Unfusable as why:
                self.refusals.append((min(first.members), min(second.members), str(why)))
                continue
            before: list[MergedGroup] = []
            after, held = [], set(first.members)
            for group in groups[start + 1 : place]:
                if group.waits.isdisjoint(held):
                    before.append(group)
                else:
                    after.append(group)
                    held |= group.members
            groups[start : place + 1] = [*before, merged, *after]
            return start + len(before)
        return None

    def _merged(self, first: MergedGroup, second: MergedGroup) -> MergedGroup:
        members = first.members | second.members
        if len(members) > MAX_MERGED:
            raise Unfusable(f"a kernel holds at most {MAX_MERGED} launches")
        need = partial(self.scratch.need, members)
        needed = frozenset(filter(need, first.launch.written | second.launch.written))
        recorded = tuple(self.scratch.launches[member] for member in sorted(members))
        key = first.launch, second.launch, needed, recorded
        if key not in self._tried:
            try:
                self._tried[key] = self._best(first, second, need, recorded)
            except Unfusable as why:
                self._tried[key] = str(why)
        if isinstance(found := self._tried[key], str):
            raise Unfusable(found)
        return MergedGroup(members, (first.waits | second.waits) - members, found)

    def _best(
        self,
        first: MergedGroup,
        second: MergedGroup,
        need: merging.Need,
        recorded: Sequence[MergeCandidate],
    ) -> MergeCandidate:
        """Merges two groups in the first way that can be proved. No later way is timed."""
        surveys, failures = (first.launch.required(), second.launch.required()), []
        for way in merging.ways(*surveys, need):
            try:
                stage = way()
                require_apart(stage)
            except Unfusable as why:
                failures.append(why)
                continue
            stage = without_scratch(forwarded(stage), need)
            if not second.follows(first) and _loads(stage) >= sum(_loads(s.stage) for s in surveys):
                raise Unfusable("they would share no load")
            return self._judged(stage, [first.launch, second.launch], recorded)
        # The last way is for kernels that aren't elementwise, so another's reason says more.
        raise failures[max(len(failures) - 2, 0)]

    def _judged(
        self,
        stage: LaunchStage,
        parts: Sequence[MergeCandidate],
        recorded: Sequence[MergeCandidate],
    ) -> MergeCandidate:
        """Compiles the merged stage's variants, and has the backend choose one or refuse all."""
        apart, stages = [each.call for each in parts], [each.required().stage for each in parts]
        judge = apart[0].device.backend.part_of(__package__)
        calls, problem, origins = {}, "", [each.required().stage for each in recorded]
        for variant in judge.variants(stage):
            try:
                (call := call_of(variant, origins).on({})).prepare()
                calls[_work(call)] = call
            except (CompileError, LaunchError) as error:
                problem = error.message.splitlines()[0].rstrip(".")
        if not calls:
            raise Unfusable(f"the merged kernel doesn't compile: {problem}")
        key, merged = (*calls, *map(_work, apart)), list(calls.values())
        if key not in self._verdicts:
            try:
                self._verdicts[key] = judge.fastest(stages, merged, apart)
            except Unfusable as slower:
                self._verdicts[key] = None, str(slower)
        best, said = self._verdicts[key]
        if best is None:
            raise Unfusable(said)
        return MergeCandidate(merged[best], Survey(stage), said)


def _loads(stage: LaunchStage) -> int:
    return len(stage.program.body.find(Kind.LOAD))


def _work(call: Any) -> Hashable:
    """Equal for launches that take the same time, wherever their arrays are."""
    layouts = tuple((array.shape, array.strides) for array in call.arrays)
    integers = tuple(n for n in call.binding.scalars if isinstance(n, int))
    return call.kernel.build(), call.binding.key, call.grid, layouts, integers
