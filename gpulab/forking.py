"""Keeps a forked child from hanging on what another thread of its parent was doing.

Only the thread that forks lives on in the child. So a fork waits until no other thread is inside
a compiler or an import, whose state would stay half changed, and the child gets our locks anew.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import cached_property
from importlib import import_module
from operator import attrgetter
from typing import Any
from weakref import WeakSet

from gpulab.frontend import cutile

# In the order in which they nest. tests/test_fork.py checks that each is still there.
COMPILER_LOCKS = (
    cutile.COMPILER_LOCK,
    ("numba.core.compiler_lock", "global_compiler_lock._lock"),
    ("numba.cuda.core.compiler_lock", "_numba_cuda_compiler_lock._lock"),
    ("numba.cuda.cudadrv.nvvm", "_nvvm_lock"),
    ("llvmlite.binding.ffi", "lib._lock._lock"),
)
_PATIENCE_S = 30.0  # for imports, one of which may itself be waiting for the fork

_locks: WeakSet["Lock"] = WeakSet()
_door = threading.RLock()
_inside: list[int] = []  # the threads that are in `unforked`, once for each time
_this_thread = threading.local()


class Lock:
    """A re-entrant lock that is free in a forked child. What it guards must be whole at any time."""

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
    """A fork waits for this block, which mustn't be inside one of `COMPILER_LOCKS`.

    It is for native code with locks of its own, and for pipes that a child would hold open.
    """
    thread = threading.get_ident()
    with nullcontext() if thread in _inside else _door:
        _inside.append(thread)
    try:
        yield
    finally:
        _inside.remove(thread)


def _importing() -> list[str]:
    """The modules that other threads are in the middle of."""
    locks = (ref() for ref in list(sys.modules["_frozen_importlib"]._module_locks.values()))
    return [each.name for each in locks if each and each.owner not in (None, threading.get_ident())]


def _before() -> None:
    held = _this_thread.held = ExitStack()
    deadline = time.monotonic() + _PATIENCE_S
    while threading.active_count() > 1:
        held.enter_context(_door)
        while any(thread != threading.get_ident() for thread in _inside.copy()):
            time.sleep(0.001)
        for module, name in COMPILER_LOCKS:
            with suppress(KeyError, AttributeError):  # it isn't loaded, or not yet
                held.enter_context(attrgetter(name)(sys.modules[module]))
        if not _importing() or time.monotonic() > deadline:
            return
        held.close()  # the import may need a compiler
        time.sleep(0.005)


def _after() -> None:
    _this_thread.held.close()


def _in_child() -> None:
    _after()
    for each in _locks:
        each._lock = threading.RLock()
    # Before Python 3.12, a cached property computes under one lock for all instances.
    for name, module in list(sys.modules.items()):
        if name.startswith("gpulab.") and sys.version_info < (3, 12):
            for kind in [each for each in vars(module).values() if isinstance(each, type)]:
                for member in vars(kind).values():
                    if isinstance(member, cached_property):
                        member.lock = threading.RLock()  # type: ignore[attr-defined]


if hasattr(os, "register_at_fork"):
    # These take locks before a fork too. Hooks run last first, so ours waits before they are taken.
    for _name in ("logging", "concurrent.futures.thread"):
        import_module(_name)
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
