"""Rewrites a function so that each assignment, return and turn of a loop calls a probe.

cuTile drops dead values and keeps no names, so this is done on the syntax tree. `probes.py` has the
functions that the new code calls.
"""

import ast
import builtins
import hashlib
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import cuda.tile as ct

from gpulab import cpython
from gpulab.errors import Location
from gpulab.frontend import cutile
from gpulab.frontend.freezing import file_lines

PROBES = "__gpulab_probes__"
RETURNED = "return"
# cuTile knows these by their spelling. The arguments of all but `tuple` are plain Python.
_STATIC = ct.static_eval, ct.static_assert, ct.static_iter, ct.static_exception
_UNKNOWN = object()


@dataclass(frozen=True)
class Spot:
    """A place that is probed: a name that is assigned on a line, or a loop, whose name is ""."""

    name: str
    function: str
    location: Location


class Prober:
    """Rewrites a kernel and its helpers, and numbers their `spots` in one series.

    `origins` maps each line and column of the rewritten source to the user's location.
    """

    def __init__(self, probes: Any) -> None:
        self._probes = probes
        self.spots: list[Spot] = []
        self.source: dict[Location, str] = {}
        self.functions: dict[Location, str] = {}
        self.origins: dict[tuple[str, int], dict[int, Location]] = {}

    def rewritten(self, function: FunctionType, is_kernel: bool = False) -> FunctionType:
        code = function.__code__
        first = code.co_firstlineno
        lines = inspect.getblock(file_lines(function)[first - 1 :])
        outer = ast.parse(" ".join(["if True:\n", *lines]))  # the definition may be indented
        definition = outer.body[0].body[0]  # type: ignore[attr-defined]
        ast.increment_lineno(definition, first - 2)
        for number, text in enumerate(lines[: definition.end_lineno - first + 1], first):
            self.source[Location(code.co_filename, number)] = text.rstrip()
        cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
        namespace = {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
        _Probing(self, definition, code.co_filename, namespace, is_kernel).visit(definition)
        _strip_header(definition)
        text = ast.unparse(ast.fix_missing_locations(definition)) + "\n"
        key = f"{code.co_filename}:{first}:{text}".encode(errors="replace")
        file = f"<probed {hashlib.sha256(key).hexdigest()}>"
        cpython.remember_source(file, [f"{line}\n" for line in text.split("\n")])
        tree = ast.parse(text)
        for old, new in zip(_placed(definition), _placed(tree), strict=False):
            place = Location(code.co_filename, old.lineno, max(old.col_offset - 1, 0))
            self.origins.setdefault((file, new.lineno), {})[new.col_offset] = place
        made: dict[str, FunctionType] = {}
        exec(compile(tree, file, "exec"), namespace | {PROBES: self._probes}, made)
        twin = made[definition.name]
        twin.__defaults__, twin.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        if is_kernel:
            twin.__annotations__ = function.__annotations__
        return twin

    def original(self, location: Location | None) -> Location | None:
        if location is None or not (line := self.origins.get((location.file, location.line))):
            return location
        return line.get(location.column, line[min(line)])


def _placed(tree: ast.AST) -> Iterator[Any]:
    """The nodes by which the old and new trees are matched. `unparse` may reshape constants."""
    kinds = ast.stmt, ast.Call, ast.BinOp, ast.Compare, ast.Name
    return (node for node in ast.walk(tree) if isinstance(node, kinds))


def _strip_header(definition: ast.FunctionDef) -> None:
    """Drops decorators, defaults and annotations, so that the `def` doesn't evaluate them again."""
    arguments = definition.args
    definition.decorator_list, definition.returns = [], None
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None


def _targets(node: ast.AST) -> list[str]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    stored = sorted(
        (each.lineno, each.col_offset, each.id) for each in names if isinstance(each.ctx, ast.Store)
    )
    return [name for *_, name in stored]


class _Probing(ast.NodeTransformer):
    def __init__(
        self, prober: Prober, root: ast.AST, file: str, namespace: dict, is_kernel: bool
    ) -> None:
        self.prober, self.file, self.namespace = prober, file, vars(builtins) | namespace
        self.kernel = root if is_kernel else None
        self.locals = {*_targets(root), *(n.arg for n in ast.walk(root) if isinstance(n, ast.arg))}
        self.function: Any = None
        self.depth = 0  # of the loops in that function

    def call(self, name: str, at: ast.AST, *arguments: Any) -> ast.Call:
        given = [each if isinstance(each, ast.expr) else ast.Constant(each) for each in arguments]
        probe = ast.Attribute(ast.Name(PROBES, ast.Load()), name, ast.Load())
        return ast.copy_location(ast.Call(probe, given, []), at)

    def statement(self, name: str, at: ast.AST, *arguments: Any) -> ast.stmt:
        return ast.copy_location(ast.Expr(self.call(name, at, *arguments)), at)

    def spot(self, name: str, at: ast.stmt) -> int:
        self.prober.spots.append(Spot(name, self.function.name, Location(self.file, at.lineno)))
        return len(self.prober.spots) - 1

    def assigned(self, at: ast.stmt, *targets: ast.expr | None) -> list[ast.stmt]:
        names = dict.fromkeys(name for each in filter(None, targets) for name in _targets(each))
        return [
            self.statement("assigned", at, self.spot(name, at), ast.Name(name, ast.Load()))
            for name in names
        ]

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        outer, self.function, self.depth = (self.function, self.depth), node, 0
        for line in range(node.lineno, (node.end_lineno or 0) + 1):
            self.prober.functions[Location(self.file, line)] = node.name
        self.generic_visit(node)
        self.function, self.depth = outer
        return node

    def visit_Assign(self, node: ast.Assign) -> list[ast.AST]:
        return [self.generic_visit(node), *self.assigned(node, *node.targets)]

    def visit_AugAssign(self, node: ast.AugAssign | ast.AnnAssign) -> list[ast.AST]:
        return [self.generic_visit(node), *self.assigned(node, node.value and node.target)]

    visit_AnnAssign = visit_AugAssign

    def visit_With(self, node: ast.With) -> ast.AST:
        self.generic_visit(node)
        node.body[:0] = self.assigned(node, *(item.optional_vars for item in node.items))
        return node

    def visit_For(self, node: ast.For | ast.While) -> list[ast.AST]:
        first = [self.statement("mark", node, "turn", self.spot("", node))]
        first += self.assigned(node, getattr(node, "target", None))
        self.depth += 1
        self.generic_visit(node)
        self.depth -= 1
        node.body[:0] = first
        enter, leave = (self.statement("mark", node, event, 1) for event in ("enter", "leave"))
        return [enter, node, leave]

    visit_While = visit_For

    def visit_Return(self, node: ast.Return) -> ast.AST:
        self.generic_visit(node)
        is_new = not isinstance(node.value, ast.Name | None)
        if self.function is not self.kernel and (is_new or self.depth):
            spot = self.spot(RETURNED, node) if is_new else None
            node.value = self.call("returned", node, spot, self.depth, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        callee = self.resolved(node.func)
        if any(callee is each for each in _STATIC):
            return node
        self.generic_visit(node)
        if callee is _UNKNOWN or is_users(callee):
            node.func = self.call("callee", node, node.func)
        return node

    def resolved(self, node: ast.expr) -> Any:
        """What a global, or a module's attribute, stands for."""
        if isinstance(node, ast.Name) and node.id not in self.locals:
            return self.namespace.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Attribute) and inspect.ismodule(home := self.resolved(node.value)):
            return getattr(home, node.attr, _UNKNOWN)
        return _UNKNOWN


def is_users(callee: Any) -> bool:
    """Whether it is a function or a method in Python that is neither cuTile's nor Python's own."""
    function = callee.__func__ if inspect.ismethod(callee) else callee
    if not isinstance(function, FunctionType):
        return False
    home = str(cutile.unwrapped(function).__globals__.get("__name__")).partition(".")[0]
    return home not in ("cuda", "contextlib", "dataclasses")
