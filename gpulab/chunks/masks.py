"""Refuses masked values: neither a kernel nor Zarr has a place for a mask."""

from typing import Any

import numpy as np

from gpulab.errors import LaunchError


def unmasked(array: Any, label: str) -> Any:
    """The same values with no mask. A mask that hides nothing, as netCDF4 gives, is no loss."""
    if not isinstance(array, np.ma.MaskedArray):
        return array
    if np.ma.is_masked(array):
        raise LaunchError(
            f"{label} has masked values, and the mask would be lost. Fill them first, as in "
            "np.ma.filled(x, np.nan) or dask.array.ma.filled(x, np.nan)."
        )
    return array.data
