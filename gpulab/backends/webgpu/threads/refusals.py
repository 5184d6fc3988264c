"""What a shader can't do, refused at its line and with what would do."""

from collections.abc import Iterable

from gpulab.backends.webgpu.capabilities import FLOAT64, INT64, Capabilities
from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.code import Body, Section, Subroutine, statements
from gpulab.backends.webgpu.threads.nodes import Expr
from gpulab.errors import CompileError, Location
from gpulab.tileir import Kind, Op, Program
from gpulab.tileir.dataflow import Dataflow, carried
from gpulab.tileir.effects import Access, accesses

MOST_ELEMENTS = 256  # of one tile, for each thread
_NEEDS = {
    "f64": ((FLOAT64, INT64), "float64", "Use float32"),
    "i64": (
        (INT64,),
        "Dividing a 64-bit integer, or a cast between one and a float,",
        "Use .astype(ct.int32) first",
    ),
}


def refuse_ops(program: Program, flow: Dataflow, threads: int) -> None:
    for op in flow.ops:
        for value in op.results:
            if value.type.element not in narrow.TYPES:
                raise CompileError(
                    f"WebGPU has no {value.type.element}. Use float8_e4m3fn or a wider type.",
                    op.location,
                )
            if value.type.size > MOST_ELEMENTS * threads:
                raise CompileError(
                    f"A tile of shape {value.type.shape} has {value.type.size:,} elements, and a "
                    f"workgroup of {threads:,} threads holds {MOST_ELEMENTS * threads:,}. Use "
                    "smaller tiles, and a loop or more blocks.",
                    op.location,
                )
        if op.kind is Kind.PRINT:
            raise CompileError(
                "A shader can't print. Use gl.debug, or launch on NumPy arrays.", op.location
            )
        mode = op.attrs.get("rounding")
        if op.info.rounds and mode in ("zero", "down", "up", "away"):
            raise CompileError(
                f"WGSL has no rounding mode `{mode}`. Leave `rounding_mode` out.", op.location
            )
    _refuse_waiting(flow, accesses(program))


def _refuse_waiting(flow: Dataflow, known: dict[Op, Access]) -> None:
    reason = (
        "WebGPU promises neither that blocks run side by side nor that one sees another's stores. "
        "Use atomics for the data itself, or two launches."
    )
    for loop in (op for op in flow.ops if op.kind is Kind.WHILE):
        tests = [op.inputs[0] for op in loop.walk() if op.kind is Kind.IF and _leaves(op)]
        decides = flow.ancestors(tests)
        for op in loop.walk():
            polls = op in known and known[op].atomic and not decides.isdisjoint(op.results)
            if polls and not _makes_progress(flow, loop, op):
                raise CompileError(f"This loop waits for another block. {reason}", op.location)
    written = {p for each in known.values() if each.op.kind is Kind.STORE for p in each.parameters}
    acquired = None
    for op, access in known.items():
        acquired = op if access.acquires else acquired
        shared = op.kind is Kind.LOAD and not access.atomic and written & {*access.parameters}
        if acquired and shared and _published(known, access):
            raise CompileError(
                f"This load may be of what another block stored before its atomic. {reason} If it "
                "isn't, give the atomic memory_order=ct.MemoryOrder.RELAXED.",
                op.location,
            )


def _published(known: dict[Op, Access], load: Access) -> bool:
    """Whether a store to the load's array comes before a release."""
    stored = False
    for op, access in known.items():
        if stored and access.releases:
            return True
        stored |= op.kind is Kind.STORE and bool({*access.parameters} & {*load.parameters})
    return False


def _leaves(branch: Op) -> bool:
    return any(op.kind in Kind.BREAK | Kind.RETURN for op in branch.walk())


def _makes_progress(flow: Dataflow, loop: Op, op: Op) -> bool:
    """A block that takes a ticket, or retries a swap with what it found, waits for nobody."""
    if "expected" in op.operands:
        changing = {
            *carried(loop),
            *(x for each in loop.walk() if each.kind in Kind.MEMORY for x in each.results),
        }
        return not changing.isdisjoint(flow.ancestors(op.operands["expected"]))
    if op.attrs.get("mode") != "add":
        return False
    sources = (flow.producer.get(value) for value in flow.ancestors(op.operands["value"]))
    return any(
        not each or (not each.inputs and any(each.attrs.get("value", b"1"))) for each in sources
    )


def refuse_wide_types(body: Body, capabilities: Capabilities) -> None:
    """Most of cuTile's 64-bit integers are addresses, so this looks at the code that is left."""
    lacking = {t: need for t, need in _NEEDS.items() if not capabilities.features >= {*need[0]}}
    seen: set[Expr | Subroutine] = set()

    def look(nodes: Iterable[Expr], location: Location | None) -> None:
        pending, types = list(nodes), set()
        while pending:
            if (node := pending.pop()) not in seen:
                seen.add(node)
                types.add(node.type)
                pending += node.args
        for type, (features, what, cure) in lacking.items():
            if type in types:
                missing = next(each for each in features if each not in capabilities.features)
                raise CompileError(
                    f"{what} needs the feature {missing}, which this adapter lacks. {cure}.",
                    location,
                )

    location = None
    for statement in statements(body) if lacking else ():
        if isinstance(statement, Section):
            location = statement.location or location
        look(statement.nodes, location)
