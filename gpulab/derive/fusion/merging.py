"""The ways to make one stage of two, each with the proof that it changes no result.

The first two put an elementwise stage, the guest, into the other, its host:

- `attached` runs it after or before an anchor: an access that meets each element exactly once.
- `recomputed` computes it anew wherever the host loads its result, and stores nothing.
- `in_turn` runs any two stages one after the other in each block.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

from gpulab.derive.fusion import tiles
from gpulab.derive.fusion.aligning import aligned
from gpulab.derive.fusion.elementwise import Along, ElementAccess, ElementFormula, formula_of
from gpulab.derive.fusion.extents import Extent
from gpulab.derive.fusion.places import Survey, TilePlace
from gpulab.derive.fusion.retiling import Retiler, keeps_zero
from gpulab.derive.fusion.stages import LaunchStage, StageBuilder, Unfusable
from gpulab.derive.ownership import Sharing
from gpulab.tileir.ir import Op, Region, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.printer.user_names import UserNames
from gpulab.tileir.rewriting import Rewriter

# Says why an array's contents are needed after both stages, or None if they aren't.
Need = Callable[[Extent], str | None]
Path = Mapping[Region, int]  # the regions around an op, outermost first, and its place in each
_NOT_ELEMENTWISE = {
    Kind.MATMUL: "has a matrix product",
    Kind.FOLD: "has a reduction or a scan",
    Kind.LOOP: "has a loop",
    Kind.IF: "has a branch",
    Kind.UPDATE: "has an atomic",
}


def ways(first: Survey, second: Survey, need: Need) -> Iterator[Callable[[], LaunchStage]]:
    """The ways to try, the most promising first. Each raises Unfusable if it can't be proved."""
    kernels = first.stage.kernels + second.stage.kernels
    if follower := formula_of(second):
        yield partial(attached, first, aligned(follower, first.stage), kernels, after=True)
    if leader := formula_of(first):
        leader = aligned(leader, second.stage)
        yield partial(attached, second, leader, kernels, after=False)
        if leader.written & second.stage.read:
            yield partial(recomputed, second, leader, kernels, need)
    yield partial(in_turn, first.stage, second.stage)


def _shared(host: LaunchStage, guest: LaunchStage | ElementFormula) -> list[Extent]:
    """The arrays that both touch and either writes. They may share no other written memory."""
    found = []
    for ours in dict.fromkeys(host.targets.values()):
        for theirs in guest.read | guest.written:
            if (ours in host.written or theirs in guest.written) and ours.overlaps(theirs):
                if ours != theirs:
                    raise Unfusable(
                        f"they see the memory of {host.called(ours)} by different views. Only an "
                        "elementwise kernel can take another: a transpose, or if all its arrays "
                        "are contiguous, another shape"
                    )
                found.append(ours)
    return found


def _builder(host: LaunchStage, guest: ElementFormula, after: bool) -> StageBuilder:
    given = [*host.arguments, *guest.arguments] if after else [*guest.arguments, *host.arguments]
    written = [host.arrays[extent] for extent in host.written]
    return StageBuilder(given, written + [access.argument for access, _ in guest.writes])


def _crossing(stage: LaunchStage, extent: Extent) -> Unfusable:
    return Unfusable(f"an element of {stage.called(extent)} may pass from one block to another")


def _require_no_atomics(
    stage: LaunchStage, extents: Sequence[Extent], named_by: LaunchStage
) -> None:
    for op, extent in stage.targets.items():
        if op.kind is Kind.UPDATE and extent in extents:
            raise Unfusable(f"{named_by.called(extent)} is updated by atomics")


def _require_owned(merged: LaunchStage, extents: Sequence[Extent], named_by: LaunchStage) -> None:
    """No element of these arrays is touched by two blocks."""
    _require_no_atomics(merged, extents, named_by)
    survey = Survey(merged)
    for extent in extents:
        if survey.ownership(merged.ops_on(extent)).sharing is Sharing.SHARED:
            raise _crossing(named_by, extent)


