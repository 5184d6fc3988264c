"""Puts `checks` into a function as Numba compiles it, for either target, and refuses what evades them."""

import dis
import inspect
import operator
from collections.abc import Callable
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from gpulab.callbacks.checks import Checks
from gpulab.callbacks.numba_internals import NumbaTarget, compiled_apart
from gpulab.callbacks.operands import IN_PLACE
from gpulab.callbacks.python_code import PythonCode, numba_target
from gpulab.errors import CompileError, Location

_MARK = "__gpulab_guarded__"


class GuardedCode(PythonCode):
    """Compiles with checks, in any thread. For the GPU, call `enable(gpu=True)` first."""

    def _decorated(self, decorate: Callable[[FunctionType], Any], twins: Any) -> Any:
        def marked(copy: FunctionType) -> Any:
            copy.__globals__[_MARK] = True  # the functions that are defined inside it share these
            return decorate(copy)

        enable(gpu=False)
        return super()._decorated(marked, twins)


@cache
def enable(*, gpu: bool) -> None:
    """From now on, that target's compiler puts the checks into each `GuardedCode`."""
    target = numba_target(gpu=gpu)
    checks = Checks(target)

    def choose(function: FunctionType, function_ir: Any) -> Any:
        marked = _MARK in getattr(function, "__globals__", ())
        return Guarded(function, function_ir, target, checks).rewrite if marked else None

    target.rewrite(choose)


class Guarded:
    """Rewrites one function in Numba's IR, before its types are known, to call the checks."""

    def __init__(
        self, function: FunctionType, function_ir: Any, target: NumbaTarget, checks: Checks
    ) -> None:
        self.function, self.function_ir, self.checks = function, function_ir, checks
        self.ir, self.entry = target.ir, function_ir.blocks[min(function_ir.blocks)]
        # Where Python raises for a variable that no path has set, Numba reads 0.
        unset, code = target.read_before_set(function_ir), function.__code__
        # From Python 3.12, a comprehension saves its variable first, whether it is set or not.
        saved = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_FAST_AND_CLEAR"}
        self.flags = {
            name: self.entry.scope.redefine(f"{name}_is_set", self.entry.loc)
            for name in sorted(unset)
            if name.partition(".")[0] in {*code.co_varnames, *code.co_cellvars} - saved
        }

    def rewrite(self, block: Any) -> Any:
        checks, statements = self.checks, block.body
        self.block, self.loc, block.body = block, block.loc, []
        if block is self.entry:
            self._refuse_helpers(self.function.__defaults__)
            for flag in self.flags.values():
                self._assign(self.ir.Const(False, self.loc), flag)
        self._begin_block()
        for statement in statements:
            self.loc, assigns = statement.loc, isinstance(statement, self.ir.Assign)
            for name in sorted(self._reads(statement) & self.flags.keys()):
                self._assign(self._call(checks.bound, self.flags[name]))
            if assigns:
                self._refuse_helpers(self._value(statement.value))
                self._guard_arrays(statement.value)
            function, args = self._operation(statement.value if assigns else statement)
            if (function is operator.getitem or function is operator.setitem) and len(args) > 1:
                check = checks.index if function is operator.getitem else checks.place
                self._assign(self._call(check, *args[:2]))
            elif assigns:
                self._replace(statement, function, args)
            block.body.append(statement)
            if assigns and statement.target.name in self.flags:
                self._assign(self.ir.Const(True, self.loc), self.flags[statement.target.name])
        return block

    def _begin_block(self) -> None:
        """A subclass may add statements here."""

    def _replace(self, statement: Any, function: Any, args: list[Any]) -> None:
        """A subclass may give this assignment of `function(*args)` another value."""

    def _refusal(self, message: str) -> CompileError:
        return CompileError(message, Location(self.loc.filename, self.loc.line))

    def _refuse_helpers(self, value: Any) -> None:
        for item in value if isinstance(value, tuple) else ():
            self._refuse_helpers(item)
        if found := compiled_apart(value):
            raise self._refusal(
                f"`{found[0]}` is under `numba.{found[1]}`, where no index can be checked. "
                "Write it as a plain Python function."
            )

    def _guard_arrays(self, node: Any) -> None:
        """For an expression that may reach into an array with no subscript, as `a += b` does."""
        if (op := getattr(node, "op", None)) == "inplace_binop" and node.fn in IN_PLACE:
            node.rhs = self._in_place(node.fn, node.lhs, node.rhs)
        if op != "call":
            return
        function, origin = self._constant(node.func), self._definition(node.func)
        if function is None and getattr(origin, "op", None) == "getattr":
            if origin.attr in ("clip", "take"):
                self._refuse_unchecked(
                    getattr(np, origin.attr), [origin.value, *node.args], node.kws
                )
        elif function is None or isinstance(function, np.ufunc):
            if node.vararg and not node.args:
                self._assign(self._call(self.checks.operand[None], node.func, node.vararg))
            elif len(node.args) > getattr(function, "nin", 1):
                inputs = range(min(len(node.args) - 1, 2))  # no ufunc has more
                guarded = [self._operand(n, node.func, node.args) for n in inputs]
                node.args = [*guarded, *node.args[len(guarded) :]]
        elif any(function is each for each in IN_PLACE) and len(node.args) == 2:
            node.args = [node.args[0], self._in_place(function, *node.args)]
        elif getattr(function, "__module__", None) == "numpy" and function is not np.dot:
            self._refuse_unchecked(function, node.args, node.kws)

    def _in_place(self, function: Any, left: Any, right: Any) -> Any:
        ufunc = self._assign(self.ir.Global("gpulab", IN_PLACE[function], self.loc))
        return self._operand(1, ufunc, [left, right, left])

    def _operand(self, position: int, function: Any, args: list[Any]) -> Any:
        operands = self._assign(self.ir.Expr.build_tuple(list(args), self.loc))
        return self._assign(self._call(self.checks.operand[position], function, operands))

    def _refuse_unchecked(self, function: Any, args: list[Any], keywords: Any) -> None:
        """Numba's own versions of NumPy's functions trust these arguments."""
        try:
            bound = inspect.signature(function).bind(*args, **dict(keywords)).arguments
        except (TypeError, ValueError):  # Numba reports a call that doesn't fit
            return

        def given(name: str) -> bool:
            if name not in bound:
                return False
            definition = self._definition(bound[name])
            return not (isinstance(definition, self.ir.Const) and definition.value is None)

        name = f"np.{function.__name__}"
        if function is np.take_along_axis or (function is np.take and given("axis")):
            raise self._refusal(f"`{name}` along an axis checks no index here. Use a subscript.")
        if given("out"):
            raise self._refusal(
                f"`{name}` doesn't check the shape of `out` here. Write `out[:] = {name}(...)`."
            )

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

    def _definition(self, variable: Any) -> Any:
        try:
            return self.function_ir.get_definition(variable)
        except KeyError:
            return None

    def _constant(self, variable: Any) -> Any:
        return self._value(self._definition(variable))

    def _value(self, definition: Any) -> Any:
        if isinstance(definition, self.ir.Global | self.ir.FreeVar):
            return definition.value
        if getattr(definition, "op", None) == "getattr":
            owner = self._constant(definition.value)
            return getattr(owner, definition.attr, None) if isinstance(owner, ModuleType) else None
        return None
