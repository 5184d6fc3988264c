"""Finds the user's names. The IR has none, but each op has the line and column of its expression."""

import ast
import linecache
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache

from gpulab.errors import Location
from gpulab.tileir.ir import Op, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.facts import Facts

_Start = tuple[int, int]


def _start(node: ast.expr | ast.stmt) -> _Start:
    return node.lineno, node.col_offset


class _Assignments:
    """What a file does with the expression, or in the statement, that starts at each place.

    `returned` has an expression's place in the tuple that is returned, or None if it is alone.
    """

    def __init__(self, source: str) -> None:
        self.names: dict[_Start, str] = {}
        self.unpacked: dict[_Start, dict[int, str]] = defaultdict(dict)
        self.returned: dict[_Start, int | None] = {}
        self.statements: dict[_Start, ast.If | ast.For | ast.While] = {}
        try:
            tree = ast.parse(source)
        except SyntaxError:  # the file has changed since
            return
        for node in ast.walk(tree):
            match node:
                case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if node.value:
                    self._pair(target, node.value)
                case ast.AugAssign(target=ast.Name(name)) | ast.For(target=ast.Name(name)):
                    self.names[_start(node)] = name
                case ast.Return(value=ast.Tuple(items)):
                    self.returned |= {_start(item): place for place, item in enumerate(items)}
                case ast.Return(value=ast.expr() as value):
                    self.returned[_start(value)] = None
            if isinstance(node, ast.If | ast.For | ast.While):
                self.statements[_start(node)] = node

    def _pair(self, target: ast.expr, value: ast.expr) -> None:
        if isinstance(target, ast.Name) and not isinstance(value, ast.Tuple):
            self.names[_start(value)] = target.id
        elif isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple):
            for pair in zip(target.elts, value.elts, strict=False):
                self._pair(*pair)
        elif isinstance(target, ast.Tuple):
            items = enumerate(target.elts)
            self.unpacked[_start(value)] = {i: n.id for i, n in items if isinstance(n, ast.Name)}


_assignments = lru_cache(16)(_Assignments)


def _place(location: Location | None) -> tuple | None:
    return (location.file, location.line, location.column) if location else None


class UserNames:
    def __init__(self, facts: Facts) -> None:
        self.facts = facts
        self._files: dict[str, _Assignments] = {}

    def _file(self, location: Location) -> _Assignments:
        if location.file not in self._files:
            self._files[location.file] = _assignments("".join(linecache.getlines(location.file)))
        return self._files[location.file]

    def at(self, location: Location | None, item: int | None = None) -> str | None:
        """The name that the expression there is given, or that an item of its result is."""
        if location is None:
            return None
        file, start = self._file(location), (location.line, location.column)
        name = file.names.get(start) if item is None else file.unpacked[start].get(item)
        return None if name == "_" else name

    def of_result(self, value: Value) -> str | None:
        """The name that the user gave to an op's result, if any.

        In `a * b + c` both ops start at `a`. The name goes to the one whose result is used
        elsewhere.
        """
        op = self.facts.producer.get(value)
        if op and "names" in op.attrs:
            return op.attrs["names"][op.results.index(value)]
        if op is None or op.location is None:
            return None
        users, returned = self.facts.users[value], self._file(op.location).returned
        if (start := (op.location.line, op.location.column)) in returned:
            leaves = any(_place(user.location) != _place(op.location) for user in users)
            return self.at(op.call_site, returned[start]) if leaves else None
        if all(_place(user.location) == _place(op.location) for user in users):
            return None
        several = op.kind in Kind.FOLD and len(op.results) > 1
        return self.at(op.location) or (
            self.at(op.location, op.results.index(value)) if several else None
        )

    def of_counter(self, loop: Op) -> str | None:
        return loop.attrs.get("counter") or self.at(loop.location)

    def begins(self, value: Value, op: Op) -> bool:
        """Whether the op's expression starts with that of this operand."""
        producer = self.facts.producer.get(self.facts.unbroadcast(value))
        if not (producer and op.location) or producer.kind is Kind.CONSTANT:  # at its user's place
            return False
        return _place(producer.location) == _place(op.location)

    def of_join(self, value: Value, seen: frozenset[Value] = frozenset()) -> str | None:
        """The name of a value where paths join: that of what the last path gives it.

        If the source copies that one, as in `old = new`, it is the name of the copy.
        """
        if value not in self.facts.incoming:
            # A scalar constant has the place of any use of that number.
            shared = not value.type.shape and self.facts.made(value, "constant")
            return None if shared else self.of_result(value)
        seen |= {*self.facts.joined[value]}
        sources = [each for each in self.facts.incoming[value] if each not in seen]
        found = (self.of_join(each, seen | {*sources}) for each in sources)
        names = list(filter(None, found))
        for node in self._inside(self.facts.joined_by[value]) if names else ():
            match node:
                case ast.Assign([ast.Name(old)], ast.Name(new)) if (
                    new == names[-1] and old in names
                ):
                    return old
        return names[-1] if names else None

    def unclaimed(self, op: Op) -> list[str]:
        """The names that a branch or a loop assigns, but to no op's result, as in `row = 0`."""
        names = (node for node in self._inside(op) if isinstance(node, ast.Name))
        stored = dict.fromkeys(name.id for name in names if isinstance(name.ctx, ast.Store))
        claimed = {
            self.at(inner.location) for inner in op.walk() if inner.kind is not Kind.CONSTANT
        }
        return [name for name in stored if name not in claimed and name != "_"]

    def _inside(self, op: Op) -> Iterable[ast.AST]:
        place = op.location
        statement = place and self._file(place).statements.get((place.line, place.column))
        return ast.walk(statement) if statement else ()
