"""`gl.map_chunks` and `gl.to_zarr`, against NumPy on the whole array."""

import contextlib
import os
import signal
import time
import tracemalloc
import warnings

import cuda.tile as ct
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ZERO, add, assert_equal, cover, marked_lines, normal

import gpulab as gl
from gpulab import events
from gpulab.examples.median import median

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings("error:.*the halo is too small")
TILE = (1, 8, 16)


def boxes(args):
    return tuple(map(ct.cdiv, args["out"].shape, TILE[-args["out"].ndim :]))


def here():
    return ct.bid(0), ct.bid(1), ct.bid(2)


def positions():
    rows = ct.bid(1) * 8 + ct.arange(8, dtype=ct.int32)[None, :, None]
    return ct.bid(0), rows, ct.bid(2) * 16 + ct.arange(16, dtype=ct.int32)[None, None, :]


@gl.kernel
def smooth(x, out):
    t, i, j = positions()
    total = (
        ct.gather(x, (t, i - 1, j)) + ct.gather(x, (t, i + 1, j - 1)) + ct.gather(x, (t, i, j + 1))
    )
    ct.store(out, here(), total)


@gl.kernel
def wind_chill(temperature, wind, out, factor):
    ct.store(out, here(), ct.load(temperature, here(), TILE) - factor * ct.load(wind, here(), TILE))


@gl.kernel
def time_mean(x, out):
    total = count = ct.zeros(TILE, ct.float32)
    for t in range(x.shape[0]):
        values = ct.load(x, (t, ct.bid(0), ct.bid(1)), TILE, padding_mode=ZERO)
        total += ct.where(ct.isnan(values), 0.0, values)
        count += ct.where(ct.isnan(values), 0.0, 1.0)
    ct.store(out, (ct.bid(0), ct.bid(1)), (total / count).reshape(TILE[1:]))


@gl.kernel
def halve(x, out):
    ct.store(out, here(), ct.sum(ct.load(x, here(), (1, 16, 16)).reshape((1, 8, 2, 16)), 2) / 2)


def smoothed(x, **padding):
    p = np.pad(x, [(0, 0), (1, 1), (1, 1)], **padding)
    return p[:, :-2, 1:-1] + p[:, 2:, :-2] + p[:, 1:-1, 2:]


@pytest.fixture
def climate():
    """Ocean only: land is NaN, and so are some readings."""
    values = 280 + 9 * normal(5, 22, 37)
    values[:, 3:9, 20:30] = values[2, ::3, ::5] = np.nan
    coords = {
        "time": np.arange("2000-01", "2000-06", dtype="M8[M]").astype("M8[ns]"),
        "lat": ("lat", np.linspace(-84, 84, 22), {"units": "degrees_north"}),
        "lon": np.arange(37.0),
        "height": 2,
    }
    dims = ("time", "lat", "lon")
    variables = {
        "tas": (dims, values, {"units": "K"}),
        "wind": (dims, abs(normal(5, 22, 37, seed=1))),
    }
    return xr.Dataset(variables | {"area": ("lon", np.ones(37))}, coords, {"title": "test"})


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": None}
    options["local_directory"] = str(tmp_path_factory.mktemp("workers"))
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=2,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            **options,
        ) as local,
        distributed.Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def cluster(workers):
    """Its workers use the test's own device."""
    workers.run(lambda choice: os.environ.update(GPULAB_DEVICE=choice), os.environ["GPULAB_DEVICE"])
    return workers


SCHEDULERS = "threads", "distributed", "cubed"
THREADS = 4  # on any machine, so that some of a test's tasks have yet to start


@pytest.fixture(
    params=[
        *SCHEDULERS,
        *(pytest.param(each, marks=pytest.mark.gpu, id=f"{each}-gpu") for each in SCHEDULERS),
    ]
)
def lazy(request, tmp_path):
    """Makes a lazy array for each scheduler."""
    make, scheduler = da.from_array, "threads"
    if request.param == "distributed":
        scheduler = request.getfixturevalue("cluster")
    if request.param == "cubed":
        cubed = pytest.importorskip("cubed")
        threads = {"executor_name": "threads", "executor_options": {"max_workers": THREADS}}
        spec = cubed.Spec(str(tmp_path / "cubed"), allowed_mem="200MB", **threads)
        make = lambda array, chunks: cubed.from_array(array, chunks, spec=spec)
    with dask.config.set(scheduler=scheduler, num_workers=THREADS):
        yield make


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr")


def labelled(lazy, variable, chunks):
    return variable.copy(data=lazy(variable.values, chunks))


def assert_same(result, expected):
    computed = result.copy(data=np.asarray(result.data.compute()))
    xr.testing.assert_allclose(computed, expected, rtol=1e-6)
    assert (result.name, result.attrs, result.lat.attrs) == (
        "tas",
        {"units": "K"},
        {"units": "degrees_north"},
    )


