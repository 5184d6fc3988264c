"""What gpulab assumes of Bokeh. An upgrade that moves any of it fails here."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_lab import TIMEOUT_MS, open_browser

from gpulab.notebook.bokeh_source import bokeh_source
from gpulab.notebook.views.base import Charts, asset

pytestmark = pytest.mark.smoke

ROOT = Path(__file__).parent.parent


def test_the_script_is_the_one_that_bokeh_gives():
    # Importing Bokeh changes how warnings are shown, so another process asks it.
    ask = (
        "from bokeh.resources import Resources; import sys\n"
        "parts = Resources('inline', components=['bokeh', 'bokeh-api']).js_raw[:2]\n"
        "bodies = (part[part.index('\\n') + 1 : part.rindex('\\n')] for part in parts)\n"
        "sys.stdout.buffer.write('\\n;'.join(bodies).encode())"
    )
    same = subprocess.check_output([sys.executable, "-c", ask]) == bokeh_source()
    assert same  # a diff of megabytes would take minutes


def test_only_one_module_in_each_language_touches_bokeh():
    def users(folder, suffix, pattern):
        files = (ROOT / folder).rglob(f"*{suffix}")
        found = (file for file in files if re.search(pattern, file.read_text("utf-8")))
        return [file.relative_to(ROOT).as_posix() for file in found]

    python = r"(import|from) bokeh\b|(find_spec|import_module|files)\(.bokeh"
    assert users("gpulab", ".py", python) == ["gpulab/notebook/bokeh_source.py"]
    script = r"@bokeh/|\.Bokeh\b|\b(Bokeh|library)\.\w"
    assert users("extension/src", ".ts", script) == ["extension/src/widgets/charts/bokeh.ts"]


POINTS = {"x": [1, 10, 100], "y": [1, 2, 3]}
CHART = {
    "title": "Each kind",
    "x": {"label": "size", "log": True, "range": [0.5, 200], "ticks": [[10, "$$ten$$"]]},
    "y": {"range": [0, 4]},
    "marks": [
        {"kind": "line", "data": POINTS, "legend": "a line"},
        {"kind": "step", "data": POINTS},
        {"kind": "quad", "data": {"left": 1, "right": [2], "top": [4], "bottom": 3}},
        {"kind": "scatter", "data": POINTS | {"tip": ["a", "<b>b</b>", "c"]}, "color": 1},
    ],
}
# The part of anywidget that the bundle needs, with the script where the extension would have it.
RENDER = """async ([bundle, script, charts]) => {
    const url = (text) => URL.createObjectURL(new Blob([text], { type: "text/javascript" }));
    window.Bokeh = "the page's own";
    window.gpulabBokehUrl = url(script);
    const model = { get: () => charts, on() {}, widget_manager: { get_model: () => ({}) } };
    window.undo = await (await import(url(bundle))).default.render({ model, el: document.body });
    window.ours = await gpulabBokeh.loaded;
}"""
DRAWN = """() => {
    const [view] = Object.values(ours.index);
    if (!view?.is_idle) return null;
    const { model, frame } = view, [axis] = model.xaxes, box = view.el.getBoundingClientRect();
    return {
        glyphs: model.renderers.map(({ glyph }) => glyph.type),
        labels: [...axis.major_label_overrides].map(([place, { type, text }]) => [place, type, text]),
        grid: model.center.filter(({ type }) => type === "Grid").map(({ ticker }) => ticker.ticks),
        legend: model.right.flatMap(({ items }) => items.map(({ label }) => label.value)),
        centre: model.center.map(({ type }) => type),
        places: [1, 10, 100].map((x) => box.left + frame.x_scale.compute(x)),
        middle: box.top + frame.y_scale.compute(2),
    };
}"""


@pytest.mark.browser
def test_the_installed_bokeh_draws_each_part_of_a_chart():
    with open_browser() as browser:
        page, problems = browser.new_page(), []
        page.set_default_timeout(TIMEOUT_MS)
        page.on("pageerror", lambda error: problems.append(str(error)))
        page.on("console", lambda m: m.type in ("error", "warning") and problems.append(m.text))
        charts = Charts([CHART]).get_state()["charts"]
        page.evaluate(RENDER, [asset("charts.js"), bokeh_source().decode(), charts])
        drawn = page.wait_for_function(DRAWN).json_value()
        assert page.evaluate("Bokeh") == "the page's own"
        assert drawn["glyphs"] == ["Line", "Step", "Quad", "Scatter"]
        assert drawn["labels"] == [[10, "PlainText", "$$ten$$"]]
        assert drawn["grid"] == [[10], [0, 1, 2, 3, 4]]
        assert (drawn["legend"], "Legend" in drawn["centre"]) == (["a line"], False)
        one, ten, hundred = drawn["places"]
        assert ten - one == pytest.approx(hundred - ten)

        page.mouse.move(ten, drawn["middle"])
        page.get_by_text("<b>b</b>").wait_for()
        page.evaluate("undo()")
        assert page.locator("canvas").count() == 0
    assert not problems
