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
from gpulab.chunks.capacity import require_room
from gpulab.chunks.geometry import Geometry
from gpulab.errors import DeviceError, Error, LaunchError
from gpulab.frontend import pickling
from gpulab.runtime import devices
from gpulab.runtime.backend import Device, lost_context
from gpulab.runtime.binding import map_leaves
from gpulab.runtime.call import intercepted
from gpulab.runtime.describing import device_of, is_array, library_of
from gpulab.runtime.kernel import Launcher

_loading, _counting = forking.Lock(), forking.Lock()
_in_flight: Counter[tuple[str, Device]] = Counter()  # chunks, by job and GPU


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
            cause = self._with_line(lost, chunks) if (lost := lost_context()) else error
            where = f"In {self.geometry.describe(place)}{self.of}"
            if isinstance(cause, Error):
                raise type(cause)(f"{where}: {cause.message}", cause.location) from None
            error.add_note(f"{where}.")
            raise
        return out[(*self.geometry.interior(place), ...)]

    def _fill(self, chunks: list[Any]) -> Any:
        shape = self.geometry.out_shape(chunks[0].shape)
        resident = [chunk for chunk in chunks if not isinstance(chunk, np.ndarray)]
        device = device_of(resident[0]) if resident else devices.default_device()
        if not resident:
            require_room(self.geometry, [chunk.dtype for chunk in chunks], self.dtype, device)
            if 0 in shape or not chunks[0].size:
                device = devices.host()
        waits = device.queues and (resident or self.reads_more)
        with self._after_earlier_work(device) if waits else nullcontext():
            return device.filled(self.work, chunks, shape, self.dtype)

    @contextmanager
    def _after_earlier_work(self, device: Device) -> Iterator[None]:
        """A task can't know the streams of the thread that asked for it, so it waits for them all.

        Only a chunk that finds none of this job's in flight does, so that chunks still overlap.
        """
        device.refuse_capture("A chunk of gl.map_chunks")
        key = self.token, device
        with _counting:
            if not _in_flight[key]:
                device.wait()
            _in_flight[key] += 1
        try:
            yield
        finally:
            with _counting:
                _in_flight[key] -= 1
                if not _in_flight[key]:
                    del _in_flight[key]

    def _with_line(self, lost: DeviceError, chunks: Sequence[Any]) -> Error:
        """A GPU says only that some kernel failed. On the CPU the same chunk may give the line."""
        with suppress(Exception):
            try:
                shape = self.geometry.out_shape(chunks[0].shape)
                devices.host().filled(self.work, list(map(_usable, chunks)), shape, self.dtype)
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