def test_a_climate_dataset(lazy, climate):
    tas, wind = labelled(lazy, climate.tas, (2, 7, 12)), labelled(lazy, climate.wind.T, (9, 22, 3))
    stencil = gl.map_chunks(smooth[boxes], tas, depth={"lat": 1, "lon": 1}, boundary="reflect")
    assert type(stencil.data) is type(tas.data)
    assert_same(stencil, climate.tas.copy(data=smoothed(climate.tas, mode="symmetric")))
    chill = gl.map_chunks(wind_chill[boxes], tas, wind, constants={"factor": 0.5})
    assert_same(chill, climate.tas - 0.5 * climate.wind)
    assert_same(gl.map_chunks(time_mean[boxes], tas, drop_axis="time"), climate.tas.mean("time"))
    halved = climate.tas.coarsen(lat=2).reduce(np.mean)
    assert_same(gl.map_chunks(halve[boxes], tas, coarsen={"lat": 2}), halved)


@pytest.mark.parametrize(
    ("boundary", "padding"),
    [
        ("periodic", {"mode": "wrap"}),
        ("nearest", {"mode": "edge"}),
        (7.5, {"constant_values": 7.5}),
        (None, {}),
    ],
)
def test_each_boundary(lazy, boundary, padding):
    x = normal(2, 13, 17)
    result = gl.map_chunks(smooth[boxes], lazy(x, (2, 6, 8)), depth=(0, 2, 1), boundary=boundary)
    assert_equal(np.asarray(result.compute()), smoothed(x, **padding))


@settings(max_examples=15)
@given(
    st.integers(2, 9), st.integers(1, 12), st.integers(1, 7), st.integers(0, 2), st.integers(0, 2)
)
def test_halos_with_coarsening_and_a_plain_function(xp, half, rows, columns, before, after):
    def pairs(x, out):
        assert isinstance(out, xp.ndarray)
        out[...] = x[0::2].sum(1) + x[1::2].sum(1)

    x = np.arange(2 * half * 7).reshape(-1, 7)
    options = {
        "depth": {0: (2 * before, 2 * after)},
        "coarsen": {0: 2},
        "drop_axis": -1,
        "dtype": "f8",
    }
    result = gl.map_chunks(pairs, da.from_array(x, (rows, columns)), **options)
    assert (result.shape, result.dtype) == ((half,), "f8")
    assert_equal(result.compute(), x.reshape(half, -1).sum(1))


def test_a_whole_dataset(climate):
    result = gl.map_chunks(time_mean[boxes], climate, drop_axis="time")
    assert result.tas.chunks
    xr.testing.assert_allclose(result.compute(), climate.mean("time"))
    assert result.attrs == {"title": "test"}


def test_it_stays_lazy_and_compiles_once(xp, monkeypatch):
    exports, export = [], ct.compilation.export_kernel
    monkeypatch.setattr(
        ct.compilation, "export_kernel", lambda *a, **k: exports.append(export(*a, **k))
    )
    x = da.arange(64 * 32, chunks=64, dtype="f4")
    result = gl.map_chunks(gl.kernel(add)[cover], x, 2 * x, constants={"T": 32})
    assert not exports
    assert_equal(result.compute(num_workers=8), 3 * np.arange(64 * 32))
    assert len(exports) == 1


def test_awkward_host_chunks_are_converted_and_never_changed(xp):
    x = np.arange(10, dtype=">f4")
    result = gl.map_chunks(add[cover], da.from_array(x, 4)[::-1], x, constants={"T": 4})
    assert_equal(result.compute(), [9] * 10)
    assert gl.map_chunks(add[cover], x[:0], x[:0], constants={"T": 4}).compute().shape == (0,)
    native = np.ones(4, "f4")
    with contextlib.suppress(gl.LaunchError):
        gl.map_chunks(
            lambda x, out: add[1](x, x, x, 4),
            da.map_blocks(lambda: native, chunks=((4,),), dtype="f4"),
        ).compute()
    assert_equal(native, 1)


@pytest.mark.gpu
def test_chunks_on_the_gpu_stay_there():
    x = da.from_array(gl.xp.asarray(normal(2, 13, 17)), (1, 6, 8), asarray=False)
    result = gl.map_chunks(smooth[boxes], x, depth=(0, 1, 1), boundary="periodic").compute()
    assert isinstance(result, gl.xp.ndarray)
    assert_equal(result, smoothed(normal(2, 13, 17), mode="wrap"))


@pytest.mark.gpu
def test_gpu_memory_is_bounded_by_the_chunks_in_flight(monkeypatch):
    monkeypatch.setattr("gpulab.backends.cuda.staging._MAX_LENT_BYTES", 2**23)
    pool, size = gl.xp.get_default_memory_pool(), 2**18
    pool.free_all_blocks()
    before, x = pool.total_bytes(), da.arange(200 * size, chunks=size, dtype="i4")
    result = gl.map_chunks(add[cover], x, x, constants={"T": 1024}).compute(num_workers=16)
    assert_equal(result, 2 * np.arange(200 * size))
    assert pool.total_bytes() - before <= 8 * 3 * 4 * size


CELL = """%%tile
STEP = 3
@ct.kernel
def shift(x, out):
    t = ct.load(x, (ct.bid(0),), (4,), padding_mode=ct.PaddingMode.ZERO)
    ct.assert_(t < 100, "too hot")
    ct.store(out, (ct.bid(0),), t + STEP)
def run(x, out):
    ct.launch(None, (ct.cdiv(out.size, 4),), shift, (x, out))
"""


