"""Every use of xarray's internals. tests/test_store_internals.py holds each to its meaning."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr
from xarray.backends.zarr import FillValueCoder
from xarray.conventions import encode_cf_variable


def packed(values: np.ndarray, encoding: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """The numbers and the attributes that xarray would store for a row of values."""
    # As a coordinate, it draws no warning that NaN may be lost.
    stored = encode_cf_variable(xr.Variable("x", values, encoding=encoding), name="x")
    return stored.values, stored.attrs


def fill_value(text: str, dtype: np.dtype) -> Any:
    """The number that xarray has written as this `_FillValue`, in Zarr's format 3."""
    return FillValueCoder.decode(text, dtype)
