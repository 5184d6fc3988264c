"""How a shader tells of a failure: the first leaves its number and its block in the status."""

from collections.abc import Sequence
from functools import reduce

from gpulab.backends.webgpu.threads.code import (
    Assign,
    Body,
    Jump,
    Let,
    Memory,
    Repeat,
    When,
    Write,
    declare,
    guarded,
    read,
)
from gpulab.backends.webgpu.threads.interface import Failure
from gpulab.backends.webgpu.threads.nodes import ZERO, Expr, constant, opaque
from gpulab.tileir import Op

_CUT = (
    ": this software adapter ends a thread's loops after 65,535 turns in all, so the answer is "
    "wrong. Use more blocks with less work in each, or a real GPU."
)


class Reports:
    """The failures that a shader can report.

    `loop` is the program's first loop or product if the driver may cut loops short, and else None.
    """

    def __init__(self, block: Sequence[Expr], loop: Op | None) -> None:
        self.block = block
        self.status = Memory("status", "i32", atomic=True)
        self.failures = [Failure("A loop was cut short", _CUT, loop.location)] if loop else []
        self._watches_loops = bool(loop)

    def assertion(self, op: Op, conditions: Sequence[Expr]) -> Body:
        reason = f": {op.attrs['text']}" if op.attrs["text"] else "."
        self.failures.append(Failure("An assertion failed", reason, op.location))
        return guarded(~reduce(Expr.__and__, conditions), self._report(len(self.failures)))

    def before_return(self) -> Body:
        """Code that reports if the driver has cut loops short.

        Once a thread's turns are spent, every loop ends after one. So it runs a loop of two, and
        counts.
        """
        if not self._watches_loops:
            return []
        body: Body = []
        turn: Body = []
        count = declare(body, "turns", ZERO)
        taken = read(turn, count) + 1
        turn += [Assign(count, taken), When(taken >= opaque(constant(2)), [Jump("break")])]
        body.append(Repeat(turn))
        return [
            *body,
            Let(left := Expr("read", "i32", value=count)),
            When(left < 2, self._report(1)),
        ]

    def _report(self, number: int) -> Body:
        # The top bit of the first word claims the status, so that only one failure is written.
        earlier = Expr("atomic_or", "i32", ZERO, constant(2**31), value=self.status)
        words = enumerate([constant(2**31 + number), *self.block])
        writes: Body = [Write(self.status, constant(place), word) for place, word in words]
        return [Let(earlier, acts=True), When(earlier.eq(0), writes)]
