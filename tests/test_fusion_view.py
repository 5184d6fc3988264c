"""The graph view of recorded launches: what fusion did, and the panel that a click opens."""

import gc
from pathlib import Path

import numpy as np
from ipython_shell import open_tab

SETUP = f"""\
import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
import gpulab as gl, numpy as np, support
from fusing import ADD, EXP, GELU, RMS_NORM, SILU
x, t, u, v, out = np.random.default_rng(0).random((5, 32, 32), "f4")
with gl.Graph.record() as graph:
    ADD(x, x, t)
    RMS_NORM(t, x[0], u, 1e-5)
    SILU(u.reshape(-1), v.reshape(-1))
    support.matmul[2, 2](v, x, out, 16, 16, 16)
"""
FUSED = "graph.compile(fuse=True, scratch=[t, u])"


def opened(outcome, task):
    """The summary and the tabs."""
    [frame] = outcome.frames
    frame.view.selected = task
    [box] = frame.children[-1].children
    return box.children


def test_the_view_says_what_was_merged_and_why_not(shell):
    outcome = shell.ok(f"{SETUP}plan = {FUSED}\ndisplay(plan)")
    [view] = outcome.widgets
    merged, apart = view.about["notes"]
    assert merged == "add_rms_norm_silu (launches 0, 1, 2) was merged from add + rms_norm + silu."
    assert " and matmul (launch 3) stay apart: their grids differ" in apart
    assert view.shape["reasons"] == shell.ns["plan"].dag.refusals
    assert np.frombuffer(view.shape["parts"]["bytes"], "u1").tolist() == [3, 0]
    assert "merged from add + rms_norm + silu" in view.details(0)["launch"]
    assert "was merged" in outcome.html and "stay apart" in outcome.html


def test_a_click_opens_a_panel_and_launches_nothing(shell):
    outcome = shell.ok(f"{SETUP}plan = {FUSED}\ndisplay(plan)")
    before = shell.ns["v"].copy()
    head, tabs = opened(outcome, 0)
    assert "Merged from add, rms_norm, silu." in head.value and "registers" in head.value
    assert "def add_rms_norm_silu(" in open_tab(tabs, "Source").value
    assert "def add_rms_norm_silu(" in outcome.html
    assert "CPU time<" not in head.value
    open_tab(tabs, "Timing")
    assert "CPU time<" in head.value
    for title in ("Occupancy", "Memory", "Code", "Checks", "Values"):
        assert "failed" not in getattr(open_tab(tabs, title), "value", "")
    np.testing.assert_array_equal(shell.ns["v"], before)

    _, other = opened(outcome, 1)
    assert "def matmul(" in open_tab(other, "Source").value
    assert tabs.comm is None
    outcome.widgets[0].selected = -1
    assert not outcome.frames[0].children[-1].children


def test_a_launch_opens_from_a_graph_and_from_a_run_whose_plan_is_gone(shell):
    _, tabs = opened(shell.ok(f"{SETUP}display(graph)"), 2)
    assert "def silu(" in open_tab(tabs, "Source").value
    outcome = shell.ok(f"{FUSED}.run(live=True)")
    gc.collect()
    head, tabs = opened(outcome, 0)
    assert "Keep the plan in a variable" in head.value
    assert "def add_rms_norm_silu(" in open_tab(tabs, "Source").value
