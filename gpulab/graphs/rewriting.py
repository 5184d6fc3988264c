"""What is changed in a task's code as Numba compiles it, for either target.

`guards` go before what could crash or never end, since a GPU has no other way to end a kernel that
keeps its context. And `arithmetic.STAND_INS` take the place of the machine's operations.
"""

import dis
import operator
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
from numba import types

from gpulab.graphs import arithmetic
from gpulab.graphs.guards import Guards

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
    _register("numba.cuda" if gpu else "numba")
    token = _task.set(task)
    try:
        yield
    finally:
        _task.reset(token)


class _Target:
    """numba-cuda has its own copy of each part of Numba."""

    def __init__(self, package: str) -> None:
        decorate: Callable[..., Any] = numba.njit(
            error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
        )
        if package == "numba.cuda":
            decorate = import_module("gpulab.callbacks.device_code").device_function
        self.analysis, self.ir = (import_module(f"{package}.core.{n}") for n in ("analysis", "ir"))
        self.guards = Guards(package)
        own = dict(vars(arithmetic))
        for name, function in own.items():
            if isinstance(function, FunctionType) and function.__globals__ is vars(arithmetic):
                own[name] = decorate(FunctionType(function.__code__, own))
        intrinsic = import_module(f"{package}.extending").intrinsic
        self.stand_ins = {
            (id(original), count): intrinsic(
                _chooser(original, count, {kinds: own[f.__name__] for kinds, f in options.items()})
            )
            for (original, count), options in arithmetic.STAND_INS.items()
        }


@cache
def _register(package: str) -> None:
    rewrites, target = import_module(f"{package}.core.rewrites"), _Target(package)

    @rewrites.register_rewrite("before-inference")
    class TaskRewrite(rewrites.Rewrite):  # type: ignore[name-defined]
        def __init__(self, state: Any) -> None:
            super().__init__(state)
            self.pending: set[Any] = set()
            if (task := _task.get()) and state.func_ir.func_id.code in task.codes:
                self.pending = set(state.func_ir.blocks.values())
                self.function = _Function(state.func_ir, target, task)

        def match(self, _: Any, block: Any, *__: Any) -> bool:
            self.block = block
            return block in self.pending

        def apply(self) -> Any:
            self.pending.remove(self.block)
            return self.function.rewrite(self.block)


