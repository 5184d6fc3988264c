"""What a backend provides. Each is `BACKEND` in gpulab/backends/<name>/backend.py."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from gpulab.errors import DeviceError

if TYPE_CHECKING:
    from gpulab.runtime.arrays import Array
    from gpulab.runtime.call import Call
    from gpulab.runtime.tile_call import TileCall

Job = Callable[[], Any]


def nothing() -> None:
    """Stands in for a job or a reset where there is nothing to do."""


class Backend(ABC):
    """One kind of device."""

    name: str

    @abstractmethod
    def device(self, index: int | None = None) -> "Device":
        """The same object each time. With no index, the current device."""

    def device_at(self, address: int) -> "Device":
        return self.device()

    def why_unusable(self) -> str | None:
        return None

    def fatal_error(self) -> str | None:
        """What a kernel did that has ended all further work in this process, if one has."""
        return None

    def give_memory_back(self) -> None:
        """Frees what its allocator keeps for reuse."""
        return

    def device_used_by(self, job: Job) -> "Device | None":
        """Which of its devices `job` uses, if `gl.xp`'s clock would miss that. May run `job`."""
        return None

    @cache  # noqa: B019 (a backend is never dropped)
    def part_of(self, package: str) -> Any:
        """This backend's module in a package that has one for each, such as `on_cuda.py`."""
        return import_module(f"{package}.on_{self.name}")


class Executable(ABC):
    """A kernel that is ready on one device, for any call whose arguments have the same form."""

    written: Sequence[int] = ()  # indices in `call.arrays` of the PyTorch tensors it may write

    @abstractmethod
    def launch(self, call: Any, stream: Any, options: Mapping[str, Any] | None) -> None: ...


class Device(ABC):
    """`name` is what results call it, `place` what errors do, and `arch` what it compiles for."""

    backend: Backend
    index: int
    name: str
    place: str
    arch: Any
    queues = True  # whether a launch returns before its work is done
    has_xp = True  # without an array library, it serves only tile kernels and copies

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return device_named, (self.backend.name, self.index)

    def __repr__(self) -> str:
        return f"<Device: {self.place}>"

    def refusal(self, what: str) -> DeviceError:
        return DeviceError(
            f"{what} doesn't work on arrays that are on {self.place}. It needs the CPU or CUDA, "
            "where gl.asarray(x) puts an array."
        )

    def require_xp(self, what: str) -> None:
        if not self.has_xp:
            raise self.refusal(what)

    # Compiling, launching and timing.

    @abstractmethod
    def compile(self, call: "TileCall") -> Executable: ...

    @abstractmethod
    def queue(self, call: "Call") -> None:
        """Launches in order with `xp`'s work, whichever library the call's arrays are from."""

    @abstractmethod
    def sample(self, job: Job, reset: Job, budget_s: float) -> list[float]:
        """Times of `job` in µs, with `reset` before each. The budget is kept roughly."""

    @abstractmethod
    def caveat(self, arch: str) -> str:
        """The note to show beside its times, when the compiler's figures are for `arch`."""

    # Ordering. A device that doesn't queue its work needs none of these.

    def current(self) -> AbstractContextManager[Any]:
        """In this block, `xp` works on this device."""
        return nullcontext()

    def working_on(self, arrays: Sequence[Any], ours: bool = False) -> AbstractContextManager[Any]:
        """Like `current`, but after the arrays' earlier work. With `ours`, results are `xp`'s."""
        return nullcontext()

    def wait(self) -> None:
        """Waits until all of the device's work is done."""
        return

    def captures(self, call: "Call | None" = None) -> bool:
        """Whether `call`, or with None any work, would now be captured into a CUDA graph."""
        return False

    def refuse_capture(self, what: str, cure: str = "") -> None:
        """Raises during a CUDA graph's capture. Call it before work that waits for the device."""
        return

    # Memory.

    @property
    @abstractmethod
    def xp(self) -> Any:
        """The module of its arrays, which is like NumPy."""

    def memory_bytes(self) -> int | None:
        """The size of its memory, or None if the operating system pages that."""
        return None

    def spare_bytes(self) -> float:
        return float("inf")

    @abstractmethod
    def bytes_at(self, address: int, count: int, owner: Any) -> Any: ...

    @abstractmethod
    def view(self, memory: Any, array: "Array", dtype: Any) -> Any:
        """A view of `memory`, which is bytes of `xp`, with the shape and strides of `array`."""

    def typed(self, bits: Any, dtype: np.dtype) -> Any:
        """An array of integers, seen as another type of the same size."""
        return bits.view(dtype)

    @abstractmethod
    def room_for(self, arrays: Sequence["Array"], count: int) -> Any:
        """Allocates `count` bytes, to hold a copy of those overlapping arrays."""

    @abstractmethod
    def empty(self, like: Any, shape: tuple[int, ...], dtype: Any) -> Any:
        """A new array: a PyTorch tensor if `like` is one, and otherwise an array of `xp`."""

    def borrow(self, x: Any) -> Any:
        """Inside `working_on`: `xp`'s view of an array that is here, or a copy of a small NumPy one."""
        return self.asarray(x)

    @abstractmethod
    def asarray(self, x: Any, dtype: np.dtype | None = None) -> Any:
        """Any array, from any device, as one of `xp`."""

    @abstractmethod
    def to_numpy(self, x: Any) -> np.ndarray:
        """An array that is on this device, as a NumPy array."""

    def constant(self, values: np.ndarray) -> Any:
        """The values on this device, ready for later work on any stream to read."""
        return values

    @abstractmethod
    def filled(
        self, work: Callable[..., Any], inputs: Sequence[Any], shape: Any, dtype: Any
    ) -> Any:
        """Runs `work(*inputs, out)` on a zeroed `out`. Returns it, as NumPy's if all inputs are."""


loaded: list[Backend] = []


@cache
def backend_named(name: str) -> Backend:
    loaded.append(backend := import_module(f"gpulab.backends.{name}.backend").BACKEND)
    return backend


@cache
def device_named(backend: str, index: int) -> Device:
    return backend_named(backend).device(index)


def fatal_error() -> str | None:
    return next(filter(None, (backend.fatal_error() for backend in loaded)), None)


def lost_context(cause: str | None = None) -> DeviceError | None:
    if (cause := cause or fatal_error()) is None:
        return None
    return DeviceError(
        f"A kernel {cause}, and that ends the CUDA context: this process has lost its GPU arrays. "
        "Restart Python. gl.check finds the line on the CPU, and %%tile --safe survives the fault."
    )
