"""What `gl.to_zarr` leaves in a store when it succeeds, fails, or is refused."""

import asyncio
import os
import shutil
import signal
import threading
import time

import numpy as np
import pytest
from support import assert_equal

import gpulab as gl
from gpulab import events

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")

X = da.arange(1, 49, chunks=12).reshape(8, 6).rechunk((4, 3))
DATASET = xr.Dataset({"t": (("y", "x"), X), "w": ("x", np.ones(6))}, {"x": np.arange(6)})


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize(
    ("options", "chunks", "shards"),
    [
        ({}, (4, 3), None),
        ({"chunks": 2}, (2, 2), None),
        ({"chunks": "auto"}, (8, 6), None),
        ({"chunks": (-1, np.int64(2))}, (8, 2), None),
        ({"chunks": [None, "auto"]}, (8, 6), None),
        ({"chunks": ((3, 3, 2), (6,))}, (3, 6), None),
        ({"chunks": {-1: 1}}, (4, 1), None),
        ({"shards": 4}, (4, 4), (4, 4)),
        ({"chunks": 3, "shards": {0: -1}}, (3, 3), (9, 3)),
        ({"chunks": "auto", "shards": (4, 12)}, (4, 6), (4, 12)),
        ({"chunks": 2, "shards": {"shape": (4, 2), "index_location": "start"}}, (2, 2), (4, 2)),
        ({"shards": "auto"}, (4, 3), (4, 3)),
    ],
    ids=str,
)
@pytest.mark.filterwarnings("ignore:Automatic shard shape")
def test_the_forms_of_chunks_and_shards(options, chunks, shards):
    made = gl.to_zarr(X, {}, **options)
    assert (made.chunks, made.shards) == (chunks, shards)
    assert_equal(made[:], X.compute())


@pytest.mark.parametrize(
    "options",
    [
        {"chunks": (2, 3), "shards": (4, 6)},
        {"chunks": {"y": 2, "x": 3}, "shards": {"y": 4, "x": -1}},
    ],
)
def test_each_variable_is_chunked_by_its_dimensions(options):
    group = gl.to_zarr(DATASET, {}, **options)
    layouts = [(group[name].chunks, group[name].shards) for name in "tw"]
    assert layouts == [((2, 3), (4, 6)), ((3,), (6,))]
    xr.testing.assert_identical(xr.open_zarr(group.store, consolidated=False), DATASET)


