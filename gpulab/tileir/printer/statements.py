"""The source on its way to text. Expressions are Python's own trees, in which `_7` is variable 7."""

import ast
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from gpulab.errors import CompileError


class Impact(IntEnum):
    """What a statement does beyond its targets, which limits how far it may move."""

    NOTHING = 0
    READS = 1
    WRITES = 2


@dataclass(eq=False)
class Variable:
    """`name` is the user's, if one is known, and `stem` begins a name that is made up."""

    key: str
    type: Hashable
    name: str | None = None
    stem: str = "t"
    joins: bool = False  # it is assigned on several paths
    local: bool = False  # to the function of a reduction or a scan

    def __str__(self) -> str:
        return self.key


@dataclass(eq=False)
class Statement:
    """A `let` has one value, and a `copy` one for each target. A `for` has its counter as target.

    `parameters` are those of a `def`, or of a lambda in a `let`.
    `carried` are the variables that a loop hands from turn to turn.
    `problem` is raised unless the statement turns out to be dead.
    """

    form: Literal["let", "copy", "if", "for", "while", "def", "break", "continue", "return"]
    targets: list[Variable] = field(default_factory=list)
    values: list[ast.expr] = field(default_factory=list)
    blocks: list[list["Statement"]] = field(default_factory=list)
    impact: Impact = Impact.NOTHING
    parameters: list[Variable] = field(default_factory=list)
    carried: list[Variable] = field(default_factory=list)
    problem: CompileError | None = None


Block = list[Statement]


def parsed(text: object) -> ast.expr:
    return ast.parse(str(text), mode="eval").body


def names_in(values: Iterable[ast.expr]) -> list[str]:
    return [node.id for value in values for node in ast.walk(value) if isinstance(node, ast.Name)]


def keys_in(values: Iterable[ast.expr]) -> list[str]:
    """The variables that are read, once for each time."""
    return [name for name in names_in(values) if name.startswith("_")]


def key_of(value: ast.expr) -> str | None:
    return value.id if isinstance(value, ast.Name) else None


def walk(block: Block) -> Iterator[Statement]:
    for statement in block:
        yield statement
        for inner in statement.blocks:
            yield from walk(inner)


class Substitution(ast.NodeTransformer):
    def __init__(self, replacements: dict[str, ast.expr]) -> None:
        self.replacements = replacements

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.replacements.get(node.id, node)

    def visit_arg(self, node: ast.arg) -> ast.arg:
        return ast.arg(key_of(self.replacements.get(node.arg, ast.Name(node.arg))) or node.arg)
