"""The statements that each thread of a workgroup runs.

A pure node may be computed anywhere after its operands. One that reads a variable or memory, or has
an effect, is computed where its `Let` stands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from gpulab.backends.webgpu.threads.nodes import WIDTHS, Expr, apply
from gpulab.errors import Location


@dataclass(eq=False)
class Memory:
    """An array of scalars, or of vectors of that `width`. A workgroup's own has a `length`."""

    name: str
    type: str
    width: int = 1
    writable: bool = True
    atomic: bool = False
    length: int = 0

    @property
    def item_bytes(self) -> int:
        return self.width * WIDTHS[self.type] // 8


@dataclass(eq=False)
class Local:
    name: str
    type: str


class Command:
    @property
    def nodes(self) -> tuple[Expr, ...]:
        return tuple(x for x in vars(self).values() if isinstance(x, Expr))

    @property
    def bodies(self) -> tuple[Body, ...]:
        return tuple(x for x in vars(self).values() if isinstance(x, list))


Body = list[Command]


@dataclass
class Let(Command):
    """It is dropped if nothing needs the node, unless that `acts`."""

    node: Expr
    name: str | None = None
    acts: bool = False


@dataclass
class Assign(Command):
    variable: Local
    node: Expr
    declares: bool = False


@dataclass
class Write(Command):
    memory: Memory
    index: Expr
    node: Expr


@dataclass
class When(Command):
    condition: Expr
    then: Body
    otherwise: Body = field(default_factory=list)


@dataclass
class Repeat(Command):
    body: Body


@dataclass
class Jump(Command):
    to: Literal["break", "continue", "return"]


@dataclass
class Barrier(Command):
    """Every thread waits for the others, and then sees what they wrote to that memory."""

    space: Literal["workgroup", "storage"] = "workgroup"


@dataclass
class Section(Command):
    """The code of one op. It opens no scope, and grows as later ops ask for more elements."""

    location: Location | None = None
    body: Body = field(default_factory=list)


@dataclass(eq=False)
class Subroutine:
    name: str
    parameters: Sequence[Expr]
    body: Body
    result: Expr


@dataclass
class ThreadCode:
    """`uniforms` are the launch's numbers, in order. `storage` is in the order of its bindings.

    The first uniform is a zero, with which a renderer hides an `opaque` value.
    """

    name: str
    threads: int
    uniforms: list[Expr]
    storage: list[Memory]
    shared: list[Memory]
    body: Body

    @property
    def workgroup_bytes(self) -> int:
        return sum(-(-each.length * each.item_bytes // 16) * 16 for each in self.shared)


def statements(body: Body) -> Iterator[Command]:
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from statements(inner)


def pinned(body: Body, node: Expr, name: str | None = None, acts: bool = False) -> Expr:
    """Has the node computed at the present end of `body`, and returns it."""
    body.append(Let(node, name, acts))
    return node


def load(body: Body, memory: Memory, index: Expr, name: str | None = None) -> Expr:
    return pinned(body, Expr("load", memory.type, index, value=memory, width=memory.width), name)


def declare(body: Body, name: str, first: Expr) -> Local:
    body.append(Assign(variable := Local(name, first.type), first, declares=True))
    return variable


def read(body: Body, variable: Local) -> Expr:
    return pinned(body, Expr("read", variable.type, value=variable), variable.name)


def guarded(condition: Expr, then: Body) -> Body:
    return [When(condition, then)] if condition.known is None else then * condition.known


def subroutine(build: Callable[..., Expr], name: str | None = None) -> Callable[..., Expr]:
    """Turns a pure function of nodes into a function of the shader, written once for each type."""

    @cache
    def typed(*types: str) -> Subroutine:
        names = build.__code__.co_varnames
        parameters = [Expr("parameter", t, value=n) for t, n in zip(types, names, strict=False)]
        return Subroutine(
            f"{name or build.__name__}_{types[0]}", parameters, [], build(*parameters)
        )

    def call(*args: Expr) -> Expr:
        made = typed(*(arg.type for arg in args))
        return apply("call", *args, type=made.result.type, value=made)

    return call
