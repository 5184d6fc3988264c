"""What gpulab assumes of Zarr, xarray and Cubed. An upgrade that moves any of it fails here."""

import asyncio
from importlib import import_module

import numpy as np
import pytest

pytestmark = pytest.mark.smoke


def fence(library):
    return pytest.importorskip(library), import_module(f"gpulab.chunks.{library}_internals")


def test_our_coroutines_run_on_zarrs_own_loop_also_from_inside_another():
    zarr, internals = fence("zarr")
    loops = set()

    class Watched(zarr.storage.MemoryStore):
        async def set(self, *args, **kwargs):
            loops.add(asyncio.get_running_loop())
            await super().set(*args, **kwargs)

    async def own_loop():
        return asyncio.get_running_loop()

    async def cell():
        return internals.awaited(own_loop())

    zarr.create_array(Watched(), shape=(1,), dtype="f4")
    assert loops == {asyncio.run(cell())}


def test_xarray_packs_values_and_times_with_no_warning_of_nans(recwarn):
    xr, internals = fence("xarray")
    stored, attrs = internals.packed(np.array([1.0, 2.5]), {"scale_factor": 0.5, "dtype": "i2"})
    assert (stored.tolist(), stored.dtype, attrs) == ([2, 5], "i2", {"scale_factor": 0.5})
    days = {"units": "days since 2000-01-01", "dtype": "i4"}
    stored, attrs = internals.packed(np.array(["2000-01-03"], "M8[ns]"), days)
    assert (stored.tolist(), attrs["units"]) == ([2], days["units"])
    assert not [each.message for each in recwarn if each.category is xr.SerializationWarning]


def test_a_fill_value_is_read_as_xarray_wrote_it():
    (xr, internals), zarr = fence("xarray"), pytest.importorskip("zarr")
    store, dataset = zarr.storage.MemoryStore(), xr.Dataset({"v": ("x", np.ones(2, "f4"))})
    dataset.to_zarr(store, zarr_format=3, consolidated=False, encoding={"v": {"_FillValue": -9.5}})
    text = zarr.open_array(store, path="v").attrs["_FillValue"]
    assert isinstance(text, str)
    assert internals.fill_value(text, np.dtype("f4")) == -9.5


def test_each_task_of_cubeds_is_counted_and_goes_through_us(tmp_path):
    cubed, internals = fence("cubed")
    ran, ended = [], []

    def run(task, *args, **kwargs):
        ran.append(task)
        return task(*args, **kwargs)

    class Watcher(cubed.Callback):
        def on_compute_start(self, event):
            self.count = internals.run_tasks_through(run, event)

        def on_task_end(self, event):
            ended.append(event.num_tasks)

    spec = cubed.Spec(tmp_path, allowed_mem="100MB", executor_name="single-threaded")
    negated = -cubed.asarray(np.arange(6), chunks=2, spec=spec)
    assert negated.compute(callbacks=[watcher := Watcher()]).tolist() == [0, -1, -2, -3, -4, -5]
    assert watcher.count == len(ran) == sum(ended) >= 3
