"""The arrays that `plan.map` takes, as rows of words."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gpulab.errors import GraphError
from gpulab.graphs import values
from gpulab.runtime import devices
from gpulab.runtime.arrays import is_array


def is_column(given: Any) -> bool:
    return is_array(given) or isinstance(given, list | range)


def checked(given: Any, kind: str) -> Any:
    """A NumPy or CuPy array of the words of an input of that kind. A list stays a list."""
    if isinstance(given, list | range):
        return [values.word(each, kind) for each in given]
    on_gpu = hasattr(given, "__cuda_array_interface__")
    array = (devices.cupy() if on_gpu else np).asarray(given)
    values.require_kind(values.kind_of(array), kind, f"an array of {array.dtype}")
    if kind == values.INT and array.dtype == "u8" and array.size and array.max() >= 2**63:
        raise GraphError("the array holds ints that don't fit in 64 bits with a sign")
    return array.astype("f8" if kind == values.FLOAT else "i8", copy=False).view("i8")


def aligned(
    arrays: Mapping[int, Any], default_device: int | None
) -> tuple[int | None, tuple[int, ...], dict[int, Any]]:
    """The device that the arrays choose, their broadcast shape, and each as one flat row."""
    if not arrays:
        raise GraphError("map needs an array for at least one input.")
    places = {
        None if isinstance(array, np.ndarray) else array.device.id
        for array in arrays.values()
        if not isinstance(array, list)
    }
    if len(places) > 1:
        raise GraphError("map's arrays are on different devices. Move them with gl.asarray.")
    device = places.pop() if places else default_device
    xp = np if device is None else devices.cupy()
    moved = {n: xp.asarray(a, "i8") if isinstance(a, list) else a for n, a in arrays.items()}
    shapes = [array.shape for array in moved.values()]
    try:
        shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = ", ".join(map(str, dict.fromkeys(shapes)))
        raise GraphError(f"map's arrays have shapes that don't broadcast: {listed}.") from None
    spread = {n: a if a.shape == shape else xp.broadcast_to(a, shape) for n, a in moved.items()}
    return device, shape, {n: xp.ascontiguousarray(a).ravel() for n, a in spread.items()}
