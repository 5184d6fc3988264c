"""The wait from Shift-Enter to the summary, for the README's cell in a real Jupyter kernel."""

import os
import re
import statistics
import tempfile
import time
from pathlib import Path

import report
from jupyter_client.manager import run_kernel

README = Path(__file__).parent.parent / "README.md"
CELL = re.search(r"```python\n(%%tile\n.*?)```", README.read_text(), re.DOTALL)[1]


def run(client, cell):
    """Seconds until the summary with its time has arrived, and until the kernel is free."""
    start, summaries = time.perf_counter(), []

    def watch(message):
        if "GPU time" in message["content"].get("data", {}).get("text/html", ""):
            summaries.append(time.perf_counter() - start)

    reply = client.execute_interactive(cell, output_hook=watch, timeout=120)["content"]
    assert reply["status"] == "ok", reply
    return summaries[0] if summaries else None, time.perf_counter() - start


def summary():
    """Seconds from Shift-Enter to the summary"""
    edits = [CELL.replace("0.79788456", f"0.7978{n}") for n in range(7)]
    assert CELL not in edits
    with tempfile.TemporaryDirectory() as os.environ["GPULAB_CACHE_DIR"], run_kernel() as client:
        run(client, "%load_ext gpulab")
        for name, cells, target in (
            ("the first cell, with empty caches", [CELL], None),
            ("after an edit", edits, 1.0),
            ("unchanged", edits[-1:] * 7, 0.4),
        ):
            shown, free = zip(*(run(client, cell) for cell in cells), strict=True)
            detail = (
                f"at most {max(shown):.2f}; the kernel is free after {statistics.median(free):.2f}"
            )
            report.figure(name, statistics.median(shown), detail, at_most=target)


if __name__ == "__main__":
    report.main(summary)
