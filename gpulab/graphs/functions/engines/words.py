"""Intrinsics for the cpu engine's loops: calls and memory by address, and atomic operations."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

_WORD = ir.IntType(64)


@intrinsic
def call(_: Any, address: Any, arguments: Any) -> Any:
    """Calls a C function that takes 64-bit words, addresses included, and returns one."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        words = [builder.extract_value(given[1], n) for n in range(len(arguments))]
        pointer = ir.FunctionType(_WORD, [_WORD] * len(words)).as_pointer()
        return builder.call(builder.inttoptr(given[0], pointer), words)

    return types.int64(address, arguments), generate


def _on_a_word(operation: Callable[[Any, Any, list[Any]], Any]) -> Any:
    """An intrinsic of an address, the number of a word from there on, and a tuple of operands."""

    def generate(context: Any, builder: Any, signature: Any, given: Any) -> Any:
        word = builder.gep(builder.inttoptr(given[0], _WORD.as_pointer()), [given[1]])
        operands = [builder.extract_value(given[2], n) for n in range(len(signature.args[2]))]
        return operation(builder, word, operands)

    def typed(_: Any, address: Any, index: Any, operands: Any) -> Any:
        words = types.Tuple([types.int64] * len(operands))
        return types.int64(types.int64, types.int64, words), generate

    return intrinsic(typed)


def _exchange_if(builder: Any, word: Any, operands: list[Any]) -> Any:
    return builder.extract_value(builder.cmpxchg(word, *operands, "acq_rel", "acquire"), 0)


# Each gives the word as it was. All but `load` order memory between threads.
load = _on_a_word(lambda builder, word, _: builder.load(word))
acquire = _on_a_word(lambda builder, word, _: builder.load_atomic(word, "acquire", 8))
add = _on_a_word(lambda builder, word, n: builder.atomic_rmw("add", word, n[0], "acq_rel"))
exchange = _on_a_word(lambda builder, word, n: builder.atomic_rmw("xchg", word, n[0], "acq_rel"))
exchange_if = _on_a_word(_exchange_if)  # if it equals the first operand, for the second
