"""Keeps a forked child from hanging on what another thread of its parent was doing.

Only the thread that forks lives on in the child. So a fork waits until no other thread is inside
a compiler or an import, whose state would stay half changed, and the child gets our locks anew.
"""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from importlib import import_module
from typing import Any
from weakref import WeakSet

from gpulab import cpython

# The compilers that have a lock, in the order in which those nest.
_compilers: dict[str, Callable[[], Any] | None] = dict.fromkeys(
    ("cuTile", "Numba", "numba-cuda", "NVVM", "LLVM")
)
_PATIENCE_S = 30.0  # for imports, one of which may itself be waiting for the fork

_locks: WeakSet["Lock"] = WeakSet()
_door = threading.RLock()  # a fork holds it, so that no further thread enters `unforked`
_inside: list[int] = []  # the threads that are in `unforked`, once for each time
_this_thread = threading.local()


class Lock:
    """A re-entrant lock that is free in a forked child.

    A fork doesn't wait for it, so the data that it guards must be consistent at every moment.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *_: Any) -> None:
        with suppress(RuntimeError):  # the thread forked while it held the lock
            self._lock.release()


@contextmanager
def unforked() -> Iterator[None]:
    """A fork waits for this block, which mustn't be inside one of `compiler_locks`.

    It is for native code with locks of its own, and for pipes that a child would hold open.
    """
    thread = threading.get_ident()
    with nullcontext() if thread in _inside else _door:
        _inside.append(thread)
    try:
        yield
    finally:
        _inside.remove(thread)


def wait_for(compiler: str, find_lock: Callable[[], Any]) -> None:
    """A fork takes this compiler's lock. `find_lock` gives it, or None while it isn't loaded."""
    assert compiler in _compilers, "its place in the order isn't known"
    _compilers[compiler] = find_lock


def compiler_locks() -> dict[str, Any]:
    """The locks of the compilers that are loaded, outermost first."""
    return {name: lock for name, find in _compilers.items() if find and (lock := find())}


def _before() -> None:
    """Runs before a fork: waits for other threads' compiles and imports, and takes the locks."""
    held = _this_thread.held = ExitStack()
    deadline = time.monotonic() + _PATIENCE_S
    while threading.active_count() > 1:
        held.enter_context(_door)
        while any(thread != threading.get_ident() for thread in _inside.copy()):
            time.sleep(0.001)
        locks = compiler_locks()
        for lock in locks.values():
            held.enter_context(lock)
        settled = not cpython.imports_in_other_threads() and compiler_locks() == locks
        if settled or time.monotonic() > deadline:
            return
        held.close()  # the import may need a compiler
        time.sleep(0.005)


def _after() -> None:
    _this_thread.held.close()


def _in_child() -> None:
    _after()
    for each in _locks:
        each._lock = threading.RLock()
    for name, module in list(sys.modules.items()):
        if name.startswith("gpulab."):
            for kind in [each for each in vars(module).values() if isinstance(each, type)]:
                cpython.unlock_cached_properties(kind)


if hasattr(os, "register_at_fork"):
    # These take locks before a fork too. Hooks run last first, so ours waits before they are taken.
    for _name in ("logging", "concurrent.futures.thread"):
        import_module(_name)
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
