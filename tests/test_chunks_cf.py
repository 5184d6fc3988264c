"""CF's packing, links and metadata through `gl.map_chunks` and `gl.to_zarr`, beside xarray."""

import numpy as np
import pytest
from support import assert_equal

import gpulab as gl

da = pytest.importorskip("dask.array")
xr = pytest.importorskip("xarray")

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")
PACKED = {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -32768}
SCALED_FLOAT = {"dtype": "f4", "scale_factor": 2.0, "_FillValue": -9999.0}


@pytest.fixture
def zarr():
    return pytest.importorskip("zarr")


def double(x, out):
    out[...] = 2 * x


def opened(store, **options):
    return xr.open_zarr(store, consolidated=False, **options)


def model_output():
    days = np.arange("2000-01-01", "2000-01-06", dtype="M8[D]").astype("M8[ns]")
    links = {"grid_mapping": "crs", "cell_measures": "area: area", "ancillary_variables": "flag"}
    grid, values = ("time", "y", "x"), 270 + np.arange(96.0).reshape(4, 4, 6) / 4
    values[0, 0, 0] = np.nan
    dataset = xr.Dataset(
        {
            "tas": (grid, values, links),
            "flag": (grid, np.ones((4, 4, 6), "i1")),
            "area": (("y", "x"), np.full((4, 6), 2.5)),
            "time_bnds": (("time", "nv"), np.stack([days[:-1], days[1:]], 1)),
            "y_bnds": (("y", "nv"), np.arange(4)[:, None] + [-0.5, 0.5]),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {
            "time": ("time", days[:-1], {"bounds": "time_bnds"}),
            "y": ("y", np.arange(4), {"bounds": "y_bnds"}),
            "height": 2.0,
        },
    )
    dataset.time.encoding = {"units": "hours since 2000-01-01"}
    dataset.tas.encoding = dict(PACKED)
    dataset.area.encoding = {"dtype": "u1", "scale_factor": 0.5, "_FillValue": 255}
    return dataset


ENCODINGS = [
    {},
    {"dtype": "f4"},
    {"dtype": "f4", "_FillValue": -9999.0},
    {"dtype": "i4", "_FillValue": -9999},
    {"dtype": "i2", "missing_value": -1},
    {"dtype": "i2", "scale_factor": 0.125},
    {"dtype": "u1", "scale_factor": 0.5, "add_offset": 200.0, "_FillValue": 255},
    {"dtype": "i1", "scale_factor": 2.0, "_Unsigned": "true", "_FillValue": -1},
    PACKED,
]


@pytest.mark.filterwarnings("ignore:saving variable")
@pytest.mark.parametrize("seed", range(2 * len(ENCODINGS)))
def test_it_stores_what_xarray_stores(zarr, seed):
    random = np.random.default_rng(seed)
    encoding, zarr_format = ENCODINGS[seed // 2], 2 + seed % 2
    sizes = {dim: int(random.integers(1, 7)) for dim in "tyx"[: random.integers(1, 4)]}

    def some_chunks():
        return {dim: int(random.integers(n // 3 + 1, n + 2)) for dim, n in sizes.items()}

    def some_values():
        values = random.uniform(220, 320, tuple(sizes.values()))
        if "_FillValue" in encoding or "missing_value" in encoding or not encoding:
            values[random.random(values.shape) < 0.2] = np.nan
        return xr.DataArray(values, dims=list(sizes), name="v", attrs={"units": "K"})

    def assert_same_stores():
        for decoded in (False, True):
            got, wanted = (opened(s, decode_cf=decoded, chunks=None) for s in (ours, theirs))
            xr.testing.assert_identical(got, wanted)
            assert got.v.dtype == wanted.v.dtype

    first = some_values().assign_coords(t=np.arange(sizes["t"]) * 0.5, level=3)
    first.encoding = dict(encoding)
    options = {"chunks": some_chunks(), "zarr_format": zarr_format}
    if zarr_format == 3 and random.random() < 0.5:
        options["shards"] = {"t": 2 * options["chunks"]["t"]}
    ours, theirs = {}, {}
    group = gl.to_zarr(first.chunk(some_chunks()), ours, **options)
    first.to_dataset().to_zarr(theirs, zarr_format=zarr_format, consolidated=False)
    assert group["v"].chunks == tuple(options["chunks"].values())
    assert_same_stores()

    second = some_values().transpose(*random.permutation(list(sizes)))
    gl.to_zarr(second.chunk(some_chunks()), group["v"])
    # xarray can't append to what it writes with a `missing_value`, so this writes anew.
    first.copy(data=second.transpose(*sizes).values).to_dataset().to_zarr(
        theirs, mode="w", zarr_format=zarr_format, consolidated=False
    )
    assert_same_stores()


def target_with(zarr, encoding, zarr_format=3):
    store = {}
    dataset = xr.Dataset(
        {"v": ("x", np.full(2, 1, "i1") if "add_offset" not in encoding else [280.0] * 2)}
    )
    dataset.v.encoding = dict(encoding)
    gl.to_zarr(dataset, store, zarr_format=zarr_format)
    return zarr.open_array(store, path="v"), store


@pytest.mark.parametrize(
    ("encoding", "value", "message"),
    [
        (PACKED, 700.0, "has 700.0, which doesn't fit int16, scale_factor=0.01"),
        (PACKED, np.inf, "has inf"),
        (PACKED, 280 - 327.68, "would read back as nan"),
        (SCALED_FLOAT, -19998.0, "has -19998.0, .* would read back as nan"),
        (SCALED_FLOAT, -19998.0001, "would read back as nan"),
        ({"dtype": "f8", "add_offset": 280.0, "missing_value": -1.0}, 279, "read back as nan"),
        ({"dtype": "i4"}, np.nan, "has NaN.*no _FillValue"),
        ({"dtype": "u1"}, -1, "has -1, which doesn't fit uint8"),
        ({"dtype": "i8"}, 2.0**70, "doesn't fit int64"),
        ({"dtype": "f4"}, 1e300, "would read back as inf"),
        ({"dtype": "f8"}, 1j, "imaginary part"),
    ],
)
@pytest.mark.parametrize("zarr_format", [2, 3])
def test_a_value_that_does_not_fit_is_refused(zarr, encoding, value, message, zarr_format):
    target, _ = target_with(zarr, encoding, zarr_format)
    before, values = target[:], da.from_array(np.array([value, value]))
    with pytest.raises(gl.LaunchError, match=message):
        gl.to_zarr(values, target)
    assert_equal(target[:], before)


@pytest.mark.parametrize(
    ("encoding", "values", "wanted"),
    [
        ({"dtype": "i2"}, [1.6, -2.6], [2, -3]),
        ({"dtype": "i4", "_FillValue": -2147483647}, np.array([np.nan, 1], "f4"), [np.nan, 1]),
        ({"dtype": "i2", "_FillValue": -9}, [-9.0, 1], [np.nan, 1]),
        ({"dtype": "i8", "_FillValue": -9}, [1, 2], [1, 2]),
        ({"dtype": "i1", "_Unsigned": "true"}, np.array([200, 1], "u1"), [200, 1]),
        (PACKED, [281, 282], [281, 282]),
        (SCALED_FLOAT, [np.nan, -9999], [np.nan, -9999]),
        ({"dtype": "f4", "_FillValue": 1e20}, [1e20, 1], [np.nan, 1]),
    ],
)
def test_values_that_fit_come_back(zarr, encoding, values, wanted):
    target, store = target_with(zarr, encoding)
    gl.to_zarr(da.from_array(np.array(values)), target)
    assert_equal(opened(store).v.values, wanted)


def test_a_stale_packing_is_refused_by_the_variable_s_name(zarr, tmp_path):
    dataset = model_output()
    dataset.tas.values *= 10
    for source in (dataset, dataset.chunk()):
        with pytest.raises(gl.LaunchError, match=r"Variable 'tas' has 2702\.5.*drop_encoding"):
            gl.to_zarr(source, tmp_path / "out")
    gl.to_zarr(dataset.drop_encoding(), tmp_path / "out")
    xr.testing.assert_equal(opened(tmp_path / "out").tas, dataset.tas)


@pytest.mark.parametrize(
    ("values", "encoding"),
    [
        ([1, np.nan], {"_FillValue": np.nan, "missing_value": -999.0}),
        ([1, np.nan], {"dtype": "i2", "_FillValue": -1, "missing_value": -2}),
        (np.array([1, 200], "u1"), {"dtype": "i1", "_Unsigned": "true"}),
        (["a", "longer"], {"dtype": np.dtype("U1")}),
    ],
)
def test_encodings_that_xarray_reads_but_would_not_write_back(zarr, values, encoding):
    array, store = xr.DataArray(values, name="v"), {}
    array.encoding = encoding
    gl.to_zarr(array.chunk(), store, zarr_format=2)
    xr.testing.assert_identical(opened(store).v, array)
    assert array.encoding == encoding


@pytest.mark.filterwarnings("ignore:saving variable")
def test_coordinates_and_times_that_outgrow_their_dtype_are_refused(zarr):
    dataset = model_output()
    dataset.time.encoding = {"units": "hours since 1990-01-01", "dtype": "i2"}
    with pytest.raises(gl.LaunchError, match="Variable 'time' has 2000-01-01"):
        gl.to_zarr(dataset, {})
    dataset.time.encoding["dtype"] = "i4"
    assert gl.to_zarr(dataset, {})["time"].dtype == "i4"
    dataset.y.encoding = {"dtype": "i1", "scale_factor": 0.01}
    with pytest.raises(gl.LaunchError, match="Variable 'y' has 2"):
        gl.to_zarr(dataset, {})


def test_dimension_names_times_and_encoded_sources(zarr):
    dataset, store = model_output(), {}
    group = gl.to_zarr(dataset, store)
    with pytest.raises(gl.LaunchError, match=r"dimensions \('time', 'x', 'z'\), but the target"):
        gl.to_zarr(dataset.tas.rename(y="x", x="z"), group["tas"])
    later = dataset.time_bnds + np.timedelta64(48, "h")
    gl.to_zarr(later, group["time_bnds"])
    assert_equal(opened(store).time_bnds.values, later.values)
    with pytest.raises(gl.LaunchError, match="aren't whole days"), pytest.warns(UserWarning):
        gl.to_zarr(later + np.timedelta64(1, "s"), group["time_bnds"])
    raw = opened(store, mask_and_scale=False).compute()
    xr.testing.assert_equal(opened(gl.to_zarr(raw.chunk(), {}).store).tas, opened(store).tas)
    gl.to_zarr(raw.tas, group["tas"])
    assert_equal(group["tas"][:], raw.tas.values)
    with pytest.raises(gl.LaunchError, match=r"still encoded, with scale_factor=0\.01"):
        gl.to_zarr(raw.tas, group["flag"])


@pytest.mark.parametrize(("decode_coords", "formats"), [(True, (2, 3)), ("all", (3, 2))])
def test_a_new_store_keeps_links_and_unchanged_packing(zarr, decode_coords, formats):
    source, new = {}, {}
    model_output().to_zarr(source, zarr_format=formats[0], consolidated=False)
    result = gl.map_chunks(double, opened(source, decode_coords=decode_coords))
    gl.to_zarr(result, new, zarr_format=formats[1])
    before, after = opened(source), opened(new)
    xr.testing.assert_identical(after, before.assign(tas=before.tas.copy(data=2 * before.tas)))
    assert (after.area.encoding["dtype"], after.area.encoding["scale_factor"]) == ("u1", 0.5)
    assert after.tas.encoding["dtype"] == "f8"


def test_links_go_with_their_variables_and_the_input_is_untouched():
    dataset = model_output()
    result = gl.map_chunks(lambda x, out: None, dataset, coarsen={"y": 2})
    assert set(result) == {"tas", "time_bnds", "crs"}
    assert (result.tas.attrs, result.y.attrs) == ({"grid_mapping": "crs"}, {})
    assert result.time.attrs == {"bounds": "time_bnds"}
    assert result.time.encoding == dataset.time.encoding
    assert_equal(result.y.values, [0.5, 2.5])
    xr.testing.assert_identical(dataset, model_output())


def test_bounds_and_labels_of_the_data_s_own_rank_are_not_mapped():
    dataset = model_output().isel(x=0)
    dataset["label"] = dataset.flag.astype(str)
    result = gl.map_chunks(double, dataset).compute()
    xr.testing.assert_equal(result, dataset.assign(tas=2 * dataset.tas))


def test_indexes_are_kept():
    array = xr.DataArray(np.ones((2, 2, 4)), dims=("a", "b", "x"), name="v").stack(cell=("a", "b"))
    array = array.assign_coords(station=("x", [1, 3, 5, 7])).set_xindex("station")
    for source in (array, array.to_dataset()):
        xr.testing.assert_identical(gl.map_chunks(double, source).compute(), 2 * source)
        halved = gl.map_chunks(double, source, coarsen=2)
        assert set(halved.xindexes) == set(source.xindexes)
        assert halved.sel(station=6, a=1).sizes == {"b": 1}


def test_an_error_names_the_variable():
    dataset = xr.Dataset({"good": ("x", np.ones(2)), "count": ("x", [0, 1])})
    with pytest.raises(gl.LaunchError, match="Variable 'count': `boundary` is NaN"):
        gl.map_chunks(double, dataset, depth=1, boundary=np.nan)

    def fails(x, out):
        raise gl.LaunchError("no")

    with pytest.raises(gl.LaunchError, match=r"\[0:2\] of variable 'count': no"):
        gl.map_chunks(fails, dataset)["count"].compute()


def masked_inputs():
    values = np.ma.masked_equal([1.0, 2, -999, 4], -999)
    hidden = da.concatenate(
        [da.ones(2), da.map_blocks(lambda: values, chunks=((4,),), meta=np.ones(0))]
    )
    return da.from_array(values, 2), hidden, xr.DataArray(hidden)


def test_map_chunks_refuses_masked_chunks():
    for array in masked_inputs():
        for options in ({}, {"depth": 1, "boundary": 0}, {"drop_axis": 0}):
            with pytest.raises(gl.LaunchError, match="Input 0 has masked values"):
                gl.map_chunks(lambda x, out: None, array, **options).compute()
    nothing_hidden = np.ma.array([1.0, 2], mask=False)
    for array in (nothing_hidden, da.from_array(nothing_hidden, 1)):
        assert_equal(gl.map_chunks(double, array).compute(), [2, 4])


def test_to_zarr_refuses_masked_chunks(zarr):
    for array in masked_inputs():
        for target in ({}, zarr.create_array({}, shape=array.shape, dtype="f8")):
            with pytest.raises(gl.LaunchError, match="has masked values"):
                gl.to_zarr(array, target)
    assert_equal(gl.to_zarr(da.from_array(np.ma.array([1, 2], mask=False)), {})[:], [1, 2])


def test_a_real_value_that_is_the_fill_value_is_refused(zarr, tmp_path):
    rain = xr.DataArray([0.0, 3, np.nan], dims="x", name="rain").chunk(x=2)
    rain.encoding = {"dtype": "i2", "_FillValue": 0}
    with pytest.raises(gl.LaunchError, match=r"has 0\.0, .* read back as nan"):
        gl.to_zarr(rain, tmp_path / "rain")


@pytest.mark.parametrize("dtype", ["i4", "f8"])
def test_a_time_that_packs_to_the_fill_value_is_refused(zarr, dtype):
    attributes = {"units": "days since 2000-01-02", "missing_value": -1}
    target = zarr.create_array({}, shape=2, dtype=dtype, attributes=attributes)
    days = da.from_array(np.array(["NaT", "2000-01-03"], "M8[ns]"))
    assert_equal(gl.to_zarr(days, target)[:], [-1, 1])
    with pytest.raises(gl.LaunchError, match=r"has 2000-01-01.* would read back as"):
        gl.to_zarr(days - np.timedelta64(2, "D"), target)


def test_nan_is_kept_if_a_float_target_cannot_hold_its_fill_value(zarr):
    target = zarr.create_array({}, shape=2, dtype="f4", attributes={"missing_value": 1e20})
    gl.to_zarr(da.from_array(np.array([np.nan, 1])), target)
    assert_equal(gl.from_zarr(target), [np.nan, 1])


def test_undecoded_times_keep_their_units(zarr):
    days = xr.DataArray([1, 2], dims="x", attrs={"units": "days since 1990-01-01"}).chunk()
    target = zarr.create_array({}, shape=2, dtype="i4", attributes=dict(days.attrs))
    assert_equal(gl.to_zarr(days, target)[:], [1, 2])
    target.attrs["units"] = "hours since 2000-01-01"
    with pytest.raises(gl.LaunchError, match="still encoded, with units='days since"):
        gl.to_zarr(days, target)


def test_a_function_that_returns_its_result_is_refused():
    ones = da.ones(4, chunks=2)
    with pytest.raises(gl.LaunchError, match="left `out` empty"):
        gl.map_chunks(lambda x, out: 2 * x, ones).compute()
    assert_equal(gl.map_chunks(lambda x, out: np.add(x, x, out=out), ones).compute(), [2] * 4)
