"""An exported `launch` calls these, and they are copied into its module."""

from typing import Any


def _require(holds: bool, what: str) -> None:
    if not holds:
        raise ValueError(f"This launch was exported with a grid and constants that need {what}.")


def _require_array(name: str, array: Any, dtype: str, shape: tuple) -> None:
    """In `shape`, None stands for any length."""
    if not hasattr(array, "shape"):
        raise TypeError(f"`{name}` must be an array, not a {type(array).__name__}.")
    got, kind = tuple(array.shape), str(array.dtype).removeprefix("torch.")
    fits = kind == dtype and len(got) == len(shape)
    if not fits or any(n is not None and n != got[axis] for axis, n in enumerate(shape)):
        wanted = str(shape).replace("None", "any")
        _require(False, f"`{name}` to be {dtype} of shape {wanted}, not {kind} of shape {got}")


def _span(name: str, array: Any) -> tuple[int, int]:
    """The addresses of its first byte and past its last."""
    if hasattr(array, "data_ptr"):  # PyTorch
        start, size = array.data_ptr(), array.element_size()
        strides = [n * size for n in array.stride()]
    elif hasattr(array, "__array_interface__"):  # NumPy
        start, size, strides = array.__array_interface__["data"][0], array.itemsize, array.strides
    elif hasattr(getattr(array, "data", None), "ptr"):  # CuPy
        start, size, strides = array.data.ptr, array.dtype.itemsize, array.strides
    elif hasattr(array, "unsafe_buffer_pointer"):  # JAX
        start, size, strides = array.unsafe_buffer_pointer(), array.dtype.itemsize, None
    elif interface := getattr(array, "__cuda_array_interface__", None):
        start, size, strides = interface["data"][0], array.dtype.itemsize, interface.get("strides")
    else:
        raise TypeError(f"`{name}` doesn't show its address, so it can't be tested for overlaps.")
    end = start + size
    for axis, n in enumerate(array.shape):
        end += (n - 1) * (strides[axis] if strides else end - start)
    return (0, 0) if 0 in array.shape else (start, end)


def _require_apart(written: dict, read: dict) -> None:
    """cuTile takes it that an array which the kernel writes overlaps no other."""
    spans = {name: _span(name, array) for name, array in (written | read).items()}
    for name in written:
        start, end = spans[name]
        for other, (other_start, other_end) in spans.items():
            if other != name and start < other_end and other_start < end:
                raise ValueError(f"`{name}` is written, and overlaps `{other}`. Pass a copy.")


def _blocks(grid: Any) -> tuple:
    return tuple(map(int, grid)) if isinstance(grid, tuple | list) else (int(grid),)
