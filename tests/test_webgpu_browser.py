"""Runs in the page, with Chromium's WebGPU on its software adapter."""

import base64
import json
import os
import re

import cuda.tile as ct
import numpy as np
import pytest
from jupyter_lab import DEAD_WIDGET, FLAGS, chromium, lab, open_tab, plot, server  # noqa: F401
from webgpu_corpus import CORPUS

import gpulab as gl
from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.measure.checking import judged
from gpulab.measure.references import Reference
from gpulab.notebook.page_jobs import PageJob
from gpulab.notebook.page_reports import PageAdapter
from gpulab.notebook.views.base import asset

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

EXTENSION = False
CHROMIUM_FLAGS = "--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader"
# 12 MiB come back, which is more than Jupyter takes in one message.
SCALE = """\
%%tile
@ct.kernel
def scale(x, out, T: ct.Constant[int]):
    tile = ct.load(x, (ct.bid(0),), (T,))  # <img src=x onerror=alert(1)>
    ct.store(out, (ct.bid(0),), tile * 3)

x = gl.xp.arange(3 * 2**20, dtype="float32")
out = gl.xp.empty_like(x)
scale[lambda args: x.size // args["T"]](x, out, T=1024)"""
IN_PLACE = SCALE.replace("3 * 2**20", "2**16").replace("(x, out, T=", "(x, x, T=")
WITHOUT_WGPU = "import sys\nsys.modules['wgpu'] = None\n%load_ext gpulab"
BUSY = "import os, time\nwhile not os.path.exists('done'):\n    time.sleep(0.05)"
AGREES = "Its answer agrees with the CPU's"


def button_of(cell):
    return cell.get_by_role("button", name="Run on this browser's GPU")


def status_of(cell):
    return cell.locator(".gpulab-webgpu [role=status]")


def press(cell):
    """Returns the tabs, once the run has ended."""
    button_of(cell).click()
    expect(button_of(cell)).to_have_attribute("aria-disabled", "false")
    return cell.locator(".gpulab-tabs")


def pictures(lab, name, cell):  # noqa: F811
    for theme in ("Dark", "Light") if os.environ.get("GPULAB_SCREENSHOTS") else ():
        lab.theme(theme)
        lab.screenshot(f"{name}-{theme}".lower(), cell.locator(".jp-Cell-outputWrapper"))


def wrap(page, method, body):
    """Until `undo()`, the browser's `method` is `body`, in which `real(...)` is what it was."""
    page.evaluate(
        f"""() => {{
            const old = {method};
            window.undo = () => {{ {method} = old }};
            {method} = function (...args) {{ const real = old.bind(this); return {body} }};
        }}"""
    )


def test_the_button_runs_a_kernel_and_then_its_edit(lab):  # noqa: F811
    lab.open(WITHOUT_WGPU, SCALE, BUSY)
    empty = lab.save()
    wrap(lab.page, "GPU.prototype.requestAdapter", "(asked.push(args[0]), real(...args))")
    lab.page.evaluate("window.asked = []")
    lab.run(0)
    cell = lab.run(1)
    expect(plot(cell, "median")).to_be_visible()
    assert lab.page.evaluate("asked") == []

    # A click waits for a running cell, and a second one does nothing.
    lab.run(2, wait=False)
    lab.page.wait_for_function(
        "jupyterapp.shell.currentWidget.sessionContext.session.kernel.status === 'busy'"
    )
    button_of(cell).dblclick()
    expect(status_of(cell)).to_contain_text("Python")
    lab.screenshot("page-waiting", cell.locator(".jp-Cell-outputWrapper"))
    (lab.server.folder / "done").touch()
    tabs = cell.locator(".gpulab-tabs")
    expect(tabs).to_contain_text(f"{AGREES} in out.")
    assert lab.page.evaluate("asked") == [{"powerPreference": "high-performance"}]
    expect(tabs).to_contain_text(re.compile("swiftshader.*software adapter time"))
    expect(tabs).to_contain_text("Timed by timestamp queries")
    expect(tabs).not_to_contain_text("GPU time")

    cell = lab.run(1, SCALE.replace("T=1024", "T=4096"))
    expect(press(cell)).to_contain_text("after this edit (T=4096)")
    expect(plot(cell, "Edits on this adapter")).to_be_visible()
    expect(status_of(cell)).to_be_empty()
    pictures(lab, "page-run", cell)

    open_tab(cell, "Code")
    cell.get_by_role("button", name="WGSL").click()
    cell.locator('.gpulab-source [data-line="4"]').click()
    expect(cell.locator(".gpulab-listing .gpulab-marked").first).to_contain_text("<img src=x")
    pictures(lab, "page-wgsl", cell)
    assert lab.save() - empty < 100_000

    lab.allow(DEAD_WIDGET)
    lab.restart()
    expect(cell.get_by_alt_text("Edits on this adapter")).to_be_visible()
    expect(cell.locator(".gpulab-saved")).to_contain_text(AGREES)
    expect(button_of(cell)).to_be_hidden()
    lab.screenshot("page-saved", cell.locator(".jp-Cell-outputWrapper"))


