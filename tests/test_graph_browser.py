"""The graph view in real JupyterLab, with no GPU."""

import json
import re
from pathlib import Path

import pytest
import test_fusion_view as fusion
from jupyter_lab import lab, server  # noqa: F401

pytestmark = pytest.mark.browser
expect = pytest.importorskip("playwright.sync_api").expect

SETUP = f"""\
import sys; sys.path.insert(0, {str(Path(__file__).parent)!r})
import gpulab as gl, graph_shapes as shapes"""
SLOW = """\
from gpulab import cores; cores.count = lambda: 2  # so that some tasks are ready, and wait
def slow(a, b, turns):
    return 1.0 + min(shapes.churn(a + b, turns), 0.0)
def grid(turns, last="<img src=x onerror=alert(1)>"):
    tasks = {(i, j): (slow, (i - 1, j) if i else 0.0, (i, j - 1) if j else 0.0, turns)
             for i in range(5) for j in range(5)}
    tasks[last] = tasks.pop((4, 4))
    return gl.Graph(tasks).compile(last)
plan = grid(60_000_000)"""


def states(view):
    return json.loads(view.get_attribute("data-states"))


def output(cell):
    """JupyterLab may draw the text after the cell has ended."""
    return cell.locator(".jp-OutputArea-output", has_text=re.compile(r"\S")).inner_text()


def point(canvas, x, y):
    box = canvas.bounding_box()
    return {"x": x * box["width"], "y": y * box["height"]}


def pixels(canvas):
    return canvas.evaluate("canvas => canvas.toDataURL()")


def canvases(view):
    return [view.get_by_role("img", name=name) for name in ("Graph", "Timeline")]


def test_a_live_run_and_its_replay(lab):  # noqa: F811
    check = """\
t, dag = plan.trace, plan.dag
print(t.done, (t.end_ns[dag.sources] <= t.start_ns[dag.targets]).all(), (t.end_ns <= t.span_ns / 2).sum())"""
    lab.open(SETUP + "\n" + SLOW, "plan.run(live=True)", check)
    lab.run(0)
    cell = lab.run(1, wait=False)
    view, seen = cell.locator(".gpulab-graph"), []
    expect(view).to_have_attribute("data-phase", "live")
    while (data := view.evaluate("view => ({...view.dataset})"))["phase"] == "live":
        if "[*]" in cell.locator(".jp-InputPrompt").inner_text():
            seen.append(json.loads(data["states"]))
        lab.page.wait_for_timeout(50)
    assert len({tally.get("done") for tally in seen}) >= 3
    assert any(set(tally) == {"waiting", "ready", "running", "done"} for tally in seen)
    expect(view).to_contain_text("Replay")
    expect(view).to_contain_text("bounds this run")
    done, ordered, by_half = output(lab.run(2)).split()
    assert (states(view), ordered) == ({"done": int(done)}, "True")

    view.get_by_label("Time", exact=True).fill("500")
    expect(view).to_contain_text(f"{by_half} of 25 done")
    lab.screenshot("graph-scrubbed", view)
    view.get_by_role("button", name="Play").click()
    view.get_by_role("button", name="Pause").click()
    view.get_by_label("Speed").select_option("4")
    view.get_by_role("button", name="Play").click()
    expect(view).to_contain_text("25 of 25 done")

    dag, timeline = canvases(view)
    dag.hover(position=point(dag, 8.5 / 9, 0.5))
    tip = view.get_by_role("tooltip")
    expect(tip).to_contain_text("= 1.0")
    expect(tip).to_contain_text("<img src=x onerror=alert(1)>")
    expect(tip).to_contain_text(re.compile("slow · done · thread [01]"))
    expect(view.locator("img")).to_have_count(0)
    timeline.hover(position={"x": 66, "y": 20})
    expect(tip).to_contain_text("(0, 0)")

    before = list(map(pixels, (dag, timeline)))
    dag.click(position=point(dag, 4.5 / 9, 0.5))
    expect(view).to_contain_text("Selected task (2, 2) (slow) and its 8 ancestors")
    assert all(pixels(canvas) != old for canvas, old in zip((dag, timeline), before, strict=True))
    view.get_by_role("button", name="Critical path").click()
    lab.screenshot("graph-selected", view)

    expect(cell.get_by_alt_text("The graph and its timeline")).to_be_hidden()
    lab.reload()
    view = lab.cell(1).locator(".gpulab-graph")
    expect(view).to_contain_text("25 of 25 done")
    expect(view).to_contain_text("8 ancestors")
    assert "data:image/png" in lab.path.read_text()


