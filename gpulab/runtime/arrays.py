"""Describes any library's array in one form, without copying it."""

import itertools
import operator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from gpulab.backends.cpu import Buffer
from gpulab.backends.cpu.dtypes import named_dtype
from gpulab.backends.cuda import devices
from gpulab.errors import LaunchError
from gpulab.runtime import dlpack, masks
from gpulab.runtime.tensors import is_tensor

DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", *dlpack.NARROW_CODES, "float8_e5m3fnu",
)  # fmt: skip


@dataclass(eq=False)
class Array(Buffer):
    """`device` is a GPU's index, or None for the host."""

    device: int | None
    read_only: bool

    def bits(self) -> Any:
        """A NumPy or CuPy view of the array, as integers of the element's size."""
        if self.device is None:
            return self.shaped(self.flat)
        memory = device_bytes(self.address, self.end - self.address, self.device, self.owner)
        return self.view_of(memory, f"i{self.dtype.itemsize}")

    def view_of(self, memory: Any, dtype: Any) -> Any:
        """An array with this layout, on NumPy or CuPy bytes that start at its first element."""
        strides = tuple(stride * self.dtype.itemsize for stride in self.strides)
        if isinstance(memory, np.ndarray):
            return np.ndarray(self.shape, dtype, memory, 0, strides)
        return devices.cupy().ndarray(self.shape, dtype, memory.data, strides)


class Described:
    """Stands in for a GPU array in `ct.launch`, which reads this much faster than a real array.

    It always claims unsigned integers: the cubin is compiled already, and knows the real type.
    """

    __slots__ = ("__cuda_array_interface__",)

    def __init__(self, array: Array) -> None:
        size = array.dtype.itemsize
        self.__cuda_array_interface__ = {
            "data": (array.address, False),
            "shape": array.shape,
            "strides": tuple(stride * size for stride in array.strides),
            "typestr": f"<u{size}",
            "version": 3,
        }


class NarrowArray:
    """A GPU array of 8-bit floats, which CuPy lacks. `bits` is the CuPy array that holds them."""

    def __init__(self, bits: Any, dtype: np.dtype) -> None:
        self.bits, self.dtype = bits, dtype
        self.shape, self.ndim, self.size = bits.shape, bits.ndim, bits.size

    @property
    def T(self) -> "NarrowArray":
        return NarrowArray(self.bits.T, self.dtype)

    def __getitem__(self, key: Any) -> "NarrowArray":
        return NarrowArray(self.bits[key], self.dtype)

    def __len__(self) -> int:
        return len(self.bits)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.bits.__dlpack_device__()

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.bits.__dlpack__(**options)
        dlpack.contents(capsule)[0].code = dlpack.NARROW_CODES[self.dtype.name]
        return capsule

    def __repr__(self) -> str:
        return f"<{self.dtype} array of shape {self.shape} on the GPU>"


def device_bytes(address: int, count: int, device: int, owner: Any) -> Any:
    cupy = devices.cupy()
    memory = cupy.cuda.UnownedMemory(address, count, owner, device)
    return cupy.ndarray(count, "u1", cupy.cuda.MemoryPointer(memory, 0))


def library_of(value: Any) -> str:
    """The top package of the array's class, or of the class that it extends."""
    return _library_of(type(value))  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _library_of(kind: type) -> str:
    packages = [base.__module__.partition(".")[0] for base in kind.__mro__]
    if packages[0] == "jaxlib":
        return "jax"
    return next((name for name in packages if name in ("cupy", "torch", "numba")), packages[0])


def is_array(value: Any) -> bool:
    interfaces = ("__dlpack__", "__cuda_array_interface__")
    return not isinstance(value, type | np.generic) and any(hasattr(value, n) for n in interfaces)


