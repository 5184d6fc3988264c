"""Where in one block each task runs, and where its results live.

A slot's home is the word of memory that holds its value. A home is reused once its value has been
read for the last time, so that a graph of any length fits in shared memory. That memory serves half
a warp at once only if its words lie in different banks, and in a wide, irregular graph those
conflicts take most of the time. So neighbouring tasks write to different banks, and are chosen to
read from different ones.
"""

from typing import Any

import numpy as np

from gpulab.graphs.functions.engines.cpu_loops import compiled

BANKS = 16  # of 64-bit words
_CANDIDATES = 64
_FOR_EVER = 2**30
_MAX_INTERPRETED = 1000  # tasks


def place(reads: np.ndarray, *rest: Any) -> tuple[np.ndarray, np.ndarray]:
    """As `_place`, which takes Numba seconds to compile: longer than Python takes over a few tasks."""
    interpreted = len(reads) <= _MAX_INTERPRETED and not _place.signatures
    return (_place.py_func if interpreted else _place)(reads, *rest)


@compiled
def _place(reads, writes, places, group_ends, lanes, banks, kept):  # type: ignore[no-untyped-def]
    """Gives the task for each of `places`, and the home of each slot.

    Tasks change places only within a group, which for place `n` ends before `group_ends[n]`.
    """
    order, homes = np.arange(len(places)), np.arange(writes[-1]).astype(np.int32)
    uses = np.zeros(len(homes), np.int32)
    for task in range(len(places)):
        for slot in reads[task]:
            uses[slot] += 1
    for slot in range(writes[0]):
        uses[slot] = _FOR_EVER
    for slot in kept:
        uses[slot] = _FOR_EVER
    # A linked list of free homes for each bank, and the homes that have never been used.
    heads, links = np.full(banks, -1), np.empty(len(homes) + 2 * banks, np.int32)
    fresh = np.arange(banks) + (writes[0] + banks - 1) // banks * banks
    columns = min(reads.shape[1], 2)
    crowds, settled, made = np.zeros((columns, banks), np.int64), 0, 0
    for at in range(len(places)):
        while places[settled] // lanes < places[at] // lanes:
            task = order[settled]
            results = writes[task + 1] - writes[task]
            for n in range(results + reads.shape[1]):
                slot = writes[task] + n if n < results else reads[task, n - results]
                uses[slot] -= n >= results
                if uses[slot] == 0:
                    bank = homes[slot] % banks
                    links[homes[slot]], heads[bank] = heads[bank], homes[slot]
            settled += 1
        if banks > 1:
            if places[at] % banks == 0:
                crowds.fill(0)
            best, least = at, _FOR_EVER
            for other in range(at, min(at + _CANDIDATES, group_ends[at])):
                cost = 0
                for n in range(columns):  # the first argument counts the most
                    cost = 4 * cost + crowds[n, homes[reads[order[other], n]] % banks]
                if cost < least:
                    best, least = other, cost
                if cost == 0:
                    break
            order[at], order[best] = order[best], order[at]
            for n in range(columns):
                crowds[n, homes[reads[order[at], n]] % banks] += 1
        for slot in range(writes[order[at]], writes[order[at] + 1]):
            bank, made = made % banks, made + 1
            if heads[bank] >= 0:
                homes[slot], heads[bank] = heads[bank], links[heads[bank]]
            else:
                homes[slot] = fresh[bank]
                fresh[bank] += banks
    return order, homes
