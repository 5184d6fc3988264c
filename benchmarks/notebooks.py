"""The time and the memory of each tutorial with no GPU and empty caches, as on Binder."""

import os
import tempfile
import threading
import time

import nbclient
import nbformat
import psutil
import report

from gpulab.notebook.tutorials import tutorials


def run(path, folder):
    """Seconds, and the peak memory of the kernel and all that it starts."""
    peak, done = 0, threading.Event()

    def resident(process):
        try:
            return process.memory_info().rss
        except psutil.Error:
            return 0

    def watch():
        nonlocal peak
        while not done.wait(0.05):
            peak = max(peak, sum(map(resident, psutil.Process().children(recursive=True))))

    threading.Thread(target=watch).start()
    start = time.perf_counter()
    try:
        nbclient.execute(nbformat.read(path, 4), cwd=folder)
    finally:
        done.set()
    return time.perf_counter() - start, peak


def notebooks():
    """Each tutorial, from the start of its kernel"""
    for path in tutorials():
        with tempfile.TemporaryDirectory() as folder:
            os.environ["GPULAB_CACHE_DIR"] = folder
            seconds, peak = run(path, folder)
        report.figure(f"{path.stem}: seconds", seconds, at_most=60)
        report.figure(f"{path.stem}: GB", peak / 1e9, at_most=1.5)


if __name__ == "__main__":
    os.environ["GPULAB_DEVICE"] = "cpu"
    report.main(notebooks, needs_gpu=False)
