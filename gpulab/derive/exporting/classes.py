"""Writes a class as it is now: an enum, a dataclass, a named tuple or a holder of constants.

A cell's class doesn't know its source, and its attributes may have changed since. So only its
methods are cut from the source, and its comments if they can be found.
"""

import ast
import builtins
import dataclasses
import enum
import inspect
import sys
import typing
from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from gpulab.derive.exporting.functions import FunctionText
from gpulab.derive.exporting.libraries import home_of, why_not_carried
from gpulab.derive.exporting.source_files import SourceFile, strings_in
from gpulab.derive.exporting.values import literal

if TYPE_CHECKING:
    from gpulab.derive.exporting.bundles import Bundle, Use

_DATACLASS_DEFAULTS = {"init": True, "eq": True, "order": False, "frozen": False}


def definition(bundle: "Bundle", name: str, kind: type, use: "Use") -> str:
    spell = lambda value: bundle.expression(value, use)
    source, node = _source(bundle, kind, use)
    is_named_tuple = kind.__bases__ == (tuple,) and hasattr(kind, "_fields")
    bases = (
        [typing.NamedTuple] if is_named_tuple else [b for b in kind.__bases__ if b is not object]
    )
    head = f"class {name}({', '.join(map(spell, bases))}):" if bases else f"class {name}:"
    if options := vars(kind).get("__dataclass_params__"):
        changed = (
            key for key, usual in _DATACLASS_DEFAULTS.items() if getattr(options, key) != usual
        )
        keywords = ", ".join(f"{key}={getattr(options, key)}" for key in changed)
        head = f"@{spell(dataclasses.dataclass)}({keywords})\n{head}"
    fields = dict(_fields(bundle, kind, is_named_tuple, use))
    methods = []
    for key, member in vars(kind).items():
        function = _function_of(member)
        is_special = key.startswith("__") and key.endswith("__")
        if key in fields or not (key in bundle.attributes or (is_special and function)):
            continue
        own = dataclasses.replace(use, called=f"{kind.__name__}.{key}")
        if function and _is_written(bundle, function):
            decorators = [] if member is function else [spell(type(member))]
            methods.append(FunctionText(bundle, function, own).under(key, decorators))
        elif not is_special and not (function and issubclass(kind, tuple | enum.Enum)):
            fields[key] = f" = {bundle.expression(member, own)}"
    statements = node.body if node else []
    lines = [source.commented(source.binding(k, statements), k + x) for k, x in fields.items()]
    docstring = literal(ast.get_docstring(node)) if node and ast.get_docstring(node) else ""
    parts = [
        f'""{docstring}""' if docstring and docstring[0] == '"' else docstring,
        "\n".join(lines),
    ]
    body = "\n\n".join(filter(None, [*parts, *methods])) or "pass"
    return f"{source.commented(node, head)}\n{_indented(body)}"


def _fields(
    bundle: "Bundle", kind: Any, is_named_tuple: bool, use: "Use"
) -> Iterator[tuple[str, str]]:
    """Each name, and the rest of its line."""

    def spell(key: str, value: Any) -> str:
        if not key.isidentifier():
            raise use.refusal(f"has the member {key!r}, which is no identifier")
        return bundle.expression(value, dataclasses.replace(use, called=f"{kind.__name__}.{key}"))

    annotations = inspect.get_annotations(kind)

    def annotation(key: str) -> str:
        given = annotations.get(key, object)
        given = vars(builtins).get(given, object) if isinstance(given, str) else given
        return f": {spell(key, given if home_of(given) else object)}"

    if issubclass(kind, enum.Enum):
        for key, member in kind.__members__.items():
            yield key, f" = {spell(key, member.value)}"
    elif is_named_tuple:
        defaults = inspect.signature(kind).parameters
        for key in kind._fields:
            default = defaults[key].default
            has_none = default is inspect.Parameter.empty
            yield key, annotation(key) + ("" if has_none else f" = {spell(key, default)}")
    elif "__dataclass_params__" in vars(kind):
        for field in (each for each in dataclasses.fields(kind) if each.name in annotations):
            options = {"default": field.default, "default_factory": field.default_factory}
            options = {k: x for k, x in options.items() if x is not dataclasses.MISSING}
            options |= {"kw_only": True} if field.kw_only else {}
            options |= {} if field.init else {"init": False}
            given = ", ".join(f"{k}={spell(field.name, x)}" for k, x in options.items())
            if set(options) - {"default"}:
                given = f"{spell(field.name, dataclasses.field)}({given})"
            yield (
                field.name,
                annotation(field.name) + (given and f" = {given.removeprefix('default=')}"),
            )


def _function_of(member: Any) -> FunctionType | None:
    inner = member.fget if type(member) is property else getattr(member, "__func__", member)
    return inner if isinstance(inner, FunctionType) else None


def _is_written(bundle: "Bundle", function: FunctionType) -> bool:
    """Whether the user wrote this method, rather than `dataclass`, `Enum` or `NamedTuple`."""
    code = function.__code__
    if why_not_carried(function):
        return False
    return bool(bundle.source_file(code.co_filename).function(code))


def _source(bundle: "Bundle", kind: type, use: "Use") -> tuple[SourceFile, ast.ClassDef | None]:
    module = getattr(sys.modules.get(kind.__module__), "__file__", None)
    for file in filter(None, (module, use.location.file, *list(bundle.source_files))):
        source = bundle.source_file(file)
        found = [
            n for n in source.parents if isinstance(n, ast.ClassDef) and n.name == kind.__name__
        ]
        if len(found) == 1:
            return source, found[0]
    return source, None


def _indented(text: str) -> str:
    kept = strings_in(ast.parse(text))
    lines = enumerate(text.split("\n"), 1)
    return "\n".join(line if n in kept or not line else f"    {line}" for n, line in lines)
