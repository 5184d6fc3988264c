"""`gl.remap`, against SciPy. tests/test_chunks.py has it on a cluster."""

import tracemalloc

import numpy as np
import pytest
from support import assert_equal, normal

import gpulab as gl
from gpulab.chunks.remapping import kernel, tasks
from gpulab.runtime.call import intercepted

da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")
ndimage = pytest.importorskip("scipy.ndimage")

ORDERS = {"nearest": 0, "bilinear": 1}


def scipys(x, rows, columns, method="bilinear"):
    points = np.array(np.broadcast_arrays(rows, columns), "f8")
    layers = np.asarray(x, "f8").reshape(-1, *x.shape[-2:])
    found = [ndimage.map_coordinates(a, points, order=ORDERS[method], cval=np.nan) for a in layers]
    return np.reshape(found, x.shape[:-2] + points.shape[1:])


def assert_close(got, expected):
    np.testing.assert_allclose(gl.to_numpy(got), expected, atol=2e-6, rtol=2e-6)


def turned(height=30, width=34):
    """A grid at an angle, whose corners lie outside a source of 23 by 31."""
    i, j = np.meshgrid(np.arange(height) - 15.0, np.arange(width) - 17.0, indexing="ij")
    return 11.1 + 0.83 * i + 0.41 * j, 15.2 - 0.41 * i + 0.83 * j


def counted(x, chunks, reads):
    def read(chunk, block_id=None):
        reads.append(block_id)
        return chunk

    return da.from_array(x, chunks).map_blocks(read, meta=x[(slice(0),) * x.ndim])


@pytest.mark.parametrize("method", ORDERS)
def test_it_matches_scipy(xp, method):
    x, (rows, columns) = normal(2, 11, 23, 31), turned()
    x[:, :, 5:8, 9] = np.nan
    source = da.from_array(x, (1, 9, (4, 10, 1, 8), (20, 11)))
    result = gl.remap(source, rows, da.from_array(columns, 17), method=method)
    assert (result.dtype, result.chunks) == ("f4", ((1, 1), (9, 2), (17, 13), (17, 17)))
    assert_close(result.compute(), scipys(x, rows, columns, method))


def test_chunks_on_the_device_stay_there(xp):
    x, (rows, columns) = normal(2, 23, 31), turned(60)  # the last chunks are all outside
    there = lambda array: da.from_array(xp.asarray(array), 17, asarray=False)
    for given in (
        (there(x), rows, columns),
        (x, there(rows), columns),
        (xp.asarray(x), rows, columns),
    ):
        result = gl.remap(*given).compute()
        assert isinstance(result, xp.ndarray)
        assert_close(result, scipys(x, rows, columns))
    backwards = gl.remap(there(x)[:, ::-1], there(rows[:, :1]), there(columns[0])).compute()
    assert_close(backwards, scipys(x[:, ::-1], rows[:, :1], columns[0]))


@pytest.mark.parametrize("method", ORDERS)
def test_edges_and_indices_that_are_no_numbers(xp, method):
    x, tiny = normal(4, 6).astype("f8"), 1e-12
    rows = np.array([0, 3, 0.5, 1.5, 2.5, -0.0, -tiny, 3 + tiny, -0.4, 3.4, 1e300, 2.0**32])
    columns = np.array([0, 5, 2.5, 5 + tiny, -tiny])
    result = gl.remap(da.from_array(x, 2), rows[:, None], columns, method=method).compute()
    np.testing.assert_allclose(result[:-2], scipys(x, rows[:-2, None], columns, method), 1e-14)
    assert np.isfinite(result).sum() == 6 * 3
    odd = np.array([np.nan, np.inf, -np.inf, 1])
    found = gl.remap(x, odd[:, None], odd, method=method).compute()
    assert np.isfinite(found).sum() == 1
    assert found[3, 3] == x[1, 1]


def test_a_neighbour_of_weight_zero_plays_no_part(xp):
    x = normal(5, 7)
    x[2, 3], x[1, 1] = np.nan, np.inf
    assert_equal(gl.remap(da.from_array(x, 3), np.arange(5)[:, None], np.arange(7)).compute(), x)
    between = gl.remap(x, np.array([1.0, 1.5, 0.5]), np.array([2.5, 3, 1])).compute()
    assert_close(between, [(x[1, 2] + x[1, 3]) / 2, np.nan, np.inf])


@pytest.mark.parametrize(
    ("dtype", "wanted"),
    [("u1", "f4"), (">i2", "f4"), ("?", "f4"), ("f2", "f4"), ("bfloat16", "f4"), ("i4", "f8")],
)
def test_other_dtypes_give_floats(xp, dtype, wanted):
    x = np.array([[0, 200], [255, 1]]).astype(dtype)
    rows, columns = np.array([0, 0.25, 2], "f4"), np.array([1, 0, 0], "u2")
    result = gl.remap(x, rows, columns).compute()
    assert result.dtype == wanted
    assert_close(result, scipys(x, rows, columns))


