"""The one rule for where GPU work goes.

It runs in its arrays' context, on the stream of the first of them: the current stream of CuPy or
PyTorch, or the one that the array names. It waits for the streams of the others, and they wait for
it. If one of these streams is being captured, the work goes there, and waits for no other.
"""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from typing import Any

from gpulab import dlpack
from gpulab.backends.cuda import contexts, driver, lifetimes
from gpulab.errors import LaunchError
from gpulab.frontend import pytorch
from gpulab.runtime.describing import library_of

Stream = Callable[[], int]

_LEGACY = 1  # the default stream, in DLPack and the CUDA array interface; the driver also takes 0
PER_THREAD = 2


class Order:
    """The streams of some arrays on one GPU. `with order.entered() as stream:` follows the rule.

    `first` names a library, "cupy" or "torch", whose stream comes before those of the arrays.
    """

    def __init__(self, arrays: Iterable[Any], device: int, first: str | None = None) -> None:
        self.arrays, self.device = list(arrays), device
        libraries = list(map(_library, self.arrays))
        self._foreign = [a for a, name in zip(self.arrays, libraries, strict=True) if not name]
        self.libraries = {
            name: current_stream(name, device) for name in (first, *libraries) if name
        }

    def only_stream(self) -> Stream | None:
        """The function that gives their library's current stream, if they are all from one."""
        return (
            None
            if len(self.libraries) != 1 or self._foreign
            else next(iter(self.libraries.values()))
        )

    def shortcut(self) -> Callable[[], int | None]:
        """A quick function, which holds no array, for work like this that is made many times.

        It gives the stream if the work may simply be queued there now, and else None.
        """
        if (current := self.only_stream()) is None:
            return lambda: None
        cuda = driver.api()
        capture_of, context_now = cuda.cuStreamIsCapturing, cuda.cuCtxGetCurrent
        context = cuda.CUcontext(contexts.primary(self.device))

        def stream() -> int | None:
            # A stream belongs to a context, but the default ones follow the thread's.
            if (handle := current()) > PER_THREAD:
                return None if capture_of(handle)[1] else handle
            return handle if not handle and context_now()[1] == context else None

        return stream

    def stream(self) -> int:
        """The handle of the stream on which work would be queued now."""
        with contexts.current(self.device):
            handles = self._handles(list(map(_named_stream, self._foreign)))
            return next(filter(is_capturing, handles), handles[0])

    def _handles(self, named: list[int | None]) -> list[int]:
        handles = [current() for current in self.libraries.values()]
        handles += [handle for handle in named if handle is not None]
        if not handles:
            used = "cupy" in sys.modules
            handles.append(current_stream("cupy", self.device)() if used else 0)
        if not self.libraries:  # the work still belongs in a graph that either is capturing
            handles += captures(self.device)
        return list(dict.fromkeys(handles))

    @contextmanager
    def entered(self, stream: Any = None, keep: Iterable[Any] = ()) -> Iterator[int]:
        """Gives the stream's handle, in the GPU's context. The work is to be queued in the block.

        With a `stream`, the libraries' current streams are left out. The arrays live until the
        work is done, and a graph that captures it holds them, and also `keep`.
        """
        with contexts.current(self.device):
            named = list(map(_named_stream, self._foreign))
            handles = self._handles(named)
            if stream is None:
                others = handles
                chosen = next(filter(is_capturing, handles), handles[0])
            else:
                others, chosen = [h for h in named if h is not None], handle_of(stream)
            if captured := is_capturing(chosen):
                others = list(filter(is_capturing, others))
                lifetimes.keep(chosen, *self._not_pooled(chosen), *keep)
            silent = [a for a, handle in zip(self._foreign, named, strict=True) if handle is None]
            capsules = [] if captured else [_exported(array, chosen) for array in silent]
            for other in others:
                wait_for(chosen, other)
            if captured:
                with contexts.relaxed():
                    yield chosen
            else:
                yield chosen
            for other in others:
                wait_for(other, chosen)
            if captured:
                return
            # DLPack has no way to make the array's own stream wait. JAX's arrays never change.
            if stream is None and any(library_of(array) != "jax" for array in silent):
                finish(chosen)
            elif self._foreign or (stream is not None and handles != [chosen]):
                lifetimes.keep(chosen, *self.arrays, *capsules)

    def _not_pooled(self, captured: int) -> list[Any]:
        """What a captured graph must keep alive: the arrays, less the tensors in the graph's pool.

        PyTorch gives each of its own graphs a pool, and must be free to reuse a tensor dropped
        there.
        """
        if "torch" not in self.libraries or self.libraries["torch"]() != captured:
            return self.arrays
        capture = int(driver.checked(driver.api().cuStreamGetCaptureInfo(captured))[1])
        # A storage, since the tensor would also keep autograd's graph.
        storages = (array.untyped_storage() for array in self.arrays if _library(array) == "torch")
        others = [array for array in self.arrays if _library(array) != "torch"]
        return others + [each for each in storages if not _in_graphs_pool(each, capture)]


