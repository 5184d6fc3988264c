"""Arrays in an adapter's memory."""

import math
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from gpulab.backends.cpu.backend import HOST, cast
from gpulab.backends.webgpu.memory import Allocation
from gpulab.backends.webgpu.strides import Axes, extent, indexed, packed, reshaped
from gpulab.errors import LaunchError
from gpulab.runtime.arrays import OwnArray
from gpulab.runtime.describing import require_dtype
from gpulab.runtime.transfer import NARROW, to_numpy

if TYPE_CHECKING:
    from gpulab.backends.webgpu.backend import WebGpuDevice

_DLPACK_WEBGPU = 15


class WebGpuArray(OwnArray):
    """What `gl.asarray(data, device="webgpu")` gives. Kernels take it, and do its arithmetic.

    Slices, `.T` and `reshape` are views, and a slice can be assigned to. `gl.to_numpy` and
    `np.asarray` copy it to the host.

        x = gl.asarray(np.arange(12.0).reshape(3, 4), "float32", device="webgpu")
        x[1:, ::2] = 0
        gl.to_numpy(x.T)
    """

    device: "WebGpuDevice"

    def __init__(
        self,
        device: "WebGpuDevice",
        allocation: Allocation,
        offset: int,
        shape: Axes,
        strides: Axes,
        dtype: np.dtype,
    ) -> None:
        self.device, self.allocation, self.offset = device, allocation, offset
        self.shape, self.strides, self.dtype = shape, strides, dtype
        self.address = allocation.address + offset

    @classmethod
    def zeros(cls, device: "WebGpuDevice", shape: Axes, dtype: np.dtype) -> "WebGpuArray":
        allocation = Allocation(device.connection, math.prod(shape) * dtype.itemsize)
        return cls(device, allocation, 0, shape, packed(shape, dtype.itemsize), dtype)

    @classmethod
    def of(cls, device: "WebGpuDevice", host: np.ndarray) -> "WebGpuArray":
        """A copy, in C's order unless the array is in Fortran's."""
        require_dtype("x", host.dtype.name)
        flips = host.flags.f_contiguous and not host.flags.c_contiguous
        host = host.T if flips else host
        array = cls.zeros(device, host.shape, host.dtype.newbyteorder("="))
        array[...] = host
        return array.T if flips else array

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def data(self) -> SimpleNamespace:
        """`data.ptr` is its made-up address, by which an exported launch tests for overlaps."""
        return SimpleNamespace(ptr=self.address)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("An array with no axes has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<WebGpuArray {self.dtype}{list(self.shape)} on {self.device.place}>"

    # Views.

    def laid_out(self, offset: int, shape: Axes, strides: Axes, dtype: Any = None) -> "WebGpuArray":
        """Another view of its buffer, from `offset` bytes past its first element."""
        layout = self.offset + offset, shape, strides, np.dtype(dtype or self.dtype)
        return WebGpuArray(self.device, self.allocation, *layout)

    def __getitem__(self, key: Any) -> "WebGpuArray":
        return self.laid_out(*indexed(self.shape, self.strides, key))

    def __iter__(self) -> Iterator["WebGpuArray"]:
        return map(self.__getitem__, range(len(self)))

    @property
    def T(self) -> "WebGpuArray":
        return self.laid_out(0, self.shape[::-1], self.strides[::-1])

    def reshape(self, *shape: Any) -> "WebGpuArray":
        """A view. Where NumPy would copy, this is an error."""
        wanted = shape[0] if len(shape) == 1 else shape
        return self.laid_out(0, *reshaped(self.shape, self.strides, self.itemsize, wanted))

    def view(self, dtype: Any) -> "WebGpuArray":
        """The same bytes as another dtype. One of another size changes the last axis."""
        dtype = np.dtype(dtype)
        require_dtype("x", dtype.name)
        if (size := dtype.itemsize) == self.itemsize:
            return self.laid_out(0, self.shape, self.strides, dtype)
        if not self.shape or (self.shape[-1] > 1 and self.strides[-1] != self.itemsize):
            raise ValueError(f"To be seen as {dtype}, the array needs a last axis with no gaps.")
        length, left = divmod(self.shape[-1] * self.itemsize, size)
        if left:
            raise ValueError(f"The last axis doesn't hold a whole number of {dtype} elements.")
        return self.laid_out(0, (*self.shape[:-1], length), (*self.strides[:-1], size), dtype)

    # Copies.

    @property
    def _packed(self) -> bool:
        axes = zip(self.shape, self.strides, packed(self.shape, self.itemsize), strict=True)
        return all(n == 1 or stride == wanted for n, stride, wanted in axes)

    def _span(self) -> tuple[int, np.ndarray, np.ndarray]:
        """Where its span starts in the buffer, a copy of those bytes, and its view of them."""
        lowest, size = extent(self.shape, self.strides, self.itemsize)
        data = self.allocation.read(self.offset + lowest, size)
        view = np.ndarray(self.shape, self.dtype, data, -lowest, self.strides)
        return self.offset + lowest, data, view

    def to_numpy(self) -> np.ndarray:
        if not self.size:
            return np.empty(self.shape, self.dtype)
        _, data, view = self._span()
        return (
            view if data.size == self.nbytes and min(self.strides, default=0) >= 0 else view.copy()
        )

    def __setitem__(self, key: Any, value: Any) -> None:
        target = self[key]
        if isinstance(value, WebGpuArray) and value.device is self.device:
            layouts = [(x.shape, x.dtype, x._packed) for x in (target, value)]
            if layouts[0] == layouts[1] and target._packed:
                source = value.allocation, value.offset, value.nbytes
                return target.allocation.copy(target.offset, *source)
        values = np.broadcast_to(_as_dtype(value, self.dtype), target.shape)
        if target._packed:
            data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
            target.allocation.write(target.offset, data)
        elif target.size:
            with self.device.connection:  # so that no other thread writes the gaps meanwhile
                start, data, view = target._span()
                view[...] = values
                target.allocation.write(start, data)

    def copy(self) -> "WebGpuArray":
        """In C's order."""
        array = WebGpuArray.zeros(self.device, self.shape, self.dtype)
        array[...] = self
        return array

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return WebGpuArray.of, (self.device, self.to_numpy())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("A WebGPU array can't reach NumPy without a copy.")
        return HOST.asarray(self.to_numpy(), None if dtype is None else np.dtype(dtype))

    def item(self) -> Any:
        """Its only element, as a Python number."""
        return self.to_numpy().item()

    def __bool__(self) -> bool:
        return bool(self.to_numpy())

    def __int__(self) -> int:
        return int(self.item())

    def __float__(self) -> float:
        return float(self.item())

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else repr(self)

    # What it doesn't do.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"A WebGPU array has no `{name}`. Launch a kernel on it, or use gl.to_numpy(x)."
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return _DLPACK_WEBGPU, self.device.index

    def __dlpack__(self, **options: Any) -> NoReturn:
        raise BufferError("A WebGPU array can't share its memory. Copy it with gl.to_numpy.")

    def _refuse(self, *others: Any) -> NoReturn:
        raise LaunchError(
            "A WebGPU array has no operators. Launch a kernel on it, or compute on gl.to_numpy(x)."
        )

    __add__ = __sub__ = __mul__ = __truediv__ = __matmul__ = __pow__ = __neg__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rmatmul__ = __rpow__ = __pos__ = _refuse
    __floordiv__ = __mod__ = __divmod__ = __lshift__ = __rshift__ = __abs__ = _refuse
    __rfloordiv__ = __rmod__ = __rdivmod__ = __rlshift__ = __rrshift__ = __invert__ = _refuse
    __and__ = __or__ = __xor__ = __rand__ = __ror__ = __rxor__ = _refuse
    # Python would compare identities, so that `x == 0` were quietly False.
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = object.__hash__


def _as_dtype(value: Any, dtype: np.dtype) -> np.ndarray:
    if isinstance(value, int | float) and dtype.name not in NARROW:
        return np.asarray(value, dtype)  # NumPy refuses an integer that doesn't fit
    host = to_numpy(value)
    return host if host.dtype == dtype else cast(host, dtype)