def test_a_kernel_from_a_cell_reaches_workers_and_its_error_comes_back(cluster, shell):
    shell.ok(CELL)
    for f in (shell.ns["run"], shell.ns["shift"][3]):
        assert_equal(
            gl.map_chunks(f, da.arange(40, chunks=10)).compute(scheduler=cluster), np.arange(3, 43)
        )
    with pytest.raises(
        gl.LaunchError, match=r"Cell 2, line 6: In chunk \(10,\), which is \[100:105\].*too hot"
    ):
        gl.map_chunks(f, da.arange(105, chunks=10)).compute(scheduler=cluster)


@gl.kernel
def odd_tile(x, out):
    ct.store(out, (0,), ct.load(x, (0,), (3,)))  # <-


def test_a_kernels_error_has_its_line_and_the_chunk(lazy):
    with pytest.raises(
        gl.CompileError, match=r"In chunk \(0,\), which is \[0:4\]: tile size 3"
    ) as caught:
        gl.map_chunks(odd_tile[1], lazy(np.ones(4), 4)).compute()
    assert {caught.value.line} == marked_lines(odd_tile)


@pytest.mark.gpu
def test_a_fault_on_the_gpu_has_its_line_and_the_chunk(tmp_path):
    import subprocess
    import sys

    script = CELL.replace(
        "%%tile", "import cuda.tile as ct, dask.array as da, gpulab as gl"
    ).replace("ct.launch", "gl.launch")
    (tmp_path / "hot.py").write_text(
        script + "gl.map_chunks(run, da.arange(105, chunks=10)).compute(num_workers=1)"
    )
    errors = subprocess.run(
        [sys.executable, tmp_path / "hot.py"], capture_output=True, text=True
    ).stderr
    assert "hot.py, line 6: In chunk (10,)" in errors, errors


def weighted(x, mask, factor, out):
    assert x.shape == mask.shape == factor.shape == out.shape
    assert mask.shape[0] == 1 or mask.strides[0] == 0
    out[...] = x * mask * factor


def test_inputs_broadcast_as_views(lazy):
    x, mask, factor = normal(4, 13, 17), normal(13, 17, seed=1), normal(4, 1, 1, seed=2)
    result = gl.map_chunks(weighted, lazy(x, (2, 7, 9)), mask, lazy(factor, 3))
    assert_equal(np.asarray(result.compute()), x * mask * factor)
    # The first input isn't the largest, whose chunks the result takes.
    result = gl.map_chunks(wind_chill[boxes], mask, lazy(x, (2, 7, 9)), constants={"factor": 2})
    assert result.chunks == ((2, 2), (7, 6), (9, 8))
    assert_equal(np.asarray(result.compute()), mask - 2 * x)


@gl.kernel
def smooth_product(x, y, out):
    t, i, j = positions()
    at = lambda *index: ct.gather(x, index) * ct.gather(y, index)
    ct.store(out, here(), at(t, i - 1, j) + at(t, i + 1, j - 1) + at(t, i, j + 1))


PADDINGS = {
    "periodic": {"mode": "wrap"},
    "nearest": {"mode": "edge"},
    "reflect": {"mode": "symmetric"},
    3: {"constant_values": 9},
    None: {},
}


def whole_numbers(*shape, seed=0):
    return np.round(4 * normal(*shape, seed=seed))


def test_a_broadcast_input_has_the_halo_of_its_broadcast(lazy):
    x, row = whole_numbers(2, 12, 16), whole_numbers(16, seed=1)
    options = {"depth": (0, 1, 1), "boundary": (None, 3, "nearest")}
    result = gl.map_chunks(smooth_product[boxes], row, lazy(x, (2, 6, 8)), **options)
    padded = np.pad(x * row, [(0, 0), (1, 1), (0, 0)], constant_values=9)
    assert_equal(np.asarray(result.compute()), smoothed(padded, mode="edge")[:, 1:-1])


@pytest.mark.parametrize("boundary", PADDINGS)
def test_chunks_of_the_device_beside_the_host_s(xp, boundary):
    x, column = whole_numbers(2, 12, 16), whole_numbers(12, 1, seed=1)
    there = lambda array, chunks: da.from_array(xp.asarray(array), chunks, asarray=False)
    options = {"depth": (0, 2, 2), "boundary": boundary}
    for pair in ((there(x, (2, 6, 8)), column), (da.from_array(x, (2, 6, 8)), there(column, 5))):
        result = gl.map_chunks(smooth_product[boxes], *pair, **options).compute()
        assert isinstance(result, xp.ndarray)
        assert_equal(result, smoothed(x * column, **PADDINGS[boundary]))


@pytest.mark.parametrize("shape", [(64, 64), (4, 1, 64), (4, 64, 1), (4, 1, 1), ()])
def test_aligned_tiles_of_a_broadcast_input(xp, shape):
    @gl.kernel
    def subtract(x, y, out):
        tile = (1, 64, 64)
        ct.store(out, here(), ct.load(x, here(), tile) - ct.load(y, here(), tile))

    x, y = normal(4, 64, 64), normal(64, 64, seed=1).ravel()[: int(np.prod(shape))].reshape(shape)
    assert_equal(gl.map_chunks(subtract[2], da.from_array(x, (2, 64, 64)), y).compute(), x - y)


