"""The panel in real JupyterLab, with no GPU."""

import json
import os
import re
from pathlib import Path

import pytest
from generated import generate
from jupyter_lab import DEAD_WIDGET, lab, open_tab, plot, server  # noqa: F401
from window_attention import CAUSE, GUILTY, SOURCE

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

EXTENSION = False  # the magics and the views work without it
GEMM = """\
%%tile
@ct.kernel
def gemm(a, b, out, T: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((T, T), ct.float32)
    for k in range(a.shape[1] // 32):
        x = ct.load(a, (i, k), (T, 32))
        y = ct.load(b, (k, j), (32, T))  # <img src=x onerror=alert(1)>
        acc = ct.mma(x, y, acc)
    ct.store(out, (i, j), acc)

a, b = (gl.asarray(gl.xp.ones(shape), "bfloat16") for shape in [(256, 128), (128, 384)])
out = gl.xp.zeros((256, 384), "float32")
gemm[lambda args: (256 // args["T"], 384 // args["T"])](a, b, out, T=64)"""
TABS = ("Timing", "Occupancy", "Memory", "Code", "Checks", "Values")


def test_the_panel(lab):  # noqa: F811
    lab.open("%load_ext gpulab", GEMM)
    empty = lab.save()
    lab.run(0)
    expect(lab.page.locator(".gpulab-status")).to_have_count(0)
    cell = lab.run(1)
    expect(cell).to_contain_text("No GPU")
    expect(plot(cell, "Roofline, CPU")).to_be_visible()

    open_tab(cell, "Occupancy")
    expect(plot(cell, "Against registers")).to_be_visible()
    expect(cell).to_contain_text("on sm_90, limited by")

    open_tab(cell, "Memory")
    cell.get_by_label("bid(0)").fill("2")
    cell.get_by_label("bid(1)").fill("5")
    expect(cell.locator('[data-array="out"]')).to_contain_text("writes tile (2, 5)")
    expect(cell.locator('[data-array="a"]')).to_contain_text("4 tiles: (2, 0) (2, 1) (2, 2) (2, 3)")
    expect(cell.locator('[data-array="b"] .gpulab-reads')).to_have_count(4)
    cell.locator('[data-array="out"] svg').click(position={"x": 50, "y": 5})
    expect(cell).to_contain_text("is written by (0, 1)")
    expect(cell.locator('[data-array="out"]')).to_contain_text("writes tile (0, 1)")

    open_tab(cell, "Code")
    marked = cell.locator(".gpulab-listing .gpulab-marked")
    cell.locator('.gpulab-source [data-line="9"]').click()
    expect(marked).to_have_count(1)
    expect(marked).to_contain_text("mmaf")
    for language, instruction in (("PTX", "wgmma.mma_async"), ("SASS", "HGMMA")):
        cell.get_by_role("button", name=language).click()
        expect(marked.filter(has_text=instruction).first).to_be_in_viewport()
    expect(cell.locator('.gpulab-source [data-line="8"]')).to_contain_text("<img src=x")
    expect(cell.locator(".gpulab-tabs")).to_contain_text("Counts, not times")
    expect(cell.locator(".gpulab-tabs")).to_contain_text("A profile needs an NVIDIA GPU")
    counts = cell.locator('.gpulab-source [data-line="9"] .gpulab-gutter span')
    expect(counts).to_have_text([re.compile(r"\d+"), "", "25.2M"])

    open_tab(cell, "Checks")
    expect(cell.locator(".gpulab-tabs")).to_contain_text("No findings in all blocks")
    expect(cell.get_by_text("Run the cell again")).to_be_hidden()
    assert lab.save() - empty < 100_000

    cell = lab.run(1, GEMM.replace("T=64", "T=32"))
    expect(cell).to_contain_text("after this edit (T=32)")
    expect(plot(cell, "Edits")).to_be_visible()
    open_tab(cell, "Memory")
    cell.get_by_label("bid(1)").fill("11")
    expect(cell).to_contain_text("writes tile (0, 11)")

    lab.reload()
    expect(cell).to_contain_text("writes tile (0, 11)")
    open_tab(cell, "Code")
    cell.locator('.gpulab-source [data-line="7"]').click()
    expect(marked.filter(has_text="load_view")).to_have_count(1)
    open_tab(cell, "Timing")
    expect(plot(cell, "Roofline")).to_be_visible()
    for theme in ("Dark", "Light"):
        lab.theme(theme)
        for title in TABS:
            open_tab(cell, title)
            lab.screenshot(f"{title}-{theme}".lower(), cell.locator(".jp-Cell-outputWrapper"))
    [summary, _, _] = json.loads(lab.path.read_text())["cells"][1]["outputs"]
    assert "CPU time" in "".join(summary["data"]["text/html"])

    lab.allow(DEAD_WIDGET)
    for leave_the_kernel in (lab.restart, lab.reopen):
        leave_the_kernel()
        expect(cell.get_by_text("Run the cell again")).to_be_visible()
        expect(cell.get_by_alt_text("Roofline, CPU")).to_be_visible()
        expect(cell.locator(".gpulab-tabs")).to_be_hidden()
    expect(cell.get_by_text("Error displaying widget")).to_be_attached()
    expect(cell.get_by_text("Error displaying widget")).to_be_hidden()


