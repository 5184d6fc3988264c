"""Refuses chunks that can't fit in the device's memory."""

import math
import os
from collections.abc import Sequence

import numpy as np

from gpulab.chunks.geometry import Geometry
from gpulab.errors import DeviceError
from gpulab.runtime.backend import Device

_USABLE_SHARE = 0.9


def require_room(
    geometry: Geometry, dtypes: Sequence[np.dtype], out_dtype: np.dtype, device: Device
) -> None:
    """Raises if the largest chunk doesn't fit with its output, and suggests a shape that does."""
    given = os.environ.get("GPULAB_CHUNK_MB", "")
    if given and not given.isdecimal():
        raise DeviceError(f"GPULAB_CHUNK_MB is {given!r}. Set it to a whole number.")
    if not (given or device.memory_bytes()):
        return
    limit = int(given) << 20 if given else int(_USABLE_SHARE * (device.memory_bytes() or 0))

    def needed(core: Sequence[int]) -> int:
        shape = [n + sum(axis.depth) for n, axis in zip(core, geometry.axes, strict=True)]
        inputs = sum(
            dtype.itemsize * math.prod(n for i, n in enumerate(shape) if i not in repeats)
            for dtype, repeats in zip(dtypes, geometry.repeats, strict=True)
        )
        return inputs + math.prod(geometry.out_shape(shape)) * out_dtype.itemsize

    core = [max(sizes) for sizes in geometry.chunks]
    if (size := needed(core)) <= limit:
        return
    smaller = list(core)
    # Aim well under the limit, so that several chunks can be in flight.
    while needed(smaller) > limit // 4:
        least = [
            n if a.whole else max(a.factor, *a.depth)
            for n, a in zip(smaller, geometry.axes, strict=True)
        ]
        axis = max(range(len(core)), key=lambda a: smaller[a] / least[a], default=None)
        if axis is None or smaller[axis] <= least[axis]:
            break
        factor = geometry.axes[axis].factor
        smaller[axis] = max(smaller[axis] // 2 // factor * factor, least[axis])
    cure = (
        f"Rechunk to {tuple(smaller)}."
        if needed(smaller) <= limit
        else "No chunking fits: split the work."
    )
    raise DeviceError(
        f"A chunk of shape {tuple(core)} needs {size / 2**20:,.0f} MiB with its output, and "
        f"{'GPULAB_CHUNK_MB allows' if given else 'the GPU has room for'} {limit >> 20:,}. {cure}"
    )
