"""What gpulab assumes of CPython. An upgrade that moves any of it fails here."""

import ctypes
import inspect
import linecache
import threading
import time
from functools import cached_property
from importlib import import_module
from types import SimpleNamespace

from gpulab import cpython


def test_remembered_source_is_found_and_outlives_a_check_of_the_cache():
    source, namespace = "def f():\n    return 1\n", {}
    cpython.remember_source("no such file.py", source.splitlines(True))
    exec(compile(source, "no such file.py", "exec"), namespace)
    linecache.checkcache()
    assert inspect.getsource(namespace["f"]) == source


def test_a_daemon_starts_while_the_table_of_threads_is_locked():
    ran = threading.Event()
    with threading._active_limbo_lock:
        cpython.start_daemon(ran.set)
        assert ran.wait(30)


def test_an_import_is_seen_only_from_another_thread(tmp_path, monkeypatch):
    gate = SimpleNamespace(inside=threading.Event(), leave=threading.Event())
    monkeypatch.setattr(cpython, "gate", gate, raising=False)
    (tmp_path / "slow_to_load.py").write_text(
        "from gpulab.cpython import gate, imports_in_other_threads\n"
        "gate.own = imports_in_other_threads(); gate.inside.set(); gate.leave.wait(30)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    (thread := threading.Thread(target=import_module, args=["slow_to_load"])).start()
    assert gate.inside.wait(30)
    during = cpython.imports_in_other_threads()
    gate.leave.set()
    thread.join()
    assert "slow_to_load" in during
    assert "slow_to_load" not in gate.own + cpython.imports_in_other_threads()


def test_an_unlocked_property_does_not_wait_for_a_thread_that_is_inside_it():
    inside, leave = threading.Event(), threading.Event()

    class Slow:
        @cached_property
        def released(self):
            return inside.is_set() or inside.set() or leave.wait(30)

    first = Slow()
    (thread := threading.Thread(target=lambda: first.released)).start()
    assert inside.wait(30)
    cpython.unlock_cached_properties(Slow)
    assert Slow().released
    leave.set()
    thread.join()
    assert first.released


def test_the_clock_is_perf_counters_without_the_gil():
    clock = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p)(cpython.clock_address())
    stored, before = ctypes.c_int64(), time.perf_counter_ns()
    returned = clock(ctypes.byref(stored))
    assert before <= (stored.value or returned) <= time.perf_counter_ns()
