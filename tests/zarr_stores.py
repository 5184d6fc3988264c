"""Seeded Zarr stores of many dtypes, codecs, shardings and encodings."""

import warnings

import numcodecs
import numpy as np
import zarr
from zarr import codecs

DTYPES = "?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"
SHUFFLES = "noshuffle", "shuffle", "bitshuffle"


def smooth(rng, shape, dtype):
    """Its high bytes compress, and its low ones don't."""
    walk = rng.normal(size=shape).cumsum(-1) * 3 + 40
    dtype = np.dtype(dtype)
    if dtype.kind == "c":
        walk = walk + 1j * walk[..., ::-1]
    return (
        walk > 40
        if dtype.kind == "b"
        else np.abs(walk).astype(dtype)
        if dtype.kind in "iu"
        else walk.astype(dtype)
    )


def pick(rng, *options):
    return options[rng.integers(len(options))]


def compressor(rng, zarr_format):
    name = pick(rng, "zstd", "zstd", "lz4", "blosc", "blosc", "blosc", "gzip", None)
    cname, shuffle = (
        pick(rng, "lz4", "lz4", "lz4hc", "zstd", "zstd", "blosclz"),
        int(rng.integers(3)),
    )
    blosc = {
        "cname": cname,
        "clevel": pick(rng, 0, 1, 5, 9),
        "blocksize": pick(rng, 0, 0, 512, 3000),
    }
    zstd = {"level": pick(rng, -3, 0, 9), "checksum": bool(rng.random() < 0.15)}
    if zarr_format == 2:
        options = {"zstd": zstd, "blosc": blosc | {"shuffle": shuffle}}.get(name, {})
        return name and numcodecs.get_codec({"id": name, **options})
    options = {
        "zstd": zstd,
        "blosc": blosc | {"shuffle": SHUFFLES[shuffle], "typesize": pick(rng, 1, 3, 4, 8)},
        "gzip": {"level": 1},
    }
    full = "numcodecs.lz4" if name == "lz4" else name
    return name and {"name": full, "configuration": options.get(name, {})}


def packing(rng, dtype):
    """CF's attributes, and the fill value among them."""
    dtype, attrs = np.dtype(dtype), {}
    if dtype.kind not in "iuf" or rng.random() < 0.4:
        return attrs, None
    if rng.random() < 0.6:
        attrs["scale_factor"] = pick(rng, 0.01, 2.5)
    if rng.random() < 0.4:
        attrs["add_offset"] = 273.15
    if rng.random() < 0.3:
        attrs["missing_value"] = pick(rng, 41, [39, 42])
    if dtype.kind == "i" and rng.random() < 0.3:
        attrs["_Unsigned"] = "true"
    return attrs, pick(rng, None, 40, 40 if dtype.kind == "u" else -1)


def add_array(group, name, rng, sizes):
    """Some of its chunks are missing."""
    zarr_format, dtype = group.metadata.zarr_format, np.dtype(pick(rng, *DTYPES))
    dims = list(sizes)[-rng.integers(1, len(sizes) + 1) :]
    shape = tuple(sizes[dim] for dim in dims)
    chunks = tuple(int(rng.integers(n // 3 + 1, n + 3)) for n in shape)
    attrs, marker = packing(rng, dtype)
    options = {"compressors": tuple(filter(None, [compressor(rng, zarr_format)]))}
    big = rng.random() < 0.25
    if zarr_format == 2:
        attrs["_ARRAY_DIMENSIONS"] = dims
        options |= {"order": pick(rng, "C", "C", "F"), "fill_value": marker}
        options["chunk_key_encoding"] = {"name": "v2", "separator": pick(rng, ".", "/")}
        dtype = dtype.newbyteorder(">" if big else "<")
    else:
        if marker is not None and dtype.kind != "f":
            attrs["_FillValue"] = marker
        options |= {"dimension_names": dims, "fill_value": pick(rng, 0, 1)}
        options["serializer"] = codecs.BytesCodec(endian="big" if big else "little")
        options["compressors"] += (codecs.Crc32cCodec(),) * int(rng.random() < 0.25)
        if rng.random() < 0.25:
            options["filters"] = [codecs.TransposeCodec(order=rng.permutation(len(dims)).tolist())]
        if rng.random() < 0.5:
            shard = tuple(n * int(rng.integers(1, 4)) for n in chunks)
            options["shards"] = {"shape": shard, "index_location": pick(rng, "start", "end")}
    array = group.create_array(
        name, shape=shape, chunks=chunks, dtype=dtype, attributes=attrs, **options
    )
    values = smooth(rng, shape, dtype)
    if marker == -1:
        values[values == values.flat[-1]] = marker
    start = pick(rng, 0, chunks[0])
    if start < shape[0]:
        array[start:] = values[start:]


def seeded_store(seed, store):
    rng = np.random.default_rng(seed)
    sizes = {
        "time": int(rng.integers(1, 6)),
        "y": int(rng.integers(1, 50)),
        "x": int(rng.integers(1, 400)),
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # numcodecs' LZ4 is in no specification
        group = zarr.open_group(store, mode="w", zarr_format=pick(rng, 2, 3, 3))
        for name in "abc":
            add_array(group, name, rng, sizes)
    return store