def in_turn(first: LaunchStage, second: LaunchStage) -> LaunchStage:
    shared = _shared(first, second)
    if first.grid != second.grid:
        grids = (" × ".join(map(str, trimmed(each.grid))) for each in (first, second))
        causes = " and ".join(dict.fromkeys(map(_not_elementwise, (first, second))))
        raise Unfusable(
            f"their grids differ ({' and '.join(grids)}), and neither is elementwise: {causes}"
        )
    if len(first.program.body.find(Kind.RETURN)) > 1:
        raise Unfusable(f"{first.name} may return early")
    written = [stage.arrays[extent] for stage in (first, second) for extent in stage.written]
    b = StageBuilder([*first.arguments, *second.arguments], written)
    for stage in (first, second):
        b.adopt(stage.program, stage.arguments)
    merged = b.stage(first, first.kernels + second.kernels)
    _require_owned(merged, shared, first)
    return replace(merged, hints={**second.hints, **first.hints})


def _not_elementwise(stage: LaunchStage) -> str:
    found = (what for kind, what in _NOT_ELEMENTWISE.items() if stage.program.body.find(kind))
    return f"{stage.name} {next(found, 'moves elements, or leaves some unwritten')}"


def trimmed(grid: tuple[int, ...]) -> tuple[int, ...]:
    return trimmed(grid[:-1]) if len(grid) > 1 and grid[-1] == 1 else grid


def recomputed(
    host: Survey, guest: ElementFormula, kernels: tuple[str, ...], need: Need
) -> LaunchStage:
    stage, results = host.stage, [access.extent for access, _ in guest.writes]
    for extent in _shared(stage, guest):
        if extent in stage.written:
            raise _crossing(stage, extent)
        if not all(map(host.place, stage.ops_on(extent))):
            raise Unfusable(f"{stage.called(extent)} is not read by whole tiles")
    for access, _ in guest.writes:
        if why := need(access.extent):
            what = access.extent in stage.arrays and stage.called(access.extent)
            raise Unfusable(
                f"{what or f'`{access.argument.name}`'} would not be written, since {stage.name} "
                f"doesn't load each element exactly once, and {why}"
            )
    b, names = _builder(stage, guest, after=False), UserNames(Facts(stage.program))

    def rule(_: Rewriter, op: Op) -> Sequence[Value] | None:
        if stage.targets.get(op) not in results or not (place := host.place(op)):
            return None
        access, step = guest.writes[number := results.index(place.extent)]
        padding, retiler = op.attrs["view"].padding, Retiler(b, guest, op, place, access.axes)
        if repr(padding) == "0.0" and keeps_zero(guest, step):
            value = retiler.compute(padding)[number]
        else:
            value = retiler.compute()[number]
            value = tiles.padded(b, value, retiler.place, padding, host.overhangs(op))
        value = tiles.permuted(b, value, op.attrs["view"].order)
        return [tiles.named(b, value, names.of_result(op.results[0]))]

    b.rule = rule
    b.adopt(stage.program, stage.arguments)
    return b.stage(stage, kernels)


def attached(
    host: Survey, guest: ElementFormula, kernels: tuple[str, ...], after: bool
) -> LaunchStage:
    stage = host.stage
    shared, failures = _shared(stage, guest), []
    for anchor, place, along in _anchors(host, guest, shared, after):
        try:
            return _attached_at(host, guest, kernels, after, shared, anchor, place, along)
        except Unfusable as why:
            failures.append(why)
    _require_no_atomics(stage, shared, stage)
    if failures:
        raise failures[0]
    for access in guest.accesses:
        if access.extent in shared and not access.spans(guest.shape):
            raise _crossing(stage, access.extent)
    what = stage.called(shared[0]) if shared else f"an array of {stage.name}"
    raise Unfusable(f"no access is known to meet each element of {what} exactly once")