def test_a_profiles_heat_leads_from_the_waiting_line_to_the_late_load(lab):  # noqa: F811
    folder = str(Path(__file__).parent)
    lab.open(f"import sys\nsys.path.append({folder!r})\nimport profiled\nprofiled.recorded()")
    cell = lab.run(0)
    line = lambda number: cell.locator(f'.gpulab-source [data-line="{number}"]')
    reasons, hot = cell.locator(".gpulab-reasons"), cell.locator(".gpulab-marked[data-share]")
    expect(reasons).to_contain_text("Line 13 has 57% of the samples")
    expect(line(13).locator(".gpulab-gutter")).to_have_text("57%")
    expect(line(12)).to_have_class(re.compile("gpulab-culprit"))
    expect(line(14)).to_contain_text("<img src=x")
    expect(hot.filter(has_text="I2FP")).to_have_attribute("data-share", "57%")
    expect(hot.filter(has_text="I2FP")).to_be_in_viewport()
    for theme in ("Dark", "Light") if os.environ.get("GPULAB_SCREENSHOTS") else ():
        lab.theme(theme)
        lab.screenshot(f"heat-{theme}".lower(), cell.locator(".jp-Cell-outputWrapper"))

    reasons.get_by_role("button", name="waiting for the load on line 12").press("Enter")
    expect(reasons).to_contain_text("waiting for the load on line 11")
    expect(cell.locator(".gpulab-listing .gpulab-marked", has_text="LDG")).to_have_count(1)
    cell.get_by_role("button", name="PTX").click()
    expect(cell.locator(".gpulab-listing")).to_contain_text("ld.global")
    expect(cell.locator("[data-share]")).to_have_count(0)

    lab.allow(DEAD_WIDGET)
    lab.restart()
    expect(cell.locator(".gpulab-lines")).to_be_visible()
    expect(cell.locator(".gpulab-lines")).to_contain_text("57% waiting for the load on line 12")
    lab.screenshot("heat-saved", cell.locator(".jp-Cell-outputWrapper"))


LOOP = """\
%%tile
@ct.kernel
def loop(x):
    v = ct.load(x, (ct.bid(0),), (256,))
    for _ in range(10):
        v = ct.sin(v) + 1
    ct.store(x, (ct.bid(0),), v)

import asyncio
await asyncio.sleep(0.1)
loop[4](gl.xp.ones(1024, "float32"))"""