REFUSED = {
    "`chunks` is 0 along axis 0": (X, {"chunks": (0, 1)}),
    r"`chunks` is 2\.5": (X, {"chunks": 2.5}),
    "`shards` is 'big'": (X, {"shards": "big"}),
    r"`chunks` is \(2, 6\)": (X, {"chunks": ((2, 6), (6,))}),
    "`chunks` has 3 entries": (DATASET, {"chunks": (1, 1, 1)}),
    "`chunks` names 'z', but the dimensions are y, x": (DATASET, {"chunks": {"z": 1}}),
    "no axis 'y'": (X, {"chunks": {"y": 1}}),
    "axis 'y', `shards` is 3, which isn't a multiple": (DATASET, {"chunks": 2, "shards": 3}),
    "format 2": (DATASET, {"shards": 2, "zarr_format": 2}),
    "`zarr_format` is 4": (X, {"zarr_format": 4}),
    "Can't make a Zarr store": (X, {"compressors": "tiny"}),
    "Invalid attribute": (DATASET.assign_attrs(bad=object()), {}),
    "MultiIndex": (DATASET.stack(cell=("y", "x")), {}),
    "unknown size": (X[X > 3], {}),
    r"shape \(1, 3\), but its Dask array says \(4, 3\)": (X.map_blocks(lambda x: x[:1]), {}),
    "not a Delayed": (dask.delayed(1), {}),
    "not a DataTree": (xr.DataTree(DATASET), {}),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_mistake_is_named_and_leaves_nothing(message, tmp_path):
    with pytest.raises(gl.LaunchError, match=message):
        gl.to_zarr(REFUSED[message][0], tmp_path / "out", **REFUSED[message][1])
    assert not contents(tmp_path)


def test_an_array_in_place_of_an_option_is_refused():
    stored, pair = gl.to_zarr(X, {}), np.array([2, 3])
    with pytest.raises(gl.LaunchError, match="`zarr_format` is array"):
        gl.to_zarr(X, {}, zarr_format=pair)
    with pytest.raises(gl.LaunchError, match="a Zarr array already"):
        gl.to_zarr(X, stored, compressors=None)
    for option in ("compressors", "progress"):
        for target in ({}, stored):
            with pytest.raises(gl.LaunchError, match=f"`{option}` is an array"):
                gl.to_zarr(X, target, **{option: pair})
    for option in ("device", "decoder"):
        with pytest.raises(gl.LaunchError, match=f"`{option}` is array"):
            gl.from_zarr(stored, **{option: pair})


def test_a_path_that_holds_anything_is_refused(tmp_path):
    for zarr_format in (2, 3):
        zarr.create_array(
            tmp_path / f"array{zarr_format}", data=np.ones(2), zarr_format=zarr_format
        )
        zarr.open_group(tmp_path / f"group{zarr_format}", zarr_format=zarr_format)
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder" / "1").write_text("mine")
    (tmp_path / "file").write_text("mine")
    before = contents(tmp_path)
    for path in tmp_path.iterdir():
        for source, zarr_format in ((X, 2), (X, 3), (DATASET, 2), (DATASET, 3)):
            with pytest.raises(gl.LaunchError, match="holds data already"):
                gl.to_zarr(source, path, zarr_format=zarr_format)
    with pytest.raises(gl.LaunchError, match="`target` is a Group"):
        gl.to_zarr(DATASET, zarr.open_group(tmp_path / "group3"))
    with pytest.raises(gl.LaunchError, match="Can't write to"):
        gl.to_zarr(X, tmp_path / "file" / "below")
    assert contents(tmp_path) == before


def test_each_kind_of_store_ends_as_plain_zarr(tmp_path):
    gl.to_zarr(X, zarr.open_array(gl.to_zarr(X, tmp_path / "path").store))
    assert sorted(os.listdir(tmp_path / "path")) == ["c", "zarr.json"]
    for target in (f"file://{tmp_path}/url", f"memory://{tmp_path}"):
        assert_equal(gl.to_zarr(X, target)[:], X.compute())
    with zarr.storage.ZipStore(tmp_path / "zip", mode="w") as zipped:
        assert_equal(gl.to_zarr(DATASET, zipped)["t"][:], X.compute())
    inner = zarr.storage.StorePath(zarr.storage.MemoryStore(), "a/b")
    gl.to_zarr(X.sum(), inner)
    assert zarr.open_group(inner.store)["a"]["b"][()] == 24 * 49
    assert_equal(gl.to_zarr(DATASET.t.variable, {})["data"][:], X.compute())
    assert gl.to_zarr(X[:0], {}).shape == (0, 6)


@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_killed_write_does_not_open_and_does_not_block_the_retry(tmp_path, zarr_format):
    target, left = tmp_path / "out", tmp_path / "left"

    def look(event):
        if getattr(event, "done", 0) == 2:
            shutil.copytree(target, left)
            with pytest.raises(gl.LaunchError, match="is still writing"):
                gl.to_zarr(X, target)

    stop = events.subscribe(look)
    try:
        with dask.config.set(scheduler="sync"):
            gl.to_zarr(DATASET, target, zarr_format=zarr_format)
    finally:
        stop()
    # No process has the number 0.
    for marker in (left / ".gpulab-unfinished").iterdir():
        marker.rename(marker.with_name(marker.name.replace(f"@{os.getpid()}@", "@0@")))
    for path in (left, left / "t"):
        with pytest.raises(FileNotFoundError):
            zarr.open(path, mode="r")
    (left / "notes.txt").write_text("mine")
    with pytest.raises(gl.LaunchError, match="holds data already"):
        gl.to_zarr(X, left)
    (left / "notes.txt").unlink()
    assert_equal(gl.to_zarr(X, left)[:], X.compute())
    assert sorted(os.listdir(left)) == ["c", "zarr.json"]


@pytest.mark.parametrize("library", ["dask", "cubed"])
def test_an_interrupted_write_has_stopped_when_it_returns(library, tmp_path, request):
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    once, began, ended = threading.Lock(), [], []

    def slow(x, out):
        began.append(x[0])
        if once.acquire(blocking=False):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        time.sleep(0.3)
        ended.append(x[0])

    x = da.ones(200, chunks=1)
    if library == "cubed":
        cubed = pytest.importorskip("cubed")
        x = cubed.from_array(np.ones(200), 1, spec=cubed.Spec(str(tmp_path), allowed_mem="200MB"))
    target = zarr.create_array({}, shape=(200,), chunks=(1,), dtype="f8")
    with pytest.raises(KeyboardInterrupt) as caught:
        gl.to_zarr(gl.map_chunks(slow, x), target)
    assert len(began) == len(ended) < 200
    assert "some new values among its old ones" in caught.value.__notes__[0]


def test_a_full_disk_leaves_the_user_s_folder_empty(tmp_path):
    begun, ended = [], []

    class Full(zarr.storage.LocalStore):
        async def set(self, key, value):
            if key == "c/0":
                await asyncio.sleep(0.05)
                raise OSError("No space left on device")
            begun.append(key)
            await asyncio.sleep(0.2 * key.startswith("c/"))
            await super().set(key, value)
            ended.append(key)

    with pytest.raises(gl.LaunchError, match="No space left"):
        gl.to_zarr(da.ones(4), Full(tmp_path), chunks=1)
    assert sorted(begun) == sorted(ended)
    assert os.listdir(tmp_path) == []


def test_a_codec_of_the_other_format_and_a_store_that_only_reads():
    class OnlyReads(zarr.storage.WrapperStore):
        async def set(self, key, value):
            raise NotImplementedError

    with pytest.raises(gl.LaunchError, match="numcodecs' Blosc, which is for zarr_format=2"):
        gl.to_zarr(X, {}, compressors=pytest.importorskip("numcodecs").Blosc())
    with pytest.raises(gl.LaunchError, match="its store only reads"):
        gl.to_zarr(X, OnlyReads(zarr.storage.MemoryStore()))


def test_coordinates_that_nearly_match_are_shown():
    with pytest.raises(gl.LaunchError, match=r'such as 0 and 1e-06. .*join="override"'):
        gl.map_chunks(print, DATASET.t, DATASET.w.assign_coords(x=np.arange(6) + 1e-6))