def test_a_broadcast_input_counts_at_its_own_size(monkeypatch):
    monkeypatch.setenv("GPULAB_CHUNK_MB", "9")
    x = da.ones((16, 256, 256), chunks=-1, dtype="f4")
    assert gl.map_chunks(print, x, x[0]).shape == x.shape
    with pytest.raises(gl.DeviceError, match="needs 12 MiB"):
        gl.map_chunks(print, x, x)


def test_a_row_and_a_column_get_chunks_that_suit_their_product():
    row = xr.DataArray(np.ones(10**5, "f4"), dims="x")
    for pair in ((row.values[:, None], row.values), (row.rename(x="y"), row)):
        result = gl.map_chunks(print, *pair)
        assert result.shape == (10**5, 10**5)
        assert max(map(max, result.chunks)) < 10**4


def test_xarray_broadcasts_by_name(lazy, climate):
    land = climate.wind.isel(time=0, drop=True).T
    season = xr.DataArray(normal(5), {"time": climate.time, "month": climate.time.dt.month}, "time")
    tas = labelled(lazy, climate.tas, (3, 11, 37))
    result = gl.map_chunks(wind_chill[boxes], land, tas, constants={"factor": 1})
    assert type(result.data) is type(tas.data)
    assert_same(result, (land - climate.tas).transpose(*tas.dims))
    result = gl.map_chunks(
        wind_chill[boxes], season, tas[0].drop_vars("time"), constants={"factor": 1}
    )
    assert_same(result, season - climate.tas[0].drop_vars("time"))


def test_a_dataset_beside_a_mask(climate):
    mask = climate.wind[0].drop_vars("time")
    result = gl.map_chunks(wind_chill[boxes], mask, climate, constants={"factor": 1})
    changed = {name: (mask - climate[name]).transpose("time", ...) for name in ("tas", "wind")}
    xr.testing.assert_allclose(result.compute(), climate.assign(changed))
    assert result.attrs == {"title": "test"}


def minus(x, y, out):
    out[...] = x - y


@pytest.mark.parametrize("name", ["w", "v", None])
@pytest.mark.parametrize("dims", [("x",), ("t", "x")])
def test_a_dataset_keeps_its_variables_beside_any_data_array(name, dims):
    variables = {"u": ("x", normal(4), {"units": "m"}), "v": ("x", np.ones(4, "f4")), "crs": 1}
    dataset = xr.Dataset(variables, {"x": [0, 2, 4, 6]})
    other = xr.DataArray(normal(*[4] * len(dims)), {"crs": 2}, dims, name, {"units": "kg"})
    for inputs, sign in ((dataset, other), 1), ((other, dataset), -1):
        result = gl.map_chunks(minus, *inputs)
        wanted = sign * (dataset[["u", "v"]] - other.drop_vars("crs")).transpose(*dims)
        xr.testing.assert_equal(result.compute(), wanted.assign(crs=1))
        assert (result.u.attrs, result.v.attrs) == ({"units": "m"}, {})
        halved = gl.map_chunks(print, *inputs, coarsen={"x": 2})
        assert_equal(halved.x.values, [1, 5])


def test_dimensions_match_by_name_whatever_comes_first(lazy):
    def scaled(k, x, y, out):
        out[...] = k * (x - y)

    a = xr.DataArray(normal(3, 3), dims=("y", "x"))
    k = normal(2, 1, 3)
    for first, other in (k, a.T), (lazy(k, (1, 1, 3)), a.T.variable), (k, a.isel(x=0)):
        result = gl.map_chunks(scaled, first, a, other)
        assert_equal(result.compute(), k * (a - other).values)
    assert not gl.map_chunks(minus, a, a.T.variable).values.any()


def test_multi_indexes_whose_levels_differ_in_name():
    a = xr.DataArray(normal(2, 2), dims=("y", "x")).stack(cell=("y", "x"))
    xr.testing.assert_identical(gl.map_chunks(minus, a, a.rename(y="row")).compute(), a - a)


@gl.kernel
def climatology(x, month, out):
    total = count = ct.zeros(TILE, ct.float32)
    for t in range(x.shape[0]):
        at = t, ct.bid(1), ct.bid(2)
        values = ct.load(x, at, TILE, padding_mode=ZERO)
        counts = ~ct.isnan(values) & (ct.load(month, at, TILE, padding_mode=ZERO) == ct.bid(0) + 1)
        total += ct.where(counts, values, 0.0)
        count += ct.where(counts, 1.0, 0.0)
    ct.store(out, here(), total / count)