def describe(name: str, value: Any) -> Array:
    """It refuses an array whose memory doesn't show its values. It orders no stream."""
    masks.refuse_mask(f"`{name}`", value)
    if isinstance(value, np.ndarray):
        layout = value.ctypes.data, value.shape, value.strides, value.dtype
        return _checked(name, *layout, None, not value.flags.writeable, value)
    if library_of(value) == "cupy":
        layout = value.data.ptr, value.shape, value.strides, value.dtype
        return _checked(name, *layout, value.data.device_id, False, value)
    try:
        if is_tensor(value):
            return _from_tensor(name, value)
        return (_from_dlpack if hasattr(value, "__dlpack__") else _from_interface)(name, value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise LaunchError(f"`{name}` can't share its memory: {error}") from None


def _from_tensor(name: str, tensor: Any) -> Array:
    """Through DLPack, PyTorch would drop a lazy negation, and refuse all GPUs but the current."""
    masks.refuse_lazy_flags(f"`{name}`", tensor)
    if not (tensor.is_cuda or tensor.is_cpu):
        raise LaunchError(f"`{name}` is on a device that is neither the CPU nor an NVIDIA GPU.")
    require_dtype(name, dtype_name := str(tensor.dtype).removeprefix("torch."))
    if str(tensor.layout) != "torch.strided" or tensor.is_nested:
        raise BufferError("it is sparse or nested. Make it dense.")
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise BufferError("it has none of its own.")
    dtype = named_dtype(dtype_name)
    layout = address, tuple(tensor.shape), [n * dtype.itemsize for n in tensor.stride()], dtype
    return _checked(name, *layout, tensor.get_device() if tensor.is_cuda else None, False, tensor)


def _from_dlpack(name: str, value: Any) -> Array:
    kind, index = value.__dlpack_device__()
    if kind not in dlpack.HOST_DEVICE_TYPES + dlpack.CUDA_DEVICE_TYPES:
        raise LaunchError(f"`{name}` is on a device that is neither the CPU nor an NVIDIA GPU.")
    on_gpu = kind in dlpack.CUDA_DEVICE_TYPES
    # -1 means "don't wait", which JAX takes for a stream. Its arrays are immutable, and don't say so.
    is_jax = library_of(value) == "jax"
    capsule = dlpack.export(value, **({"stream": -1} if on_gpu and not is_jax else {}))
    tensor, read_only = dlpack.contents(capsule)
    require_dtype(name, tensor.dtype_name)
    dtype, shape = named_dtype(tensor.dtype_name), tuple(tensor.shape[: tensor.ndim])
    strides = (
        [n * dtype.itemsize for n in tensor.strides[: tensor.ndim]] if tensor.strides else None
    )
    layout = tensor.data + tensor.byte_offset, shape, strides, dtype
    return _checked(name, *layout, index if on_gpu else None, read_only or is_jax, value)


def _from_interface(name: str, value: Any) -> Array:
    interface = value.__cuda_array_interface__
    if interface.get("mask") is not None:
        raise LaunchError(
            f"`{name}` has a mask, which would be lost. Fill its masked values first."
        )
    address, read_only = interface["data"]
    layout = (
        address,
        tuple(interface["shape"]),
        interface.get("strides"),
        np.dtype(interface["typestr"]),
    )
    return _checked(name, *layout, gpu_at(address), read_only, value)


def gpu_at(address: int) -> int:
    """The GPU whose memory this is. An empty array may have no address, and counts as on GPU 0."""
    cuda, first = devices.driver(), devices.gpu(0).index
    ordinal = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(devices.checked(cuda.cuPointerGetAttribute(ordinal, address))) if address else first


def require_dtype(name: str, dtype: str) -> None:
    if dtype not in DTYPES:
        cure = f"Use one of {', '.join(DTYPES)}."
        if dtype.startswith("float4"):
            cure = "Pack two to a uint8, and use ct.unpack_from_bytes."
        raise LaunchError(f"`{name}` has dtype {dtype}, which cuTile doesn't support. {cure}")


def _checked(
    name: str,
    address: int,
    shape: tuple[int, ...],
    byte_strides: Any,
    dtype: np.dtype,
    device: int | None,
    read_only: bool,
    owner: Any,
) -> Array:
    require_dtype(name, dtype.name)
    size = dtype.itemsize
    if not dtype.isnative:
        raise LaunchError(
            f"`{name}` has the wrong byte order ({dtype.str}). "
            f'Convert it: {name}.astype({name}.dtype.newbyteorder("="))'
        )
    if byte_strides is None:
        byte_strides = [*itertools.accumulate(shape[:0:-1], operator.mul, initial=size)][::-1]
    strides = []
    for length, stride in zip(shape, byte_strides, strict=False):
        moves = length > 1 and 0 not in shape
        if moves and stride < 0:
            raise LaunchError(f"`{name}` has a negative stride, which cuTile refuses. Pass a copy.")
        if (moves and stride % size) or address % size:
            raise LaunchError(
                f"`{name}` has a stride or an address that isn't a multiple of its {size}-byte "
                "elements. Pass a copy."
            )
        strides.append(max(stride, 0) // size)
    return Array(name, address, shape, tuple(strides), dtype, owner, device, read_only)