class _Function:
    """One function in Numba's IR, before its types are known."""

    def __init__(self, function: Any, target: _Target, task: Task) -> None:
        self.function, self.target, self.ir = function, target, target.ir
        blocks, analysis = function.blocks, target.analysis
        flow = analysis.compute_cfg_from_blocks(blocks)
        self.entry, self.headers = blocks[min(blocks)], {blocks[label] for label in flow.loops()}
        # Numba is in the middle of compiling a function only if it has led to this one.
        assigned = (each for block in blocks.values() for each in block.find_insts(self.ir.Assign))
        named = (self._value(each.value) for each in assigned)
        callers = {f.py_func.__code__ for f in named if getattr(f, "is_compiling", False)}
        self.recursive = bool(callers)
        task.recursive |= self.recursive
        task.mutually_recursive |= bool(callers - {function.func_id.code})
        # Where Python raises for a variable that no path has set, Numba reads 0.
        unset = _read_before_set(flow, analysis.compute_use_defs(blocks))
        code = function.func_id.code
        # From Python 3.12, a comprehension saves its variable first, whether it is set or not.
        saved = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_FAST_AND_CLEAR"}
        self.flags = {
            name: self.entry.scope.redefine(f"{name}_is_set", self.entry.loc)
            for name in sorted(unset)
            if name.partition(".")[0] in {*code.co_varnames, *code.co_cellvars} - saved
        }

    def rewrite(self, block: Any) -> Any:
        guards, statements = self.target.guards, block.body
        self.block, self.loc, block.body = block, block.loc, []
        if block is self.entry:
            for flag in self.flags.values():
                self._assign(self.ir.Const(False, self.loc), flag)
            if self.recursive:
                self._assign(self._call(guards.descend))
        if block in self.headers:
            self._assign(self._call(guards.tick))
        for statement in statements:
            self.loc, assigns = statement.loc, isinstance(statement, self.ir.Assign)
            for name in sorted(self._reads(statement) & self.flags.keys()):
                self._assign(self._call(guards.bound, self.flags[name]))
            function, args = self._operation(statement.value if assigns else statement)
            if (function is operator.getitem or function is operator.setitem) and len(args) > 1:
                self._assign(self._call(guards.index, *args[:2]))
            elif assigns:
                self._replace(statement, function, args)
            block.body.append(statement)
            if assigns and statement.target.name in self.flags:
                self._assign(self.ir.Const(True, self.loc), self.flags[statement.target.name])
        return block

    def _assign(self, value: Any, variable: Any = None) -> Any:
        variable = variable or self.block.scope.make_temp(self.loc)
        self.block.body.append(self.ir.Assign(value, variable, self.loc))
        return variable

    def _call(self, function: Any, *args: Any) -> Any:
        name = self._assign(self.ir.Global("gpulab", function, self.loc))
        return self.ir.Expr.call(name, list(args), (), self.loc)

    def _reads(self, statement: Any) -> set[str]:
        read = statement.value if isinstance(statement, self.ir.Assign) else statement
        if isinstance(read, self.ir.Var):
            return {read.name}
        return {each.name for each in read.list_vars()} if hasattr(read, "list_vars") else set()

    def _replace(self, statement: Any, function: Any, args: list[Any]) -> None:
        value = statement.value
        if (function is min or function is max) and len(args) > 2:
            args = [self._assign(self.ir.Expr.build_tuple(args, self.loc))]
        written = (function is operator.pow or function is operator.ipow) and value.op != "call"
        if written and value.static_rhs in range(_MAX_WRITTEN_POWER + 1):
            return
        if stand_in := self.target.stand_ins.get((id(function), len(args))):
            callee = value.op == "call" and value.func
            for load in self.block.body if callee and callee.is_temp else ():
                if getattr(load, "target", None) == callee:  # Numba may not know its type
                    load.value = self.ir.Const(None, load.loc)
            statement.value = self._call(stand_in, *args)

    def _operation(self, node: Any) -> tuple[Any, list[Any]]:
        """The function that an expression or a statement applies, if known, and its arguments."""
        if isinstance(node, self.ir.SetItem):
            return operator.setitem, [node.target, node.index]
        if isinstance(node, self.ir.StaticSetItem):
            return operator.setitem, [node.target, node.index_var]
        match node.op if isinstance(node, self.ir.Expr) else None:
            case "getitem":
                return operator.getitem, [node.value, node.index]
            case "static_getitem" if node.index_var is not None:
                return operator.getitem, [node.value, node.index_var]
            case "binop" | "inplace_binop":
                return node.fn, [node.lhs, node.rhs]
            case "unary":
                return node.fn, [node.value]
            case "call":
                return self._called(node)
        return None, []

    def _called(self, call: Any) -> tuple[Any, list[Any]]:
        function, keywords = self._constant(call.func), dict(call.kws)
        if call.vararg:
            spread = (function is min or function is max) and not call.args and not keywords
            return (function, [call.vararg]) if spread else (None, [])
        if function is round and list(keywords) == ["ndigits"]:
            return function, [*call.args, *keywords.values()]
        return (None, []) if keywords else (function, list(call.args))

    def _constant(self, variable: Any) -> Any:
        try:
            return self._value(self.function.get_definition(variable))
        except KeyError:
            return None

    def _value(self, definition: Any) -> Any:
        if isinstance(definition, self.ir.Global | self.ir.FreeVar):
            return definition.value
        if getattr(definition, "op", None) == "getattr":
            owner = self._constant(definition.value)
            return getattr(owner, definition.attr, None) if isinstance(owner, ModuleType) else None
        return None


def _read_before_set(flow: Any, variables: Any) -> set[str]:
    """On any path from the function's start."""
    needed = {label: set(names) for label, names in variables.usemap.items()}
    pending = set(needed)
    while pending:
        label = pending.pop()
        for before, _ in flow.predecessors(label):
            if more := needed[label] - variables.defmap[before] - needed[before]:
                needed[before] |= more
                pending.add(before)
    return needed[flow.entry_point()]


def _letter(kind: Any) -> str:
    """As `arithmetic.STAND_INS` spells a type."""
    if isinstance(kind, types.Integer):
        return "i" if kind.signed else "u"
    if isinstance(kind, types.BaseTuple) and len(kind):
        return "t" if all(_letter(each) in "fiub" for each in kind) else "?"
    if isinstance(kind, types.List) or (isinstance(kind, types.Array) and kind.ndim == 1):
        return "l" if _letter(kind.dtype) == "f" else "?"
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
