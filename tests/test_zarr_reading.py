"""`gl.from_zarr` and `gl.explain_zarr`."""

import os
import pickle
import shutil

import numpy as np
import pytest

import gpulab as gl

dask = pytest.importorskip("dask")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

from zarr_stores import seeded_store, smooth  # noqa: E402

from gpulab.chunks.codecs import on_cpu  # noqa: E402

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(Numcodecs codecs|multiple fill values|Consolidated)"
)
VALUES = smooth(np.random.default_rng(0), (96, 200), "f4")
ZSTD, CRC = zarr.codecs.ZstdCodec(), zarr.codecs.Crc32cCodec()
BLOSC = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
LZ4 = {"name": "numcodecs.lz4", "configuration": {}}


def stored(store, values=VALUES, chunks=(32, 100), **options):
    return zarr.create_array(store, data=values, chunks=chunks, **options)


def assert_same_bits(got, expected):
    got = gl.to_numpy(got)
    assert (got.dtype, got.shape) == (expected.dtype.newbyteorder("="), expected.shape)
    np.testing.assert_array_equal(got, expected)


@pytest.fixture
def host_reads(monkeypatch):
    """The arrays that the host has decoded."""
    names, read = [], on_cpu.read
    monkeypatch.setattr(
        on_cpu, "read", lambda array, *rest: names.append(array.path) or read(array, *rest)
    )
    return names


@pytest.mark.parametrize("seed", range(int(os.environ.get("GPULAB_SEEDS", 24))))
def test_seeded_stores_read_as_xarray_reads_them(xp, seed, tmp_path, host_reads):
    store = seeded_store(seed, tmp_path if seed % 2 else zarr.storage.MemoryStore())
    expected = xr.open_zarr(store, consolidated=False, chunks=None).load()
    got = gl.from_zarr(store, chunks=(None, 77)[seed % 3 == 0]).compute()
    for name, coding in gl.explain_zarr(store).items():
        assert type(got[name].data) is xp.ndarray
        assert_same_bits(got[name].data, expected[name].values)
        assert (coding.decoder == "host") == (name in host_reads), coding
        assert (got[name].dims, got[name].attrs) == (expected[name].dims, expected[name].attrs)
    alone = gl.from_zarr(zarr.open_group(store, mode="r")["a"])
    assert_same_bits(alone, expected["a"].values)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_dataset_keeps_all_that_xarray_finds(xp, zarr_format, tmp_path):
    days = np.arange(4).astype("M8[D]").astype("M8[ns]")
    heat = xr.DataArray(np.where(VALUES[:4, :6] > 42, np.nan, VALUES[:4, :6]), dims=("time", "x"))
    dataset = xr.Dataset(
        {
            "heat": heat.assign_attrs(units="K"),
            "wet": heat > 40,
            "crs": 4326,
            "seen": ("time", days),
        },
        {"time": days, "lon": (("time", "x"), VALUES[4:8, :6])},
        {"title": "été"},
    )
    packed = {"dtype": "i2", "scale_factor": 0.01, "_FillValue": -9999}
    dataset.to_zarr(tmp_path, zarr_format=zarr_format, encoding={"heat": packed})
    got, expected = gl.from_zarr(tmp_path), xr.open_zarr(tmp_path)
    assert got["heat"].encoding == expected["heat"].encoding
    assert all(got[name].chunks for name in ("heat", "wet", "seen", "lon"))
    assert_same_bits(got["heat"], expected["heat"].values)
    got = got.compute()
    assert [type(got[name].data) for name in ("heat", "wet", "lon")] == [xp.ndarray] * 2 + [
        np.ndarray
    ]
    xr.testing.assert_identical(got.as_numpy(), expected.compute())
    why = {name: coding.why for name, coding in gl.explain_zarr(tmp_path).items()}
    assert (why["lon"], why["crs"]) == ("it is a coordinate", "it is one number")
    assert why["seen"] == "it holds datetime64[ns], not numbers"


