"""The parts of the GPU's Zarr codecs that run on the host, and `gl.to_zarr` of chunks on a GPU."""

import itertools
import re
import subprocess
import sys

import numpy as np
import pytest
from support import assert_equal

import gpulab as gl
from gpulab.backends.cuda import nvcomp
from gpulab.runtime import devices

da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

import numcodecs  # noqa: E402
from zarr_stores import DTYPES, pick, seeded_store, smooth  # noqa: E402

from gpulab.chunks.codecs import files, frames, moves, on_cuda, shards  # noqa: E402
from gpulab.chunks.codecs.chains import chain_or_reason  # noqa: E402
from gpulab.chunks.codecs.fetching import fetched  # noqa: E402
from gpulab.chunks.packing import Packing  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*Numcodecs codecs")
VALUES = smooth(np.random.default_rng(0), (96, 200), "f4")


def all_pieces(array):
    chunks = shards.chunks_in([slice(0, n) for n in array.shape], array.chunks)
    return fetched(array, chain_or_reason(array), chunks, files.plain_bytes)


def decoded_by_frames(pieces, chain):
    found, shuffles = frames.frames_in(pieces, chain)
    out = np.zeros(len(shuffles) * chain.nbytes, "u1")
    for kind, start, size, target, room in zip(*found, strict=True):
        data = pieces.data[start : start + size].tobytes()
        if kind == frames.LZ4:
            data = numcodecs.LZ4().decode(int(room).to_bytes(4, "little") + data)
        out[target : target + room] = np.frombuffer(
            numcodecs.Zstd().decode(data) if kind == frames.ZSTD else data, "u1"
        )
    return out.reshape(-1, chain.nbytes), shuffles