def _in_graphs_pool(storage: Any, capture: int) -> bool:
    if not storage.resizable():  # the memory is another library's
        return False
    address = storage.data_ptr()
    return not any(address in segment for segment in _ordinary_segments(capture))


@lru_cache(maxsize=4)
def _ordinary_segments(capture: int) -> list[range]:
    """The memory of PyTorch's allocator that is in no graph's pool. A capture adds none."""
    try:
        segments = sys.modules["torch"].cuda.memory_snapshot()
    except RuntimeError:  # another allocator doesn't tell
        return []
    ordinary = (each for each in segments if not any(each.get("segment_pool_id", ())))
    return [range(each["address"], each["address"] + each["total_size"]) for each in ordinary]


def _library(array: Any) -> str | None:
    """The library whose current stream the array is used on."""
    name = getattr(array, "laid_out_as", None) or library_of(array)
    return name if name in ("cupy", "torch") else None


def _named_stream(array: Any) -> int | None:
    """The stream in the array's CUDA array interface, or None if only DLPack can order it."""
    speaks_dlpack, handle = hasattr(array, "__dlpack__"), None
    if library_of(array) != "jax":
        with suppress(AttributeError, RuntimeError, TypeError):  # it can't describe some dtypes
            handle = array.__cuda_array_interface__.get("stream")
    if handle is None:
        return None if speaks_dlpack else 0
    return 0 if handle == _LEGACY else int(handle)


def _exported(array: Any, stream: int) -> Any:
    """A DLPack capsule for work on `stream`.

    The array's library makes that stream wait, and leaves the memory alone while the capsule lives.
    """
    try:
        return dlpack.export(array, stream=stream or _LEGACY)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise LaunchError(f"A {type(array).__name__} can't share its memory: {error}") from None


def uses_torch() -> bool:
    """Whether PyTorch has started work on a GPU."""
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda is not None and cuda.is_initialized()


@cache
def current_stream(library: str, device: int) -> Stream:
    """A function that gives the handle of CuPy's or PyTorch's current stream."""
    if library == "cupy":
        current = driver.cupy().cuda.get_current_stream
        return lambda: current(device).ptr
    return pytorch.current_stream(device)


def wait_for(waiting: int, other: int) -> None:
    """Makes one stream wait for the work that is already in another."""
    if waiting != other:
        cuda = driver.api()
        event = driver.checked(cuda.cuEventCreate(cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))
        driver.checked(cuda.cuEventRecord(event, other))
        driver.checked(cuda.cuStreamWaitEvent(waiting, event, 0))
        driver.checked(cuda.cuEventDestroy(event))


def finish(stream: int) -> None:
    """Waits on the host for the work that is in the stream."""
    driver.checked(driver.api().cuStreamSynchronize(stream))


def set_words(address: int, value: int, count: int, stream: int) -> None:
    """Queues the filling of `count` 32-bit words with `value`."""
    driver.checked(driver.api().cuMemsetD32Async(address, value, count, stream))


def is_busy(stream: int) -> bool:
    cuda = driver.api()
    if (reply := cuda.cuStreamQuery(stream))[0] == cuda.CUresult.CUDA_ERROR_NOT_READY:
        return True
    driver.checked(reply)
    return False


def handle_of(stream: Any) -> int:
    """The driver's handle for any library's stream object."""
    if type(stream) is int:
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, driver.api().CUstream):
        return int(stream)
    try:
        return operator.index(getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    except TypeError:
        raise LaunchError(f"Expected a stream or None, not a {type(stream).__name__}.") from None


def is_capturing(stream: int) -> bool:
    """Whether the stream is being captured into a graph. The default stream never is."""
    return stream > _LEGACY and bool(driver.api().cuStreamIsCapturing(stream)[1])


def captures(device: int) -> list[int]:
    """Those of CuPy's and PyTorch's current streams that are being captured."""
    libraries = ["cupy"] * ("cupy" in sys.modules) + ["torch"] * uses_torch()
    return [now for name in libraries if is_capturing(now := current_stream(name, device)())]


def refuse_capture(what: str, device: int, cure: str = "") -> None:
    """Raises if CuPy or PyTorch is capturing. Work that waits for the GPU would spoil that."""
    if captures(device):
        raise LaunchError(
            f"{what} waits for the GPU, so a CUDA graph can't capture it. "
            f"{cure or 'Call it outside the capture.'}"
        )
