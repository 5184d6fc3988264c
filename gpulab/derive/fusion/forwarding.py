"""Takes memory out of a merged stage: tiles stay in registers, and needless stores go."""

from collections.abc import Sequence
from dataclasses import replace

from gpulab.derive.fusion import tiles
from gpulab.derive.fusion.extents import Extent
from gpulab.derive.fusion.merging import Need, jumps
from gpulab.derive.fusion.places import Survey
from gpulab.derive.fusion.stages import LaunchStage
from gpulab.tileir.ir import Op, Region, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.facts import Facts
from gpulab.tileir.printer.user_names import UserNames
from gpulab.tileir.rewriting import Rewriter, rewrite


def forwarded(stage: LaunchStage) -> LaunchStage:
    """Replaces each load of a tile that was just loaded or stored with that tile.

    It also drops each store whose tile is stored again before anything reads it.
    """
    survey = Survey(stage)
    sources: dict[Op, Op] = {}
    paddings: dict[Op, float] = {}  # for loads that had none, and now serve one that has
    replaced: set[Op] = set()

    def without(known: dict[tuple, Op], extents: set[Extent]) -> dict[tuple, Op]:
        return {key: op for key, op in known.items() if key[0] not in extents}

    def follow(region: Region, known: dict[tuple, Op]) -> None:
        unread: dict[tuple, Op] = {}
        for op in region.ops:
            place = survey.place(op) if op.kind in Kind.MEMORY else None
            key = survey.key(place) if place else ()
            if op.kind is Kind.LOAD and key in known:
                source = sources[op] = known[key]
                if (padding := op.attrs["view"].padding) is not None and source.kind is Kind.LOAD:
                    own = source.attrs["view"].padding
                    paddings.setdefault(source, padding if own is None else own)
                continue
            inside = [each for each in op.walk() if each.kind in Kind.MEMORY]
            known = without(known, {stage.targets[x] for x in inside if x.kind is not Kind.LOAD})
            read = {stage.targets[each] for each in inside if each.kind is not Kind.STORE}
            unread = {} if jumps(op) else without(unread, read)
            for inner in op.regions:
                follow(inner, dict(known))
            if place:
                known[key] = op
            if place and op.kind is Kind.STORE:
                replaced.update([unread[key]] if key in unread else [])
                unread[key] = op

    def rule(b: Rewriter, op: Op) -> Sequence[Value] | None:
        if op in paddings:
            view = replace(op.attrs["view"], padding=paddings[op])
            return b.copy(replace(op, attrs=op.attrs | {"view": view}))
        if op in heirs:
            return b.copy(replace(op, attrs=op.attrs | {"names": (heirs[op],)}))
        if op not in sources or not (place := survey.place(op)):
            return () if op in replaced else None
        source, view = sources[op], op.attrs["view"]
        value = tiles.in_array_order(b, b.new[_tile(source)], source)
        if view.padding is not None and repr(view.padding) != repr(paddings.get(source)):
            value = tiles.padded(b, value, place.copied(b), view.padding, survey.overhangs(op))
        value = tiles.permuted(b, value, view.order)
        return [tiles.named(b, value, names.of_result(op.results[0]))]

    follow(stage.program.body, {})
    if not sources and not replaced:
        return stage
    # A tile with no name of its own takes that of the load which it stands for.
    names = UserNames(facts := Facts(stage.program))
    heirs = {
        maker: name
        for load, source in reversed(sources.items())
        if (name := names.of_result(load.results[0])) and not names.of_result(_tile(source))
        if (maker := facts.producer.get(_tile(source))) and maker.kind in Kind.ELEMENTWISE
    }
    return stage.with_program(rewrite(stage.program, rule))


def _tile(access: Op) -> Value:
    return (access.results or access.operands["value"])[0]


def without_scratch(stage: LaunchStage, need: Need) -> LaunchStage:
    """Drops the stores that nothing reads, unless the stage would be left with none."""
    while True:
        ops, loops = list(stage.targets), stage.program.body.find(Kind.LOOP)
        idle = set()
        for position, op in enumerate(ops):
            if op.kind is Kind.STORE and need(extent := stage.targets[op]) is None:
                again = [each for loop in loops if op in loop.walk() for each in loop.walk()]
                later = (each for each in ops[position:] + again if each.kind is not Kind.STORE)
                if not any(stage.targets.get(each) == extent for each in later):
                    idle.add(op)
        if not idle or idle.issuperset(stage.program.body.find(Kind.EFFECT)):
            return stage
        rule = lambda b, op, idle=idle: () if op in idle else None
        stage = stage.with_program(rewrite(stage.program, rule))