def test_what_tensorstore_wrote(xp, tmp_path, host_reads):
    tensorstore = pytest.importorskip("tensorstore")
    inner = [{"name": "bytes"}, {"name": "zstd"}, {"name": "crc32c"}]
    sharding = {
        "name": "sharding_indexed",
        "configuration": {"chunk_shape": [16, 64], "codecs": inner},
    }
    grid = {"name": "regular", "configuration": {"chunk_shape": [64, 128]}}
    layouts = {"zarr3": {"chunk_grid": grid, "codecs": [sharding]}, "zarr": {"chunks": [50, 70]}}
    for driver, metadata in layouts.items():
        spec = {"driver": driver, "kvstore": f"file://{tmp_path}/{driver}", "metadata": metadata}
        made = tensorstore.open(spec, create=True, dtype=tensorstore.float32, shape=VALUES.shape)
        made.result().write(VALUES).result()
        assert_same_bits(gl.from_zarr(tmp_path / driver), VALUES)
    assert bool(host_reads) == (xp is np)


@pytest.mark.parametrize("cname", ["lz4", "zstd"])
@pytest.mark.parametrize("shuffle", ["shuffle", "bitshuffle"])
def test_blosc_chunks_of_many_blocks(xp, cname, shuffle, host_reads):
    values = smooth(np.random.default_rng(1), (1000, 721), "f4")
    codec = zarr.codecs.BloscCodec(cname=cname, shuffle=shuffle, clevel=3)
    assert_same_bits(gl.from_zarr(stored({}, values, (903, 721), compressors=codec)), values)
    assert bool(host_reads) == (xp is np)


@pytest.mark.parametrize(
    "key",
    [5, (-1, 7), np.s_[30:35, 90:110], np.s_[::-7, 3::50], np.s_[4:4], np.s_[None, ..., [5, 2]]],
    ids=str,
)
def test_slices(xp, key):
    assert_same_bits(gl.from_zarr(stored({}, shards=(64, 200)), chunks=70)[key], VALUES[key])


class Counting(zarr.storage.WrapperStore):
    sizes = []

    async def get(self, key, prototype, byte_range=None):
        found = await super().get(key, prototype, byte_range)
        if found and key.startswith("c/"):
            self.sizes.append(len(found))
        return found


def test_a_slice_reads_only_its_own_chunks_of_a_shard(xp):
    array = stored(
        Counting(zarr.storage.MemoryStore()), chunks=(8, 200), shards=(96, 200), compressors=None
    )
    Counting.sizes.clear()
    assert_same_bits(gl.from_zarr(array)[17:26], VALUES[17:26])
    assert Counting.sizes == [12 * 16 + 4, 2 * 8 * 200 * 4]


def test_other_stores(xp, tmp_path):
    with zarr.storage.ZipStore(tmp_path / "x.zip", mode="w") as store:
        stored(store, shards=(64, 200))
    stored(tmp_path / "données été", shards=(64, 200))
    stored(url := f"memory://{tmp_path.name}", shards=(64, 200))
    with zarr.storage.ZipStore(tmp_path / "x.zip") as zipped:
        for source in (
            zipped,
            url,
            f"{tmp_path}/données été/",
        ):
            assert_same_bits(gl.from_zarr(source), VALUES)


def test_a_relative_path_means_the_folder_where_it_was_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored("x.zarr")
    lazy = pickle.loads(pickle.dumps(gl.from_zarr("x.zarr")))
    monkeypatch.chdir("/")
    assert_same_bits(lazy, VALUES)
    shutil.rmtree(tmp_path / "x.zarr")
    with pytest.raises(gl.LaunchError, match="It was deleted"):
        lazy.compute()


@pytest.mark.parametrize(
    ("options", "chunks", "expected"),
    [
        ({"chunks": (1, 721, 1440)}, None, (32, 721, 1440)),
        ({"chunks": (10, 100, 100), "shards": (50, 400, 400)}, None, (50, 400, 1440)),
        ({"chunks": (10, 100, 100), "shards": (1000, 800, 1500)}, None, (30, 721, 1440)),
        ({"chunks": (10, 100, 100)}, {"time": -1}, (1000, 100, 300)),
        ({"chunks": (10, 100, 100)}, (5, -1, 7), (5, 721, 7)),
    ],
)
def test_a_task_takes_whole_shards_or_chunks(options, chunks, expected):
    names = {"dimension_names": ("time", "y", "x")}
    array = zarr.create_array({}, shape=(1000, 721, 1440), dtype="f4", **options, **names)
    assert gl.from_zarr(array, chunks=chunks).chunksize == expected


@pytest.mark.parametrize(
    "values", [np.float32(3), np.zeros((0, 4), "i2"), np.array(["a", "été"])], ids=repr
)
@pytest.mark.filterwarnings("ignore:The data type")
def test_odd_arrays(xp, values):
    array = zarr.create_array({}, shape=values.shape, dtype=values.dtype)
    array[...] = values
    assert_same_bits(gl.from_zarr(array), np.asarray(values))


