"""Keeps objects alive while work in flight, or a captured CUDA graph, may still use them.

They are let go at a later `keep`, or by the garbage collector.
"""

import atexit
import ctypes
import gc
import threading
from collections import deque
from functools import cache
from typing import Any

from gpulab.runtime import contexts, devices

_SEMAPHORE_BYTES = 64

_in_flight: deque[tuple[Any, tuple]] = deque()  # each with the event that ends its use
_in_graphs: dict[int, tuple[int, list[Any]]] = {}  # by capture: its semaphore, and what it holds
_releasing = threading.Lock()


def keep(stream: int, *things: Any) -> None:
    """Holds `things` until the work now in `stream` is done. Its context must be current.

    If the stream is being captured, they live as long as the graph and its executables.
    """
    cuda = devices.driver()
    _release_with_garbage()
    status, capture, graph, *_ = devices.checked(cuda.cuStreamGetCaptureInfo(stream))
    if status == cuda.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_ACTIVE:
        if int(capture) not in _in_graphs:
            release()
            _in_graphs[int(capture)] = _posted_at_end_of(graph), []
        _in_graphs[int(capture)][1].extend(things)
    elif not status:
        release()
        event = devices.checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        devices.checked(cuda.cuEventRecord(event, stream))
        _in_flight.append((event, things))


def release() -> None:
    """Lets go of what nothing can use any more."""
    if not (_in_flight or _in_graphs) or not _releasing.acquire(blocking=False):
        return
    try:
        cuda = devices.driver()
        busy = cuda.CUresult.CUDA_ERROR_NOT_READY
        with contexts.relaxed():
            while _in_flight and cuda.cuEventQuery(_in_flight[0][0])[0] != busy:
                cuda.cuEventDestroy(_in_flight.popleft()[0])
            for capture, (semaphore, _) in _in_graphs.copy().items():
                if _libc().sem_trywait(ctypes.c_void_p(semaphore)) == 0:
                    _libc().free(ctypes.c_void_p(semaphore))
                    del _in_graphs[capture]
    finally:
        _releasing.release()


def _posted_at_end_of(graph: Any) -> int:
    """A semaphore that the driver posts once the graph and all that was made from it are gone.

    The driver's thread runs no Python for this: waiting there for the GIL could deadlock.
    """
    cuda, libc = devices.driver(), _libc()
    semaphore = libc.malloc(_SEMAPHORE_BYTES)
    libc.sem_init(ctypes.c_void_p(semaphore), 0, 0)
    post = ctypes.cast(libc.sem_post, ctypes.c_void_p).value
    no_sync = cuda.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    move = cuda.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE
    token = devices.checked(cuda.cuUserObjectCreate(semaphore, cuda.CUhostFn(post), 1, no_sync))
    devices.checked(cuda.cuGraphRetainUserObject(graph, token, 1, move))
    return semaphore


@cache
def _libc() -> Any:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    return libc


@cache
def _release_with_garbage() -> None:
    def after_collection(phase: str, details: dict[str, int]) -> None:
        if phase == "stop" and details["generation"]:
            release()

    gc.callbacks.append(after_collection)
    atexit.register(gc.callbacks.remove, after_collection)
