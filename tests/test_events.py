"""Two jobs at once, on two threads, don't mix."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import add_call

import gpulab as gl
from gpulab import events
from gpulab.chunks.progress import TasksDone
from gpulab.graphs.runs import RunEnded, RunProgress, RunStarted
from gpulab.measure.search import TrialDone
from gpulab.measure.tuning import TuningDone, TuningStarted


def together(*jobs):
    """Their results, and the events of each. None goes on until all have emitted their first."""
    heard, begun = {}, threading.Barrier(len(jobs))

    def listen(event):
        own = heard.setdefault(threading.get_ident(), [])
        own.append(event)
        if len(own) == 1:
            begun.wait(120)

    stop = events.subscribe(listen)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            done = list(pool.map(lambda job: (job(), heard[threading.get_ident()]), jobs))
    finally:
        stop()
    ids = [{event.job for event in own} for _, own in done]
    assert [len(each) for each in ids] == [1] * len(jobs)
    assert len(set().union(*ids)) == len(jobs)
    return zip(*done, strict=True)


def test_the_documented_events_keep_their_fields():
    assert [kind.__match_args__ for kind in (RunStarted, RunProgress, RunEnded)] == [
        ("dag", "engine"),
        ("trace", "elapsed_ns"),
        ("trace", "error"),
    ]
    assert RunEnded(None, "why", job=7) == RunEnded(None, "why")


def plan_of(count):
    with gl.Graph.record() as graph:
        for _ in range(count):
            add_call()()
    return graph.compile()


def test_each_live_run_has_its_own_view(shell):
    plans = plan_of(2), plan_of(3)
    shell.ns["go"] = lambda: list(together(*(lambda p=p: p.run(live=True) for p in plans)))
    outcome = shell.ok("_, heard = go()")
    assert [own[-1].trace for own in shell.ns["heard"]] == [plan.trace for plan in plans]
    assert sorted(view.status["done"] for view in outcome.widgets) == [2, 3]


def test_a_view_ignores_a_run_inside_its_own(shell):
    outer, inner = plan_of(2), plan_of(3)

    def run_inner(event):
        if isinstance(event, RunStarted) and event.dag is outer.dag:
            inner.run(live=True)

    shell.ns["plan"], stop = outer, events.subscribe(run_inner)
    try:
        views = shell.ok("plan.run(live=True)").widgets
    finally:
        stop()
    assert [view.status["done"] for view in views] == [2, 3]


def test_each_search_has_its_own_view(shell):
    spaces = [{"T": 32}], [{"T": 16}, {"T": 512}]
    jobs = [lambda space=space: gl.tune(add_call(777), space) for space in spaces]
    shell.ns["go"] = lambda: list(together(*jobs))
    views = shell.ok("_, heard = go()").widgets
    for own, space in zip(shell.ns["heard"], spaces, strict=True):
        assert list(map(type, own)) == [TuningStarted, *[TrialDone] * len(space), TuningDone]
    shown = [[trial.config for _, trial in sorted(view.trials.items())] for view in views]
    assert sorted(shown, key=len) == list(spaces)
    assert [view.progress.bar_style for view in views] == ["success"] * 2


def test_each_write_counts_its_own_tasks(tmp_path):
    da, _ = pytest.importorskip("dask.array"), pytest.importorskip("zarr")
    arrays = [da.from_array(np.ones(n), 1) for n in (3, 5)]
    _, heard = together(*(lambda x=x: gl.to_zarr(x, tmp_path / str(x.size)) for x in arrays))
    assert list(heard) == [[TasksDone(done, n) for done in range(n + 1)] for n in (3, 5)]
