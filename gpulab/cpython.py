"""Every use of CPython's internals. tests/test_cpython_internals.py holds each to its meaning."""

import _thread
import ctypes
import linecache
import sys
import threading
from collections.abc import Callable
from functools import cached_property
from typing import Any


def remember_source(file: str, lines: list[str]) -> None:
    """`inspect`, tracebacks and `linecache` then find these lines under a name that no file has."""
    linecache.cache[file] = sum(map(len, lines)), None, lines, file


def run_source(source: str, file: str, names: dict[str, Any]) -> dict[str, Any]:
    """Runs a module's text in `names`, and returns those. Its lines are remembered under `file`."""
    remember_source(file, [f"{line}\n" for line in source.split("\n")])
    exec(compile(source, file, "exec"), names)
    return names


def start_daemon(work: Callable[[], None]) -> None:
    """Unlike `Thread.start` it waits for no lock, so a finalizer may call it."""
    _thread.start_new_thread(work, ())


def imports_in_other_threads() -> list[str]:
    """The names of the modules that other threads are in the middle of importing."""
    locks = (ref() for ref in list(sys.modules["_frozen_importlib"]._module_locks.values()))
    return [each.name for each in locks if each and each.owner not in (None, threading.get_ident())]


def unlock_cached_properties(kind: type) -> None:
    """Before Python 3.12 each computes under one lock for all instances, which a fork may leave held."""
    for member in vars(kind).values():
        if isinstance(member, cached_property) and hasattr(member, "lock"):
            member.lock = threading.RLock()


def clock_address() -> int:
    """The address of the C function behind `time.perf_counter_ns`, which needs no GIL.

    Pass it an `int64_t*`. From Python 3.13 it stores the time there and returns 0. In earlier
    versions it returns the time.
    """
    name = "PyTime_PerfCounterRaw" if sys.version_info >= (3, 13) else "_PyTime_GetPerfCounter"
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0
