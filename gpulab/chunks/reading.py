"""`gl.from_zarr` and `gl.explain_zarr`."""

from dataclasses import dataclass
from importlib import import_module
from typing import Any

from gpulab.chunks.writing import require_zarr
from gpulab.errors import LaunchError
from gpulab.results import table
from gpulab.runtime.describing import is_array

_TO_HOST = {None: False, "cpu": True}  # by the option `device`


def from_zarr(
    source: Any,
    *,
    chunks: Any = None,
    device: str | None = None,
    decoder: str = "auto",
    decode_times: bool = True,
) -> Any:
    """Opens a Zarr store lazily: a group as an xarray Dataset, and an array as a Dask array.

    Args:
        source: A path, a URL, a Zarr store, or an open Zarr group or array.
        chunks: What one task reads: a number, a tuple, or a dict by dimension; -1 is a whole axis.
            Along the other axes it takes whole shards or chunks, up to Dask's `array.chunk-size`.
        device: "cpu" gives NumPy's chunks, which a GPU may still decode. All of xarray works on those.
        decoder: "auto", or "host" to keep the encoded bytes from the GPU, as for a store that you
            don't trust.
        decode_times: False leaves a Dataset's times as numbers, as it does in xarray.

    Returns:
        The Dataset or the Dask array. Its values are those that `xarray.open_zarr` gives, unpacked
        and with NaN for fill values. Their chunks are arrays of `gl.xp`, and a GPU decodes them if it
        can: `gl.explain_zarr` tells.

    Example:
        >>> import tempfile
        >>> import xarray as xr
        >>> path = f"{tempfile.mkdtemp()}/t.zarr"
        >>> _ = xr.Dataset({"t": ("time", np.arange(6.0))}).to_zarr(path, consolidated=False)
        >>> ds = gl.from_zarr(path, chunks={"time": -1})
        >>> float(gl.to_numpy(ds["t"].mean("time")))
        2.5
    """
    if not isinstance(decoder, str) or decoder not in ("auto", "host"):
        raise LaunchError(f'`decoder` is {decoder!r}. Give "auto" or "host".')
    if not isinstance(device, str | None) or device not in _TO_HOST:
        raise LaunchError(f'`device` is {device!r}. Give "cpu", or None for that of gl.xp.')
    if is_array(decode_times):
        raise LaunchError("`decode_times` is an array. Give True or False.")
    return _sources().lazy(source, chunks, decoder == "host", _TO_HOST[device], decode_times)


@dataclass(frozen=True)
class Coding:
    """How one array is stored, and who would decode and encode it. `gl.explain_zarr` gives these.

    Attributes:
        codecs: The names of its codecs.
        decoder, encoder: Each is "gpu" or "host".
        why: The reason that the host decodes it, or None.
        why_encoder: The reason that the host encodes it, or None.

    Example:
        >>> import zarr
        >>> coding = gl.explain_zarr(zarr.create_array({}, shape=1000, dtype="float32"))[""]
        >>> (coding.decoder == "gpu") == (coding.why is None)
        True
    """

    codecs: tuple[str, ...]
    decoder: str
    why: str | None
    encoder: str
    why_encoder: str | None


class Codings(dict[str, Coding]):
    """By the arrays' names. It prints as a table."""

    def __repr__(self) -> str:
        def cell(who: str, why: str | None) -> str:
            return f"{who}: {why}" if why else who

        rows = [
            [
                name or "(the array)",
                ", ".join(each.codecs) or "none",
                cell(each.decoder, each.why),
                cell(each.encoder, each.why_encoder if each.why_encoder != each.why else None),
            ]
            for name, each in self.items()
        ]
        return table([["Array", "Codecs", "Decoded by", "Encoded by"], *rows])


def explain_zarr(source: Any) -> Codings:
    """Says whether this machine's GPU or its host decodes and encodes each array of a store, and why.

    Args:
        source: As for `gl.from_zarr`.

    Returns:
        A dict of `Coding` by name, which prints as a table. A single array has the name "".

    Example:
        >>> import zarr
        >>> group = zarr.create_group({})
        >>> _ = group.create_array("t", shape=1000, dtype="float32", dimension_names=["time"])
        >>> gl.explain_zarr(group)["t"].decoder in ("gpu", "host")
        True
    """
    found = Codings()
    for name, (codecs, reading, writing) in _sources().reasons(source).items():
        decoder, encoder = ("host" if why else "gpu" for why in (reading, writing))
        found[name] = Coding(tuple(codecs), decoder, reading, encoder, writing)
    return found


def _sources() -> Any:
    require_zarr()
    return import_module("gpulab.chunks.sources")