def test_indices_keep_their_precision_on_a_vast_grid(xp):
    def chunk(block_id=None):
        return np.tile(np.arange(2**15, dtype="f4") % 2, (2, 1))

    x = da.map_blocks(chunk, chunks=((2,), (2**15,) * 2**10), dtype="f4")
    assert_equal(gl.remap(x, np.zeros(2), 2**25 - np.array([1.75, 1])).compute(), [0.25, 1])


def test_shapes_with_little_in_them():
    x = normal(3, 1, 1)
    assert_equal(gl.remap(x, np.array(0.0), np.array(0.0)).compute(), x[:, 0, 0])
    assert_equal(gl.remap(x[0], np.array(0.0), np.array(0.0)).compute(), x[0, 0, 0])
    assert gl.remap(x, np.zeros((0, 2)), np.zeros(2)).compute().shape == (3, 0, 2)
    assert gl.remap(x[:0], np.zeros(2), np.zeros(2)).compute().shape == (0, 2)
    assert np.isnan(gl.remap(x[:, :0], np.zeros(2), np.zeros(2)).compute()).all()


def test_only_the_chunks_that_are_needed_are_read():
    x, reads = normal(2, 40, 80), []
    source = counted(x, (1, 10, 10), reads)
    # The first chunk crosses the dateline, the second is a diagonal, and the third is outside.
    rows = da.from_array(np.array([3.5, 3.5, 9, 9, 5, 15, 25, 29.5, -1, -1, 40, np.nan]), 4)
    columns = np.array([78.5, 79, 0, 9, 5, 15, 25, 35, 1, 2, 3, 4])
    result = gl.remap(source, rows, columns)
    assert not reads
    wanted = [[(0, 0), (0, 7)], [(0, 0), (1, 1), (2, 2), (2, 3), (3, 3)], []]
    for number, chunks in enumerate(wanted):
        reads.clear()
        found = result.blocks[1, number].compute()
        assert sorted(reads) == [(1, *chunk) for chunk in chunks]
        part = slice(4 * number, 4 * number + 4)
        assert_close(
            found, scipys(x[1:], np.nan_to_num(rows[part].compute(), nan=-1), columns[part])
        )
    reads.clear()
    result.compute()
    assert len(reads) == len(set(reads)) == 12


@pytest.mark.parametrize("method", ORDERS)
def test_a_chunk_that_needs_much_is_a_sum_of_tasks(xp, monkeypatch, method):
    monkeypatch.setattr(tasks, "_TASK_BYTES", 3 * 4 * 6 * 8)
    x, (rows, columns) = normal(23, 31), turned()
    x[11, 15] = np.nan
    result = gl.remap(da.from_array(x, (6, 8)), da.from_array(rows, -1), columns, method=method)
    assert_close(result.compute(), scipys(x, rows, columns, method))


def test_memory_stays_flat_when_one_chunk_needs_the_whole_source(monkeypatch):
    monkeypatch.setattr(tasks, "_TASK_BYTES", 2**20)

    def peak(count):
        chunks = (512,) * count, (512,)
        x = da.map_blocks(lambda: np.ones((512, 512), "f4"), chunks=chunks, dtype="f4")
        result = gl.remap(x, np.linspace(0, len(x) - 1, 400), np.linspace(0, 511, 400))
        tracemalloc.start()
        try:
            assert_close(result.compute(num_workers=2), 1)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(2)
    assert peak(40) < 3 * peak(4)


def test_a_zarr_source():
    x, (rows, columns) = normal(23, 31), turned()
    stored = [
        pytest.importorskip("zarr").create_array({}, data=a, chunks=(16, 16)) for a in (x, rows)
    ]
    assert_close(gl.remap(*stored, columns).compute(), scipys(x, rows, columns))


@pytest.fixture
def model():
    links = {"grid_mapping": "crs", "cell_measures": "area: area", "units": "K"}
    variables = {
        "tas": (("time", "lat", "lon"), normal(2, 23, 31), links),
        "height": (("lon", "lat"), normal(31, 23, seed=1)),
        "area": (("lat", "lon"), np.ones((23, 31))),
        "zonal": ("lat", np.ones(23)),
        "days": ("time", [31, 28]),
        "crs": ((), 0),
    }
    coords = {"time": [1, 2], "lat": np.arange(23.0), "lon": np.arange(31.0), "level": 2}
    return xr.Dataset(variables, coords, {"title": "test"})