def _anchors(
    host: Survey, guest: ElementFormula, shared: Sequence[Extent], after: bool
) -> Iterator[tuple[Op, TilePlace, Along]]:
    """The host's accesses that can carry the guest. Those on `shared` arrays come first."""
    axes = {each.extent: each.axes for each in guest.accesses if each.spans(guest.shape)}
    targets = host.stage.targets
    ops = list(targets)[:: -1 if after else 1]
    for op in sorted(ops, key=lambda op: (targets[op] not in shared, targets[op] not in axes)):
        place = host.place(op)
        if (
            place
            and (place.extent in axes or place.extent.shape == guest.shape)
            and host.covers(op)
        ):
            yield op, place, axes.get(place.extent, tuple(range(len(guest.shape))))


def _paths(region: Region, outer: Path) -> Iterator[tuple[Op, Path]]:
    for position, op in enumerate(region.ops):
        yield op, (path := {**outer, region: position})
        for inner in op.regions:
            yield from _paths(inner, path)


def jumps(op: Op) -> bool:
    """Whether the ops after it may be skipped."""
    if op.kind is Kind.IF:
        return any(jumps(inner) for side in op.regions for inner in side.ops)
    if op.kind in Kind.LOOP:
        return bool(op.regions[0].find(Kind.RETURN))
    return op.kind in Kind.EXIT and op.kind is not Kind.YIELD


def _attached_at(
    host: Survey,
    guest: ElementFormula,
    kernels: tuple[str, ...],
    after: bool,
    shared: Sequence[Extent],
    anchor: Op,
    place: TilePlace,
    along: Along,
) -> LaunchStage:
    """Puts the guest beside this anchor, to work on the anchor's tile.

    Each run of the anchor's region has a tile of its own. So a host's access to that very tile need
    only be on the right side of the guest: before it if the guest runs `after`, and else after it.
    For any other access to a shared array, no element may be touched by two blocks.
    """
    stage, top = host.stage, host.stage.program.body
    paths = dict(_paths(top, {}))
    *_, region = paths[anchor]
    first = last = own = paths[anchor][region]

    def on_the_tile(op: Op, access: ElementAccess) -> bool:
        index, tile = [], []
        for axis, fixed in zip(access.axes, access.fixed, strict=True):
            index.append(fixed if axis is None else host.label(place.index[along.index(axis)]))
            tile.append(1 if axis is None else place.tile[along.index(axis)])
        # Tiles that differ only along an axis which the array lacks would share its elements.
        lacked = [i for i, axis in enumerate(along) if axis not in access.axes]
        if lacked and (
            host.strays(anchor) or any(place.tile[i] < place.extent.shape[i] for i in lacked)
        ):
            return False
        theirs = host.place(op)
        return theirs is not None and host.key(theirs) == (access.extent, (*index,), (*tile,))

    unsure = []
    for extent in shared:
        for op in stage.ops_on(extent):
            ours = (access for access in guest.accesses if access.extent == extent)
            close = region in paths[op] and all(on_the_tile(op, access) for access in ours)
            if close or region is top:
                in_order = after or paths[op][region] >= own
                last = max(last, paths[op][region])
                first = min(first, paths[op][region]) if close else first
            else:
                gap = paths[anchor][top] - paths[op][top]
                in_order = gap > 0 if after else gap < 0
            if not in_order:
                raise Unfusable(f"the accesses to {stage.called(extent)} can't be kept in order")
            unsure += [extent] * (not close and extent not in unsure)
    if after and any(map(jumps, region.ops[first : last + 1])):
        raise Unfusable(f"{stage.name} may leave between its accesses")
    b, at = _builder(stage, guest, after), region.ops[last if after else own]

    def rule(_: Rewriter, op: Op) -> Sequence[Value] | None:
        if op is not at:
            return None
        results = b.copy(op) if after else None
        Retiler(b, guest, anchor, place, along).run()
        return results

    b.rule = rule
    b.adopt(stage.program, stage.arguments)
    merged = b.stage(stage, kernels)
    _require_owned(merged, unsure, stage)
    return merged
