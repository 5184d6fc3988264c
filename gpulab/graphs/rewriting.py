"""What is changed in a task's code as Numba compiles it, for either target.

Each loop asks the watchdog now and then whether to give up, since a GPU has no other way to end a
kernel that keeps its context. And `arithmetic.STAND_INS` take the place of the machine's operations.
"""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numba
from llvmlite import ir as llvm
from numba.core import cgutils

from gpulab.graphs import arithmetic

# `int gpulab_stopped()`, which each engine defines.
WATCHDOG = "gpulab_stopped"
_TURNS_BETWEEN_QUESTIONS = {"numba": 2**17, "numba.cuda": 2**12}

_codes: ContextVar[Collection[CodeType]] = ContextVar("task_codes", default=())


@contextmanager
def rewritten(codes: Collection[CodeType], *, gpu: bool) -> Iterator[None]:
    """Numba's rewrites are global, so this one acts only here, and only on these functions."""
    _register("numba.cuda" if gpu else "numba")
    token = _codes.set(codes)
    try:
        yield
    finally:
        _codes.reset(token)


@cache
def _register(package: str) -> None:
    decorate: Callable[..., Any] = numba.njit(error_model="numpy")
    if package == "numba.cuda":
        decorate = import_module("gpulab.callbacks.device_code").device_function
    # numba-cuda has its own copy of each.
    rewrites, analysis, ir = (
        import_module(f"{package}.core.{name}") for name in ("rewrites", "analysis", "ir")
    )
    tick, stand_ins = _tick(package), _stand_ins(decorate)

    @rewrites.register_rewrite("before-inference")
    class TaskRewrite(rewrites.Rewrite):  # type: ignore[name-defined]
        def __init__(self, state: Any) -> None:
            super().__init__(state)
            self.function = state.func_ir
            self.pending: set[Any] = set()
            if self.function.func_id.code in _codes.get():
                blocks = self.function.blocks
                self.pending = set(blocks.values())
                loops = analysis.compute_cfg_from_blocks(blocks).loops()
                self.headers = {blocks[label] for label in loops}

        def match(self, _: Any, block: Any, *__: Any) -> bool:
            self.block = block
            return block in self.pending

        def apply(self) -> Any:
            block, body = self.block, []
            self.pending.remove(block)

            def called(function: Any, args: list[Any], loc: Any) -> Any:
                name = block.scope.make_temp(loc)
                body.append(ir.Assign(ir.Global("gpulab", function, loc), name, loc))
                return ir.Expr.call(name, args, (), loc)

            if block in self.headers:
                question = called(tick, [], block.loc)
                body.append(ir.Assign(question, block.scope.make_temp(block.loc), block.loc))
            for statement in block.body:
                function, args = _operation(self.function, getattr(statement, "value", None))
                if stand_in := stand_ins.get((id(function), len(args))):
                    callee = statement.value.op == "call" and statement.value.func
                    for load in body if callee and callee.is_temp else ():
                        if getattr(load, "target", None) == callee:  # Numba may not know its type
                            load.value = ir.Const(None, load.loc)
                    statement.value = called(stand_in, args, statement.loc)
                body.append(statement)
            block.body = body
            return block


def _operation(function: Any, value: Any) -> tuple[Any, list[Any]]:
    """The function that an expression of Numba's IR applies, if it is known, and its arguments."""
    form = getattr(value, "op", None)
    if form in ("binop", "inplace_binop"):
        return value.fn, [value.lhs, value.rhs]
    if form == "call" and not value.kws and not value.vararg:
        return _constant(function, value.func), list(value.args)
    return None, []


def _constant(function: Any, variable: Any) -> Any:
    try:
        definition = function.get_definition(variable)
    except KeyError:
        return None
    if type(definition).__name__ in ("Global", "FreeVar"):
        return definition.value
    if getattr(definition, "op", None) == "getattr":
        owner = _constant(function, definition.value)
        return getattr(owner, definition.attr, None) if isinstance(owner, ModuleType) else None
    return None


def _stand_ins(decorate: Callable[..., Any]) -> dict[tuple[int, int], Any]:
    namespace = dict(vars(arithmetic))
    for name in {function.__name__ for function in arithmetic.STAND_INS.values()}:
        namespace[name] = decorate(FunctionType(namespace[name].__code__, namespace))
    return {
        (id(original), count): namespace[function.__name__]
        for (original, count), function in arithmetic.STAND_INS.items()
    }


def _tick(package: str) -> Any:
    word = llvm.IntType(32)

    def generate(context: Any, builder: Any, *_: Any) -> Any:
        with builder.goto_entry_block():
            counter = builder.alloca(word)
            builder.store(word(0), counter)
        turns = builder.add(builder.load(counter), word(1))
        builder.store(turns, counter)
        rest = builder.and_(turns, word(_TURNS_BETWEEN_QUESTIONS[package] - 1))
        with builder.if_then(builder.icmp_unsigned("==", rest, word(0)), likely=False):
            ask = cgutils.get_or_insert_function(
                builder.module, llvm.FunctionType(word, []), WATCHDOG
            )
            with builder.if_then(builder.icmp_unsigned("!=", builder.call(ask, []), word(0))):
                if package == "numba":
                    context.call_conv.return_user_exc(builder, TimeoutError)
                else:
                    builder.ret(word(-1))  # a status of failure, which each caller passes on
        return context.get_dummy_value()

    @import_module(f"{package}.extending").intrinsic
    def tick(_: Any) -> Any:
        return numba.types.none(), generate

    return tick
