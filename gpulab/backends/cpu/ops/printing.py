"""`ct.print` and `ct.printf`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import numpy as np

from gpulab.backends.cpu.dtypes import unsigned
from gpulab.backends.cpu.rounding import widen

_FIELD = re.compile(r"%%|%([-+ #0]*\d*(?:\.\d+)?)(?:hh|h|ll|l)?([a-zA-Z])")

muted = ContextVar("muted", default=False)


@contextmanager
def quietly() -> Iterator[None]:
    """Kernels that this thread runs on the CPU print nothing. Other threads keep their output."""
    token = muted.set(True)
    try:
        yield
    finally:
        muted.reset(token)


def format_tiles(template: str, tiles: list[np.ndarray]) -> str:
    """C's `printf`, where a tile is a nested list with the format applied to each element."""
    remaining = iter(tiles)

    def field(match: re.Match[str]) -> str:
        flags, kind = match.groups()
        if kind is None:
            return "%"
        tile = next(remaining)
        if kind in "uoxX":
            tile = unsigned(tile.astype(np.int32) if tile.itemsize < 4 and kind != "u" else tile)
        elif kind not in "di":
            tile = widen(tile)
        return _nested(tile.tolist(), flags, kind)

    return _FIELD.sub(field, template)


def _nested(item: list | float, flags: str, kind: str) -> str:
    if isinstance(item, list):
        return "[" + ", ".join(_nested(each, flags, kind) for each in item) + "]"
    if kind in "aA":
        text = re.sub(r"\.?0*p", "p", float(item).hex())
        return text.upper() if kind == "A" else text
    return f"%{flags}{kind}" % item
