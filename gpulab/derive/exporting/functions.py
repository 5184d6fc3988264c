"""A function's own text, in which each name from outside is one of the bundle's."""

import ast
import builtins
import dataclasses
import inspect
import sys
import typing
from collections import ChainMap
from collections.abc import Iterable
from contextlib import suppress
from types import FunctionType, ModuleType, NoneType
from typing import TYPE_CHECKING, Any

import cuda.tile as ct

from gpulab.derive.exporting import scopes
from gpulab.derive.exporting.libraries import can_import, home_of
from gpulab.derive.exporting.values import NoSpelling, literal, spell
from gpulab.errors import Location
from gpulab.frontend import cutile

if TYPE_CHECKING:
    from gpulab.derive.exporting.bundles import Bundle, Use

_ABSENT = object()


def definition(bundle: "Bundle", name: str, function: FunctionType, use: "Use") -> str:
    inner = cutile.unwrapped(function)
    decorators = [] if inner is function else [bundle.expression(ct.function, use)]
    return FunctionText(bundle, inner, use).under(name, decorators)


class FunctionText:
    def __init__(self, bundle: "Bundle", function: FunctionType, use: "Use") -> None:
        code = function.__code__
        self.bundle, self.function = bundle, function
        self.source = bundle.source_file(code.co_filename)
        if (node := self.source.function(code)) is None:
            raise use.refusal("has no source in a file or a notebook cell")
        self.node, self._use = node, use
        self._edits: dict[ast.AST, str] = {}
        cells = {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # it is empty
                cells[name] = cell.cell_contents
        self._scope = ChainMap(cells, function.__globals__, vars(builtins))

    def under(self, name: str, decorators: Iterable[str] = (), is_kernel: bool = False) -> str:
        """The statement that defines it. Its old decorators have done their work, and are left out."""
        node = self.node
        self._annotations(is_kernel)
        self._defaults()
        for each in (inner for part in scopes.body_of(node) for inner in ast.walk(part)):
            self._inspect(each)
        hidden = scopes.bound_names(node)
        for each in scopes.free_names(node):
            self._carry(each, hidden)
        text = self.source.cut(node, self._edits)
        if isinstance(node, ast.Lambda):
            text = f"({text})" if "\n" in text else text
            for decorator in decorators:
                text = f"{decorator}({text})"
            return f"{name} = {text}"
        head = "".join(f"@{each}\n" for each in decorators)
        return f"{self.source.above(node)}{head}def {name}{text[text.index('(') :]}"

    def _at(self, node: Any, called: str, hidden: frozenset[str] = frozenset()) -> "Use":
        where = Location(self.source.file, node.lineno)
        return dataclasses.replace(self._use, called=called, location=where, hidden=hidden)

    def _inspect(self, node: ast.AST) -> None:
        """Notes the attributes that a node may name, and refuses a node that can't be exported."""
        match node:
            case ast.Attribute(attr=name) | ast.Constant(str(name)) | ast.keyword(str(name)):
                self.bundle.attributes.add(name)
            case ast.Global([name, *_]) | ast.Nonlocal([name, *_]):
                raise self._at(node, name).refusal("is a variable that this function changes")
            case ast.Import() | ast.ImportFrom():
                for name in (getattr(node, "module", each.name) or "." for each in node.names):
                    if getattr(node, "level", 0) or not _is_library(name):
                        raise self._at(node, name).refusal("is imported inside a function")

    def _carry(self, name: ast.Name, hidden: frozenset[str]) -> None:
        """Adds an outer name's value to the bundle, and renames it in the text if need be.

        Of `a.b.c`, it takes the first of `a`, `a.b` and `a.b.c` that can stand alone.
        """
        node: ast.AST = name
        wanted, value = name.id, self._scope.get(name.id, _ABSENT)
        arrays = self.bundle.arguments.get(id(self.function), {})
        while True:
            use, above = self._at(name, ast.unparse(node), hidden), self.source.parents[node]
            if value is _ABSENT:
                raise use.refusal("is not defined")
            if id(value) in arrays:
                args = scopes.parameters_of(self.node)[0].arg
                self._edits[node] = f"{args}{arrays[id(value)]}"
                return
            if not isinstance(above, ast.Attribute) or not _is_holder(value, above.attr):
                break
            wanted = above.attr if isinstance(value, ModuleType) else f"{wanted}_{above.attr}"
            node, value = above, getattr(value, above.attr, _ABSENT)
        found = self.bundle.name(wanted, value, use)
        if node is not name or found != name.id:
            self._edits[node] = found
        if isinstance(value, ModuleType) and isinstance(above, ast.Attribute):
            inner = f"{value.__name__}.{above.attr}"
            if found == value.__name__ and inner in sys.modules:  # as in `cuda.tile.load`
                self.bundle.imports.add(f"import {inner}")

    def _defaults(self) -> None:
        given, keywords = self.node.args, self.function.__kwdefaults__ or {}
        pairs = list(zip(given.defaults[::-1], (self.function.__defaults__ or ())[::-1]))  # noqa: B905
        pairs += [
            (node, keywords[each.arg])
            for each, node in zip(given.kwonlyargs, given.kw_defaults, strict=True)
            if node and each.arg in keywords
        ]
        arrays = self.bundle.arguments.get(id(self.function), {})
        for node, value in pairs:
            if id(value) in arrays or not self._kept(node, value):
                self._edits[node] = self.bundle.expression(value, self._at(node, ast.unparse(node)))

    def _annotations(self, is_kernel: bool) -> None:
        """Carries the annotations along.

        A kernel's decide how it is compiled, so their values are kept. A helper's are only for the
        reader, so one that wouldn't run in the export is quoted.
        """
        nodes = {each.arg: each.annotation for each in scopes.parameters_of(self.node)}
        nodes["return"] = getattr(self.node, "returns", None)
        hints = typing.get_type_hints(self.function, include_extras=True) if is_kernel else {}
        for name, node in nodes.items():
            if node is None or (isinstance(node, ast.Constant) and node.value is None):
                continue
            use = self._at(node, ast.unparse(node))
            if not is_kernel:
                value = self._evaluated(node)
                plain = value is not _ABSENT and _needs_only_libraries(value)
                if not isinstance(node, ast.Constant) and not (plain and self._kept(node, value)):
                    self._edits[node] = literal(ast.unparse(node)) or ""
            elif not self.bundle.can_carry(hints[name], use):
                self._edits[node] = self.bundle.expression(object, use)
            elif not self._kept(node, hints[name]):
                self._edits[node] = self.bundle.expression(hints[name], use)

    def _evaluated(self, node: ast.expr) -> Any:
        """What it means today, if that takes no call of the user's code."""
        try:
            callees = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
            if all(home_of(self._evaluated(each)) for each in callees):
                return eval(ast.unparse(node), dict(self._scope))
        except Exception:  # a name has gone, or has come to mean something else
            return _ABSENT
        return _ABSENT

    def _kept(self, node: ast.expr, value: Any) -> bool:
        """Carries an expression that ran when the function was made, if it still gives `value`."""
        now = self._evaluated(node)
        is_plain = literal(value) or isinstance(value, tuple) or typing.get_origin(value)
        if now is not value and not (is_plain and repr(now) == repr(value)):
            return False
        for name in scopes.names_in(node):
            self._carry(name, frozenset())
        return True


def _is_library(name: str) -> bool:
    return name.partition(".")[0] in sys.stdlib_module_names or can_import(sys.modules.get(name))


def _needs_only_libraries(value: Any) -> bool:
    def named(each: Any) -> str | None:
        return "name" if each is NoneType or can_import(each) else None

    try:
        return bool(spell(value, named))
    except NoSpelling:
        return bool(parts := typing.get_args(value)) and all(map(_needs_only_libraries, parts))


def _is_holder(value: Any, attribute: str) -> bool:
    """Whether only the attribute is carried: of the user's modules, arrays and other objects."""
    if isinstance(value, ModuleType):
        return not can_import(value)
    if isinstance(value, type) or inspect.isroutine(value):
        return False
    inner = getattr(value, attribute, None)
    if inspect.ismethod(inner) or inspect.isbuiltin(inner):
        return False
    is_record = dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen  # type: ignore[union-attr]
    has_fields = hasattr(value, "__dict__") and not hasattr(type(value), "__members__")
    return hasattr(value, "shape") or (has_fields and not is_record and not home_of(value))