def test_a_monthly_climatology(lazy):
    time = np.arange("2000-01-05", "2002-01", 20, dtype="M8[D]").astype("M8[ns]")
    values = 280 + normal(len(time), 9, 20)
    values[::3, 2] = values[:, 4, 5] = np.nan
    tas = xr.DataArray(values, {"time": time, "y": np.arange(9)}, ("time", "y", "x"))
    month = tas.time.dt.month.astype("i4")
    result = gl.map_chunks(
        climatology[boxes], labelled(lazy, tas, (20, 5, 20)), month, output_sizes={"time": 12}
    )
    assert (result.dims, list(result.coords)) == (tas.dims, ["y"])
    expected = tas.groupby("time.month").mean()
    np.testing.assert_allclose(np.asarray(result.data.compute()), expected, rtol=1e-6)


def test_an_axis_that_keeps_its_length_keeps_its_coordinates(climate):
    def running(x, out):
        out[...] = x.cumsum(0)[: len(out)]

    source = climate[["wind"]].assign(days=("time", np.ones(5))).chunk(time=2, lat=9)
    same, shorter = (gl.map_chunks(running, source, output_sizes={0: n}, depth=1) for n in (5, 2))
    expected = source.assign(wind=source.wind.copy(data=source.wind.values.cumsum(0)))
    xr.testing.assert_identical(same.compute(), expected.compute())
    assert set(shorter.variables) == {"wind", "lat", "lon", "height"}
    assert_equal(shorter.wind.values, expected.wind.values[:2])


@gl.kernel
def numbered(x, row, out, row0, column0):
    _, i, j = positions()
    ct.store(out, here(), (100 * (row0 + i) + column0 + j).astype(out.dtype))


def test_a_chunk_is_told_its_place(lazy):
    def constants(place):
        assert place[0] == place["t"] == slice(0, 1)
        return {"row0": place["y"].start, "column0": place[-1].start}

    x = xr.DataArray(lazy(np.ones((1, 12, 14), "f4"), (1, 6, 8)), dims=("t", "y", "x"))
    result = gl.map_chunks(
        numbered[boxes],
        x,
        x[0, 0],
        constants=constants,
        depth=(0, 2, 1),
        boundary={"y": "periodic"},
    )
    assert_equal(np.asarray(result.data.compute())[0], 100 * np.arange(12)[:, None] + np.arange(14))


def test_a_place_indexes_the_whole_array():
    def same(x, out, cut):
        out[...] = x == cut

    x = normal(9, 10)
    options = {"constants": lambda place: {"cut": x[place]}, "depth": {0: (2, 1), 1: 1}}
    assert gl.map_chunks(same, da.from_array(x, 4), **options).compute().all()
    with pytest.raises(gl.LaunchError, match=r"In chunk \(0, 0\).*There is no axis 'y'"):
        gl.map_chunks(same, x, constants=lambda place: place["y"]).compute()
    with pytest.raises(gl.LaunchError, match="`constants` returned a slice"):
        gl.map_chunks(same, x, constants=lambda place: place[0]).compute()


def test_a_number_for_each_chunk_compiles_once(xp, monkeypatch):
    exports, export = [], ct.compilation.export_kernel
    monkeypatch.setattr(
        ct.compilation, "export_kernel", lambda *a, **k: exports.append(export(*a, **k))
    )

    @gl.kernel
    def count(x, out, start):
        ct.store(out, (0,), start + ct.arange(16, dtype=ct.int32))

    x = da.map_blocks(lambda: np.zeros(5, "i4"), chunks=((5,) * 20,), dtype="i4")
    result = gl.map_chunks(count[1], x, constants=lambda place: {"start": place[0].start})
    assert_equal(result.compute(), np.arange(100))
    assert len(exports) == 1


@pytest.mark.filterwarnings("ignore:All-NaN slice")
def test_the_median_example(lazy, climate):
    if gl.xp is not np:
        pytest.importorskip("cuda.compute")
    climate.tas[0, 0, :2], climate.tas[1:, 1, 1] = [np.inf, -np.inf], -np.nan
    result = median(labelled(lazy, climate.tas, (5, 11, 20)), "time")
    assert_same(result, climate.tas.median("time"))


@pytest.mark.parametrize("length", [1, 2, 41, 1000])
def test_medians_of_many_chunks_at_once(xp, length):
    """CUB has a kernel for each range of lengths, and partitions only 500 segments or more."""
    if xp is not np:
        pytest.importorskip("cuda.compute")
    x = np.random.default_rng(0).integers(-999, 999, (4000 if xp is not np else 9, length), "i2")
    for source in (da.from_array(x, (600, -1)), da.from_array(xp.asarray(x), 600, asarray=False)):
        result = median(source, 1)
        assert_equal(result.compute(num_workers=8), np.median(x, 1))
    assert_equal(median(xr.DataArray(x, dims=("pixel", "time")), "time"), np.median(x, 1))


def test_a_worker_s_report_on_a_halo_reaches_the_client(cluster):
    x = da.ones((1, 16, 16), chunks=8, dtype="f4")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gl.map_chunks(smooth[boxes], x).compute(scheduler=cluster)
        deadline = time.monotonic() + 30
        while not any("halo" in str(each.message) for each in caught):
            assert time.monotonic() < deadline
            time.sleep(0.01)


