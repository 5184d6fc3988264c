"""Makes the manual's pictures, from real JupyterLab with no GPU.

    python docs/images/make.py            # all of them
    python docs/images/make.py -k graph   # one

It needs what the browser tests need, and borrows their fixtures, so pytest runs each `draw_`
function. twist.png shows a GPU's results. To make it, save a notebook with the README's two cells
on a GPU, and name that file in GPULAB_TWIST.
"""

import io
import os
import re
import sys
from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
import window_attention
from jupyter_lab import DEAD_WIDGET, lab, open_tab, server  # noqa: F401

FOLDER = Path(__file__).parent
MAX_BYTES = 60_000
LOAD = "%load_ext gpulab"
CHOLESKY = """\
from gpulab import linalg
x = gl.xp.random.default_rng(0).random((640, 640))
plan = linalg.cholesky_graph(x @ x.T + gl.xp.eye(640), block=128).compile()
plan.run(live=True);"""


def first_example(page):
    return re.search(r"(?s)```python\n(%%tile.*?)\n```", (FOLDER.parent / page).read_text())[1]


def save(name, part):
    part.page.mouse.move(0, 0)
    part.page.evaluate("document.activeElement.blur()")
    part.page.wait_for_timeout(800)  # canvases are drawn after the text that a test can wait for
    picture = Image.open(io.BytesIO(part.screenshot())).convert("RGB")
    file = FOLDER / f"{name}.png"
    picture.quantize(256, Image.Quantize.MAXCOVERAGE).save(file, optimize=True)
    assert file.stat().st_size < MAX_BYTES


@pytest.mark.skipif("GPULAB_TWIST" not in os.environ, reason="GPULAB_TWIST names no notebook")
def draw_twist(lab):  # noqa: F811
    lab.allow(DEAD_WIDGET)
    lab.open_text(Path(os.environ["GPULAB_TWIST"]).read_text())
    output = lab.cell(1).locator(".jp-Cell-outputArea")
    expect(output).to_contain_text("the roof is")
    save("twist", output)


def draw_concepts(lab):  # noqa: F811
    lab.open(LOAD, first_example("concepts.md"))
    lab.run(0)
    cell = lab.run(1)
    open_tab(cell, "Memory")
    cell.get_by_label("bid(0)").fill("1")
    cell.get_by_label("bid(1)").fill("2")
    expect(cell).to_contain_text("writes tile (1, 2)")
    save("concepts", cell.locator(".gpulab-tabs"))


def draw_extension(lab):  # noqa: F811
    lab.page.set_viewport_size({"width": 1100, "height": 645})
    lab.workspace = "race"  # also the notebook's name
    lab.open(LOAD, first_example("notebooks.md"))
    lab.run(0)
    expect(lab.run(1).locator(".gpulab-line")).to_have_attribute("data-gpulab", "race")
    expect(lab.kernel_list()).to_contain_text("race")
    save("extension", lab.page.locator("#main"))


def draw_values(lab):  # noqa: F811
    source = re.sub(r" *#.*", "", window_attention.SOURCE)
    lab.open(LOAD, f"%%tile\n{source}call()")
    lab.run(0)
    cell = lab.run(1)
    open_tab(cell, "Checks")
    tabs = cell.locator(".gpulab-tabs")
    tabs.get_by_text(window_attention.CAUSE).click()
    expect(tabs.get_by_role("status")).to_have_text("p[11, 0] = nan")
    save("values", tabs)


def draw_graph(lab):  # noqa: F811
    lab.open("import gpulab as gl", CHOLESKY)
    lab.run(0)
    view = lab.run(1).locator(".gpulab-graph")
    expect(view).to_contain_text("Replay")
    view.get_by_label("Time", exact=True).fill("600")
    save("graph", view)


if __name__ == "__main__":
    sys.exit(pytest.main([__file__, "-o", "python_functions=draw_", *sys.argv[1:]]))
