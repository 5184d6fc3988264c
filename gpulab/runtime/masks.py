"""Masks and PyTorch's lazy flags, which change an array's values without being in its memory."""

from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime.tensors import is_tensor

_NUMBERS = {bool, int, float}


def refuse_mask(label: str, value: Any) -> None:
    """Raises for masked values, also in lists and tuples. netCDF4's all-False masks pass."""
    if isinstance(value, list | tuple):
        if not _NUMBERS.issuperset(map(type, value)):
            for item in value:
                refuse_mask(label, item)
    elif isinstance(value, np.ndarray) and hasattr(type(value), "mask"):
        if np.ascontiguousarray(value.mask).view(bool).any():  # type: ignore[attr-defined]
            raise LaunchError(
                f"{label} has masked values, and the mask would be lost. Fill them first, as in "
                "np.ma.filled(x, np.nan) or dask.array.ma.filled(x, np.nan)."
            )
    elif is_tensor(value) and hasattr(value, "get_mask"):
        raise LaunchError(f"{label} is a masked tensor. Fill it first, with .to_tensor(value).")


def unmasked(array: Any, label: str) -> Any:
    """The same values with no mask."""
    refuse_mask(label, array)
    return array.data if isinstance(array, np.ma.MaskedArray) else array


def refuse_lazy_flags(label: str, value: Any) -> None:
    """Raises for a lazily negated or conjugated tensor, before work on its own memory."""
    if is_tensor(value) and (value.is_neg() or value.is_conj()):
        kind, cure = ("negated", "neg") if value.is_neg() else ("conjugated", "conj")
        raise LaunchError(
            f"{label} is a lazily {kind} view, so its memory doesn't hold its values. "
            f"Call .resolve_{cure}() on it."
        )


def resolved(value: Any) -> Any:
    """For work that only reads: a tensor whose memory holds its values. Others pass as they are."""
    if is_tensor(value) and (value.is_neg() or value.is_conj()):
        return value.resolve_neg().resolve_conj()
    return value
