"""The words in which a table tells one kind of launch from another, the same on every machine."""

import enum
import math
from collections.abc import Collection
from typing import Any

import cuda.tile as ct

from gpulab.errors import LaunchError
from gpulab.measure.pasting import literal
from gpulab.runtime.arrays import Array, overlapping_groups
from gpulab.runtime.binding import is_run_time_number, parts_of, plain_scalar
from gpulab.runtime.tile_call import TileCall


def key_of(call: TileCall, tuned: Collection[str], own: str | None) -> str:
    """As in `a: float32[1024, 64], out: float32[1024], N=64`. `own` replaces the lengths."""
    arrays = {array.name: array for array in call.arrays}

    def words(name: str, annotation: Any, value: Any) -> list[str]:
        if name in arrays:
            return [f"{name}: {_layout(arrays[name], own is None)}"]
        if isinstance(value, list):
            layouts = (_layout(arrays[f"{name}[{i}]"], own is None) for i in range(len(value)))
            return [f"{name}: {_rounded(len(value))} of {' or '.join(sorted(set(layouts)))}"]
        if (inner := parts_of(name, annotation, value)) is not None:
            return [word for part in inner for word in words(*part)]
        return [] if is_run_time_number(annotation, value) else [f"{name}={text_of(value)}"]

    parts = (part for part in call.kernel.forms.parts(call.values) if part[0] not in tuned)
    found = [word for part in parts for word in words(*part)]
    found += [f"{name}={text_of(x)}" for name, x in call.kernel.hints.items() if name not in tuned]
    shared = (sorted(a.name for a in group) for group in overlapping_groups(call.arrays))
    found += sorted(f"{' and '.join(names)} overlap" for names in shared if names[1:])
    return ", ".join(found if own is None else [*found, f"key={own}"])


def _rounded(length: int) -> int:
    return length and 1 << (length - 1).bit_length()


def _layout(array: Array, with_lengths: bool) -> str:
    """As in `float32[1024, 64] along axis 0`. The order is left out if the last stride is 1."""
    lengths = ", ".join(str(_rounded(n)) if with_lengths else ":" for n in array.shape)
    pairs = list(enumerate(zip(array.shape, array.strides, strict=True)))
    dense = [axis for axis, (n, stride) in pairs if stride == 1 and n > 1]
    usual = not pairs or array.strides[-1] == 1 or array.size <= 1
    order = "" if usual else f" along axis {dense[-1]}" if dense else " strided"
    return f"{array.dtype}[{lengths}]{order}"


def text_of(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(text_of, value))})"
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    return literal(value, "ct") or getattr(value, "__qualname__", None) or repr(value)


def own_key(value: Any) -> str:
    """The text, for a table's key, of what the user's `key(args)` has returned."""
    if isinstance(value, tuple | list):
        return f"({', '.join(map(own_key, value))})"
    if not isinstance(value := plain_scalar("", value), int | float | str | ct.DType | None):
        raise LaunchError(
            "`key` must return numbers or strings, or a tuple of those, not a "
            f"{type(value).__name__}: a table has to hold it."
        )
    return text_of(value)


def stored(value: Any) -> Any:
    """A configuration's value, as JSON holds it."""
    finite = type(value) is float and math.isfinite(value)
    return value if finite or type(value) in (int, bool, str, type(None)) else text_of(value)
