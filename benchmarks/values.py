"""The wait for the Values tab and for its controls, under the README's cell at 4096³."""

import os
import tempfile

import report
from cells import CELL
from jupyter_client.manager import run_kernel

# What the page's clicks send, and how long the kernel takes to answer each.
CLICKS = """
import gc, statistics, time
from gpulab.notebook.views.tabs import Tabs

def seconds(click):
    start = time.perf_counter()
    click()
    return time.perf_counter() - start

[tabs] = (each for each in gc.get_objects() if type(each) is Tabs and each.selected_index == 0)
opening = seconds(lambda: tabs.set_state({"selected_index": tabs.titles.index("Values")}))
[view] = tabs.children[tabs.selected_index].children
ask = view.ask
ask(variable=[n for row in view.source for n, name in row["variables"] if name == "acc"][-1])
assert view.shown["value"]["turns"] == 64 and not view.shown["remarks"]
turning = statistics.median(seconds(lambda: ask(turn=turn)) for turn in range(64))
moving = statistics.median(seconds(lambda: ask(block=[i, 3])) for i in range(5))
"""


def tab():
    """Seconds until the kernel has answered a click, each time after an edit"""
    with tempfile.TemporaryDirectory() as os.environ["GPULAB_CACHE_DIR"], run_kernel() as client:

        def run(cell, **options):
            reply = client.execute_interactive(cell, output_hook=id, timeout=120, **options)
            assert reply["content"]["status"] == "ok", reply["content"]
            return reply["content"]["user_expressions"]

        run("%load_ext gpulab")
        times = []
        for edit in range(5):
            run(CELL.replace("0.79788456", f"0.7978{edit}"))
            found = run(CLICKS, user_expressions={n: n for n in ("opening", "turning", "moving")})
            times.append([float(each["data"]["text/plain"]) for each in found.values()])
    opening, turning, moving = (sorted(column) for column in zip(*times, strict=True))
    report.figure("opening the tab, at worst", opening[-1], f"median {opening[2]:.2f}", at_most=1)
    report.figure("another turn", turning[2])
    report.figure("another block", moving[2])


if __name__ == "__main__":
    report.main(tab)
