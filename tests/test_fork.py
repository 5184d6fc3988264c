"""A child that is forked while another thread is at work can do that work itself."""

import os
import subprocess
import sys
from importlib import import_module

import pytest
from support import add_call

import gpulab as gl
from gpulab import forking

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="no fork here")

SCRIPT = """
import faulthandler, itertools, os, sys, threading, time
import cuda.tile as ct, numpy as np, gpulab as gl
from gpulab.runtime import worker

numbers = itertools.count()

def twice(x): ct.store(x, (0,), ct.load(x, (0,), (8,)) * 2)

def tile():
    gl.kernel(twice)[1](x := np.ones(8, "f4"))
    assert x[0] == 2

def graph():  # the first call also imports Dask and Numba
    n = next(numbers)
    assert gl.get({"r": (lambda x: x + n, 1.0)}, "r") == n + 1

def nvrtc():
    from gpulab.backends.cuda import linking
    source = f"__global__ void k(long long* x) {{ *x = {os.getpid()}{next(numbers)}; }}"
    assert linking.build(source, options=["-rdc=true"]).cubin

def process():
    with worker.lease() as lease:
        assert lease.worker.call(os.getppid) == os.getpid()
        time.sleep(0.05)

def busy():
    while not done: work()

work, done, children = globals()[sys.argv[1]], [], []
(thread := threading.Thread(target=busy)).start()
for _ in range(3):
    time.sleep(0.06)
    if not (child := os.fork()):
        faulthandler.dump_traceback_later(100, exit=True)
        work()
        worker.shut_down()
        os._exit(0)
    children.append(child)
done.append(True)
thread.join()
assert [os.waitpid(child, 0)[1] for child in children] == [0] * 3
work()
"""


@pytest.mark.parametrize("work", ["tile", "graph", "nvrtc", "process"])
def test_a_child_does_not_hang(work, tmp_path):
    (script := tmp_path / "forks.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, script, work], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr


def test_a_fork_finds_each_compilers_lock_in_the_order_in_which_they_nest():
    gl.inspect(add_call())
    import_module("gpulab.callbacks.device_code")
    locks = forking.compiler_locks()
    assert list(locks) == ["cuTile", "Numba", "numba-cuda", "NVVM", "LLVM"]
    for lock in locks.values():
        assert lock.acquire(timeout=5)
        lock.release()
