"""Inputs of different shapes. Each travels at its own size, and is broadcast on the device."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpulab.chunks.geometry import Chunks, Geometry
from gpulab.errors import LaunchError
from gpulab.runtime.backend import Device


def common_shape(shapes: Sequence[tuple[int, ...]]) -> tuple[int, ...]:
    """By NumPy's rule."""
    for number, shape in enumerate(shapes):
        for earlier, other in enumerate(shapes[:number]):
            pairs = zip(reversed(shape), reversed(other), strict=False)
            if any(m != n and 1 not in (m, n) for m, n in pairs):
                raise LaunchError(
                    f"Input {number} has shape {shape}, but input {earlier} has {other}, and those "
                    "don't broadcast."
                )
    return np.broadcast_shapes(*shapes)


def cut_to(chunks: Chunks, shape: Sequence[int]) -> Chunks:
    """The chunks of an input of this shape, given those of the broadcast."""
    last = chunks[len(chunks) - len(shape) :]
    return tuple(sizes if sum(sizes) == n else (n,) for sizes, n in zip(last, shape, strict=True))


def spread(
    chunks: Sequence[Any], geometry: Geometry, place: Sequence[int], device: Device
) -> list[Any]:
    """The device's chunks, each at the full shape: a view with a stride of 0 where it repeats."""
    if not any(geometry.repeats):
        return list(chunks)
    shape = np.broadcast_shapes(*(chunk.shape for chunk in chunks))
    fills = _constant_halos(geometry, place)

    def one(chunk: Any, repeats: frozenset[int]) -> Any:
        held = getattr(chunk, "bits", chunk)  # CuPy has no 8-bit floats
        full = device.xp.broadcast_to(held, shape)
        if any(axis in repeats for axis, _, _ in fills):  # then it doesn't repeat in the halo
            full = full.copy()
            bits = full.view(f"u{chunk.dtype.itemsize}")
            for axis, part, value in fills:
                number = np.array(value).astype(chunk.dtype).view(bits.dtype)[()]
                bits[(*[slice(None)] * axis, part)] = number
        return full if held is chunk else device.typed(full, chunk.dtype)

    pairs = zip(chunks, geometry.repeats, strict=True)
    return [one(chunk, repeats) if repeats else chunk for chunk, repeats in pairs]


def _constant_halos(geometry: Geometry, place: Sequence[int]) -> list[tuple[int, slice, Any]]:
    """Each part of a chunk that a `boundary` fills with a number. In a corner the later axis wins."""
    found = []
    for number, (axis, edges) in enumerate(
        zip(geometry.axes, geometry.at_edges(place), strict=True)
    ):
        if not isinstance(axis.boundary, str):
            parts = slice(axis.depth[0]), slice(-axis.depth[1], None)
            found += [
                (number, p, axis.boundary) for p, edge in zip(parts, edges, strict=True) if edge
            ]
    return found
