"""Writes a call as the code that would make it, in the names of the user's own variables."""

import ast
import dataclasses
import enum
import linecache
import math
from collections.abc import Callable, Iterator, Mapping
from types import FunctionType, ModuleType
from typing import Any

import cuda.tile as ct

import gpulab
from gpulab.frontend import cutile
from gpulab.frontend.hinting import HINTS
from gpulab.measure.auto.grids import DerivedGrid
from gpulab.runtime.describing import describe, is_array, library_of
from gpulab.runtime.kernel import Kernel
from gpulab.runtime.tile_call import TileCall

_UNKNOWN = "..."  # no variable can be mistaken for it, and a launch refuses it
_MAX_ITEMS = 256  # looked at in one of the user's lists, dicts or modules


def keywords(config: Mapping[str, Any]) -> str:
    return ", ".join(
        f"{name}={literal(value, 'ct') or repr(value)}" for name, value in config.items()
    )


def literal(value: Any, cutile_name: str) -> str | None:
    """Source that gives the value and needs no variable but cuTile's module."""
    if isinstance(value, ct.DType):
        return f"{cutile_name}.{value.name}"
    if isinstance(value, enum.Enum):
        theirs = getattr(ct, type(value).__name__, None) is type(value)
        return f"{cutile_name}.{type(value).__name__}.{value.name}" if theirs else None
    if isinstance(value, ct.ByTarget):
        return f"{cutile_name}.ByTarget({keywords(cutile.by_target_keywords(value))})"
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return repr(value) if isinstance(value, int | float | str | None) else None


def code_for(call: TileCall, namespace: Mapping[str, Any]) -> str:
    return CallWriter(namespace).code(call)


