"""Describes any library's array in one form, without copying it."""

import itertools
import operator
from functools import lru_cache
from typing import Any

import numpy as np

from gpulab import dlpack
from gpulab.errors import LaunchError
from gpulab.frontend import pytorch
from gpulab.runtime import masks
from gpulab.runtime.arrays import Array, OwnArray, named_dtype
from gpulab.runtime.backend import Device, backend_named, device_named
from gpulab.runtime.devices import host
from gpulab.runtime.tensors import is_tensor

DTYPES = (
    "bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64",
    "float16", "bfloat16", "float32", "float64", *dlpack.NARROW_CODES, "float8_e5m3fnu",
)  # fmt: skip

_text_of = lru_cache(lambda value: str(value).removeprefix("torch."))
_name_of = lru_cache(lambda dtype: dtype.name)  # NumPy works it out anew each time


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
    """The `Array` for `value`. It refuses masks and lazy flags, and waits for no stream."""
    if isinstance(value, Array):
        return value
    if library_of(value) == "cupy":
        layout = (data := value.data).ptr, value.shape, value.strides, value.dtype
        return _checked(name, *layout, device_named("cuda", data.device_id), False, value)
    masks.refuse_mask(f"`{name}`", value)
    if isinstance(value, np.ndarray):
        layout = value.ctypes.data, value.shape, value.strides, value.dtype
        return _checked(name, *layout, host(), not value.flags.writeable, value)
    if isinstance(value, OwnArray):
        layout = value.address, value.shape, value.strides, value.dtype
        return _checked(name, *layout, value.device, False, value)
    try:
        if is_tensor(value):
            return _from_tensor(name, value)
        return (_from_dlpack if hasattr(value, "__dlpack__") else _from_interface)(name, value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise LaunchError(f"`{name}` can't share its memory: {error}") from None


def _from_tensor(name: str, tensor: Any) -> Array:
    """Through DLPack, PyTorch would drop a lazy negation, and refuse all GPUs but the current."""
    masks.refuse_lazy_flags(f"`{name}`", tensor)
    pytorch.refuse_tracers()
    if not (tensor.is_cuda or tensor.is_cpu):
        raise LaunchError(f"`{name}` is on a device that is neither the CPU nor an NVIDIA GPU.")
    require_dtype(name, dtype_name := _text_of(tensor.dtype))
    if _text_of(tensor.layout) != "strided" or tensor.is_nested:
        raise BufferError("it is sparse or nested. Make it dense.")
    if not (address := tensor.data_ptr()) and tensor.numel():
        raise BufferError("it has none of its own.")
    dtype = named_dtype(dtype_name)
    layout = address, tuple(tensor.shape), [n * dtype.itemsize for n in tensor.stride()], dtype
    return _checked(name, *layout, device_of(tensor), False, tensor)


def _from_dlpack(name: str, value: Any) -> Array:
    if library_of(value) == "jax" and (
        not hasattr(value, "__dlpack_device__") or value.is_deleted()
    ):
        raise BufferError("it has been deleted, or is being traced, as by jax.jit.")
    if (kind := value.__dlpack_device__()[0]) not in dlpack.BACKENDS:
        raise LaunchError(f"`{name}` is on a device that is neither the CPU nor an NVIDIA GPU.")
    # -1 means "don't wait", which JAX takes for a stream. Its arrays are immutable, and don't say so.
    is_jax = library_of(value) == "jax"
    capsule = dlpack.export(
        value, **({"stream": -1} if kind in dlpack.STREAMED and not is_jax else {})
    )
    tensor, read_only = dlpack.contents(capsule)
    require_dtype(name, tensor.dtype_name)
    dtype, shape = named_dtype(tensor.dtype_name), tuple(tensor.shape[: tensor.ndim])
    strides = (
        [n * dtype.itemsize for n in tensor.strides[: tensor.ndim]] if tensor.strides else None
    )
    layout = tensor.data + tensor.byte_offset, shape, strides, dtype
    return _checked(name, *layout, _by_dlpack(value), read_only or is_jax, value)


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
    return _checked(name, *layout, device_of(value), read_only, value)


def device_of(x: Any) -> Device:
    """The device that holds `x`, or the first of several. Any non-array is on the host."""
    library = library_of(x)
    if library == "cupy":
        return device_named("cuda", x.data.device_id)
    if library == "torch":
        return device_named("cuda", x.get_device()) if x.is_cuda else host()
    if library == "jax":
        place = min(x.devices(), key=operator.attrgetter("id"))
        return device_named("cuda", place.local_hardware_id) if place.platform == "gpu" else host()
    if isinstance(x, np.ndarray) or not is_array(x):
        return host()
    if hasattr(x, "__dlpack_device__"):
        return x.device if isinstance(x, OwnArray) else _by_dlpack(x)
    return backend_named("cuda").device_at(x.__cuda_array_interface__["data"][0])


def _by_dlpack(x: Any) -> Device:
    kind, index = x.__dlpack_device__()
    return device_named(dlpack.BACKENDS.get(kind, "cpu"), index)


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
    device: Device,
    read_only: bool,
    owner: Any,
) -> Array:
    given = None if byte_strides is None else tuple(byte_strides)
    strides = _strides(name, shape, given, dtype, address % 16)
    return Array(name, address, shape, strides, dtype, device, read_only, owner)


@lru_cache(maxsize=256)
def _strides(name: str, shape: tuple, byte_strides: Any, dtype: np.dtype, offset: int) -> tuple:
    require_dtype(name, _name_of(dtype))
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
        if (moves and stride % size) or offset % size:
            raise LaunchError(
                f"`{name}` has a stride or an address that isn't a multiple of its {size}-byte "
                "elements. Pass a copy."
            )
        strides.append(max(stride, 0) // size)
    return tuple(strides)
