"""Copies of a function and its helpers, holding today's globals, that know when they are stale.

cuTile and Numba remember a function's globals from the first time that they see it. A fresh copy
is a function that they have not seen.
"""

import builtins
import dis
import hashlib
import inspect
import linecache
import re
import sys
import sysconfig
import typing
from collections.abc import Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from gpulab.frontend import cutile

_MISSING = object()
_LINES = "__gpulab_lines__"
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
_LIBRARIES = ("cuda", "gpulab", "numpy", "numba", "cupy", "torch", "math")


def in_library(module: str | None, file: str | None) -> bool:
    """Whether the module is a library's. Only the user's own code is copied and watched."""
    if (module or "").startswith("gpulab.examples."):  # they are there to be read and changed
        return False
    return (module or "").partition(".")[0] in _LIBRARIES or not file or file.startswith(_INSTALLED)


def code_objects(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of the functions and comprehensions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from code_objects(constant)


def file_lines(function: FunctionType) -> list[str]:
    """The lines of the function's file or cell.

    A frozen function has them as they were when it was frozen, since a file may be edited later.
    """
    if (lines := vars(function).get(_LINES)) is None:
        linecache.checkcache(file := function.__code__.co_filename)
        return linecache.getlines(file, function.__globals__)
    return lines


def own_lines(function: FunctionType) -> list[str]:
    """The function's own lines, from its first decorator on. There are none if it has no source.

    For a cell's code, `inspect.getsource` would first search every loaded module, twice.
    """
    rest = file_lines(function)[function.__code__.co_firstlineno - 1 :]
    return list(inspect.getblock(rest))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


class Frozen:
    """`function` is a copy whose globals, closure and helpers keep their present values.

    Each value that was read is noted, so that `stale` can tell when one has been rebound.
    """

    def __init__(self, function: FunctionType) -> None:
        self._names: list[tuple[dict[str, Any], str, Any]] = []
        self._cells: list[tuple[CellType, Any]] = []
        self._copies: dict[FunctionType, FunctionType] = {}
        self.function = self._function(function)

    def stale(self) -> bool:
        for namespace, name, value in self._names:
            if namespace.get(name, _MISSING) is not value:
                return True
        for cell, old in self._cells:  # noqa: SIM110 (each launch runs this, and `any` is slower)
            if _contents(cell) is not old:
                return True
        return False

    @property
    def functions(self) -> list[FunctionType]:
        """The function, then its helpers."""
        return list(self._copies.values())

    def fingerprint(self) -> str:
        """A hash of the source and the values. It doesn't depend on the file or the line."""
        values = [(name, value) for _, name, value in self._names]
        values += [("", value) for _, value in self._cells]
        parts = [_source(function) for function in self.functions]
        parts += [f"{name}={_stable_repr(value)}" for name, value in values]
        parts += [_stable_repr(function.__defaults__) for function in self._copies]
        return hashlib.sha256("\0".join(parts).encode()).hexdigest()

    def _function(self, original: FunctionType) -> FunctionType:
        if original in self._copies:
            return self._copies[original]
        cells = original.__closure__ or ()
        namespace = {"__builtins__": vars(builtins), "__name__": original.__module__}
        closure = tuple(CellType() for _ in cells)
        copy = FunctionType(original.__code__, namespace, original.__name__, None, closure)
        self._copies[original] = copy
        codes = list(code_objects(original.__code__))
        attributes = sorted({name for code in codes for name in code.co_names})
        loads = (i for code in codes for i in dis.get_instructions(code))
        for name in dict.fromkeys(
            i.argval for i in loads if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")
        ):
            self._take(original.__globals__, name, namespace, attributes, ())
        for cell, fresh in zip(cells, closure, strict=True):
            self._cells.append((cell, value := _contents(cell)))
            if value is not _MISSING:
                fresh.cell_contents = self._value(value, attributes, ())
        copy.__defaults__ = self._value(original.__defaults__, attributes, ())
        copy.__kwdefaults__, copy.__qualname__ = original.__kwdefaults__, original.__qualname__
        copy.__dict__.update(original.__dict__ | {_LINES: file_lines(original)})
        if original is next(iter(self._copies)):
            copy.__annotations__ = typing.get_type_hints(original, include_extras=True)
        return copy

    def _take(
        self,
        source: dict[str, Any],
        name: str,
        target: dict[str, Any],
        attributes: list[str],
        path: tuple,
    ) -> None:
        value = source.get(name, _MISSING)
        self._names.append((source, name, value))
        if value is not _MISSING:
            target[name] = self._value(value, attributes, path)

    def _value(self, value: Any, attributes: list[str], path: tuple) -> Any:
        """What the copy holds in place of `value`: the user's functions and modules are copied too.

        `attributes` are the names that the function may read from it. `path` holds the modules and
        objects that led here, so that a cycle ends.
        """
        if isinstance(value, FunctionType):
            inner = cutile.unwrapped(value)
            library = in_library(inner.__globals__.get("__name__"), inner.__code__.co_filename)
            return value if library else self._function(inner)
        if type(value) is tuple:
            return tuple(self._value(item, attributes, path) for item in value)
        if isinstance(value, ModuleType) and value.__name__.endswith("(frozen)"):
            module = ModuleType(value.__name__)  # the function is a frozen one
            for name, each in vars(value).items():
                vars(module)[name] = self._value(each, attributes, path)
            return module
        if isinstance(value, ModuleType) and value not in path:
            if in_library(value.__name__, vars(value).get("__file__")):
                return value
            # Under another name, so that a pickle holds these values and not just the name.
            module = ModuleType(f"{value.__name__} (frozen)")
            for name in filter(vars(value).__contains__, attributes):
                self._take(vars(value), name, vars(module), attributes, (*path, value))
            return module
        if not isinstance(value, ModuleType) and not any(value is each for each in path):
            self._watch(value, attributes, path)
        return value

    def _watch(self, value: Any, attributes: list[str], path: tuple) -> None:
        """Notes the attributes of one of the user's classes, or of an instance of one."""
        kind = value if isinstance(value, type) else type(value)
        for owner in [*kind.__mro__, *([value] if value is not kind else [])]:
            home = (owner if isinstance(owner, type) else kind).__module__
            imported = home != "__main__" and home in sys.modules  # not a cell's, or `exec`'s
            file = getattr(sys.modules[home], "__file__", None) if imported else home
            fields = {} if in_library(home, file) else getattr(owner, "__dict__", {})
            for name in filter(fields.__contains__, attributes):
                self._names.append((fields, name, fields[name]))
                if not any(fields[name] is each for each in (*path, value)):
                    self._watch(fields[name], attributes, (*path, value))


def _source(function: FunctionType) -> str:
    return "".join(own_lines(function)) or function.__code__.co_code.hex()


def _stable_repr(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_stable_repr, value))})"
    if isinstance(value, FunctionType | ModuleType):
        return value.__name__
    return "" if value is _MISSING else re.sub(r" at 0x[0-9a-f]+>", ">", repr(value))
