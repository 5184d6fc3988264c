"""Undoes CF's packing on any device, to the same bits as xarray does on the host."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpulab.chunks.packing import FILLS

_SIGNS = {("i", "true"): "u", ("u", "false"): "i"}  # by the stored kind, and `_Unsigned`


class Unpacking:
    """`dtype` and `encoding` are those of xarray's decoded variable."""

    def __init__(self, stored: np.dtype, dtype: np.dtype, encoding: Mapping[str, Any]) -> None:
        stored, self.dtype = stored.newbyteorder("="), dtype.newbyteorder("=")
        sign = _SIGNS.get((stored.kind, str(encoding.get("_Unsigned"))))
        self.seen = np.dtype(f"{sign}{stored.itemsize}") if sign else stored
        fills = {key: np.ravel(encoding[key]) for key in FILLS if encoding.get(key) is not None}
        if sign and "_FillValue" in fills:
            fills["_FillValue"] = fills["_FillValue"].astype(stored).view(self.seen)
        every = [fill for some in fills.values() for fill in some] * (self.dtype.kind in "fc")
        with np.errstate(all="ignore"):  # one that the dtype can't hold matches no value
            self.fills = [held for fill in every if (held := fill.astype(self.dtype)) == fill]
        self.scale, self.offset = (
            self.dtype.type(np.ravel(encoding[key])[0]) if key in encoding else None
            for key in ("scale_factor", "add_offset")
        )

    def __call__(self, values: Any, xp: Any) -> Any:
        """It may change `values`."""
        values = values.view(self.seen).astype(self.dtype, copy=False)
        for fill in self.fills:
            xp.copyto(values, self.dtype.type("nan"), where=values == fill)
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values
