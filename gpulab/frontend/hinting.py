"""A kernel's hints to the compiler."""

from numbers import Integral
from typing import Any

import cuda.tile as ct

from gpulab.errors import CompileError
from gpulab.frontend import cutile

HINTS = ("num_ctas", "occupancy", "opt_level", "num_worker_warps")


def checked(hints: dict[str, Any]) -> dict[str, Any]:
    """With Python's integers in place of NumPy's."""
    hints = {name: int(x) if isinstance(x, Integral) else x for name, x in hints.items()}
    for name, value in hints.items():
        if name not in HINTS:
            raise CompileError(f"Unknown hint `{name}`. The hints are {', '.join(HINTS)}.")
        if not isinstance(value, int | ct.ByTarget | None):
            raise CompileError(f"The hint `{name}` must be an int, not {value!r}.")
    return hints


def plain(hints: dict[str, Any]) -> dict[str, Any]:
    """The hints with a dict in place of each `ct.ByTarget`, which can't be pickled."""
    return {
        name: cutile.by_target_keywords(hint) if isinstance(hint, ct.ByTarget) else hint
        for name, hint in hints.items()
    }


def from_plain(hints: dict[str, Any]) -> dict[str, Any]:
    return {name: ct.ByTarget(**x) if isinstance(x, dict) else x for name, x in hints.items()}