def test_each_failure_is_a_line_and_the_next_press_works(lab):  # noqa: F811
    lab.open("%load_ext gpulab\nfrom gpulab.notebook import page_jobs", IN_PLACE, "")
    lab.run(0)
    cell, page = lab.run(1), lab.page
    wrap(page, "GPUDevice.prototype.pushErrorScope", "(window.device = this, real(...args))")
    edited = "real({ code: args[0].code.replace(%s) })"
    for method, body, line in (
        (
            "GPUQueue.prototype.submit",
            "(real(...args), device.destroy())",
            "The browser lost its GPU device.",
        ),
        (
            "GPUAdapter.prototype.requestDevice",
            "Promise.reject(new Error('<b>no</b>\\nmore'))",
            "WebGPU failed with Error: <b>no</b>",
        ),
        (
            "GPUDevice.prototype.createShaderModule",
            edited % "'@compute', '@commute'",
            "This browser can't compile line",
        ),
        (
            "GPUDevice.prototype.createBindGroup",
            "real({ ...args[0], entries: [] })",
            "WebGPU refused the launch:",
        ),
    ):
        wrap(page, method, body)
        press(cell)
        expect(status_of(cell)).to_contain_text(line)
        assert "\n" not in status_of(cell).text_content()
        page.evaluate("undo()")
    lab.screenshot("page-failure", cell.locator(".jp-Cell-outputWrapper"))

    # An adapter that leaves out the last block gives a wrong answer.
    wrap(page, "GPUComputePassEncoder.prototype.dispatchWorkgroups", "real(Math.min(args[0], 63))")
    expect(press(cell)).to_contain_text("Its answer differs")
    expect(cell).to_contain_text("1,024 of the 65,536 elements")
    pictures(lab, "page-wrong", cell)
    page.evaluate("undo()")

    wrap(page, "GPUAdapter.prototype.requestDevice", "real({ ...args[0], requiredFeatures: [] })")
    tabs = press(cell)
    expect(tabs).to_contain_text(AGREES)
    expect(tabs).to_contain_text(re.compile("Timed by the page's clock.*Restoring out"))
    page.evaluate("undo()")

    lab.run(2, "page_jobs.SOFTWARE_LIMIT_MS = 1e-6")
    press(cell)
    expect(status_of(cell)).to_contain_text(re.compile("of the 64 blocks took .* weren't run"))

    lab.run(2, "page_jobs.PATIENCE_MS = 100")
    wrap(page, "GPUQueue.prototype.onSubmittedWorkDone", "new Promise(() => {})")
    press(cell)
    expect(status_of(cell)).to_contain_text("gave no answer in 0.1 s")

    # A run that is under way ends when its cell runs again.
    lab.run(2, "page_jobs.PATIENCE_MS = page_jobs.SOFTWARE_LIMIT_MS = 10**6")
    button_of(cell).click()
    expect(status_of(cell)).to_have_text("Running…")
    page.evaluate("window.destroyed = false; void device.lost.then(() => (destroyed = true))")
    lab.run(1, IN_PLACE.replace('"float32"', '"float64"'))
    page.wait_for_function("destroyed")
    expect(press(cell)).to_contain_text("float64 needs the feature")
    lab.screenshot("page-refused", cell.locator(".jp-Cell-outputWrapper"))
    open_tab(cell, "Code")
    cell.get_by_role("button", name="WGSL").click()
    expect(cell.locator(".gpulab-listing")).to_contain_text("float64 needs the feature")
    lab.screenshot("page-no-wgsl", cell.locator(".jp-Cell-outputWrapper"))
    open_tab(cell, "Timing")

    # A second view of the output shows the same run.
    lab.command("notebook:create-output-view")
    page.evaluate("delete Navigator.prototype.gpu")
    button_of(cell).click()
    expect(status_of(page)).to_have_text(["This browser has no WebGPU, or has it turned off."] * 2)


