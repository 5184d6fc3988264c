"""The parameters of a C function, and the check of an argument against one."""

import numbers
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime import masks
from gpulab.runtime.arrays import Array, named_dtype
from gpulab.runtime.describing import describe, is_array, library_of

_KINDS = (
    "struct", "void", "function", "bool", "char", "int", "uint", "float",
    "bfloat16", "float8_e4m3fn", "float8_e5m2",
)  # fmt: skip


@dataclass(frozen=True)
class Parameter:
    """For a pointer, `kind`, `size` and `alignment` are those of what it points at."""

    name: str
    kind: str
    size: int
    alignment: int
    pointer: bool = False
    const: bool = False

    @classmethod
    def decoded(cls, name: str, code: int) -> "Parameter":
        """From one of probe.cu's numbers."""
        flags = bool(code & 16), bool(code & 32)
        return cls(name, _KINDS[code & 15], code >> 24, code >> 8 & 0xFFFF, *flags)

    @cached_property
    def dtype(self) -> np.dtype | None:
        if self.kind in ("struct", "void", "function"):
            return None
        if self.kind in ("int", "uint", "float"):
            return np.dtype(f"{self.kind}{8 * self.size}")
        return named_dtype("int8" if self.kind == "char" else self.kind)

    @property
    def type(self) -> str:
        element = self.kind if self.dtype is None else self.dtype.name
        return f"{'const ' * self.const}{element}{'*' * self.pointer}"

    def refusal(self, given: str, cure: str = "") -> LaunchError:
        return LaunchError(
            f"`{self.name}` is declared {self.type}, but got {given}. {cure}".strip()
        )

    def scalar(self, value: Any) -> Any:
        """The value as a NumPy scalar of this type. Only floats are rounded."""
        if self.dtype is None:
            if isinstance(value, np.void | np.complexfloating) and value.nbytes == self.size:
                return value
            raise self.refusal(_what(value), f"Pass a NumPy record of {self.size} B.")
        whole = isinstance(value, numbers.Integral | np.bool_)
        if self.kind in ("bool", "char", "int", "uint"):
            if not whole:
                raise self.refusal(_what(value), "Pass an integer.")
            limits = None if self.kind == "bool" else np.iinfo(self.dtype)
            low, high = (limits.min, limits.max) if limits else (0, 1)
            if not low <= int(value) <= high:
                raise self.refusal(str(value), f"It holds {low} to {high}.")
            return self.dtype.type(int(value))
        if not (whole or isinstance(value, numbers.Real | self.dtype.type)):
            raise self.refusal(_what(value), "Pass a number.")
        try:
            with np.errstate(over="raise"):
                return self.dtype.type(float(value))
        except (OverflowError, FloatingPointError):
            raise self.refusal("a number that is too large for it") from None

    def array(self, value: Any) -> Array:
        """Describes an array that this pointer can walk."""
        if not isinstance(value, Array) and not is_array(value):
            raise self.refusal(_what(value), "Pass an array, or None for a null pointer.")
        masks.refuse_mask(f"`{self.name}`", value)
        if library_of(value) in ("numpy", "cupy") and _is_compound(value.dtype):
            if self.dtype is not None:
                raise self.refusal(f"an array of {value.dtype}")
            if not value.flags.c_contiguous:
                raise self.refusal("an array with gaps", "Pass a contiguous copy.")
            value = value.reshape(-1).view("u1")
        array = value if isinstance(value, Array) else describe(self.name, value)
        fits = self.dtype is None or array.dtype == self.dtype
        if not fits and not (self.kind == "char" and array.dtype.itemsize == 1):
            raise self.refusal(f"an array of {array.dtype}", "Convert it with .astype.")
        if not (array.dense and array.span == array.size):
            raise self.refusal("an array with gaps or repeats", "Pass a contiguous copy.")
        if array.address % self.alignment:
            raise self.refusal(f"an array that isn't aligned to {self.alignment} B", "Pass a copy.")
        if array.read_only and not self.const:
            raise self.refusal("a read-only array", "Pass a copy, or make the pointer const.")
        return array


def _is_compound(dtype: np.dtype) -> bool:
    return dtype.kind == "c" or dtype.names is not None


def _what(value: Any) -> str:
    if is_array(value):
        return "an array"
    plain = value is None or isinstance(value, numbers.Number)
    return str(value) if plain else f"a {type(value).__name__}"
