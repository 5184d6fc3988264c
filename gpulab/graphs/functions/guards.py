"""The checks that `rewriting` puts into a task, so that it fails where a machine would crash or hang."""

import ctypes
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba import types

from gpulab.callbacks.checks import Checks, generate
from gpulab.callbacks.numba_internals import NumbaTarget

# `int gpulab_stopped()`, which each engine defines.
WATCHDOG = "gpulab_stopped"
# The same for a recursive call, where a GPU's engine also looks at the stack.
_DESCENT = "gpulab_may_not_descend"
CPU_STACK_BYTES = 2**19  # the smallest stack that Python gives a thread is twice this

_INT, _WORD = llvm.IntType(32), llvm.IntType(64)

# Compiled code has no thread-local variables. Python's can be read without the GIL.
_api = ctypes.pythonapi
_STACK_KEY = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_tss_alloc", _api))()
_api.PyThread_tss_create(ctypes.c_void_p(_STACK_KEY))
_LOOK_UP = ctypes.cast(_api.PyThread_tss_get, ctypes.c_void_p).value
_FLOOR, _CALLS, _OVERFLOWED = range(3)


class CpuStack:
    """Recursive tasks on the thread that makes this may use `CPU_STACK_BYTES`, while it lives."""

    def __init__(self) -> None:
        self._words = np.zeros(3, "i8")
        _api.PyThread_tss_set(ctypes.c_void_p(_STACK_KEY), ctypes.c_void_p(self._words.ctypes.data))

    @property
    def overflowed(self) -> bool:
        return bool(self._words[_OVERFLOWED])


class Guards(Checks):
    """Adds `tick()` for each turn of a loop, and `descend()` for the start of a recursive function."""

    def __init__(self, target: NumbaTarget) -> None:
        super().__init__(target)
        self._turns_between_questions = 2**17 if target.on_cpu else 2**12

        def tick(_: Any) -> Any:
            return types.none(), partial(generate, self._tick)

        def descend(_: Any) -> Any:
            return types.none(), partial(generate, self._descend)

        self.tick, self.descend = map(target.intrinsic, (tick, descend))

    def _ask(self, context: Any, builder: Any, symbol: str) -> None:
        module, form = builder.module, llvm.FunctionType(_INT, [])
        ask = module.globals.get(symbol) or llvm.Function(module, form, symbol)
        stopped = builder.icmp_unsigned("!=", builder.call(ask, []), _INT(0))
        self._fail_if(context, builder, stopped, TimeoutError)

    def _count(self, context: Any, builder: Any, counter: Any) -> None:
        """After a yes the count stays, so a task that catches the error is asked again at once."""
        turns = builder.load(counter)
        turns = builder.add(turns, turns.type(1))
        rest = builder.and_(turns, turns.type(self._turns_between_questions - 1))
        with builder.if_then(builder.icmp_unsigned("==", rest, turns.type(0)), likely=False):
            self._ask(context, builder, WATCHDOG)
        builder.store(turns, counter)

    def _tick(self, context: Any, builder: Any) -> None:
        with builder.goto_entry_block():
            counter = builder.alloca(_INT)
            builder.store(_INT(0), counter)
        self._count(context, builder, counter)

    def _descend(self, context: Any, builder: Any) -> None:
        if not self._target.on_cpu:
            self._ask(context, builder, _DESCENT)
            return
        look_up = llvm.FunctionType(_WORD.as_pointer(), [_WORD]).as_pointer()
        words = builder.call(builder.inttoptr(_WORD(_LOOK_UP), look_up), [_WORD(_STACK_KEY)])
        floor, calls, overflowed = (
            builder.gep(words, [_WORD(n)]) for n in (_FLOOR, _CALLS, _OVERFLOWED)
        )
        with builder.goto_entry_block():
            local = builder.alloca(_WORD)
        here = builder.ptrtoint(local, _WORD)
        with builder.if_then(builder.icmp_unsigned("==", builder.load(floor), _WORD(0))):
            builder.store(builder.sub(here, _WORD(CPU_STACK_BYTES)), floor)
        too_deep = builder.icmp_unsigned("<", here, builder.load(floor))
        builder.store(builder.zext(too_deep, _WORD), overflowed)
        self._fail_if(context, builder, too_deep, RecursionError)
        self._count(context, builder, calls)