def test_xarray_takes_the_grid_of_the_indices(model):
    coords = {"y": np.arange(30) * 1e3, "x": np.arange(34) * 1e3, "polar": 0}
    rows, columns = (xr.DataArray(a, coords, ("y", "x")) for a in turned())
    rows.attrs["grid_mapping"] = "polar"
    result = gl.remap(model.chunk(lat=12), rows, columns.T.chunk(x=17))
    assert set(result.variables) == {"tas", "height", "days", "time", "level", "y", "x", "polar"}
    assert (result.tas.dims, result.attrs) == (("time", "y", "x"), {"title": "test"})
    assert result.tas.attrs == {"grid_mapping": "polar", "units": "K"}
    assert_equal(result.x.values, coords["x"])
    assert_close(result.tas.values, scipys(model.tas.values, *turned()))
    assert_close(result.height.values, scipys(model.height.values.T, *turned()))
    assert model.tas.attrs["grid_mapping"] == "crs"
    bare = gl.remap(model.tas.values, rows, columns)
    assert (bare.dims, bare.name) == (("layer_0", "y", "x"), None)
    assert_equal(bare.values, result.tas.values)


def test_the_indices_names_never_cost_a_dataset_its_data(model):
    at = xr.DataArray([0.0, 1], dims="p", name="tas")
    result = gl.remap(model.assign(member=1), at.assign_coords(member=2), at)
    assert (set(result), result.member) == ({"tas", "height", "days"}, 2)
    for name in ("tas", "days"):
        with pytest.raises(gl.LaunchError, match=f"'{name}' is a variable of the Dataset"):
            gl.remap(model, at, at.assign_coords({name: ("p", [7, 8])}))


def test_xarray_matches_interp(model):
    rows, columns = xr.DataArray([0.5, 7.25], dims="y"), xr.DataArray([3.0, 4.5, 29], dims="x")
    expected = model.tas.interp(lat=rows, lon=columns).drop_vars(["lat", "lon"])
    xr.testing.assert_allclose(gl.remap(model.tas, rows, columns).compute(), expected, atol=1e-6)
    unnamed = gl.remap(model.tas, rows.values[:, None], columns.values)
    assert (unnamed.dims, set(unnamed.coords)) == (model.tas.dims, {"time", "level"})
    assert gl.remap(model.tas, rows.values, rows.values).dims == ("time", "points")


X, AT = np.ones((2, 4, 6), "f4"), np.zeros(3)
REFUSED = {
    "`method` is 'cubic'": lambda: gl.remap(X, AT, AT, method="cubic"),
    "two axes or more": lambda: gl.remap(AT, AT, AT),
    r"\(3,\) and `columns` has \(2,\)": lambda: gl.remap(X, AT, AT[1:]),
    "`rows` is a list": lambda: gl.remap(X, [0], AT),
    "`columns` has dtype bool": lambda: gl.remap(X, AT, AT > 0),
    "`x` has dtype complex64": lambda: gl.remap(X.astype("c8"), AT, AT),
    "`x` has masked values": lambda: gl.remap(np.ma.masked_equal(X, 1), AT, AT),
    "`rows` has masked values": lambda: gl.remap(X, np.ma.masked_equal(AT, 0), AT),
    "unknown size": lambda: gl.remap(X, da.arange(9)[da.arange(9) > 2], AT),
    "only on Dask": lambda: gl.remap(pytest.importorskip("cubed").ones((2, 2)), AT, AT),
    "at most 2,147": lambda: gl.remap(da.ones((2**16, 2**16), chunks=-1), AT, AT),
    "'dim_0', which `x` keeps": lambda: gl.remap(xr.DataArray(X), xr.DataArray(AT), AT),
    "`rows` runs along 'lat'": lambda: gl.remap(
        xr.DataArray(X[0], dims=("lon", "lat")), *(xr.DataArray(AT, dims=d) for d in ("lat", "lon"))
    ),
    "have 3 axes": lambda: gl.remap(xr.DataArray(X), X, X),
    "`rows` is a Dataset": lambda: gl.remap(X, xr.Dataset(), AT),
    "`columns` has shape": lambda: gl.remap(X, xr.DataArray(AT), AT[:, None]),
    "ends in the dimensions": lambda: gl.remap(
        xr.Dataset({"a": (("y", "x"), X[0]), "b": (("y", "z"), X[0])}), AT, AT
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_bad_input_is_refused(message):
    with pytest.raises(gl.LaunchError, match=message):
        REFUSED[message]()


def test_the_kernel_has_no_finding_and_compiles_for_a_gpu():
    pieces = [kernel.Piece(range(2, 9), range(3)), kernel.Piece(range(9, 12), range(20, 31))]
    values = [normal(3, len(rows), len(columns)) for rows, columns in pieces]
    arrays = kernel.table_for(pieces), *turned(), *values, np.zeros((3, 30, 34), "f4")
    calls = []
    with intercepted(lambda call, _: calls.append(call)):
        kernel.fill(np, pieces, (23, 31), False, *arrays)
    assert not gl.check(calls[0]).findings
    assert gl.inspect(calls[0]).registers


def test_indices_that_are_all_outside_get_a_warning():
    with pytest.warns(RuntimeWarning, match="every point lies outside the 4 × 6"):
        assert np.isnan(gl.remap(X, AT - 45, AT).compute()).all()
