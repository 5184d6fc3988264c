"""The table of pure ops. An entry takes an op and returns the function that computes it."""

from collections.abc import Callable

import numpy as np

from gpulab.tileir import Op

Function = Callable[..., np.ndarray]
Builder = Callable[[Op], Function]

PURE: dict[str, Builder] = {}

COMPARISONS = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


def pure(*names: str) -> Callable[[Builder], Builder]:
    def register(builder: Builder) -> Builder:
        PURE.update(dict.fromkeys(names, builder))
        return builder

    return register


def whole(x: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """`x` with every tile axis at its full length."""
    return x if x.shape[3:] == shape else np.broadcast_to(x, x.shape[:3] + shape)


def batch_shape(*values: np.ndarray) -> tuple[int, ...]:
    return tuple(map(max, zip((1, 1, 1), *(value.shape for value in values), strict=False)))


def per_tile(x: np.ndarray, rank: int) -> np.ndarray:
    """A scalar of each block, shaped to combine with tiles that have `rank` axes."""
    return x.reshape(x.shape + (1,) * rank)