def shuffled(data, kind, element, size):
    for start in range(0, len(data), size) if kind else ():
        block = data[start : start + size]
        whole = block[: len(block) // element * element].reshape(-1, element)
        if kind == frames.BYTE_SHUFFLE:
            whole.flat = whole.T.copy()
        elif len(whole) % 8 == 0:
            bits = np.unpackbits(whole, 1, bitorder="little")
            whole.flat = np.packbits(bits.T, 1, bitorder="little")
    return data


@pytest.mark.parametrize("seed", range(12))
def test_the_frames_of_seeded_chunks_hold_their_bytes(seed):
    for array in zarr.open_group(seeded_store(seed, zarr.storage.MemoryStore())).array_values():
        chain = chain_or_reason(array)
        if (
            isinstance(chain, str)
            or chain.options.get("checksum")
            or "blosclz" in str(chain.options)
        ):
            continue
        pieces = all_pieces(array)
        stored = np.flatnonzero(pieces.sizes >= 0)
        for number, got, shuffle in zip(stored, *decoded_by_frames(pieces, chain), strict=True):
            data = pieces.piece(number)
            if chain.compressor:
                data = numcodecs.get_codec({"id": chain.compressor}).decode(data)
            assert_equal(got, shuffled(np.frombuffer(data, "u1").copy(), *shuffle))


@pytest.mark.parametrize(
    "codec",
    [numcodecs.Zstd(), numcodecs.LZ4(), numcodecs.Blosc("zstd"), numcodecs.Blosc()],
    ids=str,
)
def test_no_damage_sends_the_gpu_outside_its_buffers(codec):
    array = zarr.create_array(
        {}, data=VALUES, chunks=VALUES.shape, zarr_format=2, compressors=codec
    )
    chain, sound, rng, refused = (
        chain_or_reason(array),
        all_pieces(array),
        np.random.default_rng(0),
        0,
    )
    for _ in range(150):
        pieces = sound._replace(data=sound.data.copy())
        pieces.data[rng.integers(40, size=2)] = rng.integers(256, size=2)
        try:
            found, _ = frames.frames_in(pieces, chain)
        except frames.Irregular:
            refused += 1
            continue
        assert (found.start + found.size <= len(pieces.data)).all()
        assert found.room.sum() == (found.target + found.room).max() == chain.nbytes
    assert refused > 10


def test_two_zstd_frames_in_one_chunk_are_left_to_the_host(xp):
    array = zarr.create_array(files := {}, data=VALUES, chunks=VALUES.shape)
    halves = b"".join(numcodecs.Zstd().encode(half) for half in np.split(VALUES, 2))
    files["c/0/0"] = type(files["c/0/0"]).from_bytes(halves)
    with pytest.raises(frames.Irregular):
        frames.frames_in(all_pieces(array), chain_or_reason(array))
    assert_equal(gl.from_zarr(array), VALUES)


@pytest.mark.parametrize("checksum", [False, True])
@pytest.mark.parametrize("location", [None, "start", "end"])
def test_zarr_reads_the_files_that_are_laid_out(location, checksum):
    codecs = [zarr.codecs.ZstdCodec(), *[zarr.codecs.Crc32cCodec()] * checksum]
    sharding = location and {"shape": (6, 4), "index_location": location}
    array = zarr.create_array(
        {}, shape=(9, 6), chunks=(3, 2), dtype="i4", shards=sharding, compressors=codecs
    )
    values = np.arange(54, dtype="i4").reshape(9, 6)
    values[:3, :2] = values[6:, 4:] = 0
    chunks = shards.chunks_in(np.s_[0:9, 0:6], (3, 2))
    parts = [values[3 * i :, 2 * j :][:3, :2].copy() for i, j in chunks]
    encoded = [np.frombuffer(numcodecs.Zstd().encode(part), "u1") for part in parts]
    sizes = np.array(
        [len(data) if part.any() else -1 for data, part in zip(encoded, parts, strict=True)]
    )
    layout = shards.FileLayout(chunks, sizes, chain_or_reason(array))
    data = np.zeros(layout.total, "u1")
    for start, size, each in zip(layout.starts, sizes, encoded, strict=True):
        data[start:][: max(size, 0)] = each[: max(size, 0)]
    made = layout.finished(data)
    files.write(array.store_path, {shards.key_of(array, file): x for file, x in made.items()})
    assert_equal(array[:], values)
    assert [file for file, x in made.items() if x is None] == (
        [(1, 1)] if location else [(0, 0), (2, 2)]
    )


@pytest.mark.parametrize("itemsize", [1, 16])
def test_the_kernels_compile(itemsize):
    assert moves.image(itemsize, "sm_90").cubin.startswith(b"\x7fELF")
    assert b"vet_lz4" in nvcomp.guards("sm_90").cubin


@pytest.mark.parametrize("target", ["i1", "u2", "i2", "i4", "i8", "f2", "f4", "f8"])
def test_a_device_packs_as_the_host_does_or_leaves_it_to_the_host(xp, target):
    rng, packed = np.random.default_rng(0), 0
    scalings = {}, {"scale_factor": 0.7}, {"scale_factor": 0.3, "add_offset": 31.7}
    fills = {}, {"_FillValue": 127}, {"missing_value": 40}, {"missing_value": 1e20}
    for source, scaling, fill in itertools.product(["i2", "i8", "f4", "f8"], scalings, fills):
        array = zarr.create_array({}, shape=(1,), dtype=target, attributes=scaling | fill)
        packing, values = Packing(array, "x", {}), smooth(rng, 20, "f8").clip(33, 60)
        values[3] = pick(rng, 50, 50, 50, -3e4, 127, *[np.nan, np.inf, 1e30] * (source[0] == "f"))
        values = values.astype(source)
        if (got := packing.packed_on_device(xp.asarray(values), xp)) is not None:
            packed += 1
            assert got.dtype == target
            assert_equal(got, packing(values).astype(target))
    assert packed > 10


@pytest.mark.filterwarnings("ignore:.*multiple fill values")
@pytest.mark.parametrize("target", ["i2", "f4", "f8"])
@pytest.mark.parametrize("fill", [{"_FillValue": -9999}, {"missing_value": [-1, -9999]}], ids=str)
def test_neither_packs_a_value_to_a_fill_value(xp, target, fill):
    array = zarr.create_array({}, shape=(1,), dtype=target, attributes={"scale_factor": 2} | fill)
    packing, sound, lost = Packing(array, "x", {}), np.array([np.nan, 4]), np.array([-19998.0, 4])
    assert_equal(packing.packed_on_device(xp.asarray(sound), xp), packing(sound))
    assert packing.packed_on_device(xp.asarray(lost), xp) is None
    with pytest.raises(gl.LaunchError, match="would read back as nan"):
        packing(lost)


@pytest.fixture
def encodings(monkeypatch):
    """The shapes that the GPU has encoded."""
    shapes, encode = [], on_cuda.encoded
    monkeypatch.setattr(
        on_cuda, "encoded", lambda x, *rest: shapes.append(x.shape) or encode(x, *rest)
    )
    return shapes


def on_gpu(values, chunks):
    return da.from_array(gl.asarray(values), chunks, asarray=False, name=False)


def read_by_tensorstore(path, zarr_format=3):
    spec = {"driver": "zarr3" if zarr_format == 3 else "zarr", "kvstore": f"file://{path}"}
    return pytest.importorskip("tensorstore").open(spec).result().read().result()


def chunk_files(folder):
    return {path.relative_to(folder) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(len(DTYPES) * 2))
def test_zarr_and_tensorstore_read_what_the_gpu_encodes(seed, tmp_path, encodings):
    rng = np.random.default_rng(seed)
    shape = (5, 70, 301)[-rng.integers(1, 4) :]
    values, chunks = (
        smooth(rng, shape, DTYPES[seed // 2]),
        tuple(int(rng.integers(n // 4 + 1, n)) for n in shape),
    )
    values[: chunks[0]] = 0
    options = {"chunks": chunks, "zarr_format": pick(rng, 2, 3, 3)}
    if options["zarr_format"] == 3 and rng.random() < 0.7:
        options["shards"] = {
            "shape": tuple(2 * n for n in chunks),
            "index_location": pick(rng, "start", "end"),
        }
        options["compressors"] = [
            zarr.codecs.ZstdCodec(),
            *[zarr.codecs.Crc32cCodec()] * (seed % 2),
        ]
    made = gl.to_zarr(on_gpu(values.T.copy(), 64).T, tmp_path / "gpu", **options)
    assert sum(map(np.prod, encodings)) == values.size
    gl.to_zarr(da.from_array(values), tmp_path / "host", **options)
    assert chunk_files(tmp_path / "gpu") == chunk_files(tmp_path / "host")
    for got in (
        made[:],
        read_by_tensorstore(tmp_path / "gpu", options["zarr_format"]),
        gl.from_zarr(made),
    ):
        assert_equal(got, values)


@pytest.mark.gpu
def test_the_gpu_fills_an_array_of_any_layout_and_removes_what_is_now_empty(encodings):
    layout = {
        "filters": [zarr.codecs.TransposeCodec(order=(1, 0))],
        "serializer": zarr.codecs.BytesCodec(endian="big"),
        "fill_value": 7,
    }
    target = zarr.create_array(
        stored := {}, data=VALUES.astype("f8") + 1, chunks=(32, 64), **layout
    )
    values = VALUES.copy()
    values[:32, :64] = 7
    gl.to_zarr(on_gpu(values[::-1].copy(), 50)[::-1], target)
    assert encodings
    assert "c/0/0" not in stored
    assert_equal(target[:], values)


@pytest.mark.gpu
def test_the_gpu_packs_and_what_does_not_fit_is_refused_as_ever(tmp_path, encodings):
    values = np.where(VALUES > 70, np.nan, VALUES)
    packed = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 40.0, "_FillValue": -32768}
    arrays = {}
    for name, data in {"gpu": on_gpu(values, 48), "host": da.from_array(values, 48)}.items():
        arrays[name] = xr.DataArray(data, dims=("y", "x"), name="t")
        arrays[name].encoding = dict(packed)
    assert_equal(*(gl.to_zarr(array, tmp_path / name)["t"][:] for name, array in arrays.items()))
    assert sum(map(np.prod, encodings)) == values.size
    with pytest.raises(gl.LaunchError, match="doesn't fit int16"):
        gl.to_zarr(arrays["gpu"].copy(data=arrays["gpu"].data * 100), tmp_path / "large")
    assert not (tmp_path / "large").exists()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "codec",
    [
        zarr.codecs.ZstdCodec(level=9),
        zarr.codecs.ZstdCodec(checksum=True),
        zarr.codecs.GzipCodec(),
        None,
    ],
    ids=str,
)
def test_the_host_encodes_what_nvcomp_has_not(codec, encodings):
    assert_equal(gl.to_zarr(on_gpu(VALUES, 48), {}, compressors=codec)[:], VALUES)
    assert not encodings


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [4096, 4097])
def test_the_gpu_encodes_chunks_up_to_16_mib(rows, tmp_path, encodings):
    values = smooth(np.random.default_rng(0), (rows, 1024), "f4").round(1)
    assert_equal(gl.to_zarr(on_gpu(values, -1), tmp_path)[:], values)
    assert encodings == [values.shape] * (rows == 4096)
    assert_equal(read_by_tensorstore(tmp_path), values)


@pytest.mark.gpu
def test_damage_inside_an_lz4_block_stays_inside_its_target():
    gpu, guard, rng = devices.default_device(), 2**16, np.random.default_rng(0)
    plain = VALUES.round(1).view("u1").ravel()
    sound, verdicts = np.frombuffer(numcodecs.LZ4().encode(plain), "u1")[4:], []
    for turn in range(60):
        data, start = sound.copy(), rng.integers(len(sound) - 200)
        data[start : start + 200 * bool(turn)] = pick(rng, 0, 255, rng.integers(256))
        source, out = gl.asarray(data), gl.xp.zeros(len(plain) + 2 * guard, "u1")
        rows = [[source.data.ptr], [len(data)], [out.data.ptr + guard], [len(plain)]]
        verdict = nvcomp.decompress("LZ4", np.array(rows), gpu)
        assert not out.get()[np.r_[:guard, -guard:0]].any()
        verdicts.append(verdict())
    assert verdicts[0]
    assert sum(verdicts) < 10


HUNG = """
import signal, numcodecs, numpy as np, zarr, gpulab as gl
from gpulab.chunks.codecs import on_cuda

steps = np.random.default_rng(0).standard_normal((256, 256))
values = (288 + 0.2 * steps.cumsum(-1)).round(1).astype("f4")
array = zarr.create_array(files := {}, data=values, chunks=values.shape)
gl.from_zarr(array).compute()
data = files["c/0/0"].as_numpy_array().copy()
data[np.random.default_rng(0).integers(len(data) - 512) :][:512] = 0
files["c/0/0"] = type(files["c/0/0"]).from_bytes(data.tobytes())
on_cuda.PATIENCE_S = 0.5
signal.alarm(10)  # whatever happens, the card is freed
gl.from_zarr(array).compute()
"""


@pytest.mark.gpu
def test_a_zstd_stream_that_hangs_nvcomp_is_stopped_and_named():
    done = subprocess.run([sys.executable, "-c", HUNG], capture_output=True, text=True)
    assert done.returncode == 1, done.stderr
    assert re.search(r"Error: Chunk \(0, 0\) .* is damaged: .* Restart Python", done.stderr), (
        done.stderr
    )