def test_a_plain_loop_and_generated_kernels_get_a_whole_panel(lab):  # noqa: F811
    cells = [LOOP, *(generate(seed).cell for seed in (1, 2, 3))]
    lab.open("%load_ext gpulab", *cells)
    lab.run(0)
    for index in range(1, len(cells) + 1):
        cell = lab.run(index)
        expect(cell).to_contain_text("GB/s")
        expect(plot(cell, "median")).to_be_visible()
        for title, part in (
            ("Occupancy", plot(cell, "Against registers")),
            ("Memory", cell.locator("[data-array]").first),
            ("Code", cell.locator(".gpulab-listing")),
            ("Checks", cell.locator(".gpulab-tabs").get_by_text("No findings in all blocks")),
            ("Values", cell.locator(".gpulab-heat img")),
        ):
            open_tab(cell, title)
            expect(part).to_be_visible()
        lab.screenshot(f"kernel-{index}", cell.locator(".jp-Cell-outputWrapper"))


def test_results_and_an_error_that_stops_run_all(lab):  # noqa: F811
    lab.open(
        "%load_ext gpulab",
        GEMM.replace("%%tile", "%%tile --quiet")
        + "\ncall = gemm[lambda x: (256 // x['T'], 384 // x['T'])].bind(a, b, out, T=64)",
        "gl.tune(call, {'T': [64, 32, 48]})",
        "right = out.copy(); right[70:90, 200:] = 0\ngl.check(call, expect={'out': right})",
        "gl.compare({'$$a$$ <b>': lambda n: call, 'NumPy': lambda n: lambda: out[:n] + 1}, over=[16, 64, 256])",
        GEMM.replace("T=64", "T=48"),
        "print('not reached')",
    )
    lab.page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
    expect(lab.cell(5)).to_contain_text("line 5: tile size 48 is not a power of two")
    expect(lab.cell(2)).to_contain_text("3 of 3")
    expect(lab.cell(2).get_by_text("nothing was timed")).to_have_count(1)
    expect(lab.cell(3).get_by_alt_text("Where the wrong elements are")).to_be_visible()
    expect(plot(lab.cell(4), "CPU time")).to_be_visible()
    expect(lab.cell(4).locator("th").nth(1)).to_have_text("$$a$$ <b>")
    expect(lab.cell(6).locator(".jp-OutputArea-output")).to_have_count(0)
    for index in range(2, 6):
        lab.screenshot(f"result-{index}", lab.cell(index).locator(".jp-Cell-outputWrapper"))


