"""Keeps objects alive while work in flight, or a captured CUDA graph, may still use them.

A thread lets them go. A callback of the garbage collector could, but would swallow a Ctrl-C.
"""

import atexit
import ctypes
import threading
import time
from collections import deque
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import Any

from gpulab import cpython
from gpulab.backends.cuda import contexts, driver

_SEMAPHORE_BYTES = 64
_POLL_S, _POLL_OF_GRAPHS_S = 0.005, 0.2

_in_flight: deque[tuple[Any, tuple]] = deque()  # each with the event that ends its use
_in_graphs: dict[int, tuple[int, list[Any]]] = {}  # by capture: its semaphore, and what it holds
_releasing, _news = threading.Lock(), SimpleQueue[Any]()


def keep(stream: int, *things: Any) -> None:
    """Holds `things` until the work now in `stream` is done. Its context must be current.

    If the stream is being captured, they live as long as the graph and its executables.
    """
    cuda = driver.api()
    status = driver.checked(cuda.cuStreamIsCapturing(stream))
    if not status:
        event = driver.checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        driver.checked(cuda.cuEventRecord(event, stream))
        _in_flight.append((event, things))
    elif status == cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        capture, graph = driver.checked(cuda.cuStreamGetCaptureInfo(stream))[1:3]
        if int(capture) not in _in_graphs:
            _in_graphs[int(capture)] = _posted_at_end_of(graph), []
        _in_graphs[int(capture)][1].extend(things)
    _wake()


def keep_until(event: Any, *things: Any) -> None:
    """Holds `things` until the event has happened, and then destroys the event."""
    _in_flight.append((event, things))
    release()
    if _in_flight:
        _wake()


def release() -> None:
    """Lets go of what nothing can use any more."""
    if not (_in_flight or _in_graphs) or not _releasing.acquire(blocking=False):
        return
    try:
        cuda = driver.api()
        with contexts.relaxed():
            while _in_flight and not cuda.cuEventQuery(_in_flight[0][0])[0]:
                cuda.cuEventDestroy(_in_flight.popleft()[0])
            for capture in list(_in_graphs):
                if _libc().sem_trywait(semaphore := ctypes.c_void_p(_in_graphs[capture][0])) == 0:
                    _libc().free(semaphore)
                    del _in_graphs[capture]
    finally:
        _releasing.release()


def _wake() -> None:
    """A finalizer may call this, so it waits for no lock."""
    _start_thread()
    if _news.empty():
        _news.put(driver.api().cuCtxGetCurrent()[1])


@cache
def _start_thread() -> None:
    cpython.start_daemon(_release_for_ever)


def _release_for_ever() -> None:
    while True:
        with suppress(Empty):
            idle_s = _POLL_OF_GRAPHS_S if _in_graphs else None
            if int(context := _news.get(timeout=0 if _in_flight else idle_s)):
                contexts.stay_in(context)
        time.sleep(_POLL_S)
        release()


# The driver must not be in use while Python shuts down.
atexit.register(_releasing.acquire, timeout=1)


def _posted_at_end_of(graph: Any) -> int:
    """A semaphore that the driver posts once the graph and all that was made from it are gone.

    The driver's thread runs no Python for this: waiting there for the GIL could deadlock.
    """
    cuda, libc = driver.api(), _libc()
    semaphore = libc.malloc(_SEMAPHORE_BYTES)
    libc.sem_init(ctypes.c_void_p(semaphore), 0, 0)
    post = ctypes.cast(libc.sem_post, ctypes.c_void_p).value
    no_sync = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    move = cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    token = driver.checked(cuda.cuUserObjectCreate(semaphore, cuda.CUhostFn(post), 1, no_sync))
    driver.checked(cuda.cuGraphRetainUserObject(graph, token, 1, move))
    return semaphore


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc
