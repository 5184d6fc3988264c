"""`%%tile --device webgpu` in a real IPython."""

import numpy as np
import pytest

import gpulab as gl

pytest.importorskip("anywidget")
from ipython_shell import open_tab

KERNEL = """\
@ct.kernel
def bump(x, out, T: ct.Constant[int]):
    tile = ct.load(x, (ct.bid(0),), (T,), padding_mode=ct.PaddingMode.ZERO)
    ct.assert_(tile >= 0, "negative")
    ct.store(out, (ct.bid(0),), tile + 1)
"""


def cell(flags, body):
    return f"%%tile --device webgpu {flags}\n{KERNEL}{body}"


def test_a_cell_runs_there_and_its_panel_has_that_time(webgpu, shell):
    before = webgpu.connection.submissions
    body = 'x = gl.xp.zeros(10, "f4")\nfor _ in range(3):\n    bump[3](x, x, 4)'
    outcome = shell.ok(cell("--check", body))
    assert isinstance(shell.ns["x"], gl.xp.ndarray) and shell.ns["x"].tolist() == [3] * 10
    assert webgpu.connection.submissions > before
    assert f"bump[3] on the {webgpu.name}, the first of 3 launches" in outcome.text
    assert ("software adapter time" in outcome.html) == webgpu.adapter.software
    assert "say nothing of the WebGPU shader" in outcome.text and "No findings" in outcome.text
    assert "threads in a block" in outcome.html and "registers" not in outcome.html + outcome.text
    [panel] = outcome.panels
    code = open_tab(panel, "Code")
    assert code.language == "WGSL" and code.figures["columns"] == ["bytes", "FLOPs"]
    assert "SASS" not in code.figures["note"]
    for title in panel.titles:
        assert "failed" not in str(getattr(open_tab(panel, title), "value", "")), title


def test_views_and_aliases_are_kept(webgpu, shell):
    shell.ok("grid = np.arange(35, dtype='i1').reshape(5, 7)")
    expected = shell.ns["grid"].copy()
    body = "bump[2](grid[:, 1], grid[:, 4], 4)\nbump[1](grid[0, :0], grid[0, :0], 4)"
    shell.ok(cell("--quiet", f"{body}\nbump[2](grid[4, 1:], grid[4, 1:], 4)"))
    expected[:, 4] = expected[:, 1] + 1
    expected[4, 1:] += 1
    assert np.array_equal(shell.ns["grid"], expected)


def test_a_failed_launch_leaves_the_arrays(webgpu, shell):
    outcome = shell.run(cell("--quiet", 'x = np.array([1, -1], "f4")\nbump[1](x, x, 4)'))
    assert isinstance(outcome.error, gl.LaunchError) and outcome.error.line == 5
    assert shell.ns["x"].tolist() == [1, -1]
    outcome = shell.run(cell("--quiet", "x.flags.writeable = False\nbump[1](x[:1], x[:1], 4)"))
    assert "`out`, which is read-only" in str(outcome.error)


def test_safe_and_tune_work_there(webgpu, shell):
    body = 'x = np.ones(9, "f2")\ny = gl.asarray(x, device="webgpu")\nbump[3](x, x, 4)\n'
    shell.ok(cell("--quiet --safe", f"{body}bump[2](y[1:6], y[1:6], 4)"))
    assert shell.ns["x"].tolist() == [2] * 9
    assert gl.to_numpy(shell.ns["y"]).tolist() == [1, 2, 2, 2, 2, 2, 1, 1, 1]
    shell.ok('space = {"num_worker_warps": [2]}')
    outcome = shell.ok(cell("--quiet --tune space", body))
    assert "Fastest: num_worker_warps=2" in outcome.text and webgpu.name in outcome.text


def test_what_cant_move_is_named(webgpu, shell):
    body = "from gpulab import linalg\nlinalg.cholesky(np.eye(2))"
    assert "moves only tile kernels" in shell.ok(cell("--quiet", body)).text


def test_another_device_is_refused(shell):
    assert "invalid choice: 'metal'" in str(shell.run("%%tile --device metal\npass").error)
