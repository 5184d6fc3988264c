"""The function that a scheduler runs on each chunk."""

import pickle
import uuid
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np

from gpulab import forking
from gpulab.chunks import halos
from gpulab.chunks.broadcasting import spread
from gpulab.chunks.capacity import require_room
from gpulab.chunks.geometry import ChunkPlace, Geometry
from gpulab.chunks.placing import after_earlier_work, resident_device, usable
from gpulab.errors import DeviceError, Error, LaunchError
from gpulab.frontend import pickling
from gpulab.runtime import devices
from gpulab.runtime.backend import Device, lost_context
from gpulab.runtime.binding import map_leaves
from gpulab.runtime.call import intercepted
from gpulab.runtime.describing import is_array
from gpulab.runtime.kernel import Launcher

Constants = Mapping[str, Any] | Callable[[ChunkPlace], Mapping[str, Any]]

_loading, _claiming = forking.Lock(), forking.Lock()


class Job:
    """One call of `map_chunks`, as the function that turns input chunks into an output chunk.

    A worker unpickles a job once, however many tasks carry it, and so compiles its kernel once.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        constants: Constants,
        geometry: Geometry,
        dtype: np.dtype,
        variable: Hashable,
    ) -> None:
        if isinstance(function, Launcher):
            function = function.kernel.pinned()[function.grid]
        self.function, self.constants = function, constants
        # Whether the work may read arrays other than its chunks.
        self.reads_more = (
            not isinstance(function, Launcher) or callable(constants) or _holds_array(constants)
        )
        self.geometry, self.dtype = geometry, dtype
        self.of = "" if variable is None else f" of variable {variable!r}"
        self.token = uuid.uuid4().hex
        self.halo_checked = False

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
        watch = self._halo_watch()
        try:
            with intercepted(None):
                out = self._fill(list(map(usable, chunks)), place, watch)
        except Exception as error:
            cause = self._with_line(lost, chunks, place) if (lost := lost_context()) else error
            where = f"In {self.geometry.describe(place)}{self.of}"
            if isinstance(cause, Error):
                raise type(cause)(f"{where}: {cause.message}", cause.location) from None
            error.add_note(f"{where}.")
            raise
        if watch:
            watch.report()
        return out[(*self.geometry.interior(place), ...)]

    def _halo_watch(self) -> halos.HaloWatch | None:
        """Only the first chunk that this process runs gets one."""
        with _claiming:
            checked, self.halo_checked = self.halo_checked, True
        return None if checked else halos.watch_for(self.geometry)

    def _fill(self, chunks: list[Any], place: Sequence[int], watch: halos.HaloWatch | None) -> Any:
        full = np.broadcast_shapes(*(chunk.shape for chunk in chunks))
        shape = self.geometry.out_shape(full)
        resident = resident_device(chunks)
        device = resident or devices.default_device()
        if not resident:
            require_room(self.geometry, [chunk.dtype for chunk in chunks], self.dtype, device)
            if 0 in shape or 0 in full:
                device = devices.host()
        waits = device.queues and (resident or self.reads_more)
        with after_earlier_work(device, self.token, "gl.map_chunks") if waits else nullcontext():
            work = partial(self._work, device, place, watch)
            return device.filled(work, chunks, shape, self.dtype)

    def _work(
        self, device: Device, place: Sequence[int], watch: halos.HaloWatch | None, *arrays: Any
    ) -> None:
        """The arrays are on the device by now, and its stream is the current one."""
        *chunks, out = arrays
        chunks = spread(chunks, self.geometry, place, device)
        constants = self.constants
        if callable(constants):
            constants = constants(self.geometry.slices(place))
            if not isinstance(constants, Mapping):
                raise LaunchError(
                    f"`constants` returned a {type(constants).__name__}. Return a dict, as in "
                    'lambda place: {"row0": place[0].start}.'
                )
        with watch.watching(chunks, out) if watch else nullcontext():
            returned = self.function(*chunks, out, **constants)
        _require_filled(out, returned)

    def _with_line(self, lost: DeviceError, chunks: Sequence[Any], place: Sequence[int]) -> Error:
        """A GPU says only that some kernel failed. On the CPU the same chunk may give the line."""
        with suppress(Exception):
            try:
                shape = self.geometry.out_shape(np.broadcast_shapes(*(x.shape for x in chunks)))
                work = partial(self._work, devices.host(), place, None)
                devices.host().filled(work, list(map(usable, chunks)), shape, self.dtype)
            except LaunchError as error:
                if error.location:
                    return LaunchError(f"{error.message}\n{lost.message}", error.location)
        return lost


def _require_filled(out: Any, returned: Any) -> None:
    """A function written for `map_blocks` returns its result, which would be lost."""
    like_out = isinstance(returned, type(out)) and returned.shape == out.shape
    if like_out and returned is not out and not out.any() and returned.any():
        raise LaunchError(
            "The function returned an array and left `out` empty. Fill it, as in out[...] = result."
        )


def _holds_array(constants: Mapping[str, Any]) -> bool:
    found: list[bool] = []
    map_leaves(lambda _, leaf: found.append(is_array(leaf)), "", list(constants.values()))
    return any(found)


@lru_cache(maxsize=32)
def _loaded(pickled: bytes) -> Job:
    job = Job.__new__(Job)
    vars(job).update(pickle.loads(pickled), _pickled=pickled)
    return job


def _load(pickled: bytes) -> Job:
    with _loading:
        return _loaded(pickled)