def plain_page(profile, origin):
    """An empty page beside the widgets' scripts. No request for either leaves the browser."""

    def serve(route):
        name = route.request.url.rpartition("/")[2]
        kind = "text/javascript" if name else "text/html"
        route.fulfill(body=name and asset(name), content_type=kind)

    page = profile.new_page()
    page.route(f"{origin}/plain/*", serve)
    page.goto(f"{origin}/plain/")
    return page


def test_an_insecure_page_and_a_browser_with_no_adapter_say_so(server):  # noqa: F811
    opening = "import('./webgpu.js').then(m => m.openSession()).catch(error => error.message)"
    with plain_page(server.profile, "http://insecure.test") as page:
        assert "needs a secure page" in page.evaluate(opening)
    launch = server.profile.browser.browser_type.launch
    with launch(executable_path=chromium(), args=[*FLAGS, "--disable-gpu"]) as browser:
        assert "offers no adapter" in plain_page(browser, server.url).evaluate(opening)


# SwiftShader takes seconds to make machine code of a long shader, so those are only compiled.
LONGEST_RUN = int(os.environ.get("GPULAB_LONGEST_WGSL", 5000))
STANDARD = PageAdapter("standard", True, Capabilities())
OPEN = """async () => {
    window.runner = await import("./webgpu_runner.js");
    window.session = await (await import("./webgpu.js")).openSession();
}"""
COMPILE = "code => runner.compile(session, code).then(() => '', error => error.message)"
RUN = """async text => {
    const [job, uploads] = JSON.parse(text);
    const bytes = text => Uint8Array.from(atob(text), letter => letter.charCodeAt(0));
    const launch = await runner.load(session, job, uploads.map(([at, text]) => [at, bytes(text)]));
    const letters = part => Array.from(new Uint8Array(part), byte => String.fromCharCode(byte));
    return (await launch.answer()).map(part => btoa(letters(part).join("")));
}"""


@pytest.fixture
def runner(server):  # noqa: F811
    with plain_page(server.profile, server.url) as page:
        page.evaluate(OPEN)
        yield page


def answer_of(page, job, names):
    """As the widget's own code gets it."""
    uploads = [(stretch, base64.b64encode(part).decode()) for stretch, part in job.uploads()]
    plan = job.plan(names) | {"patience_ms": 300_000}
    parts = page.evaluate(RUN, json.dumps([plan, uploads]))
    return job.answer(list(map(base64.b64decode, parts)))


def report_of(page, job):
    reference = Reference(job.call)
    return judged(reference, answer_of(page, job, reference.compared))


def test_the_corpus_compiles_and_its_short_shaders_agree_with_the_cpu(runner):
    compiled, reports = {}, {}
    for name, make in CORPUS.items():
        call = make()
        try:
            job = PageJob(call, STANDARD)
        except gl.CompileError:
            continue
        wgsl = job.plan(())["wgsl"]
        compiled[name] = runner.evaluate(COMPILE, wgsl)
        if len(wgsl) <= LONGEST_RUN and not compiled[name]:
            reports[name] = report_of(runner, job)
    assert not {name: error for name, error in compiled.items() if error}
    assert not {name: str(report) for name, report in reports.items() if not report.ok}
    print(f"Of {len(CORPUS)} kernels, {len(compiled)} were compiled and {len(reports)} run.")
    assert len(compiled) >= 0.9 * len(CORPUS) and len(reports) >= 0.25 * len(CORPUS)


@gl.kernel
def shifted(parts, out):
    value = ct.load(parts[ct.bid(0) % 2], (ct.bid(0),), (1,))
    ct.assert_(value != 101, "no")
    ct.store(out, (ct.bid(0),), value + 1)


def test_a_list_odd_bytes_a_wide_grid_and_an_assertion_go_through_the_page(runner):
    count = 2**16 + 5
    memory = (np.arange(3 * count + 9) % 100).astype("i1")
    first, second, out = memory[1 : 3 * count + 1].reshape(3, count)
    call = shifted[count].bind([first, second], out)
    job = PageJob(call, STANDARD)
    assert len(job.plan(())["dispatches"]) == 2
    report = report_of(runner, job)
    assert report.ok and not report.notes, report

    first[-1] = 101
    with pytest.raises(gl.LaunchError, match=rf"block \({count - 1}, 0, 0\)"):
        answer_of(runner, job, ())