def test_remap_on_a_cluster(xp, cluster):
    x, rows = normal(2, 20, 30), da.linspace(-9.0, 30, 40, chunks=16)[:, None]
    result = gl.remap(da.from_array(x, (1, 8, 16)), rows, np.arange(29, -1, -1))
    expected = np.pad(x[..., ::-1], [(0, 0), (9, 11), (0, 0)], constant_values=np.nan)
    assert_equal(result.compute(scheduler=cluster), expected)


X = np.ones((4, 6), "f4")
REFUSED = {
    r"Input 1 has shape \(4, 5\), but input 0 has \(4, 6\)": lambda f: gl.map_chunks(
        f, X, X[:, 1:]
    ),
    "Input 1 is a float": lambda f: gl.map_chunks(f, X, 2.0),
    "at least one array": lambda f: gl.map_chunks(f),
    "kernel with its grid": lambda f: gl.map_chunks(add, X, X),
    "missing a required argument: 'T'": lambda f: gl.map_chunks(add[1], X, X),
    "no axis 'time': there are 2": lambda f: gl.map_chunks(f, X, drop_axis="time"),
    "doesn't divide its length, 6": lambda f: gl.map_chunks(f, X, coarsen={1: 4}),
    "doesn't divide its depth, 1": lambda f: gl.map_chunks(f, X, coarsen=2, depth=1),
    "has only 4 elements": lambda f: gl.map_chunks(f, X, depth=5),
    "`depth` is -1": lambda f: gl.map_chunks(f, X, depth=-1),
    "`boundary` is 'wrap'": lambda f: gl.map_chunks(f, X, depth=1, boundary="wrap"),
    "dtype complex64": lambda f: gl.map_chunks(f, X.astype("c8")),
    "`boundary` is NaN, which input 1, of dtype int16": lambda f: gl.map_chunks(
        f, X, X.astype("i2"), depth=1, boundary=np.nan
    ),
    "`boundary` is -1, which input 0, of dtype uint8": lambda f: gl.map_chunks(
        f, X.astype("u1"), depth=1, boundary={1: -1}
    ),
    "Input 1 has masked values": lambda f: gl.map_chunks(f, X, np.ma.masked_equal(X, 1)),
    "unknown size": lambda f: gl.map_chunks(f, da.arange(9)[da.arange(9) > 2]),
    "different lengths along 'dim_0'": lambda f: gl.map_chunks(f, *map(xr.DataArray, (X, X[0]))),
    r"\(2, 4, 6\), which doesn't broadcast to": lambda f: gl.map_chunks(
        f, xr.DataArray(X), np.stack([X, X])
    ),
    "different lengths along 'dim_1'": lambda f: gl.map_chunks(
        f, X, *map(xr.DataArray, (X, X[:, :1]))
    ),
    "Input 1 is a Dataset, but input 0": lambda f: gl.map_chunks(f, X, xr.Dataset()),
    "Variable 'u': Another of the Datasets": lambda f: gl.map_chunks(
        f, xr.Dataset({"u": 1}), xr.Dataset({"v": 1})
    ),
    "'u' is a variable of the Dataset": lambda f: gl.map_chunks(
        f, xr.Dataset({"u": 1}), xr.DataArray(X[0], dims="u")
    ),
    "`output_sizes` maps axes": lambda f: gl.map_chunks(f, X, output_sizes=3),
    "`output_sizes` is 0 along axis 1": lambda f: gl.map_chunks(f, X, output_sizes={1: 0}),
    "can't be dropped too": lambda f: gl.map_chunks(f, X, output_sizes={0: 2}, drop_axis=0),
    "can't be coarsened too": lambda f: gl.map_chunks(f, X, output_sizes={0: 2}, coarsen=2),
    "`constants` maps names": lambda f: gl.map_chunks(f, X, constants=[1]),
    "different coordinates along 'x'": lambda f: gl.map_chunks(
        f, *(xr.DataArray([1.0], {"x": [n]}) for n in (1, 2))
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused_before_anything_runs(message):
    with pytest.raises(gl.LaunchError, match=message):
        REFUSED[message](print)


@pytest.mark.parametrize("option", ["constants", "depth", "boundary", "drop_axis", "coarsen"])
def test_an_array_in_place_of_an_option_is_refused(option):
    with pytest.raises(gl.LaunchError, match=f"`{option}`|no axis array"):
        gl.map_chunks(print, X, **{option: np.array([1, 1])})


def test_a_chunk_that_is_too_large_gets_a_chunking_that_fits(xp, monkeypatch):
    if xp is np:
        monkeypatch.setenv("GPULAB_CHUNK_MB", "1000")
    x = da.ones((100, 40_000, 40_000), chunks=-1, dtype="f4")
    with pytest.raises(
        gl.DeviceError, match=r"\(100, 40000, 40000\) needs 616,455 MiB.*Rechunk to \(100, "
    ) as caught:
        gl.map_chunks(time_mean[boxes], x, drop_axis=0)
    chunks = eval(caught.value.message.rpartition("Rechunk to ")[2][:-1])
    assert gl.map_chunks(time_mean[boxes], x.rechunk(chunks), drop_axis=0).shape == x.shape[1:]


LAYOUTS = [
    {"zarr_format": 2, "chunks": (2, 9, 11)},
    {"zarr_format": 3, "chunks": (1, 4, 4), "shards": (2, 12, 16)},
    {"compressors": None},
]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_zarr_to_zarr(lazy, zarr, layout, tmp_path):
    x = normal(4, 25, 29)
    source = zarr.create_array(tmp_path / "source", data=x, **layout)
    assert isinstance(gl.map_chunks(smooth[boxes], source), da.Array)
    result = gl.map_chunks(smooth[boxes], lazy(source, (1, 10, 14)), depth=(0, 1, 1))
    made = gl.to_zarr(result, tmp_path / "new", **layout)
    assert (made.metadata.zarr_format, made.shards) == (
        layout.get("zarr_format", 3),
        layout.get("shards"),
    )
    assert_equal(zarr.open(tmp_path / "new")[:], smoothed(x))
    existing = zarr.create_array(
        tmp_path / "existing", shape=x.shape, dtype="f4", chunks=(2, 5, 5), shards=(4, 15, 15)
    )
    assert_equal(gl.to_zarr(result, existing)[:], smoothed(x))


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("layout", LAYOUTS[:2], ids=str)
def test_xarray_to_zarr(zarr, climate, layout, tmp_path):
    climate.chunk({"lat": 7}).to_zarr(tmp_path / "source", encoding={"wind": {"scale_factor": 2.0}})
    source = xr.open_zarr(tmp_path / "source")
    result = gl.map_chunks(halve[boxes], source.drop_vars("area"), coarsen={"lat": 2})
    gl.to_zarr(result, tmp_path / "new", **layout)
    xr.testing.assert_identical(
        xr.open_zarr(tmp_path / "new", consolidated=False).compute(), result.compute()
    )


def test_nothing_is_overwritten_by_accident(zarr, climate, tmp_path):
    kept = gl.to_zarr(da.ones(4), tmp_path / "kept")
    for array in (da.zeros(4), climate):
        with pytest.raises(gl.LaunchError, match="holds data already"):
            gl.to_zarr(array, tmp_path / "kept")
    with pytest.raises(gl.LaunchError, match=r"shape \(5,\), but the target has \(4,\)"):
        gl.to_zarr(da.zeros(5), kept)
    with pytest.raises(gl.LaunchError, match="read-only"):
        gl.to_zarr(da.zeros(4), zarr.open(tmp_path / "kept", mode="r"))
    assert_equal(kept[:], 1)


def test_a_long_run_shows_progress(lazy, zarr, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("gpulab.chunks.progress.QUIET_S", 0)
    seen, x = [], lazy(np.ones(40, "f4"), 4)
    stop = events.subscribe(seen.append)
    gl.to_zarr(gl.map_chunks(add[cover], x, x, constants={"T": 4}), tmp_path / "out")
    stop()
    assert [event.done for event in seen] == list(range(seen[0].total + 1))
    assert f"{seen[0].total} of {seen[0].total} tasks" in capsys.readouterr().err


def test_a_failed_write_stops_its_tasks_and_leaves_nothing(lazy, zarr, tmp_path):
    log, target = tmp_path / "log", tmp_path / "out"
    log.mkdir()

    def fails_first(x, out):
        if not (log / "failed").exists() or (log / "failed").read_text() == str(x[0]):
            (log / "failed").write_text(str(x[0]))
            time.sleep(0.1)
            raise ValueError("boom")
        (log / f"{x[0]} began").touch()
        time.sleep(0.4)
        (log / f"{x[0]} ended").touch()
        out[...] = 1

    x = lazy(np.arange(40.0), 2)
    with pytest.raises(ValueError, match="boom"):
        gl.to_zarr(gl.map_chunks(fails_first, x), target)
    logged = sorted(log.iterdir())
    assert len(list(log.glob("*began"))) == len(list(log.glob("*ended"))) < 19
    assert not target.exists()
    assert_equal(gl.to_zarr(x, target, chunks=40)[:], np.arange(40))
    assert sorted(log.iterdir()) == logged


def test_a_relative_path_means_this_process_s_folder(cluster, zarr, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source = zarr.create_array("source", data=np.arange(1.0, 5), chunks=(2,))
    result = gl.map_chunks(lambda x, out: np.copyto(out, x), source)
    existing = zarr.create_array("existing", shape=(4,), dtype="f8")
    with dask.config.set(scheduler=cluster):
        for target in ("new", zarr.storage.LocalStore("store"), existing):
            gl.to_zarr(result, target)
    for name in ("new", "store", "existing"):
        assert_equal(zarr.open(tmp_path / name)[:], [1, 2, 3, 4])
    monkeypatch.chdir("new")
    with pytest.raises(gl.LaunchError, match="opened by a relative path"):
        gl.to_zarr(result, existing)


def test_a_target_out_of_the_workers_reach_is_refused_before_work(cluster, zarr, tmp_path):
    class OwnDisk(zarr.storage.LocalStore):
        """The same path is another folder on a worker."""

        def __reduce__(self):
            return zarr.storage.LocalStore, (tmp_path / "elsewhere",)

    result = gl.map_chunks(lambda x, out: (tmp_path / "ran").touch(), da.ones(4))
    files, existing = {}, zarr.create_array({}, data=np.arange(4.0))
    with zarr.storage.ZipStore(tmp_path / "zip", mode="w") as zipped:
        for target in (files, existing, zipped, f"memory://{tmp_path}", OwnDisk(tmp_path / "own")):
            with dask.config.set(scheduler=cluster), pytest.raises(gl.Error, match="can't reach"):
                gl.to_zarr(result, target)
    assert (files, os.listdir(tmp_path)) == ({}, ["zip"])
    assert_equal(existing[:], np.arange(4))


@pytest.fixture
def two_workers(workers):
    """One that was killed earlier doesn't come back."""
    if len(workers.nthreads()) < 2:
        workers.cluster.scale(len(workers.cluster.worker_spec) + 1)
        workers.wait_for_workers(2, 60)


def test_a_worker_killed_midway_changes_nothing(xp, two_workers, cluster, zarr, tmp_path, request):
    x, killed = normal(24, 40, 40), []
    source = zarr.create_array(tmp_path / "in", data=x, chunks=(1, 7, 20), shards=(2, 14, 40))
    result = gl.map_chunks(smooth[boxes], gl.from_zarr(source, chunks=(1, 14, 40)), depth=(0, 1, 1))
    victim = next(iter(cluster.run(os.getpid).values()))

    def kill(event):
        if event.done == 2:
            os.kill(victim, signal.SIGKILL)
            killed.append(event.total)

    request.addfinalizer(events.subscribe(kill))
    with dask.config.set(scheduler=cluster):
        written = gl.to_zarr(result, tmp_path / "out", chunks=(1, 8, 8), shards=(1, 24, 40))
    assert killed == [48]
    assert_equal(written[:], smoothed(x))


def test_peak_memory_stays_flat_at_ten_times_the_data(zarr, tmp_path):
    def peak(count):
        source = zarr.create_array(
            shape=(count * 2**18,), chunks=2**18, dtype="f4", fill_value=1, store={}
        )
        result = gl.map_chunks(add[cover], source, source, constants={"T": 1024}, depth=1)
        tracemalloc.start()
        with dask.config.set(scheduler="threads", num_workers=2):
            assert gl.to_zarr(result, tmp_path / str(count))[-1] == 2
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    assert peak(160) < 2 * peak(16)


def test_zarr_to_zarr_takes_no_more_memory_at_ten_times_the_data(xp, zarr, tmp_path):
    """The data grows by 72 MiB. Dask's graph grows a little, and a GPU's pool holds its peak."""
    values = normal(2**18).round(1)

    def peak(count):
        layout = {"chunks": (2**16,), "shards": (2**18,)}
        source = tmp_path / f"in {count}"
        gl.to_zarr(da.tile(da.from_array(values), count), source, **layout)
        x = gl.from_zarr(source, chunks=2**19)
        result = gl.map_chunks(add[cover], x, x, constants={"T": 1024})
        tracemalloc.start()
        with dask.config.set(scheduler="threads", num_workers=1):
            written = gl.to_zarr(result, tmp_path / str(count), **layout)
        _, host = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert_equal(written[-(2**18) :], 2 * values)
        return host, 0 if xp is np else xp.get_default_memory_pool().total_bytes()

    peak(2)
    small, large = peak(8), peak(80)
    assert large[0] - small[0] < 4 * values.nbytes
    assert large[1] - small[1] < 8 * values.nbytes


@pytest.mark.parametrize("on_cluster", [False, True])
def test_a_stored_climatology_on_another_grid(xp, on_cluster, zarr, tmp_path, request):
    ndimage = pytest.importorskip("scipy.ndimage")
    months = xr.DataArray(np.arange(36) % 12, dims="time")
    made = xr.Dataset({"t": (("time", "y", "x"), 280 + 5 * normal(36, 20, 30))})
    made["t"][:, 4:6, 7] = np.nan
    packed = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -9999}
    encoding = {"t": packed | {"chunks": (6, 10, 10), "shards": (12, 20, 10)}}
    made.to_zarr(tmp_path / "in", encoding=encoding, consolidated=False)

    def by_month(x, out):
        out[...] = x.reshape(-1, *out.shape).mean(0)

    source = gl.from_zarr(tmp_path / "in", chunks={"time": -1, "x": 10})
    rows, columns = np.meshgrid(
        np.linspace(-1.1, 18.3, 17), np.linspace(28.6, 0.2, 23), indexing="ij"
    )
    result = gl.remap(gl.map_chunks(by_month, source, output_sizes={"time": 12}), rows, columns)
    with dask.config.set(scheduler=request.getfixturevalue("cluster") if on_cluster else "threads"):
        written = gl.to_zarr(result, tmp_path / "out", chunks=(1, 8, 8), shards=(4, 16, 16))
    means = (
        xr.open_zarr(tmp_path / "in", consolidated=False, chunks=None)["t"]
        .groupby(months.rename("month"))
        .mean()
    )
    expected = [
        ndimage.map_coordinates(x, [rows, columns], order=1, cval=np.nan) for x in means.values
    ]
    np.testing.assert_allclose(written["t"][:], expected, rtol=1e-9)
