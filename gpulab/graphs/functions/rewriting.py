"""What is changed in a task's code as Numba compiles it, for either target.

`guards` go before what could crash or never end, since a GPU has no other way to end a kernel that
keeps its context. And `arithmetic.STAND_INS` take the place of the machine's operations.
"""

import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType
from typing import Any

import numba
from numba import types

from gpulab.callbacks import guarding, numba_internals
from gpulab.callbacks.python_code import numba_target
from gpulab.graphs.functions import arithmetic
from gpulab.graphs.functions.guards import Guards

_MAX_WRITTEN_POWER = 16  # up to here a literal power is a few multiplications


@dataclass
class Task:
    """The functions to rewrite, and what was found in them."""

    codes: Collection[CodeType]
    recursive: bool = False
    mutually_recursive: bool = False


_task: ContextVar[Task | None] = ContextVar("task", default=None)


@contextmanager
def rewritten(task: Task, *, gpu: bool) -> Iterator[None]:
    """Numba's rewrites are global, so this one acts only here, and only on the task's functions."""
    _register(gpu)
    token = _task.set(task)
    try:
        yield
    finally:
        _task.reset(token)


class _Additions:
    """What tasks are made to call, on one target."""

    def __init__(self, *, gpu: bool) -> None:
        decorate = numba.njit(error_model="numpy", **numba_internals.NOT_FOR_PYTHON)
        if gpu:
            decorate = import_module("gpulab.callbacks.device_code").device_function
        self.target = numba_target(gpu=gpu)
        self.guards = Guards(self.target)
        own = dict(vars(arithmetic))
        for name, function in own.items():
            if isinstance(function, FunctionType) and function.__globals__ is vars(arithmetic):
                own[name] = decorate(FunctionType(function.__code__, own))
        self.stand_ins = {
            (id(original), count): self.target.intrinsic(
                _chooser(original, count, {kinds: own[f.__name__] for kinds, f in options.items()})
            )
            for (original, count), options in arithmetic.STAND_INS.items()
        }


@cache
def _register(gpu: bool) -> None:
    additions = _Additions(gpu=gpu)

    def choose(function: FunctionType, function_ir: Any) -> Any:
        task = _task.get()
        if task and function.__code__ in task.codes:
            return _TaskIr(function, function_ir, additions, task).rewrite
        return None

    additions.target.rewrite(choose)


class _TaskIr(guarding.Guarded):
    def __init__(
        self, function: FunctionType, function_ir: Any, additions: _Additions, task: Task
    ) -> None:
        super().__init__(function, function_ir, additions.target, additions.guards)
        self.additions, self.headers = additions, additions.target.loop_headers(function_ir)
        # Numba is in the middle of compiling a function only if it has led to this one.
        blocks = function_ir.blocks.values()
        named = (self._value(s.value) for b in blocks for s in b.find_insts(self.ir.Assign))
        callers = {f.py_func.__code__ for f in named if numba_internals.is_being_compiled(f)}
        self.recursive = bool(callers)
        task.recursive |= self.recursive
        task.mutually_recursive |= bool(callers - {function.__code__})

    def _begin_block(self) -> None:
        if self.block is self.entry and self.recursive:
            self._assign(self._call(self.additions.guards.descend))
        if self.block in self.headers:
            self._assign(self._call(self.additions.guards.tick))

    def _replace(self, statement: Any, function: Any, args: list[Any]) -> None:
        """Calls a stand-in from `arithmetic` in place of `function`, if it has one."""
        value = statement.value
        if (function is min or function is max) and len(args) > 1:
            args = [self._assign(self.ir.Expr.build_tuple(args, self.loc))]
        written = (function is operator.pow or function is operator.ipow) and value.op != "call"
        if written and value.static_rhs in range(_MAX_WRITTEN_POWER + 1):
            return
        if stand_in := self.additions.stand_ins.get((id(function), len(args))):
            callee = value.op == "call" and value.func
            for load in self.block.body if callee and callee.is_temp else ():
                if getattr(load, "target", None) == callee:  # Numba may not know its type
                    load.value = self.ir.Const(None, load.loc)
            statement.value = self._call(stand_in, *args)


def _letter(kind: Any) -> str:
    """As `arithmetic.STAND_INS` spells a type."""
    if isinstance(kind, types.Integer):
        return "i" if kind.signed else "u"
    if isinstance(kind, types.BaseTuple) and len(kind):
        return "t" if all(_letter(each) in "fiub" for each in kind) else "?"
    return "f" if isinstance(kind, types.Float) else "b" if isinstance(kind, types.Boolean) else "?"


def _chooser(original: Any, count: int, options: dict[str, Any]) -> Callable[..., Any]:
    """An intrinsic that calls the option that fits its arguments' types, or else `original`."""

    def choose(typing: Any, *given: Any) -> Any:
        given = tuple(map(types.unliteral, given))
        letters = "".join(map(_letter, given))
        fitting = [f for kinds, f in options.items() if re.fullmatch(kinds, letters)]
        passed = given
        if fitting and letters == "t":  # a loop needs items of one type
            passed = (types.UniTuple(typing.unify_types(*given[0]), len(given[0])),)
        try:
            function = typing.resolve_value_type(fitting[0] if fitting else original)
            signature = typing.resolve_function_type(function, passed, {})
        except (ValueError, numba.TypingError):
            return None

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            triples = zip(values, given, signature.args, strict=False)
            cast = [context.cast(builder, *triple) for triple in triples]
            implementation = context.get_function(function, signature)
            return implementation(builder, cast)

        return signature and (signature.return_type(*given), generate)

    with_count: list[Any] = [
        lambda typing, a: choose(typing, a),
        lambda typing, a, b: choose(typing, a, b),
    ]
    with_count[count - 1].__name__ = original.__name__  # for Numba's errors
    return with_count[count - 1]
