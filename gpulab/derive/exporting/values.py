"""Writes a value as an expression."""

import dataclasses
import enum
import functools
import math
import typing
from collections.abc import Callable
from types import GenericAlias, MethodType, ModuleType, SimpleNamespace
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab.derive.exporting.libraries import home_of
from gpulab.frontend import cutile

MAX_ITEMS = 4096
_MAX_DEPTH = 32


class NoSpelling(Exception):
    """The value can't be written. The text ends a sentence about it, as "holds itself" does."""


def literal(value: Any) -> str | None:
    if type(value) is str:
        plain = repr(value)
        return plain if '"' in value or "'" in value else f'"{plain[1:-1]}"'
    if type(value) in (type(None), bool, int, bytes) or (
        type(value) is float and math.isfinite(value)
    ):
        return repr(value)
    return "..." if value is ... else None


def tupled(items: list[str]) -> str:
    return f"({', '.join(items)}{',' * (len(items) == 1)})"


def spell(value: Any, named: Callable[[Any], str | None], depth: int = 0) -> str:
    """An expression that makes the value.

    `named` gives the name of a module, a function or a class, and None for anything else.
    """
    if text := literal(value) or named(value):
        return text
    if depth > _MAX_DEPTH:
        raise NoSpelling("holds itself, or is nested too deeply")
    inner = functools.partial(spell, named=named, depth=depth + 1)

    def call(function: Any, /, *args: Any, **keywords: Any) -> str:
        if not all(map(str.isidentifier, keywords)):
            raise NoSpelling("has a field whose name is no identifier")
        given = [*map(inner, args), *(f"{key}={inner(each)}" for key, each in keywords.items())]
        return f"{inner(function)}({', '.join(given)})"

    kind = type(value)
    if kind in (tuple, list, dict, set, frozenset, np.ndarray):
        if (count := value.size if kind is np.ndarray else len(value)) > MAX_ITEMS:
            raise NoSpelling(f"has {count:,} items, and the limit is {MAX_ITEMS:,}")
        if kind is dict:
            return "{" + ", ".join(f"{inner(k)}: {inner(x)}" for k, x in value.items()) + "}"
        if kind is np.ndarray:
            return call(np.array, value.tolist(), value.dtype)
        if kind in (set, frozenset):
            return call(kind, sorted(value, key=repr))
        items = list(map(inner, value))
        return tupled(items) if kind is tuple else f"[{', '.join(items)}]"
    if kind is float:
        return call(float, ("-" if math.copysign(1, value) < 0 else "") + str(abs(value)))
    if kind in (slice, range):
        return call(kind, value.start, value.stop, value.step)
    if isinstance(value, enum.Enum):
        is_member = (value.name or "").isidentifier()
        return f"{inner(kind)}.{value.name}" if is_member else call(kind, value.value)
    if isinstance(value, np.dtype):
        return call(np.dtype, value.type)
    if isinstance(value, np.number | np.bool_):
        return call(kind, value.item())
    if isinstance(value, tuple) and hasattr(kind, "_fields"):
        return call(kind, *value)
    if dataclasses.is_dataclass(kind):
        fields = (field.name for field in dataclasses.fields(kind) if field.init)
        return call(kind, **{name: getattr(value, name) for name in fields})
    if kind is ct.ByTarget:
        return call(kind, **cutile.by_target_keywords(value))
    if kind in (SimpleNamespace, ct.ConstantAnnotation):
        return call(kind, **vars(value))
    if kind is functools.partial:
        return call(kind, value.func, *value.args, **value.keywords)
    if kind is MethodType:
        return f"{inner(value.__self__)}.{value.__name__}"
    if home := home_of(value):
        return f"{inner(home[0])}.{home[1]}"
    if kind is GenericAlias or typing.get_origin(value) is typing.Annotated:
        return _annotation(value, inner)
    if isinstance(value, ModuleType):
        raise NoSpelling(f"is the module {value.__name__}, used other than by its attributes")
    raise NoSpelling(f"{'holds' if depth else 'is'} an object of the class {kind.__name__}")


def _annotation(value: Any, inner: Callable[[Any], str]) -> str:
    origin, parts = typing.get_origin(value), typing.get_args(value)
    for alias in (ct.Constant, ct.IndexedWithInt64, ct.ScalarInt64):
        if origin is typing.Annotated and parts[1:] == typing.get_args(alias)[1:]:
            origin, parts = alias, parts[:1]
    return f"{inner(origin)}[{', '.join(map(inner, parts)) or '()'}]"
