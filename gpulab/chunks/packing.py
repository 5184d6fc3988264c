"""Turns values into what a Zarr array stores. xarray encodes them, and decodes them as a check."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpulab.errors import LaunchError

_SCALING = ("scale_factor", "add_offset")
FILLS = ("_FillValue", "missing_value")


class Packing:
    """Call it on values to get what the Zarr array `target` stores for them.

    `attrs` are the source's. If it was opened without decoding, they name a packing that its values
    have already, which must be the target's and isn't applied again.
    """

    def __init__(self, target: Any, label: str, attrs: Mapping[str, Any]) -> None:
        self.label, self.dtype, self.cf = label, np.dtype(target.dtype), cf_attributes(target)
        self.time = {key: target.attrs[key] for key in ("units", "calendar") if key in target.attrs}
        for key in (key for key in (*_SCALING, "_Unsigned", *FILLS) if key in attrs):
            own, stored = np.ravel(attrs[key])[0], self.cf.get(key)
            if key in FILLS and (stored is None or own != own):
                continue
            if stored is None or not (own == stored or np.isclose(own, stored, 1e-7, 0)):
                raise LaunchError(
                    f"{label} is still encoded, with {key}={own}, but the target has {stored}. "
                    "Decode it with xarray.decode_cf."
                )
            if key not in FILLS:
                del self.cf[key]
        for key, stored in self.time.items() if " since " in str(attrs.get("units")) else ():
            if attrs.get(key, stored) != stored:
                raise LaunchError(
                    f"{label} is still encoded, with {key}={attrs[key]!r}, but the target has "
                    f"{stored!r}. Decode it with xarray.decode_cf."
                )
        self.undecoded = any(key in attrs for key in FILLS)
        self.fills = {key: self.cf[key] for key in FILLS if key in self.cf}
        self.scaled = any(key in self.cf for key in _SCALING)
        # `missing_value` may list several. Only the first is written, but a reader masks them all.
        listed = np.ravel(target.attrs["missing_value"]) if "missing_value" in self.cf else ()
        self.masked = [*self.fills.values(), *(number.item() for number in listed[1:])]

    def __call__(self, values: np.ndarray) -> np.ndarray:
        """Rounds, but refuses a value that would read back as another."""
        if self._only_widens(values.dtype):
            return values
        try:
            with np.errstate(all="ignore"):
                stored, back, kept = self._round_trip(values.ravel())
        except (TypeError, ValueError, OverflowError) as error:
            raise LaunchError(
                f"{self.label} is {values.dtype}, which can't be stored as {self}: {error}"
            ) from None
        if kept.all():
            return stored.reshape(values.shape)
        value, wrong = values.flat[first := kept.argmin()], back[first]
        cause = (
            "there is no _FillValue"
            if value != value and not self.fills
            else f"it would read back as {wrong}"
        )
        raise LaunchError(
            f"{self.label} has {'NaN' if value != value else value}, which doesn't fit {self}: "
            f"{cause}. Change the values or the target; for a new store, call .drop_encoding()."
        )

    def __str__(self) -> str:
        return ", ".join([str(self.dtype), *(f"{key}={value}" for key, value in self.cf.items())])

    @np.errstate(all="ignore")
    def packed_on_device(self, values: Any, xp: Any) -> Any:
        """Packs the values on their own device, with `xp`, to the same numbers as a call gives.

        None means that the host must pack them, and refuse any that don't fit.
        """
        dtype = self.dtype.newbyteorder("=")
        if self._only_widens(values.dtype):
            return values.astype(dtype, copy=False)
        if values.dtype.kind not in "iuf" or dtype.kind not in "iuf" or "_Unsigned" in self.cf:
            return None
        wide = self._needs_float64(values.dtype) or (self.scaled and not self.fills)
        stored = values.astype(np.float64 if wide else values.dtype)
        if "add_offset" in self.cf:
            stored -= stored.dtype.type(self.cf["add_offset"])
        if "scale_factor" in self.cf:
            stored /= stored.dtype.type(self.cf["scale_factor"])
        missing, fills = xp.isnan(values), list(self.fills.values())
        if dtype.kind == "f":
            fits = xp.isfinite(stored := stored.astype(dtype)) | ~xp.isfinite(values)
            for fill in self.masked if self.scaled else ():
                fits &= stored != dtype.type(fill)
        else:
            stored = xp.rint(stored) if stored.dtype.kind == "f" else stored
            number, limits = stored.astype(np.float64), np.iinfo(dtype)
            fits = (number >= max(limits.min, -(2**52))) & (number <= min(limits.max, 2**52))
            for fill in self.masked:
                fits = (fits & (number != float(fill))) | missing
        # CuPy has this reduction compiled already, whereas `all` takes it many seconds.
        if not fits.view("u1").min() or not all(_holds(dtype, fill) for fill in fills):
            return None
        stored = stored.astype(dtype, copy=False)
        return xp.where(missing, dtype.type(fills[0]), stored) if fills else stored

    def _only_widens(self, dtype: np.dtype) -> bool:
        plain = self.cf.keys() == self.fills.keys() and (not self.fills or dtype.kind in "biu")
        return plain and np.can_cast(dtype, self.dtype) and dtype.kind not in "mM"

    def _round_trip(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What to store, what a reader would get, and where that is right."""
        kind = values.dtype.kind
        timed = kind in "mM" and "units" in self.time and self.dtype.kind in "iuf"
        if kind == "c" and self.dtype.kind != "c":
            raise TypeError("the imaginary part would be lost.")
        if not timed and (self.dtype.kind not in "biufc" or kind not in "biufcV"):
            stored = values.astype(self.dtype)
            back = stored.astype(values.dtype)
            return stored, stored, (back == values) | (values != values) & (back != back)
        if not timed and self._needs_float64(values.dtype):
            values = values.astype(np.float64)
        stored = self._encoded(values, self.time if timed else {})
        if self.dtype.kind in "fc":
            back, kept = stored, np.isfinite(stored) | ~np.isfinite(values)
            if self.masked and (self.scaled or timed):
                lost = np.isin(stored, self.masked) & ~np.isnan(values)
                back, kept = np.where(lost, np.nan, stored), kept & ~lost
            return stored, back, kept
        back = self._decoded(stored, self.time if timed else {})
        kept = (back == values) | np.isnan(back) & np.isnan(values)
        if not timed:
            noise = 4 * np.finfo(values.dtype if values.dtype.kind == "f" else np.float64).eps
            size = abs(back.astype(np.float64)) + abs(self.cf.get("add_offset", 0))
            room = abs(self.cf.get("scale_factor", 1)) / 2 + noise * size
            kept |= abs(np.subtract(back, values, dtype=np.float64)) <= room
            if not self.scaled:
                # The fill value itself means "missing". But 0 is Zarr's default, and a likely value.
                marks = [x for x in self.masked if x or self.undecoded or kind in "biu"]
                kept |= np.isin(values, marks)
        return stored, back, kept

    def _needs_float64(self, dtype: np.dtype) -> bool:
        """xarray packs in the values' own dtype, which may not hold the result or the fill value."""
        if dtype.kind in "biu":
            return self.scaled or "_Unsigned" in self.cf
        wide_integer = self.dtype.kind in "iu" and self.dtype.itemsize >= 4
        return dtype.kind != "c" and (dtype.itemsize < max(4, self.dtype.itemsize) or wide_integer)

    def _encoded(self, values: np.ndarray, time: Mapping[str, Any]) -> np.ndarray:
        from gpulab.chunks import xarray_internals

        encoding = {**self.cf, **time, "dtype": self.dtype}
        for key, fill in self.fills.items():
            if self.dtype.kind == "f" and not _holds(self.dtype, fill):
                del encoding[key]  # rounded, it would read back as a number, so NaN stays NaN
        if "_FillValue" in encoding:  # xarray refuses two that differ
            encoding.pop("missing_value", None)
        stored, attrs = xarray_internals.packed(values, encoding)
        if time and len({a["units"].lower().split()[0].rstrip("s") for a in (attrs, time)}) > 1:
            raise ValueError(f"the times aren't whole {time['units']}.")
        return stored

    def _decoded(self, stored: np.ndarray, time: Mapping[str, Any]) -> np.ndarray:
        import xarray as xr

        attrs = {**self.cf, **time}
        if len(self.masked) > len(self.fills):
            attrs["missing_value"] = self.masked
        dataset = xr.Dataset({"values": ("x", stored, attrs)})
        return xr.decode_cf(dataset, decode_timedelta=bool(time))["values"].values


def _holds(dtype: np.dtype, number: float) -> bool:
    return np.array(number).astype(dtype).item() == number


def cf_attributes(array: Any) -> dict[str, Any]:
    """As xarray reads them. Zarr's own fill value marks what is missing only in format 2."""
    if np.dtype(array.dtype).kind not in "iuf":
        return {}
    found = {key: array.attrs.get(key) for key in (*_SCALING, "_Unsigned", *FILLS)}
    named = "_ARRAY_DIMENSIONS" in array.attrs
    if array.metadata.zarr_format == 2 and named and array.fill_value is not None:
        found["_FillValue"] = array.fill_value
    elif isinstance(found["_FillValue"], str):
        from gpulab.chunks import xarray_internals

        found["_FillValue"] = xarray_internals.fill_value(found["_FillValue"], array.dtype)
    found = {key: np.ravel(value)[0].item() for key, value in found.items() if value is not None}
    # A fill value of NaN changes nothing.
    return {key: float(x) if key in _SCALING else x for key, x in found.items() if x == x}
