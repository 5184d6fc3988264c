"""`numba.njit` for gpulab's own loops, with their code kept in gpulab's cache.

Numba's own cache lies beside the source, unpickles whatever it finds there, raises when a file is
damaged or the disk is full, and misses a change to a helper in another file.
"""

import sys
from collections.abc import Callable
from functools import cache as memoize
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np

from gpulab import cache
from gpulab.callbacks import numba_internals


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator, for a function at a module's top level whose helpers are in the same folder."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        code = function.__code__
        settings = {k: sorted(v) if isinstance(v, set) else v for k, v in options.items()}
        place = function.__module__, function.__qualname__, code.co_firstlineno
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        identity = place, settings, sources(Path(code.co_filename).parent), versions

        def key(variant: tuple) -> str:
            return cache.key("numba", identity, variant, numba.config.BOUNDSCHECK)

        numba_internals.cache_with(
            dispatcher,
            lambda variant: cache.load(key(variant), private=True),
            lambda variant, data: cache.store(key(variant), data, private=True),
        )
        return dispatcher

    return decorate


@memoize
def sources(folder: Path) -> str:
    return cache.key([file.read_bytes() for file in sorted(folder.glob("*.py"))])
