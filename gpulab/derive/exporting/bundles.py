"""One module's names and statements, gathered from any number of files, cells and closures."""

import ast
import builtins
import contextlib
import itertools
import keyword
from collections import deque
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from gpulab.derive.exporting import classes, functions
from gpulab.derive.exporting.libraries import USUAL_NAMES, can_import, home_of, why_not_carried
from gpulab.derive.exporting.ordering import module_text
from gpulab.derive.exporting.source_files import SourceFile
from gpulab.derive.exporting.values import NoSpelling, literal, spell
from gpulab.errors import CompileError, Location

_INDICES = 16
_CONTEXT_MANAGER = contextlib.contextmanager(iter).__code__


@dataclass(frozen=True)
class Use:
    """Where a value is needed, what it is called there, and the local names that would hide it."""

    called: str
    location: Location
    hidden: frozenset[str] = frozenset()

    def refusal(self, why: Any) -> CompileError:
        return CompileError(f"`{self.called}` {why}, so it can't be exported.", self.location)


class Bundle:
    """The globals of the module that is being written, and the statements that define them.

    A value keeps the name that its user gave it, unless another has that already. `attributes` has
    each name that the carried code may use as an attribute. A class's other members are left out.
    """

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self.attributes: set[str] = set()
        self.source_files: dict[str, SourceFile] = {}
        self.statements: dict[str, str] = {}
        self.imports: set[str] = set()
        self.defined: dict[int, str] = {}  # the names of functions and classes, by their ids
        self.arguments: dict[int, dict[int, str]] = {}  # of a grid function: its arrays' names
        self._waiting: deque[tuple[str, Use]] = deque()
        self._classes: list[tuple[str, Use]] = []

    def source_file(self, file: str) -> SourceFile:
        if file not in self.source_files:
            self.source_files[file] = SourceFile(file)
        return self.source_files[file]

    def name(self, wanted: str, value: Any, use: Use) -> str:
        """A global that holds the value. `complete` will define it."""
        if not wanted.isidentifier() or keyword.iskeyword(wanted):
            wanted = "function"
        for name in itertools.chain([wanted], (f"{wanted}_{n}" for n in itertools.count(2))):
            if name in use.hidden:
                continue
            if name not in self.values:
                self.values[name] = value
                self._waiting.append((name, use))
                if _is_definition(value) and (name == value.__name__ or _is_local(value)):
                    self.defined.setdefault(id(value), name)
            held = self.values[name]
            if held is value or (literal(value) and literal(held) == literal(value)):
                break
        return name

    def expression(self, value: Any, use: Use) -> str:
        try:
            return spell(value, lambda each: self._named(each, use))
        except NoSpelling as why:
            raise use.refusal(why) from None

    def apart(self) -> "Bundle":
        """An empty bundle on the same sources, in which to try whether something can be carried."""
        trial = Bundle()
        trial.source_files, trial.arguments = self.source_files, self.arguments
        return trial

    def can_carry(self, value: Any, use: Use) -> bool:
        trial = self.apart()
        try:
            trial.expression(value, use)
            trial.complete()
        except CompileError:
            return False
        return True

    def _named(self, value: Any, use: Use) -> str | None:
        if can_import(value):
            usual = USUAL_NAMES.get(value.__name__, value.__name__.rpartition(".")[2])
            known = (n for n, each in self.values.items() if each is value and n not in use.hidden)
            return next(known, None) or self.name(usual, value, use)
        if (home := home_of(value)) and home[0] is builtins:
            return self.name(home[1], value, use)
        if not home and (inner := _wrapped(value)):
            if getattr(value, "__code__", None) is not _CONTEXT_MANAGER:
                return self.expression(inner, use)
            return f"{self.expression(contextlib.contextmanager, use)}({self.name('body', inner, use)})"
        if not _is_definition(value):
            return None
        name = self.name(self.defined.get(id(value), value.__name__), value, use)
        self.defined.setdefault(id(value), name)
        return name

    def complete(self) -> None:
        """Defines each name, and those that the definitions need in turn."""
        known = None
        while self._waiting or known != self.attributes:
            while self._waiting:
                self._define(*self._waiting.popleft())
            known = set(self.attributes)
            for name, use in self._classes:
                self.statements[name] = classes.definition(self, name, self.values[name], use)

    def _define(self, name: str, use: Use) -> None:
        value, use = self.values[name], Use(use.called, use.location)
        if can_import(value):
            self.imports.add(_aliased(f"import {value.__name__}", value.__name__, name))
        elif (home := home_of(value)) and (home[0] is builtins or home[1] == name):
            if (home[0], home[1]) != (builtins, name):
                line = f"from {home[0].__name__} import {home[1]}"
                self.imports.add(_aliased(line, home[1], name))
        elif _is_definition(value) and self._defines(name, value):
            if why := why_not_carried(value):
                raise use.refusal(why)
            if isinstance(value, type):
                self._classes.append((name, use))
            else:
                self.statements[name] = functions.definition(self, name, value, use)
        else:
            source = self.source_file(use.location.file)
            original = source.binding(use.called, source.tree.body)
            written = getattr(original, "value", None)
            if isinstance(written, ast.Constant) and literal(written.value) != literal(value):
                original = None  # its comment is of another value
            self.statements[name] = source.commented(
                original, f"{name} = {self.expression(value, use)}"
            )

    def _defines(self, name: str, value: Any) -> bool:
        """Whether the function or class is defined under this name, and the name isn't an alias.

        A definition stands under its own name if that is free.
        """
        if id(value) not in self.defined and value.__name__ in self.values:
            self.defined[id(value)] = name
        return self.defined.get(id(value)) == name

    def numbers(self) -> set[float]:
        """The numbers written in the statements, any of which may have been made from a length.

        In a function, those near 1 are left out: they are taken for indices and factors.
        """
        found: set[float] = set()
        for text in self.statements.values():
            [tree] = ast.parse(text).body
            for node in ast.walk(tree):
                if isinstance(node, ast.Constant) and isinstance(x := node.value, int | float):
                    is_index = isinstance(tree, ast.FunctionDef) and 1 / _INDICES <= x <= _INDICES
                    found.update(() if is_index or isinstance(x, bool) else [x])
        return found

    def text(self) -> str:
        self.complete()
        names = filter(self.statements.__contains__, self.values)
        return module_text(self.imports, {name: self.statements[name] for name in names})


def _aliased(line: str, own: str, name: str) -> str:
    return line if name == own else f"{line} as {name}"


def _wrapped(value: Any) -> Any:
    """The user's function under `contextmanager`, or under a cache, which an export does without."""
    if getattr(value, "__code__", None) is _CONTEXT_MANAGER or hasattr(type(value), "cache_info"):
        return None if isinstance(value, ModuleType) else value.__wrapped__
    return None


def _is_definition(value: Any) -> bool:
    return isinstance(value, FunctionType | type) and not home_of(value) and not _wrapped(value)


def _is_local(value: Any) -> bool:
    return "<" in value.__qualname__
