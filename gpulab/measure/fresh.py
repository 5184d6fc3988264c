"""Random inputs for a second check of each trial, since ones and zeros hide mistakes."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.tracing import steering_arrays
from gpulab.measure.copies import memory_spans
from gpulab.runtime.backend import Device
from gpulab.runtime.tile_call import TileCall

Draw = Callable[[np.random.Generator, int], np.ndarray]

# How many values are drawn. A longer array repeats them, and since the count is a prime, no two
# rows or tiles are alike.
_VALUES = 262_147


def _signed(random: np.random.Generator, count: int) -> np.ndarray:
    return random.standard_normal(count)


def _positive(random: np.random.Generator, count: int) -> np.ndarray:
    return random.uniform(0.05, 0.95, count)


# The second is for a kernel that takes a root or a logarithm of its input.
DRAWS: list[Draw] = [_signed, _positive]


def replaceable(call: TileCall) -> frozenset[str]:
    """The inputs whose values decide no address and no branch. Indices and lengths aren't among them."""
    steering, read = steering_arrays(Parameters.of(call)), call.effects().read
    return frozenset(
        array.name
        for span in memory_spans(call, read)
        if steering.isdisjoint(span.arrays) and len({a.dtype for a in span.arrays}) == 1
        for array in span.arrays
    )


def fill(memory: Any, device: Device, dtype: np.dtype, draw: Draw, seed: int) -> None:
    """Fills the bytes with random values of `dtype`.

    Integers are small and positive, which suits a divisor, a shift or a count.
    """
    random, count = np.random.default_rng(seed), min(memory.size // dtype.itemsize, _VALUES)
    low, high = (0, 2) if dtype.kind == "b" else (1, 8)
    values = random.integers(low, high, count) if dtype.kind in "biu" else draw(random, count)
    block = device.asarray(values.astype(dtype).view("u1"))
    for start in range(0, memory.size if count else 0, block.size or 1):
        part = memory[start : start + block.size]
        part[...] = block[: part.size]
