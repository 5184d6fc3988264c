"""The kernels that `ct.launch` takes, kept for the life of the process.

cuTile unloads a kernel's code when the kernel is collected, though work in flight or a captured
graph may still use it. Equal code shares one, so defining a kernel again loads nothing more.
"""

from types import CellType, FunctionType

import cuda.tile as ct

from gpulab.frontend import cutile

_dispatchers: dict[tuple[bytes, str, str], ct.kernel] = {}


def dispatcher(kernel: ct.kernel, cubin: bytes, symbol: str) -> ct.kernel:
    """It has the parameters of `kernel`, and runs `cubin`."""
    if (key := (cubin, symbol, repr(cutile.annotations_of(kernel)))) not in _dispatchers:
        made = cutile.Precompiled(_outline(cutile.function_of(kernel)))
        made.load = lambda: (cubin, symbol)
        _dispatchers.setdefault(key, made)
    return _dispatchers[key]


def _outline(function: FunctionType) -> FunctionType:
    """Without its globals and its closure, which must not be kept alive with it."""
    cells = tuple(CellType() for _ in function.__closure__ or ())
    outline = FunctionType(function.__code__, {}, function.__name__, None, cells)
    outline.__annotations__ = function.__annotations__
    return outline
