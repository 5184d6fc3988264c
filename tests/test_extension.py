"""The JupyterLab extension, in Chromium."""

import pytest
from jupyter_lab import lab, open_tab, server  # noqa: F401

from gpulab.notebook.tutorials import tutorials

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

RACY = """\
%%tile --check
@ct.kernel
def racy(out, T: ct.Constant[int]):
    ones = ct.ones((T,), ct.float32)
    ct.store(out, (0,), ones)

racy[2](gl.xp.zeros(4, "float32"), 4)"""


def test_the_status_item_the_kernel_list_and_the_marks(lab):  # noqa: F811
    lab.open("1 + 1", "%load_ext gpulab", RACY, 'racy[1](gl.xp.zeros(4, "float32"), 3)')
    page, status = lab.page, lab.page.locator(".gpulab-status")
    lab.run(0)
    expect(status).to_have_text("")
    lab.run(1)
    expect(status).to_have_text("gpulab: CPU")

    mark = lab.run(2).locator(".gpulab-line")
    expect(mark).to_have_text("    ct.store(out, (0,), ones)")
    expect(mark).to_have_attribute("data-gpulab", "race")
    page.locator('.jp-SideBar [title="GPU kernels"]').click()
    entry = page.locator(".gpulab-kernels button")
    for part in ("racy", "CPU time", "occupancy, sm_90", "race"):
        expect(entry).to_contain_text(part)
    lab.run(3)  # its error is on a line of the kernel's cell
    expect(mark.first).to_have_attribute("data-gpulab", "CompileError")
    expect(mark.first).to_contain_text("ct.ones")
    lab.command("launcher:create")
    expect(lab.cell(2)).to_be_hidden()
    entry.click()
    expect(lab.cell(2)).to_be_visible()
    assert page.evaluate("jupyterapp.shell.currentWidget.content.activeCellIndex") == 2
    lab.screenshot("extension", page.locator("#main"))

    lab.reload()
    expect(status).to_have_text("gpulab: CPU")
    expect(mark).to_have_count(2)
    page.evaluate("jupyterapp.shell.activateById('gpulab-kernels')")
    lab.run(2, RACY.replace("racy[2]", "racy[1]"))
    expect(entry).to_contain_text("no findings")
    expect(mark).to_have_count(0)


PUZZLE = """\
%%tile
# @ct.kernel def gone(): pass
@ct.kernel(occupancy=2)
def fill(out):
    pass

gl.check(fill[1].bind(gl.xp.zeros(4, "float32")), expect={"out": 1})"""
CUDA = """\
%%cuda module
#define KERNEL(name) __global__ void name(float* x) { *x = 1; }
KERNEL(made)
#if 0
__global__ void skipped() {}
#endif
namespace space { __global__ void __launch_bounds__(32) inner() {} }"""


def test_the_kernel_list_has_every_kernel_and_any_checks_result(lab):  # noqa: F811
    lab.open("%load_ext gpulab", PUZZLE, CUDA, RACY.replace(" --check", ""))
    rows = lab.kernel_list()
    expect(rows).to_have_text(["fillnot checked", "innernot checked", "racynot checked"])
    for index in range(4):
        lab.run(index)
    expect(rows.locator(".gpulab-name")).to_have_text(["fill", "space::inner", "made", "racy"])
    expect(rows.first).to_contain_text("mismatch")
    lab.run(1, PUZZLE.replace("    pass", "    ct.store(out, (0,), ct.ones((4,), ct.float32))"))
    expect(rows.first).to_contain_text("no findings")

    lab.reload()  # which makes JupyterLab forget where an output's updates go
    expect(lab.kernel_list().last).to_contain_text("not checked")
    open_tab(lab.cell(3), "Checks")
    expect(rows.last).to_contain_text("race")
    expect(lab.cell(3).locator(".gpulab-line")).to_have_attribute("data-gpulab", "race")
    lab.screenshot("kernel-list", lab.page.locator("#main"))


def test_a_cuda_cell_is_highlighted_as_cpp(lab):  # noqa: F811
    source = "%%cuda module\nvoid f(unsigned x) {} // a comment"
    lab.open(source)
    comment = lab.cell(0).locator(".cm-line span").get_by_text("// a comment", exact=True)
    expect(comment).to_be_visible()
    lab.run(0, "3 // a comment", wait=False)
    expect(comment).to_have_count(0)
    expect(lab.cell(0).locator(".cm-line span").get_by_text("//", exact=True)).to_be_visible()


def test_the_launcher_card_copies_and_opens_the_tutorials(lab):  # noqa: F811
    lab.open("")
    (lab.server.folder / tutorials()[0].name).unlink()
    lab.command("launcher:create")
    card = lab.page.locator(".jp-LauncherCard:visible", has_text="gpulab tutorials")
    assert card.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)")
    (in_the_way := lab.server.folder / "gpulab-tutorials").touch()
    lab.allow("status of 500", "Can't copy the tutorials")
    card.click()
    expect(lab.page.locator(".jp-Dialog")).to_contain_text("Can't copy the tutorials to")
    lab.screenshot("launcher", lab.page.locator("#main"))
    lab.page.locator(".jp-Dialog button").last.click()
    in_the_way.unlink()
    card.click()
    expect(lab.page.get_by_role("heading", name="A first kernel")).to_be_visible()
    copied = sorted(path.name for path in (lab.server.folder / "gpulab-tutorials").glob("*.ipynb"))
    assert copied == [path.name for path in tutorials()]


def test_a_plot_is_drawn_while_its_cell_still_runs(lab):  # noqa: F811
    lab.open("import time, gpulab as gl\ndisplay(gl.bench(lambda: None))\ntime.sleep(200)")
    cell = lab.run(0, wait=False)
    expect(cell.locator(".gpulab-charts canvas").first).to_be_visible()
    expect(cell.locator(".jp-InputPrompt")).to_contain_text("*")