def test_the_user_sees_who_decodes_and_why(xp, tmp_path, host_reads):
    group = zarr.open_group(tmp_path, mode="w")
    options = {
        "plain": {"shards": (64, 64)},
        "gzip": {"compressors": zarr.codecs.GzipCodec()},
        "large": {"chunks": (2048, 2048)},
        "summed": {"compressors": zarr.codecs.ZstdCodec(checksum=True)},
        "blosc": {"compressors": BLOSC},
    }
    for name, own in options.items():
        given = {"shape": (64, 64), "chunks": (32, 32), "dimension_names": ("y", "x")} | own
        group.create_array(name, dtype="f4", **given)[:] = 1
    found, cpu = gl.explain_zarr(tmp_path), "GPULAB_DEVICE is cpu" if xp is np else None
    assert {name: coding.why for name, coding in found.items()} == {
        "plain": cpu,
        "blosc": cpu,
        "gzip": "the GPU has no codec for gzip",
        "large": cpu or "its chunks have 16.0 MiB, and the GPU takes up to 4",
        "summed": cpu or "nvCOMP doesn't verify Zstd's checksums",
    }
    assert found["blosc"].why_encoder == (cpu or "the GPU encodes only Zstd")
    assert "plain   zstd, shards    " in repr(found)
    assert "blosc with lz4" in repr(found)
    assert float(gl.from_zarr(tmp_path, decoder="host")["plain"].data.sum().compute()) == 64 * 64
    assert host_reads == ["plain"]


DAMAGES = {
    "empty": lambda data: b"",
    "cut": lambda data: data[: len(data) // 2],
    "short": lambda data: data[:-1],
    "page": lambda data: b"<html>503 Slow Down</html>",
    "zeros": lambda data: bytes(len(data)),
}


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "options",
    [
        {"compressors": ZSTD},
        {"compressors": LZ4},
        {"compressors": BLOSC},
        {"compressors": zarr.codecs.GzipCodec()},
        {"compressors": [CRC]},
        {"shards": (32, 100)},
        {"shards": {"shape": (32, 100), "index_location": "start"}},
    ],
    ids=["zstd", "lz4", "blosc", "gzip", "crc", "shard", "index first"],
)
def test_a_damaged_chunk_is_named(xp, options, damage, tmp_path):
    stored(tmp_path, **options)
    (file := tmp_path / "c/2/1").write_bytes(DAMAGES[damage](file.read_bytes()))
    where = r"Chunk \(2, 1\) of file://.*, which is \[64:96, 100:200\] and lies in the file c/2/1, is damaged: \w"
    with pytest.raises(gl.LaunchError, match=where):
        gl.from_zarr(tmp_path).compute()
    assert_same_bits(gl.from_zarr(tmp_path, chunks=(32, -1))[:64], VALUES[:64])


def test_a_checksum_finds_one_flipped_bit(xp, tmp_path):
    stored(tmp_path, shards=(96, 200), compressors=[ZSTD, CRC])
    data = bytearray((file := tmp_path / "c/0/0").read_bytes())
    data[1000] ^= 4
    file.write_bytes(data)
    with pytest.raises(gl.LaunchError, match=r"Chunk \(0, 0\) .* its checksum is wrong"):
        gl.from_zarr(tmp_path).compute()


def test_a_damaged_index_coordinate_is_named(tmp_path):
    xr.Dataset({"t": ("x", np.ones(9))}, {"x": np.arange(9.0)}).to_zarr(tmp_path)
    (tmp_path / "x/c/0").write_bytes(b"?")
    with pytest.raises(gl.LaunchError, match=r"Chunk \(0,\) of .*/x, "):
        gl.from_zarr(tmp_path)


