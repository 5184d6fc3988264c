"""Atomic updates of many lanes at once, with the result of making them one after another."""

from collections.abc import Callable

import numpy as np

_UFUNCS: dict[str, np.ufunc] = {
    "add": np.add, "addf": np.add, "and": np.bitwise_and, "or": np.bitwise_or,
    "xor": np.bitwise_xor, "max": np.maximum, "min": np.minimum,
    "umax": np.maximum, "umin": np.minimum,
}  # fmt: skip
_FEW_ADDRESSES = 16


def update(memory: np.ndarray, mode: str, offsets: np.ndarray, values: np.ndarray) -> None:
    """An update whose old values nobody needs."""
    if mode == "xchg":
        memory[offsets] = values
    else:
        _UFUNCS[mode].at(memory, offsets, values)


def exchange(
    memory: np.ndarray, mode: str, offsets: np.ndarray, *operands: np.ndarray
) -> np.ndarray:
    """Makes the updates and returns what each lane found. `mode` may also be "cas"."""
    order = np.argsort(offsets, kind="stable")
    offsets = offsets[order]
    operands = tuple(operand[order] for operand in operands)
    # The lanes of one address form a run. Take a lane from every run while there are many runs.
    heads = np.flatnonzero(np.diff(offsets, prepend=-1))
    ends = np.append(heads[1:], len(offsets))[: len(heads)]
    found = np.empty(len(offsets), memory.dtype)
    combine: Callable[..., np.ndarray] = _UFUNCS.get(mode) or (_swap if mode == "cas" else _replace)
    while len(heads) > _FEW_ADDRESSES:
        found[heads] = old = memory[offsets[heads]]
        memory[offsets[heads]] = combine(old, *(operand[heads] for operand in operands))
        unfinished = heads + 1 < ends
        heads, ends = heads[unfinished] + 1, ends[unfinished]
    for head, end in zip(heads, ends, strict=True):
        offset = offsets[head]
        history = np.concatenate([memory[offset : offset + 1], operands[-1][head:end]])
        if mode == "cas":
            _swap_in_turn(history, operands[0][head:end])
        elif mode != "xchg":
            history = _UFUNCS[mode].accumulate(history, dtype=history.dtype)
        found[head:end], memory[offset] = history[:-1], history[-1]
    result = np.empty_like(found)
    result[order] = found
    return result


def _replace(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    return new


def _swap(old: np.ndarray, expected: np.ndarray, new: np.ndarray) -> np.ndarray:
    return np.where(old == expected, new, old)


def _swap_in_turn(history: np.ndarray, expected: np.ndarray) -> None:
    """`history` holds the first value and then each lane's offer. Leaves what each lane left."""
    current, *offers = history.tolist()
    left = []
    for wanted, offer in zip(expected.tolist(), offers, strict=True):
        current = offer if current == wanted else current
        left.append(current)
    history[1:] = left
