"""What has no gradient."""

from collections.abc import Collection, Mapping

from gpulab.derive.gradients.activity import WRITES, Activity
from gpulab.errors import CompileError
from gpulab.tileir.dataflow import Dataflow, exits_of
from gpulab.tileir.effects import accesses
from gpulab.tileir.ir import Op, Program
from gpulab.tileir.kinds import Kind
from gpulab.tileir.rewriting import live_parts


def refusal(op: Op, reason: str) -> CompileError:
    return CompileError(f"The kernel has no gradient: {reason}", op.location)


def repeats(loop: Op) -> bool:
    """Whether the loop can take a second turn.

    cuTile writes a helper with an early `return` as a loop that can't.
    """
    return any(exit.kind is Kind.CONTINUE for exit in exits_of(loop))


def require_repeatable(program: Program, outputs: Collection[Op], names: Mapping[int, str]) -> None:
    """The backward pass computes again what `outputs` store, so it must read the same values."""
    flow, known = Dataflow(program), accesses(program)
    for loop in filter(repeats, program.body.find(Kind.WHILE)):
        for op in loop.regions[0].find(Kind.MEMORY):
            if known[op].atomic and known[op].result_used:
                raise refusal(
                    op,
                    "this is a lock or a queue, so the order of the blocks decides what they do. "
                    "To sum across blocks, use ct.atomic_add.",
                )
    others = {op for op in program.body.find(Kind.EFFECT | Kind.MEMORY) if op not in outputs}
    needed = live_parts(program, flow, others)[1]
    writers = {p: op for op in reversed(known) if op.kind in WRITES for p in known[op].parameters}
    for op, access in known.items():
        if op.kind is Kind.UPDATE and not needed.isdisjoint(op.results):
            raise refusal(op, "an output depends on the old value that this atomic returns.")
        holds_data = access.in_list or not any(
            other.in_list and other.parameters == access.parameters for other in known.values()
        )
        if op.kind is Kind.LOAD and op.results[0] in needed and holds_data:
            for place in filter(writers.__contains__, access.parameters):
                line = f" in line {op.location.line}" if op.location else ""
                raise refusal(
                    writers[place],
                    f"it overwrites `{names[place]}`, which it reads{line}, and the backward pass "
                    "must read the same values. Write to another array, or add with ct.atomic_add. "
                    "If it reads what it has stored, keep that in a tile or use two launches. If it "
                    "only keeps a statistic there, leave that array out of `of`.",
                )
    for op in outputs:
        if op.kind is Kind.UPDATE and not op.is_atomic_float_add:
            raise refusal(op, "of the atomics, only a sum has one. Leave this output out of `of`.")


def require_no_bit_casts(activity: Activity) -> None:
    for op in activity.program.body.find(Kind.BITCAST | Kind.REPACK):
        if op.results[0] in activity.values:
            raise refusal(op, "this bit cast lies between an input and an output.")