def test_two_clicks_from_a_wrong_answer_to_its_line(lab):  # noqa: F811
    lab.open("%load_ext gpulab", f"%%tile\n{SOURCE}call()", "gl.check(call, expect=reference)")
    lab.run(0)
    cell, line, press = lab.run(1), GUILTY + 1, lab.page.keyboard.press
    open_tab(cell, "Checks")
    cell.locator(".gpulab-tabs").get_by_text(f"line {line}: {CAUSE}").click()
    view = cell.locator(".gpulab-values")
    element, chosen = view.get_by_role("status"), view.locator('[aria-pressed="true"]')
    expect(view).to_have_attribute("data-block", "1,0")
    expect(view.locator(".gpulab-guilty")).to_have_attribute("data-line", str(line))
    expect(view.locator(".gpulab-guilty")).to_contain_text("ct.exp(s - new)  # <img src=x")
    expect(chosen).to_have_text("pfloat32 32×320 to 1, 672× NaN")
    expect(element).to_have_text("p[11, 0] = nan")
    expect(view.locator('td[data-kind="NaN"]')).to_have_count(5 * 8)
    for theme in ("Dark", "Light"):
        lab.theme(theme)
        lab.screenshot(f"nan-{theme}".lower(), cell.locator(".jp-Cell-outputWrapper"))

    chosen.focus()
    for key in ("ArrowUp", "ArrowUp"):
        press(key)
    expect(element).to_contain_text("s[11, 0] = -inf")
    press("Tab")
    press("ArrowRight")
    expect(view).to_contain_text("turn 1 of the loop on line 12")
    expect(view.locator('[data-name="j"]')).to_have_text("jint321")
    for key in ("Tab", "ArrowDown", "ArrowRight", "ArrowRight"):
        press(key)
    expect(element).to_contain_text("s[12, 2] = ")
    view.locator(".gpulab-heat").click(position={"x": 198, "y": 198})
    expect(element).to_contain_text("s[31, 31] = ")
    lab.screenshot("masked", cell.locator(".jp-Cell-outputWrapper"))
    view.get_by_label("Block, axis 0").fill("0")
    expect(view).to_have_attribute("data-block", "0,0")
    expect(view).not_to_contain_text("NaN")

    # A report that a cell displays needs one click, or one key.
    report = lab.run(2)
    report.get_by_role("button", name="Open in Values").press("Enter")
    expect(report.locator(".gpulab-guilty")).to_have_attribute("data-line", str(line))
    expect(report.locator('[data-name="p"]')).to_be_focused()
    lab.screenshot("report", report.locator(".jp-Cell-outputWrapper"))
    assert lab.save() < 100_000
    lab.allow(DEAD_WIDGET)
    lab.restart()
    expect(report.get_by_alt_text(f"p on line {line}")).to_be_visible()
    expect(report.get_by_role("button", name="Open in Values")).to_be_hidden()
    lab.screenshot("saved", report.locator(".jp-Cell-outputWrapper"))


DRAFT = """\
%%tile --auto
@ct.kernel
def scale(x, out, T: ct.Constant[int], GAIN: ct.Constant[int]):
    ct.store(out, (ct.bid(0),), GAIN * ct.load(x, (ct.bid(0),), (T,)))

x = gl.xp.ones(2**18, "float32")  # <b>µ</b> 😀
out = 0 * x
scale[2**18 // 32](x, out, T=32, GAIN=3)
assert (out == 3).all()"""


def test_a_search_by_the_flag_or_the_button_goes_into_the_cell(lab):  # noqa: F811
    short = "\nfrom gpulab.measure.auto import searching\nsearching._rounds = lambda timed: (1, 2)"
    plain = DRAFT.replace(" --auto", "")
    lab.open("%load_ext gpulab" + short, DRAFT, plain)
    lab.run(0)

    def source(index):
        model = "jupyterapp.shell.currentWidget.content.model"
        return lab.page.evaluate(f"{model}.cells.get({index}).sharedModel.getSource()")

    flagged = lab.run(1)
    expect(flagged).to_contain_text("The best by an estimate")
    expect(flagged).to_contain_text("GAIN is left alone")
    lab.edit(1, DRAFT + "  # mine")
    flagged.get_by_role("button", name="Put the best into the cell").click()
    expect(flagged).to_contain_text("The cell has changed since it ran")
    assert source(1) == DRAFT + "  # mine"
    lab.edit(1, DRAFT)
    flagged.get_by_role("button", name="Put the best into the cell").click()
    expect(flagged).to_contain_text("It is in the cell")

    cell = lab.run(2)
    cell.get_by_role("button", name="Tune automatically").click()
    cell.get_by_role("button", name="Put the best into the cell").click()
    expect(cell).to_contain_text("It is in the cell")
    expect(plot(cell, "Trials")).to_be_visible()
    assert source(2) == source(1)
    assert '[lambda args: ct.cdiv(args["out"].shape[0], args["T"])](x, out, T=' in source(2)
    for theme in ("Dark", "Light"):
        lab.theme(theme)
        lab.screenshot(f"auto-flag-{theme}".lower(), flagged)
        lab.screenshot(f"auto-button-{theme}".lower(), cell)
    expect(lab.run(2)).to_contain_text("after this edit (")
    expect(cell).not_to_contain_text("Error")
    assert "scale[8192]" not in cell.inner_text()
