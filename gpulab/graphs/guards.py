"""The checks that `rewriting` puts into a task, so that it fails where a machine would crash or hang.

Each is a Numba intrinsic, made once for each `package`: "numba" for the CPU, or "numba.cuda".
"""

import ctypes
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils

# `int gpulab_stopped()`, which each engine defines.
WATCHDOG = "gpulab_stopped"
# The same for a recursive call, where a GPU's engine also looks at the stack.
_DESCENT = "gpulab_may_not_descend"
_TURNS_BETWEEN_QUESTIONS = {"numba": 2**17, "numba.cuda": 2**12}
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


class Guards:
    """`tick()` is for each turn of a loop, `descend()` for the start of a recursive function,
    `index(container, index)` for each subscript, and `bound(flag)` for a local that may be unset.
    """

    def __init__(self, package: str) -> None:
        self._package, self._on_cpu = package, package == "numba"
        intrinsic = import_module(f"{package}.extending").intrinsic

        def tick(_: Any) -> Any:
            return types.none(), partial(_generate, self._tick)

        def descend(_: Any) -> Any:
            return types.none(), partial(_generate, self._descend)

        def index(_: Any, container: Any, index: Any) -> Any:
            return types.none(container, index), partial(_generate, self._index)

        def bound(_: Any, flag: Any) -> Any:
            return types.none(types.boolean), partial(_generate, self._bound)

        self.tick, self.descend, self.index, self.bound = map(
            intrinsic, (tick, descend, index, bound)
        )

    def _fail_if(self, context: Any, builder: Any, wrong: Any, error: type[Exception]) -> None:
        with builder.if_then(wrong, likely=False):
            if self._on_cpu:
                context.call_conv.return_user_exc(builder, error)
            else:
                builder.ret(_INT(-1))  # a status of failure, which each caller passes on

    def _ask(self, context: Any, builder: Any, symbol: str) -> None:
        ask = cgutils.get_or_insert_function(builder.module, llvm.FunctionType(_INT, []), symbol)
        stopped = builder.icmp_unsigned("!=", builder.call(ask, []), _INT(0))
        self._fail_if(context, builder, stopped, TimeoutError)

    def _count(self, context: Any, builder: Any, counter: Any) -> None:
        """After a yes the count stays, so a task that catches the error is asked again at once."""
        turns = builder.load(counter)
        turns = builder.add(turns, turns.type(1))
        rest = builder.and_(turns, turns.type(_TURNS_BETWEEN_QUESTIONS[self._package] - 1))
        with builder.if_then(builder.icmp_unsigned("==", rest, turns.type(0)), likely=False):
            self._ask(context, builder, WATCHDOG)
        builder.store(turns, counter)

    def _tick(self, context: Any, builder: Any) -> None:
        with builder.goto_entry_block():
            counter = builder.alloca(_INT)
            builder.store(_INT(0), counter)
        self._count(context, builder, counter)

    def _descend(self, context: Any, builder: Any) -> None:
        if not self._on_cpu:
            self._ask(context, builder, _DESCENT)
            return
        look_up = llvm.FunctionType(_WORD.as_pointer(), [_WORD]).as_pointer()
        words = builder.call(builder.inttoptr(_WORD(_LOOK_UP), look_up), [_WORD(_STACK_KEY)])
        floor, calls, overflowed = (
            builder.gep(words, [_WORD(n)]) for n in (_FLOOR, _CALLS, _OVERFLOWED)
        )
        here = builder.ptrtoint(cgutils.alloca_once(builder, _WORD), _WORD)
        with builder.if_then(builder.icmp_unsigned("==", builder.load(floor), _WORD(0))):
            builder.store(builder.sub(here, _WORD(CPU_STACK_BYTES)), floor)
        too_deep = builder.icmp_unsigned("<", here, builder.load(floor))
        builder.store(builder.zext(too_deep, _WORD), overflowed)
        self._fail_if(context, builder, too_deep, RecursionError)
        self._count(context, builder, calls)

    def _bound(self, context: Any, builder: Any, flag: tuple[Any, Any]) -> None:
        self._fail_if(context, builder, builder.not_(flag[1]), UnboundLocalError)

    def _index(
        self, context: Any, builder: Any, container: tuple[Any, Any], index: tuple[Any, Any]
    ) -> None:
        """Numba checks the index into a tuple, a list or a string by itself."""
        kind, value = _certain(context, builder, *container)
        if isinstance(kind, types.NumpyFlatType):
            array = context.make_helper(builder, kind, value).array
            size = context.make_array(kind.array_type)(context, builder, array).nitems
            # Here Numba doesn't count a negative index from the end.
            place = context.cast(builder, index[1], index[0], types.intp)
            self._fail_if(context, builder, builder.icmp_unsigned(">=", place, size), IndexError)
        if not isinstance(kind, types.Buffer):
            return
        shape = context.make_array(kind)(context, builder, value).shape
        lengths = cgutils.unpack_tuple(builder, shape, kind.ndim)
        parts = [index]
        if isinstance(index[0], types.BaseTuple):
            parts = list(zip(index[0], cgutils.unpack_tuple(builder, index[1]), strict=True))
        for (kind, value), own in _with_axes(parts, lengths):
            kind, value = _certain(context, builder, kind, value)
            if isinstance(kind, types.Integer):
                wrong = _outside(context, builder, kind, value, own[0])
            elif _is_mask(kind):
                shape = context.make_array(kind)(context, builder, value).shape
                wrong = cgutils.false_bit
                for pair in zip(cgutils.unpack_tuple(builder, shape), own, strict=False):
                    wrong = builder.or_(wrong, builder.icmp_signed("!=", *pair))
            elif isinstance(kind, types.Array | types.Sequence | types.BaseTuple):
                test = _any_element_outside if isinstance(kind, types.Array) else _any_item_outside
                signature = types.boolean(kind, types.intp)
                wrong = context.compile_internal(builder, test, signature, [value, own[0]])
            else:
                continue
            self._fail_if(context, builder, wrong, IndexError)


def _generate(
    check: Callable[..., None], context: Any, builder: Any, signature: Any, values: Any
) -> Any:
    check(context, builder, *zip(signature.args, values, strict=True))
    return context.get_dummy_value()


def _certain(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any]:
    """Of a variable that is None on some paths, the value that it has on the others."""
    if isinstance(kind, types.Optional):
        return kind.type, context.cast(builder, value, kind, kind.type)
    return kind, value


def _is_mask(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.dtype == types.boolean


def _with_axes(parts: list[tuple[Any, Any]], lengths: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each part of an index, with the lengths of the axes that it applies to."""
    counts = [
        0 if kind in (types.none, types.ellipsis) else kind.ndim if _is_mask(kind) else 1
        for kind, _ in parts
    ]
    axis = 0
    for part, count in zip(parts, counts, strict=True):
        taken = len(lengths) - sum(counts) if part[0] == types.ellipsis else count
        if own := lengths[axis : axis + taken]:
            yield part, own
        axis += taken


def _outside(context: Any, builder: Any, kind: Any, index: Any, length: Any) -> Any:
    index = context.cast(builder, index, kind, types.intp if kind.signed else types.uintp)
    if kind.signed:  # -length becomes 0, and anything lower wraps to a huge number
        index, length = builder.add(index, length), builder.add(length, length)
    return builder.icmp_unsigned(">=", index, length)


def _any_element_outside(indices: Any, length: int) -> bool:
    found = False
    for index in indices.flat:
        found |= not -length <= index < length
    return found


def _any_item_outside(indices: Any, length: int) -> bool:
    found = False
    for index in indices:
        found |= not -length <= index < length
    return found