def test_bad_input(tmp_path):
    zarr.open_group(tmp_path / "bare", mode="w").create_array("t", data=VALUES)
    zarr.open_group(tmp_path / "tree", mode="w").create_group("daily")
    (tmp_path / "killed/.gpulab-unfinished").mkdir(parents=True)
    (tmp_path / "killed/.gpulab-unfinished/marker").touch()
    zarr.open_group(tmp_path / "member", mode="w").create_array("t", data=VALUES)
    (tmp_path / "member/t/zarr.json").write_text("{")
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn/zarr.json").write_text("{")
    for source, options, message in [
        (tmp_path / "none", {}, "no Zarr group or array at .*none.$"),
        (tmp_path / "killed", {}, "hasn't finished, or was killed"),
        (tmp_path / "torn", {}, "can't read the metadata of .*torn"),
        (tmp_path / "member", {}, "can't read the metadata of .*member/t"),
        (tmp_path / "tree/daily", {}, "No array is listed"),
        (tmp_path / "bare", {}, "'t' has no dimension names.*bare/t"),
        (tmp_path / "tree", {}, "only the groups daily"),
        (VALUES, {}, "`source` is a ndarray"),
        (tmp_path / "bare/t", {"chunks": 0}, "`chunks` is 0 along axis 0"),
        (tmp_path / "bare/t", {"chunks": {"time": 3}}, "no axis 'time'"),
        (tmp_path / "bare/t", {"device": "host"}, "`device` is 'host'"),
        (tmp_path / "bare/t", {"decode_times": VALUES}, "`decode_times` is an array"),
        (tmp_path / "bare/t", {"decoder": "cpu"}, 'Give "auto" or "host"'),
    ]:
        with pytest.raises(gl.LaunchError, match=message):
            gl.from_zarr(source, **options)
    assert not (tmp_path / "none").exists()


def test_times_that_xarray_cannot_decode(tmp_path):
    months = ("time", np.arange(3.0), {"units": "months since 1960-01-01"})
    xr.Dataset({"t": ("time", np.ones(3))}, {"time": months}).to_zarr(tmp_path)
    with pytest.raises(gl.LaunchError, match="decode_times=False"):
        gl.from_zarr(tmp_path)
    assert gl.from_zarr(tmp_path, decode_times=False).time.values.tolist() == [0, 1, 2]
    assert set(gl.explain_zarr(tmp_path)) == {"t", "time"}


class IgnoresRanges(zarr.storage.WrapperStore):
    async def get(self, key, prototype, byte_range=None):
        return await super().get(key, prototype)


@pytest.mark.parametrize("location", ["start", "end"])
def test_a_server_that_sends_whole_shards(location):
    stored(files := {}, shards={"shape": (96, 200), "index_location": location})
    lazy = gl.from_zarr(IgnoresRanges(zarr.storage.MemoryStore(files)), chunks=(32, 100))
    assert_same_bits(lazy, VALUES)


def test_a_result_is_stored_like_its_source_unless_it_was_rechunked(tmp_path):
    layout = {"chunks": (8, 50), "shards": (32, 100)}
    made = xr.Dataset({"t": (("y", "x"), VALUES)})
    made.to_zarr(tmp_path, encoding={"t": layout})
    for lazy, options, expected in [
        (gl.from_zarr(tmp_path) + 1, {}, ((8, 50), (32, 100))),
        (gl.map_chunks(lambda x, out: None, gl.from_zarr(tmp_path)), {}, ((8, 50), (32, 100))),
        (gl.from_zarr(tmp_path), {"zarr_format": 2}, ((8, 50), None)),
        (gl.from_zarr(tmp_path), {"chunks": 20}, ((20, 20), None)),
        (gl.from_zarr(tmp_path).chunk(y=48), {}, ((48, 200), None)),
        (gl.from_zarr(tmp_path, chunks=48), {}, ((48, 48), None)),
    ]:
        written = gl.to_zarr(lazy, {}, **options)["t"]
        assert (written.chunks, written.shards) == expected
    assert gl.to_zarr(gl.from_zarr(tmp_path / "t") * 2, {}).shards == (32, 100)


def test_chunks_that_come_to_the_host_take_all_of_xarray(xp, tmp_path, host_reads):
    packed = {"dtype": "i2", "scale_factor": 0.02, "_FillValue": -1}
    xr.Dataset({"t": (("y", "x"), abs(VALUES))}).to_zarr(tmp_path, encoding={"t": packed})
    weights = xr.DataArray(np.arange(96.0), dims="y")
    got, expected = (
        ds["t"].where(weights > 3).rolling(x=3).mean().weighted(weights).mean("y").compute()
        for ds in (gl.from_zarr(tmp_path, device="cpu"), xr.open_zarr(tmp_path))
    )
    xr.testing.assert_allclose(got, expected)
    assert bool(host_reads) == (xp is np)
    assert type(gl.from_zarr(tmp_path / "t", device="cpu", decoder="host").compute()) is np.ndarray