class CallWriter:
    """Finds an expression for each part of a call among the variables of `namespace`.

    It gathers the `imports` that the code needs, and in `unknown` the parts that no variable holds.
    """

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        # IPython's `_`, `_3` and `Out` hold results only until the next ones come.
        self.namespace = {
            name: value
            for name, value in namespace.items()
            if name.isidentifier() and not name.startswith("_") and name not in ("In", "Out")
        }
        self.imports: dict[str, None] = {}
        self.unknown: list[str] = []

    def code(self, call: TileCall) -> str:
        kernel, grid = self.kernel(call.kernel), self.grid(call)
        arguments, by_keyword = [], False
        pairs = zip(call.args.items(), call.kernel.annotations, strict=True)
        for place, ((name, value), annotation) in enumerate(pairs):
            source = self.value(name, value)
            by_keyword |= annotation.constant or source == _UNKNOWN
            by_position = not by_keyword or place < call.kernel.function.__code__.co_posonlyargcount
            arguments.append(source if by_position else f"{name}={source}")
        remark = f"  # fill in {', '.join(self.unknown)}" if self.unknown else ""
        return "\n".join([*self.imports, f"{kernel}[{grid}]({', '.join(arguments)}){remark}"])

    def reachable(self) -> Iterator[tuple[str, Any]]:
        """Expressions and their values: the variables, and then what they hold."""
        yield from self.namespace.items()
        for name, value in self.namespace.items():
            items: Any = ()
            if isinstance(value, TileCall):
                items = [(f".args[{key!r}]", item) for key, item in value.args.items()]
                items.append((".kernel", value.kernel))
            elif type(value) in (list, tuple) and len(value) <= _MAX_ITEMS:
                items = ((f"[{place}]", item) for place, item in enumerate(value))
            elif type(value) is dict and len(value) <= _MAX_ITEMS:
                items = ((f"[{k!r}]", item) for k, item in value.items() if type(k) in (int, str))
            elif len(fields := _fields(value)) <= _MAX_ITEMS:
                items = ((f".{key}", item) for key, item in fields.items() if key[0] != "_")
            yield from ((name + suffix, item) for suffix, item in items)

    def find(self, test: Callable[[Any], bool], usual: str) -> tuple[str, Any] | None:
        if usual in self.namespace and test(self.namespace[usual]):
            return usual, self.namespace[usual]
        return next((pair for pair in self.reachable() if test(pair[1])), None)

    def module(self, module: ModuleType, usual: str) -> str:
        if found := self.find(lambda value: value is module, usual):
            return found[0]
        while usual in self.namespace:
            usual += "_"
        self.imports[f"import {module.__name__} as {usual}"] = None
        return usual

    def kernel(self, kernel: Kernel) -> str:
        found = self.find(
            lambda each: (
                isinstance(each, ct.kernel) and cutile.function_of(each) is kernel.function
            ),
            kernel.__name__,
        )
        if found is None:
            self.unknown.append(f"the kernel {kernel.__name__}")
        source, own = (found[0], cutile.hints_of(found[1])) if found else (f"({_UNKNOWN})", {})
        if found and not isinstance(found[1], Kernel):
            source = f"{self.module(gpulab, 'gl')}.kernel({source})"
        changed = (name for name in HINTS if own.get(name) != kernel.hints.get(name))
        defaults = {"opt_level": 3}
        hints = [f"{n}={self.value(n, kernel.hints.get(n, defaults.get(n)))}" for n in changed]
        return f"{source}.replace_hints({', '.join(hints)})" if hints else source

    def grid(self, call: TileCall) -> str:
        given = call.given_grid
        if isinstance(given, DerivedGrid):
            return given.source(self.module(ct, "ct"))
        if callable(given):
            found = self.find(lambda value: value is given, "grid")
            if source := found[0] if found else self.lambda_source(given):
                return source
        return ", ".join(map(str, call.grid))

    def lambda_source(self, function: Any) -> str | None:
        """The text of a lambda that would mean the same where it is pasted."""
        if not isinstance(function, FunctionType) or function.__name__ != "<lambda>":
            return None
        code, scope = function.__code__, function.__globals__
        shared = all(self.namespace.get(n) is scope[n] for n in code.co_names if n in scope)
        if not shared or code.co_freevars or function.__defaults__:
            return None
        try:
            tree = ast.parse("".join(linecache.getlines(code.co_filename)))
        except SyntaxError:
            return None
        lambdas = (node for node in ast.walk(tree) if isinstance(node, ast.Lambda))
        here = [node for node in lambdas if node.lineno == code.co_firstlineno]
        return ast.unparse(here[0]) if len(here) == 1 else None

    def value(self, name: str, value: Any) -> str:
        if source := literal(value, "ct"):
            return literal(value, self.module(ct, "ct")) or "" if source[:3] == "ct." else source
        if found := self.find(lambda each: each is value, name):
            return found[0]
        if isinstance(value, list | tuple):
            items = ", ".join(self.value(f"{name}[{i}]", item) for i, item in enumerate(value))
            return (
                f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
            )
        if is_array(value) and (found := self.find(lambda each: _transposes(each, value), name)):
            return f"{found[0]}.T"
        kind = type(value)
        if dataclasses.is_dataclass(kind) and (
            found := self.find(lambda x: x is kind, kind.__name__)
        ):
            keys = (field.name for field in dataclasses.fields(kind))
            fields = (f"{key}={self.value(f'{name}.{key}', getattr(value, key))}" for key in keys)
            return f"{found[0]}({', '.join(fields)})"
        self.unknown.append(name)
        return _UNKNOWN


def _fields(value: Any) -> dict[str, Any]:
    """An object's attributes, read without running any of its own code."""
    try:
        return dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return {}


def _transposes(other: Any, array: Any) -> bool:
    if type(other) is not type(array) or library_of(array) not in ("numpy", "cupy", "torch"):
        return False
    if other.ndim != 2 or other.dtype != array.dtype or other.shape[::-1] != array.shape:
        return False
    ours, theirs = describe("", array), describe("", other)
    return (ours.address, ours.strides) == (theirs.address, theirs.strides[::-1])
