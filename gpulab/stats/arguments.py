"""Checks the values that change from call to call: a cost's parameters, and an integrand's `args`."""

from collections.abc import Mapping, Set
from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime import masks
from gpulab.runtime.describing import is_array
from gpulab.runtime.transfer import to_numpy
from gpulab.stats.objectives import MAX_DIMS


def parameters(p: Any) -> np.ndarray:
    """A new 1-D array of float64. A number alone is one parameter."""
    found = _on_host("`p`", p)
    if found.ndim > 1 or not 1 <= found.size <= MAX_DIMS:
        raise LaunchError(f"`p` has shape {found.shape}. Give (d,), with d from 1 to {MAX_DIMS}.")
    return found.astype(np.float64).reshape(-1)


def extra(args: Any) -> tuple:
    """Checks an integrand's `args`, and gives each in one of a few types, so that few compile.

    A number becomes a NumPy bool, int64 or float64. An array becomes a new 1-D array of int64 or
    float64.
    """
    values = _on_host("`args`", args).tolist() if is_array(args) else args
    if not np.iterable(values) or isinstance(values, str | bytes | Mapping | Set):
        raise LaunchError(
            f"`args` is a {type(values).__name__}. Give a tuple, as args=(mu, sigma) or args=(mu,)."
        )
    return tuple(_argument(f"`args[{i}]`", value) for i, value in enumerate(values))


def _argument(label: str, value: Any) -> Any:
    found = _on_host(label, value)
    if found.ndim > 1:
        raise LaunchError(f"{label} has shape {found.shape}. Give a number or a 1-D array.")
    if found.dtype.kind == "b":
        if found.ndim:
            raise LaunchError(f"{label} is an array of bools. Convert it to integers.")
        return found[()]
    if found.dtype.kind == "u" and (found.astype(np.int64) < 0).any():
        raise LaunchError(f"{label} holds {found.max()}, which int64 can't. Give it as a float.")
    found = found.astype(np.int64 if found.dtype.kind in "iu" else np.float64)
    return found if found.ndim else found[()]


def _on_host(label: str, value: Any) -> np.ndarray:
    masks.refuse_mask(label, value)
    try:
        found = to_numpy(value)
    except (TypeError, ValueError):
        found = None
    if found is None or not np.can_cast(found.dtype, np.float64, "same_kind"):
        raise LaunchError(f"{label} must hold real numbers of at most 64 bits, not {value!r:.60}.")
    return found
