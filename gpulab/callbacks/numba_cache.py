"""`numba.njit` for gpulab's own loops, with their code kept in gpulab's cache.

Numba's own cache lies beside the source, unpickles whatever it finds there, raises when a file is
damaged or the disk is full, and misses a change to a helper in another file.
"""

import pickle
import sys
from collections.abc import Callable
from functools import cache as memoize
from pathlib import Path
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core import caching, compiler, serialize

from gpulab import cache


def njit(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    """A decorator, for a function at a module's top level whose helpers are in the same folder."""

    def decorate(function: Callable[..., Any]) -> Any:
        dispatcher = numba.njit(**options)(function)
        dispatcher._cache = _Cache(function, options)
        return dispatcher

    return decorate


class _Cache(caching.NullCache):
    def __init__(self, function: Callable[..., Any], options: dict[str, Any]) -> None:
        code = function.__code__
        settings = {k: sorted(v) if isinstance(v, set) else v for k, v in options.items()}
        place = function.__module__, function.__qualname__, code.co_firstlineno
        self._identity = place, settings, sources(Path(code.co_filename).parent)

    def _key(self, signature: Any, context: Any) -> str:
        versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
        machine = context.codegen().magic_tuple(), numba.config.BOUNDSCHECK
        return cache.key("numba", self._identity, versions, machine, str(signature))

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        stored = cache.load(self._key(signature, context), private=True)
        return stored and compiler.CompileResult._rebuild(context, *pickle.loads(stored))

    def save_overload(self, signature: Any, result: Any) -> None:
        if not result.library.has_dynamic_globals:  # those are addresses in this process
            data = serialize.dumps(result._reduce())
            cache.store(self._key(signature, result.target_context), data, private=True)


@memoize
def sources(folder: Path) -> str:
    return cache.key([file.read_bytes() for file in sorted(folder.glob("*.py"))])
