"""The Values tab, and the findings that open it, in IPython."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from window_attention import CAUSE, GUILTY, SOURCE

pytest.importorskip("anywidget")
from ipython_shell import open_tab

from gpulab.notebook.views.heat_map import ODD


def ask(view, **question):
    view.ask(**question)
    return view.shown


def variable(view, name):
    """Its number, on the last line that assigns it."""
    return [n for row in view.source for n, each in row["variables"] if each == name][-1]


def click(outcome, lead=0):
    """On a finding. Returns the frame of the cell's view."""
    [frame] = outcome.frames
    [opener] = (w for w in (*frame.children, *frame.view.children) if hasattr(w, "clicked"))
    opener.clicked = [lead, len(outcome.html) + sum(opener.clicked)]
    return frame


def test_a_note_is_marked_on_its_line_and_opens_values(xp, shell):
    outcome = shell.ok(f"%%tile --check\n{SOURCE}call()")
    [problem] = outcome.records[0]["problems"]
    assert (problem["kind"], problem["place"]["line"]) == ("note", GUILTY + 1)
    assert "No findings" in outcome.html and CAUSE in outcome.html
    tabs = click(outcome).view
    view = open_tab(tabs, tabs.titles[tabs.selected_index])
    value = view.shown["value"]
    assert view.source[view.shown["marked"]]["line"] == GUILTY + 1
    assert (view.shown["block"], value["element"], value["turns"]) == ((1, 0), "p[11, 0] = nan", 2)
    picture = Image.open(io.BytesIO(base64.b64decode(value["picture"].split(",")[1])))
    red = (np.array(picture.convert("RGB")) == list(bytes.fromhex(ODD["NaN"][1:]))).all(-1)
    assert red[11:].all() and not red[:11].any()
    assert CAUSE in view.saved_form() and len(view.saved_form()) < 5000
    assert "<img src=x" not in outcome.html

    # All the lines follow the turn, and the variable stays chosen in another block.
    j = variable(view, "j")
    assert ask(view, turn=1)["variables"][j]["range"] == "1"
    shown = ask(view, block=[9, 1])
    assert (shown["block"], shown["variables"][j]["range"]) == ((3, 1), "3")
    assert "NaN" not in shown["variables"][variable(view, "p")]["range"]
    assert ask(view, variable=variable(view, "columns"), lane=2)["value"]["element"] == (
        "columns[0, 2] = 98"
    )
    assert ask(view, origin=True)["value"]["element"] == "p[11, 0] = nan"
    click(outcome)
    assert view.shown["block"] == (1, 0)


MISTAKES = """
@gl.kernel
def kernel(x, out, flags):
    total = ct.zeros((8,), ct.float32)
    for k in range(3):
        v = ct.load(
            x, (ct.bid(0), k), (1, 8))
        if k == 1:
            once = v * 2
        total += v.reshape((8,))
    ct.store(out, (ct.bid(0),), total)
    ct.store(flags, (0,), ct.bid(0))

x = gl.xp.ones((4, 20), "f4")
call = kernel[4].bind(x, gl.xp.zeros(40, "f4"), gl.xp.zeros(1, "i4"))
"""


def test_each_finding_of_a_displayed_report_opens_at_its_block_and_line(shell):
    shell.ok(f"import cuda.tile as ct, gpulab as gl\n{MISTAKES}")
    outcome = shell.ok("report = gl.check(call); x[:] = 5; report")
    findings = shell.ns["report"].findings
    assert [each.kind for each in findings] == ["undefined", "race", "unwritten"]
    for lead, name in ((2, "out[…]"), (1, "flags[…]"), (0, "v")):
        view = click(outcome, lead).view.children[-1]
        assert view.source[view.shown["marked"]]["line"] == findings[lead].line
        assert view.shown["block"] == (findings[lead].blocks or [view.shown["block"]])[0]
        assert view.shown["value"]["title"].startswith(name)
    value = view.shown["value"]
    assert (value["turn"], value["element"]) == (2, "v[0, 4] = undefined")
    assert value["cells"] == [[["1", ""]] * 4 + [["?", "undefined"]] * 4]
    assert view.shown["variables"][variable(view, "once")]["stale"]
    assert not ask(view, turn=1)["variables"][variable(view, "once")]["stale"]

    outcome = shell.ok("gl.debug(call, block=2)")
    assert outcome.widgets[0].shown["block"] == (2,) and "total  float32 8" in outcome.text


def test_a_kernel_with_no_values_and_one_with_no_snapshot(shell, monkeypatch):
    cell = "%%tile\n@gl.kernel\ndef idle(x):\n    pass\nidle[2](np.ones(2**19))"
    view = open_tab(shell.ok(cell).panels[0], "Values")
    assert ask(view, block=[1])["block"] == (1,) and view.shown["value"] is None
    monkeypatch.setenv("GPULAB_SNAPSHOT_MB", "1")
    assert "snapshots are capped" in open_tab(shell.ok(cell).panels[0], "Values").value