def test_an_interrupt_leaves_the_view_true(lab):  # noqa: F811
    lab.open(
        SETUP + "\n" + SLOW, "plan = grid(200_000_000); plan.run(live=True)", "plan.trace.done"
    )
    lab.run(0)
    view = lab.run(1, wait=False).locator(".gpulab-graph")
    midway = re.compile(r"(?<!\d)([2-9]|1\d) of 25 done")  # two tasks may end at once
    expect(view).to_contain_text(midway)
    lab.command("notebook:interrupt-kernel")
    expect(view).to_contain_text("Interrupted.")
    lab.wait_until_idle()
    done = int(output(lab.run(2)))
    assert states(view)["done"] == done < 25
    assert "running" not in states(view)


def test_a_recorded_launch_shows_its_arguments(lab):  # noqa: F811
    lab.open(
        SETUP + "\nimport support\nwith gl.Graph.record() as graph: support.add_call()()\ngraph"
    )
    view = lab.run(0).locator(".gpulab-graph")
    expect(view).to_contain_text("a click selects")
    dag, _ = canvases(view)
    dag.hover(position=point(dag, 0.5, 0.5))
    expect(view.get_by_role("tooltip")).to_contain_text("a = array 1, float32[1000]")
    expect(view.get_by_role("tooltip")).to_contain_text("T = 256")
    lab.screenshot("graph-launch", view)


def test_fusion_is_shown_and_a_click_opens_a_launch(lab):  # noqa: F811
    lab.open(f"{fusion.SETUP}plan = {fusion.FUSED}\nplan")
    cell = lab.run(0)
    view = cell.locator(".gpulab-graph")
    expect(view).to_contain_text("was merged from add + rms_norm + silu")
    canvas = view.get_by_role("img", name="Graph")

    canvas.click(position=point(canvas, 0.25, 0.5))
    expect(cell.locator(".gpulab-tabs")).to_contain_text("def add_rms_norm_silu(")
    expect(cell.locator(".gpulab-frame")).to_contain_text("registers")
    canvas.hover(position=point(canvas, 0.5, 0.5))
    expect(view.get_by_role("tooltip")).to_contain_text("Not merged")
    expect(view.get_by_role("tooltip")).to_contain_text("their grids differ")
    lab.screenshot("graph-fused", cell)
    canvas.click(position=point(canvas, 0.75, 0.5))
    expect(cell.locator(".gpulab-tabs")).to_contain_text("def matmul(")


def test_a_large_graph_is_groups_until_zoomed(lab):  # noqa: F811
    build = "plan = gl.Graph(shapes.irregular(100_000, 3000)[0]).compile('total')"
    lab.open(SETUP + "\n" + build, "plan.run(live=True)")
    lab.run(0)
    view = lab.run(1).locator(".gpulab-graph")
    expect(view).to_contain_text("tasks in groups")
    expect(view).to_contain_text("as a density")
    lab.screenshot("graph-large", view)
    assert lab.save() < 1_000_000
    for _ in range(4):
        view.get_by_label("Zoom in: Graph").click()
    for _ in range(9):
        view.get_by_label("Zoom in: Timeline").click()
    expect(view).to_contain_text("tasks in view")
    expect(view).not_to_contain_text("as a density")
    lab.screenshot("graph-zoomed", view)
    view.get_by_label("Show all: Graph").click()
    expect(view).to_contain_text("tasks in groups")


def test_shapes_and_a_failure_in_both_themes(lab):  # noqa: F811
    failing = """\
def picky(x):
    if x > 0:
        raise ValueError("too large")
    return x
tasks = shapes.tree(3)[0] | {(2, 1): (picky, (1, 2))}
gl.Graph(tasks).compile().run(live=True)"""
    shapes = {"chain": "chain(300)", "tree": "tree(6)", "wavefront": "wavefront(16)"}
    shapes["random"] = "irregular(250, 40)"
    cells = [f"gl.Graph(shapes.{call}[0]).compile().run(live=True);" for call in shapes.values()]
    lab.page.set_viewport_size({"width": 1100, "height": 4200})
    lab.open(SETUP, *cells, "gl.Graph(shapes.tree(3)[0])", failing)
    *views, still, failed = [lab.run(n).locator(".gpulab-graph") for n in range(7)][1:]
    for view in views:
        view.get_by_label("Time", exact=True).fill("600")
    expect(still).to_contain_text("16 tasks, depth 5, width 8, parallelism 3.2")
    expect(failed).to_contain_text("ValueError: too large")
    assert states(failed)["failed"] == 1
    drawn = []
    for theme in ("Light", "Dark"):
        lab.theme(theme)
        for name, view in zip([*shapes, "still", "failed"], [*views, still, failed], strict=True):
            lab.screenshot(f"graph-{name}-{theme.lower()}", view)
        lab.page.wait_for_timeout(500)
        drawn.append(pixels(canvases(still)[0]))
    assert drawn[0] != drawn[1]
    assert min(map(len, drawn)) > 10_000  # neither is blank
