"""The function that a scheduler runs on each chunk."""

import pickle
import uuid
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.backends.cuda import contexts, devices, streams
from gpulab.chunks.capacity import require_room
from gpulab.chunks.geometry import Geometry
from gpulab.chunks.staging import as_torchs_too, stage
from gpulab.errors import DeviceError, Error, LaunchError
from gpulab.frontend import pickling
from gpulab.runtime.arrays import is_array, library_of
from gpulab.runtime.binding import map_leaves
from gpulab.runtime.call import intercepted
from gpulab.runtime.kernel import Launcher

_loading, _counting = forking.Lock(), forking.Lock()
_in_flight: Counter[tuple[str, int]] = Counter()  # chunks, by job and GPU


class Job:
    """A worker unpickles a job once, however many tasks carry it, and so compiles it once."""

    def __init__(
        self,
        function: Callable[..., Any],
        constants: Mapping[str, Any],
        geometry: Geometry,
        dtype: np.dtype,
        variable: Hashable,
    ) -> None:
        if isinstance(function, Launcher):
            function = function.kernel.pinned()[function.grid]
        self.work = partial(_filling, partial(function, **constants))
        # Whether the work may read arrays other than its chunks.
        self.reads_more = not isinstance(function, Launcher) or _holds_array(constants)
        self.geometry, self.dtype = geometry, dtype
        self.of = "" if variable is None else f" of variable {variable!r}"
        self.token = uuid.uuid4().hex

    def __dask_tokenize__(self) -> str:
        return self.token

    @cached_property
    def _pickled(self) -> bytes:
        return pickling.dumps(vars(self))

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return _load, (self._pickled,)

    def __call__(self, *chunks: Any, block_id: Sequence[int] = ()) -> Any:
        """`block_id` is the output chunk's place."""
        rest = iter(block_id)
        place = [0 if axis.dropped else int(next(rest)) for axis in self.geometry.axes]
        try:
            with intercepted(None):
                out = self._fill(list(map(_usable, chunks)))
        except Exception as error:
            cause = self._with_line(lost, chunks) if (lost := devices.lost_context()) else error
            where = f"In {self.geometry.describe(place)}{self.of}"
            if isinstance(cause, Error):
                raise type(cause)(f"{where}: {cause.message}", cause.location) from None
            error.add_note(f"{where}.")
            raise
        return out[(*self.geometry.interior(place), ...)]

    def _fill(self, chunks: list[Any]) -> Any:
        shape = self.geometry.out_shape(chunks[0].shape)
        resident = [chunk for chunk in chunks if not isinstance(chunk, np.ndarray)]
        if resident:
            cupy, gpu = devices.cupy(), resident[0].data.device_id
            with contexts.current(gpu), self._after_earlier_work(gpu):
                with as_torchs_too(stream := cupy.cuda.get_current_stream(), gpu):
                    out = cupy.zeros(shape, self.dtype)
                    if out.size:
                        inputs = list(map(_on_gpu, chunks))
                        self.work(*inputs, out)
                stream.synchronize()
            return out
        device = devices.default_device()
        require_room(self.geometry, [chunk.dtype for chunk in chunks], self.dtype, device)
        if device is None or 0 in shape or not chunks[0].size:
            return self._on_host(chunks, shape)
        with self._after_earlier_work(device) if self.reads_more else nullcontext():
            return stage(device).run(self.work, chunks, shape, self.dtype)

    @contextmanager
    def _after_earlier_work(self, device: int) -> Iterator[None]:
        """A task can't know the streams of the thread that asked for it, so it waits for them all.

        Only a chunk that finds none of this job's in flight does, so that chunks still overlap.
        """
        streams.refuse_capture("A chunk of gl.map_chunks", device)
        key = self.token, device
        with _counting:
            if not _in_flight[key]:
                devices.synchronize(device)
            _in_flight[key] += 1
        try:
            yield
        finally:
            with _counting:
                _in_flight[key] -= 1
                if not _in_flight[key]:
                    del _in_flight[key]

    def _on_host(self, chunks: Sequence[np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
        out = np.zeros(shape, self.dtype)
        if out.size:
            self.work(*chunks, out)
        return out

    def _with_line(self, lost: DeviceError, chunks: Sequence[Any]) -> Error:
        """A GPU says only that some kernel failed. On the CPU the same chunk may give the line."""
        with suppress(Exception):
            try:
                self._on_host(list(map(_usable, chunks)), self.geometry.out_shape(chunks[0].shape))
            except LaunchError as error:
                if error.location:
                    return LaunchError(f"{error.message}\n{lost.message}", error.location)
        return lost


def _filling(function: Callable[..., Any], *arrays: Any) -> None:
    """A function written for `map_blocks` returns its result, which would be lost."""
    returned, out = function(*arrays), arrays[-1]
    like_out = isinstance(returned, type(out)) and returned.shape == out.shape
    if like_out and returned is not out and not out.any() and returned.any():
        raise LaunchError(
            "The function returned an array and left `out` empty. Fill it, as in out[...] = result."
        )


def _holds_array(constants: Mapping[str, Any]) -> bool:
    found: list[bool] = []
    map_leaves(lambda _, leaf: found.append(is_array(leaf)), "", list(constants.values()))
    return any(found)


def _on_gpu(chunk: Any) -> Any:
    """As a CuPy array that a kernel takes."""
    array = devices.cupy().asarray(chunk)
    return array.copy() if min(array.strides, default=0) < 0 else array


def _usable(chunk: Any) -> Any:
    """A host chunk as a kernel takes it. It is read-only, since other tasks may share it."""
    if library_of(chunk) == "cupy":
        return chunk
    array = np.asarray(chunk)
    misaligned = any(n % array.itemsize for n in (array.ctypes.data, *array.strides))
    if misaligned or not array.dtype.isnative or min(array.strides, default=0) < 0:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    array = array.view()
    array.flags.writeable = False
    return array


@lru_cache(maxsize=32)
def _loaded(pickled: bytes) -> Job:
    job = Job.__new__(Job)
    vars(job).update(pickle.loads(pickled), _pickled=pickled)
    return job


def _load(pickled: bytes) -> Job:
    with _loading:
        return _loaded(pickled)
