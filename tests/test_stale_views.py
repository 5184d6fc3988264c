"""Views and marks when their kernel, their source or the browser's time is gone, in Chromium."""

from pathlib import Path

import pytest
from jupyter_lab import DEAD_WIDGET, lab, open_tab, plot, server  # noqa: F401

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

LOAD = "%load_ext gpulab\nimport gpulab as gl"
RACY = """\
%%tile --check
@ct.kernel
def fill(out, T: ct.Constant[int]):
    ones = ct.ones((T,), ct.float32)
    ct.store(out, (0,), ones)

fill[2](gl.xp.zeros(8, "float32"), 4)"""
CLEAN = RACY.replace("(0,)", "(ct.bid(0),)")
RESULTS = """\
call = fill[2].bind(gl.xp.zeros(8, "float32"), 4)
gl.tune(call, {"T": [4, 3]})
display(gl.compare({"fill": lambda n: call, "sum": lambda n: gl.xp.ones(n).sum}, over=[10, 10**6]))
gl.Graph({"x": 1.0, "y": (abs, "x")})"""


def expect_saved_forms(cell, count):
    notes = cell.get_by_text("Run the cell again").locator("visible=true")
    expect(notes).to_have_count(count)
    expect(cell.locator(".gpulab-frame:visible")).to_have_count(0)
    expect(cell).not_to_contain_text("Error displaying widget")


def test_a_restart_and_a_reopening_leave_the_saved_forms(lab):  # noqa: F811
    lab.page.set_viewport_size({"width": 1100, "height": 2800})
    lab.allow(DEAD_WIDGET)
    lab.open(LOAD, RACY.replace(" --check", ""), RESULTS)
    _, panel, results = map(lab.run, range(3))
    for title in ("Memory", "Checks"):
        open_tab(panel, title)
        expect(panel.locator(".gpulab-saved")).to_contain_text(title)
    expect(results.locator(".gpulab-frame:visible")).to_have_count(3)
    expect(lab.page.locator(".gpulab-saved:visible")).to_have_count(0)
    expect(plot(results, "CPU time")).to_be_visible()
    lab.screenshot("live", lab.page.locator("#main"))

    for leave_the_kernel in (lab.restart, lab.reopen):
        leave_the_kernel()
        expect_saved_forms(panel, 1)
        expect_saved_forms(results, 3)
        for text in ("block (0) reads", "nothing orders the two"):
            expect(panel.locator(".gpulab-saved")).to_contain_text(text)
        expect(results.locator(".gpulab-saved").first).to_contain_text("not a power of two")
        for picture in (panel.get_by_alt_text("median"), results.get_by_alt_text("CPU time")):
            assert picture.evaluate("image => image.decode().then(() => image.width)")
        expect(panel.locator(".gpulab-line")).to_have_count(1)
        lab.screenshot(leave_the_kernel.__name__, lab.page.locator("#main"))

    lab.run(0)
    expect(plot(lab.run(1), "median")).to_be_visible()
    lab.run(0, "import os; os._exit(1)", wait=False)
    expect_saved_forms(panel, 1)


def test_marks_and_the_list_follow_cells_and_their_source(lab):  # noqa: F811
    lab.allow(DEAD_WIDGET)
    wrong_size = 'fill[1](gl.xp.zeros(8, "float32"), 3)'
    lab.open(LOAD, RACY, CLEAN, wrong_size, "%%tile --check\n" + RACY.splitlines()[-1])
    _, racy, _, _ = map(lab.run, (0, 1, 3, 4))
    marks, clean, rows = racy.locator(".gpulab-line"), lab.cell(2), lab.kernel_list()
    expect(marks).to_have_count(2)

    lab.restart()  # the clean cell gets the racy one's execution count
    for index in (0, 2):
        lab.run(index)
    expect(rows.last).to_contain_text("no findings")
    expect(rows.first).to_contain_text("race")
    expect(marks).to_have_count(2)
    expect(clean.locator(".gpulab-line")).to_have_count(0)
    lab.screenshot("marks-after-restart", lab.page.locator("#main"))

    lab.edit(1, RACY.replace("@ct", "# A new line.\n@ct"))
    lab.reload()
    expect(lab.kernel_list().last).to_contain_text("no findings")
    expect(rows.first).to_have_text("fillnot checked")
    expect(lab.page.locator(".gpulab-line")).to_have_count(0)
    lab.screenshot("marks-after-edit", lab.page.locator("#main"))
    lab.edit(1, RACY)
    expect(marks).to_have_count(2)


