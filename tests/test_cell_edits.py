"""`%%tile --auto`, the panel's button, and how a winner is written into its cell."""

import cuda.tile as ct
import numpy as np
import pytest
from ipywidgets.widgets.widget import _instances
from support import add, increment

import gpulab as gl
from gpulab.measure.auto.sizes import tile_sizes
from gpulab.measure.tuning import Tuning
from gpulab.notebook.cell_edits import edit_for
from gpulab.notebook.views.tune_button import TuneButton

COVER = 'lambda args: ct.cdiv(args["out"].shape[0], args["T"])'
FAST = "add.replace_hints(occupancy=2)"


def edited(source, call=None, config=None):
    x = np.ones(1024, "f4")
    call, config = call or add[32].bind(x, x, x, 32), config or {"T": 256, "occupancy": 2}
    tuning = Tuning(tile_sizes(call).call.replace(**config), config, (), "cpu")
    namespace = {"add": add, "increment": increment, "gl": gl, "ct": ct}
    edit = edit_for(tuning, source, namespace)
    return edit and edit.after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("%%tile --auto --check\n%time é = 'µ'\né = 'µ'; add[32](f(x), x, x, T=T)  # é",
         f"%%tile --check\n%time é = 'µ'\né = 'µ'; {FAST}[{COVER}](f(x), x, x, T=256)  # é"),
        ("if x:\r\n    add.replace_hints(num_ctas=2)[g].bind(\r\n  x, x, x, 32,\r\n)",
         f"if x:\r\n    {FAST}[{COVER}].bind(\r\n  x, x, x, 256,\r\n)"),
        ("add[32](x, x, x)", f"{FAST}[{COVER}](x, x, x, T=256)"),
        ("%%tile --tune s\nct.launch(s, (32,), add, (x, x, x, 32))",
         f"%%tile\nct.launch(s, {COVER}, {FAST}, (x, x, x, 256))"),
        ("ct.launch(s, (32,), add, (x, x, x, 32))", None),
        ("add[32](*arrays, 32)", None),
        ("add[32](x, x, x, 32); add[8](x, x, x, 128)", None),
        ("gl.tune(call, 'auto')", None),
        ("add[32](", None),
    ],
)  # fmt: skip
def test_only_the_launch_changes(before, after):
    assert edited(before) == after


def test_an_axis_that_no_tile_size_changes_keeps_its_words():
    x = np.ones((64, 64), "f4")
    call = increment[2, 2, 1].bind(x, x, 32, 32)
    after = edited("increment[2, 2, depth](x, x, 32, 32)", call, {"TM": 64})
    assert after.endswith('args["TN"]), depth)](x, x, 64, 32)')


CELL = """
@ct.kernel
def fill(out, T: ct.Constant[int]):
    ct.store(out, (ct.bid(0),), ct.ones((T,), out.dtype))
out = gl.xp.zeros(2**19, "f4")
fill[2**14](out, T=32)
assert out.all()"""


def test_the_flag_and_the_button_find_the_same_and_the_edit_runs(shell, monkeypatch):
    monkeypatch.setattr("gpulab.measure.auto.searching._rounds", lambda timed: (1, 1))
    outcome = shell.ok(f"%%tile --auto --quiet{CELL}")
    assert "by an estimate" in outcome.text
    after = outcome.widgets[-1].edit.after
    assert "T=32" not in after
    shell.ok(after)
    shell.ok(f"%%tile{CELL}", cell_id="a")
    box = [each for each in _instances.values() if isinstance(each, TuneButton)][-1]
    box.button.click()
    assert box.children[1].edit.after == after.replace(" --quiet", "")
    assert "by an estimate" in box.children[2].value
    shell.ok("1", cell_id="a")
    assert not any(each.comm for each in box.children)
    assert "not allowed with" in str(shell.run(f"%%tile --auto --tune{CELL}").error)
    assert "--auto had nothing to tune" in shell.ok("%%tile --auto\npass").text
