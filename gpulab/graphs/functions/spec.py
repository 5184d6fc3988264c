"""Reads every form of Dask's spec into one, and orders the keys that a result needs.

An expression is a `Ref`, an `Apply`, a list, tuple or dict of expressions, or data.
"""

import gc
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from dask.utils import apply

from gpulab.errors import GraphError
from gpulab.graphs import dask_internals
from gpulab.graphs.dag import Dag, brief

MAX_TASKS = 2**22
MAX_NESTING = 100


@dataclass(slots=True)
class Ref:
    key: Hashable


@dataclass(slots=True)
class Apply:
    """The last of `args` are passed by keyword, under `names`."""

    function: Callable[..., Any]
    args: list[Any]
    names: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, repr=False)
class InnerKey:
    """The key of a task that has none of its own, inside the task of `key`."""

    key: Hashable
    label: Hashable

    def __repr__(self) -> str:
        return f"{self.key!r}/{self.label}"


def function_name(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


@contextmanager
def uncollected() -> Iterator[None]:
    """The collector would go over millions of new objects again and again, and free none."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


class SpecReader:
    def __init__(self, tasks: Mapping[Hashable, Any]) -> None:
        self._tasks = tasks
        self._refs: list[Hashable] = []
        self._parts: dict[Hashable, tuple[Any, dict]] = {}  # the tasks inside fused ones
        self.functions: dict[int, Callable[..., Any]] = {}  # all that were read, by id

    def read(self, key: Hashable) -> tuple[Any, list[Hashable]]:
        """A key's expression, and the keys that it refers to."""
        self._key, self._refs = key, []
        if type(key) is InnerKey:
            node, self._scope = self._parts[key]
            return self._node(node, 0), self._refs
        self._scope = {}
        return self._legacy(self._tasks[key], 0), self._refs

    def ordered(self, wanted: Iterable[Hashable]) -> dict[Hashable, Any]:
        """The expressions that `wanted` needs, each after those that it refers to."""
        done: dict[Hashable, Any] = {}
        path: dict[Hashable, Any] = {}  # the keys that are being visited, outermost first
        unvisited: list[Iterator[Hashable]] = [iter(wanted)]
        while unvisited:
            for key in unvisited[-1]:
                if key in done:
                    continue
                if key in path:
                    raise _cycle([*path][[*path].index(key) :])
                if key not in self._tasks and key not in self._parts:
                    user = f", which {brief(next(reversed(path)))} needs" if path else ""
                    raise GraphError(f"The graph has no key {brief(key)}{user}.")
                path[key], refs = self.read(key)
                unvisited.append(iter(refs))
                break
            else:
                unvisited.pop()
                if path:
                    key, expression = path.popitem()
                    done[key] = expression
        return done

    def _ref(self, key: Hashable) -> Ref:
        key = self._scope.get(key, key)
        self._refs.append(key)
        return Ref(key)

    def _deeper(self, depth: int) -> int:
        if depth >= MAX_NESTING:
            raise GraphError(
                f"Task {brief(self._key)} is nested more than {MAX_NESTING} deep. "
                "Give its inner tasks keys."
            )
        return depth + 1

    def _legacy(self, item: Any, depth: int) -> Any:
        """In the tuple form, whatever equals a key stands for it."""
        if type(item) is tuple and item and callable(item[0]):
            depth = self._deeper(depth)
            return self._apply(item[0], [self._legacy(each, depth) for each in item[1:]])
        if isinstance(item, (str, int, float, tuple)):
            try:
                if item in self._tasks:
                    return self._ref(item)
            except TypeError:
                pass  # a tuple that holds a list is no key
        if isinstance(item, (list, tuple)):
            depth = self._deeper(depth)
            items = [self._legacy(each, depth) for each in item]
            return items if isinstance(item, list) else tuple(items)
        if isinstance(item, dict):
            return {name: self._node(each, depth) for name, each in item.items()}
        return self._node(item, depth)

    def _node(self, item: Any, depth: int) -> Any:
        kind, held = dask_internals.opened(item)
        if kind == "key":
            return self._ref(held)
        if kind == "data":
            return held
        depth = self._deeper(depth)
        if kind == "fused":
            return self._fused(*held)
        maker, args = held[0], [self._node(each, depth) for each in held[1]]
        if kind == "items":
            return maker(zip(args[::2], args[1::2], strict=True) if maker is dict else args)
        keywords = {name: self._node(each, depth) for name, each in held[2].items()}
        return self._apply(maker, args, keywords)

    def _fused(self, inner: Mapping, result: Hashable, given: Mapping) -> Ref:
        scope = {key: InnerKey(self._key, key) for key in (*inner, *given)}
        self._parts |= {scope[key]: (node, scope) for key, node in inner.items()}
        self._parts |= {scope[key]: (node, self._scope) for key, node in given.items()}
        self._refs.append(scope[result])
        return Ref(scope[result])

    def _apply(self, function: Any, args: list[Any], keywords: dict | None = None) -> Any:
        """Takes off the wrappers in which Dask and its users put functions."""
        if isinstance(function, partial):
            merged = function.keywords | (keywords or {})
            return self._apply(function.func, [*function.args, *args], merged)
        if dask_internals.is_reflection(function) and len(args) == 3:
            return self._apply(args[0], [args[2], args[1]])
        if function is apply and len(args) in (2, 3):
            inner, listed, named = (*args, None)[:3]
            if isinstance(listed, list | tuple) and isinstance(named, dict | None):
                return self._apply(inner, list(listed), named)
        if function is dict and len(args) == 1 and isinstance(args[0], list):
            pairs = [pair for pair in args[0] if isinstance(pair, list | tuple) and len(pair) == 2]
            if len(pairs) == len(args[0]) and all(isinstance(name, str) for name, _ in pairs):
                return dict(args[0])
        if dask_internals.is_quotation(function):
            return function()
        self.functions[id(function)] = function
        if not keywords:
            return Apply(function, args)
        return Apply(function, [*args, *keywords.values()], tuple(keywords))


def _cycle(keys: list[Hashable]) -> GraphError:
    shown = [*map(brief, keys[:12]), *[f"({len(keys) - 12:,} more)"] * (len(keys) > 12)]
    return GraphError(f"The graph has a cycle: {' -> '.join(shown)} -> {brief(keys[0])}.")


def dag_of(tasks: Mapping[Hashable, Any]) -> Dag:
    """A node for each key, data included. Nothing is compiled."""
    with uncollected():
        reader = SpecReader(tasks)
        expressions = reader.ordered(tasks)
        numbers = {key: number for number, key in enumerate(expressions)}
        names = [
            function_name(each.function) if type(each) is Apply else "data"
            for each in expressions.values()
        ]
        waits = [{numbers[ref] for ref in reader.read(key)[1]} for key in expressions]
        return Dag.of(list(expressions), names, waits)


def dependencies(tasks: Mapping[Hashable, Any]) -> dict[Hashable, set[Hashable]]:
    reader = SpecReader(tasks)

    def needed(key: Hashable) -> set[Hashable]:
        refs, seen = reader.read(key)[1], set()
        for ref in refs:
            if ref not in seen and type(ref) is InnerKey:
                refs += reader.read(ref)[1]
            seen.add(ref)
        return {ref for ref in seen if type(ref) is not InnerKey}

    with uncollected():
        return {key: needed(key) for key in tasks}
