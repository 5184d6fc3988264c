"""What views leave in a notebook: their saved forms, and the records that the extension reads."""

import base64
import json
import re
import zlib
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ipython_shell import open_tab

from gpulab.notebook.views import code
from gpulab.notebook.views.chart_axes import with_axes
from gpulab.notebook.views.chart_picture import chart_picture

RACY = """\
%%tile
@ct.kernel
def fill(x, T: ct.Constant[int]):
    ct.store(x, (0,), ct.ones((T,), ct.float32))  # größe
x = gl.xp.zeros(4, "f4")
fill[2](x, 4)"""


def chart(times, log=True, legend="one"):
    marks = [{"kind": "scatter", "data": {"x": [1] * len(times), "y": times}, "legend": legend}]
    return with_axes({"title": "Times", "x": {}, "y": {"log": log}, "marks": marks})


def test_a_short_logarithmic_axis_has_true_labels():
    labels = [label for _, label in chart([200, 8000])["y"]["ticks"]]
    assert labels == ["200", "500", "1,000", "2,000", "5,000"]


@given(st.lists(st.floats(1e-9, 1e12), min_size=1, max_size=3), st.booleans())
def test_any_axis_has_ticks_that_say_where_they_are(times, log):
    axis = chart(times, log)["y"]
    assert axis["range"][0] <= min(times) <= max(times) <= axis["range"][1]
    assert 2 <= len(axis["ticks"]) <= 6
    assert all(float(label.replace(",", "")) == place for place, label in axis["ticks"])


def test_a_picture_keeps_names_as_text():
    html = chart_picture(chart([1, 2], legend="<b>&\0"), 300)
    svg = ElementTree.fromstring(base64.b64decode(re.search(r'base64,([^"]+)', html)[1]))
    assert "● <b>&" in svg.itertext()


def test_a_record_places_findings_by_cell_and_source(shell):
    outcome = shell.ok(RACY, cell_id="first")
    assert outcome.records[0]["kernels"][0]["findings"] is None
    assert "nothing orders" not in outcome.html
    open_tab(outcome.panels[0], "Checks")
    record = outcome.records[0]
    place = {"cell_id": "first", "count": 2, "checksum": zlib.crc32(RACY.encode())}
    assert record["version"] == 2
    assert record["kernels"][0]["findings"] == ["race"]
    assert record["problems"][0]["place"] == place | {"line": 4}
    assert "nothing orders" in outcome.html

    later, *_ = shell.ok("gl.check(fill[2].bind(x, 4))", cell_id="second").records
    [error] = shell.run("fill[1](x, 3)", cell_id="third").records
    assert later["problems"][0]["place"] == error["problems"][0]["place"] == place | {"line": 4}


def test_a_check_is_put_down_to_the_only_kernel_that_its_cell_names(shell):
    shell.ok(RACY.replace("fill", "other"))
    shell.ok(RACY + "\ncall = fill[1].bind(x, 4)", cell_id="first")
    [kernel] = shell.ok("gl.check(call)").records[0]["kernels"]
    assert (kernel["name"], kernel["place"]["cell_id"], kernel["findings"]) == ("fill", "first", [])
    assert shell.ok("other; gl.check(call)").records[0]["kernels"][0]["name"] is None


def test_a_line_that_another_magic_has_shifted_has_no_place(shell):
    record, *_ = shell.ok("%%time\n" + RACY.replace("%%tile", "%%tile --check --quiet")).records
    assert [(each["kind"], each["place"]) for each in record["problems"]] == [("race", None)]


def test_a_cuda_cell_records_its_kernels(shell):
    source = "\n%%cuda module\nnamespace a { __global__ void k() {} }\ntemplate <int N> __global__ void t() {}"
    [record] = shell.ok(source, cell_id="own").records
    found = [(each["name"], each["place"]["cell_id"]) for each in record["kernels"]]
    assert found == [("a::k", "own"), ("t", "own")]


def test_a_listing_that_fails_doesnt_leave_the_last_one(shell, monkeypatch):
    view = open_tab(shell.ok(RACY).panels[0], "Code")
    monkeypatch.setattr(code.Listings, "ptx", property(lambda _: 1 / 0))
    view.language = "PTX"
    [(text, _)] = json.loads(zlib.decompress(view.listing))
    assert (view.listed, text) == (
        "PTX",
        "Listing PTX failed with ZeroDivisionError: division by zero",
    )


def test_trials_charts_and_findings_are_in_an_html_export(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    from nbconvert import HTMLExporter

    cells = [
        "%load_ext gpulab",
        RACY.replace("%%tile", "%%tile --check"),
        "call = fill[1].bind(x, 4)\ngl.tune(call, {'T': [4, 3]})",
        "gl.compare({'one': lambda size: call}, over=[1, 2])",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    nbclient.execute(notebook, cwd=str(tmp_path))
    del notebook.metadata["widgets"]  # as JupyterLab saves it
    page, _ = HTMLExporter().from_notebook_node(notebook)
    for part in ("nothing orders", "not a power of two", "2 of 2 trials", 'alt="CPU time"'):
        assert part in page
    assert re.search(r'alt="\d+ runs?, median', page)
    assert not re.search(r"Tabs\(|TuningView|&lt;Charts|Working…", page)


def test_a_finding_names_its_cell_though_the_extension_is_not_loaded(tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    cell = """import cuda.tile as ct, numpy as np, gpulab as gl
@gl.kernel
def clash(x):
    ct.store(x, 0, ct.full(4, ct.bid(0), ct.int32))
gl.check(clash[2].bind(np.zeros(4, "i4")))"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell)])
    assert "Cell 1, line 4" in nbformat.writes(nbclient.execute(notebook, cwd=str(tmp_path)))
