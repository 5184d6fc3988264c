"""What gpulab assumes of Dask and distributed. An upgrade that moves any of it fails here."""

import operator
import time
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import numpy as np
import pytest
from dask import _task_spec as nodes
from dask.callbacks import Callback

from gpulab.graphs import dask_internals
from gpulab.graphs.dask_internals import opened

pytestmark = pytest.mark.smoke


def test_each_kind_of_node_opens():
    x = nodes.TaskRef("x")
    assert opened(x) == opened(nodes.Alias("y", "x")) == ("key", "x")
    assert opened(nodes.DataNode("y", 3)) == opened(3) == ("data", 3)
    for node, wanted in [
        (nodes.Task("y", round, 1, x, ndigits=2), ("call", round, {"ndigits": 2})),
        (nodes.List(1, x), ("items", list)),
        (nodes.Tuple(1, x), ("items", tuple)),
        (nodes.Dict({1: x}), ("items", dict)),
        (nodes.convert_legacy_task("y", [1, "x"], {"x"}), ("items", list)),
    ]:
        kind, (maker, parts, *keywords) = opened(node)
        assert (kind, maker, *keywords) == wanted
        assert list(map(opened, parts)) == [("data", 1), ("key", "x")]


def test_a_fused_task_gives_its_parts():
    first = nodes.Task("a", abs, nodes.TaskRef("x"))
    second = nodes.Task("b", operator.neg, first.ref())
    kind, (inner, result, given) = opened(nodes.Task.fuse(first, second))
    assert (kind, inner, result) == ("fused", {"a": first, "b": second}, "b")
    assert {name: opened(part) for name, part in given.items()} == {"x": ("key", "x")}


def test_dasks_wrappers_are_known():
    difference = 1 - dask.delayed(5)
    wrapper = opened(difference.dask[difference.key])[1][0]
    assert dask_internals.is_reflection(wrapper.func)
    assert wrapper(5, 1) == -4
    [quoted] = dask.core.quote((abs, -1))
    assert dask_internals.is_quotation(quoted)
    assert quoted() == (abs, -1)
    assert not dask_internals.is_reflection(abs)
    assert not dask_internals.is_quotation(abs)


def test_an_empty_chunk_has_the_chunks_class_and_dtype():
    chunk = dask_internals.empty_chunk(da.ma.masked_less(da.ones((4, 2), dtype="f2"), 0))
    assert (type(chunk), chunk.dtype, chunk.shape) == (np.ma.MaskedArray, "f2", (0, 0))


def test_only_the_default_pool_has_threads_of_its_own():
    arrays = [da.ones(2)]
    assert dask_internals.own_threads(arrays) >= 1
    with ThreadPoolExecutor(1) as pool:
        for settings, count in [
            ({"num_workers": 3}, 3),
            ({"scheduler": "sync"}, 0),
            ({"pool": pool}, 0),
        ]:
            with dask.config.set(settings):
                assert dask_internals.own_threads(arrays) == count


def test_a_callback_hears_one_computation_beside_the_users():
    ours, theirs, task = [], [], dask.delayed(abs)(-1)
    with Callback(posttask=lambda key, *_: theirs.append(key)):
        callbacks = dask_internals.callbacks_with(ours.append)
        task.compute()
        task.compute(callbacks=callbacks)
    assert (ours, theirs) == ([task.key], [task.key] * 2)


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_a_cancelled_task_is_busy_until_it_ends(tmp_path):
    distributed = pytest.importorskip("distributed")
    started, leave = tmp_path / "started", tmp_path / "leave"
    assert dask_internals.client() is None
    with distributed.Client(processes=False, n_workers=1, dashboard_address=None) as cluster:
        assert dask_internals.client() is cluster
        with distributed.span("ours") as span:
            future = cluster.submit(lambda: started.touch() or until(leave.exists))
        until(started.exists)
        assert dask_internals.scheduler_knows(cluster, [future.key])
        cluster.cancel(future)
        until(lambda: not dask_internals.scheduler_knows(cluster, [future.key]))
        assert dask_internals.workers_are_busy(cluster, span)
        assert not dask_internals.workers_are_busy(cluster, "another")
        leave.touch()
        until(lambda: not dask_internals.workers_are_busy(cluster, span))
