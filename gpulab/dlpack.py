"""Reads and edits the description in a DLPack capsule."""

import ctypes
from typing import Any

# DLPack's device types: 1 is host memory, 3 pinned host memory, 2 GPU memory, 13 managed memory.
BACKENDS = {1: "cpu", 3: "cpu", 2: "cuda", 13: "cuda"}
STREAMED = (2, 13)  # the types whose `__dlpack__` takes a stream

_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
NARROW_CODES = {"float8_e4m3fn": 10, "float8_e5m2": 12, "float8_e8m0fnu": 14}
_NAMES = {6: "bool"} | {code: name for name, code in NARROW_CODES.items()}
_READ_ONLY = 1


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )

    @property
    def dtype_name(self) -> str:
        kind = _KINDS.get(self.code, f"DLPack type {self.code} of width ")
        name = _NAMES.get(self.code, f"{kind}{self.bits}")
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("manager", ctypes.c_void_p * 2),
        ("flags", ctypes.c_uint64),
        ("tensor", Tensor),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def export(array: Any, **options: Any) -> Any:
    """A capsule, in the newer form if the array knows it: only that one can say "read-only"."""
    try:
        return array.__dlpack__(max_version=(1, 1), **options)
    except TypeError:
        return array.__dlpack__(**options)


def contents(capsule: Any) -> tuple[Tensor, bool]:
    """The capsule's own description, valid while it lives, and whether it is read-only."""
    name = _name_of(capsule)
    address = _pointer_of(capsule, name)
    if name == b"dltensor":
        return Tensor.from_address(address), False
    versioned = _Versioned.from_address(address)
    return versioned.tensor, bool(versioned.flags & _READ_ONLY)