def test_a_notebook_of_version_1_opens_whole(lab):  # noqa: F811
    lab.allow(DEAD_WIDGET)
    lab.open_text((Path(__file__).parent / "cases" / "released.ipynb").read_text())
    panel, graph = lab.cell(1), lab.cell(2)
    mark = panel.locator(".gpulab-line")
    for trusted in (False, True):  # only a trusted notebook's widgets are drawn
        if trusted:
            lab.page.evaluate(
                "for (const c of jupyterapp.shell.currentWidget.model.cells) c.trusted = true"
            )
            lab.reload()
            expect(graph.locator(".jp-OutputArea-output.lm-Panel")).to_be_attached()
        expect(mark).to_have_attribute("data-gpulab", "undefined, race")
        expect(mark).to_contain_text("ct.store(out")
        expect(lab.kernel_list()).to_have_text(
            ["total132 µs CPU time12% occupancy, sm_90undefined, race"]
        )
        expect(panel).to_contain_text("2 findings in all blocks")
        expect(graph.get_by_alt_text("The graph")).to_be_visible()
        for cell in (panel, graph):
            expect_saved_forms(cell, 1)
    lab.screenshot("version-1", lab.page.locator("#main"))

    source = lab.page.evaluate(
        "jupyterapp.shell.currentWidget.model.cells.get(1).sharedModel.source"
    )
    lab.edit(1, source.replace("@ct", "\n@ct"))
    lab.reload()
    expect(lab.kernel_list()).to_have_text(["totalnot checked"])
    expect(mark).to_have_count(0)


STALL = """\
import pathlib, time
from gpulab.notebook.views import memory

def stall_once(name, after=0):
    real, calls = getattr(memory, name), []
    def stalled(*args):
        calls.append(args)
        if len(calls) == after + 1:
            pathlib.Path(name).touch()
            for _ in range(2000): time.sleep(0.1)
        return real(*args)
    setattr(memory, name, stalled)

stall_once("tile_shapes")
stall_once("touches_of", after=1)"""


def test_an_interrupt_leaves_no_tab_hanging(lab):  # noqa: F811
    def interrupt(stalled):
        while not (lab.server.folder / stalled).exists():
            lab.page.wait_for_timeout(100)
        lab.command("notebook:interrupt-kernel")
        expect(tabs.get_by_text("Interrupted. Run the cell again")).to_be_visible()
        lab.screenshot(f"interrupt-{stalled}", cell.locator(".jp-Cell-outputWrapper"))

    lab.open(LOAD + "\n" + STALL, CLEAN)
    _, cell = map(lab.run, range(2))
    tabs, card = cell.locator(".gpulab-tabs"), cell.locator('[data-array="out"]')
    open_tab(cell, "Memory")
    interrupt("tile_shapes")
    open_tab(cell, "Timing")
    open_tab(cell, "Memory")
    expect(card).to_contain_text("writes tile (0)")
    cell.get_by_label("bid(0)").fill("1")
    expect(card).to_be_hidden()  # it is another block's
    interrupt("touches_of")
    cell.get_by_label("bid(0)").fill("0")
    expect(card).to_contain_text("writes tile (0)")


# anywidget makes a URL for each widget's module, just after it starts the model's two seconds.
BUSY = """() => {
    const make = URL.createObjectURL;
    URL.createObjectURL = (blob) => {
        for (const end = performance.now() + 2200; performance.now() < end; );
        return make(blob);
    };
}"""


def test_views_made_in_a_busy_browser_keep_updating(lab):  # noqa: F811
    lab.allow("Failed to initialize model")
    lab.open(LOAD, CLEAN, 'gl.Graph({"x": 1.0, "y": (abs, "x")}).compile().run(live=True)')
    lab.run(0)
    lab.page.context.new_cdp_session(lab.page).send("Emulation.setCPUThrottlingRate", {"rate": 2})
    lab.page.evaluate(BUSY)
    cell, graph = map(lab.run, (1, 2))
    expect(graph.locator(".gpulab-graph")).to_contain_text("1 of 1 done")
    expect(graph.locator(".gpulab-graph")).to_have_attribute("data-phase", "replay")
    open_tab(cell, "Memory")
    cell.get_by_label("bid(0)").fill("1")
    expect(cell.locator('[data-array="out"]')).to_contain_text("writes tile (1)")
    lab.screenshot("throttled", lab.page.locator("#main"))
