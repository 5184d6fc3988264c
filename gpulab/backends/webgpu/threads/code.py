"""The statements that each thread of a workgroup runs.

A pure node may be computed anywhere after its operands. One that reads a variable or memory, or has
an effect, is computed where its `Let` stands.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from gpulab.backends.webgpu.threads.nodes import WIDTHS, Node, apply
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
class Variable:
    name: str
    type: str


class Statement:
    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(x for x in vars(self).values() if isinstance(x, Node))

    @property
    def bodies(self) -> tuple[Body, ...]:
        return tuple(x for x in vars(self).values() if isinstance(x, list))


Body = list[Statement]


@dataclass
class Let(Statement):
    """It is dropped if nothing needs the node, unless that `acts`."""

    node: Node
    name: str | None = None
    acts: bool = False


@dataclass
class Assign(Statement):
    variable: Variable
    node: Node
    declares: bool = False


@dataclass
class Write(Statement):
    memory: Memory
    index: Node
    node: Node


@dataclass
class When(Statement):
    condition: Node
    then: Body
    otherwise: Body = field(default_factory=list)


@dataclass
class Repeat(Statement):
    body: Body


@dataclass
class Jump(Statement):
    to: Literal["break", "continue", "return"]


@dataclass
class Barrier(Statement):
    """Every thread waits for the others, and then sees what they wrote to that memory."""

    space: Literal["workgroup", "storage"] = "workgroup"


@dataclass
class Section(Statement):
    """The code of one op. It opens no scope, and grows as later ops ask for more elements."""

    location: Location | None = None
    body: Body = field(default_factory=list)


@dataclass(eq=False)
class Subroutine:
    name: str
    parameters: Sequence[Node]
    body: Body
    result: Node


@dataclass
class ThreadCode:
    """`uniforms` are the launch's numbers, in order. `storage` is in the order of its bindings."""

    name: str
    threads: int
    uniforms: list[Node]
    storage: list[Memory]
    shared: list[Memory]
    body: Body

    @property
    def workgroup_bytes(self) -> int:
        return sum(-(-each.length * each.item_bytes // 16) * 16 for each in self.shared)


def statements(body: Body) -> Iterator[Statement]:
    for statement in body:
        yield statement
        for inner in statement.bodies:
            yield from statements(inner)


def pinned(body: Body, node: Node, name: str | None = None, acts: bool = False) -> Node:
    body.append(Let(node, name, acts))
    return node


def load(body: Body, memory: Memory, index: Node, name: str | None = None) -> Node:
    return pinned(body, Node("load", memory.type, index, value=memory, width=memory.width), name)


def declare(body: Body, name: str, first: Node) -> Variable:
    body.append(Assign(variable := Variable(name, first.type), first, declares=True))
    return variable


def read(body: Body, variable: Variable) -> Node:
    return pinned(body, Node("read", variable.type, value=variable), variable.name)


def guarded(condition: Node, then: Body) -> Body:
    return [When(condition, then)] if condition.known is None else then * condition.known


def subroutine(build: Callable[..., Node], name: str | None = None) -> Callable[..., Node]:
    """Makes a pure function of nodes one of the shader's own, written once for each type."""

    @cache
    def typed(*types: str) -> Subroutine:
        names = build.__code__.co_varnames
        parameters = [Node("parameter", t, value=n) for t, n in zip(types, names, strict=False)]
        return Subroutine(
            f"{name or build.__name__}_{types[0]}", parameters, [], build(*parameters)
        )

    def call(*args: Node) -> Node:
        made = typed(*(arg.type for arg in args))
        return apply("call", *args, type=made.result.type, value=made)

    return call
