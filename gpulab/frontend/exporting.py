"""Has cuTile turn a kernel into bytecode, and rewords its errors."""

import io
import os
import re
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

import cuda.tile as ct

from gpulab import tileir
from gpulab.errors import CompileError, Location
from gpulab.frontend import cutile
from gpulab.frontend.remedies import with_remedy
from gpulab.tileir.container import in_cutile

_NOT_A_POWER_OF_TWO = re.compile(
    r"(?:of \w+ \(([-\d, ]+)\) is not a power of two)|(?:must be power of 2, got:? \(?([-\d, ]+))"
)
_ON_ARRAYS = re.compile(r"(cholesky(?:_solve|_graph)?)\(\) is not supported in tile code")
_ON_TILES = {"tile_cholesky", "tile_cholesky_solve", "tile_solve_triangular"}
_LINALG_FILE = os.path.join("gpulab", "linalg", "tiles.py")


def definition_of(kernel: ct.kernel) -> Location:
    code = cutile.function_of(kernel).__code__
    return Location(code.co_filename, code.co_firstlineno)


def export(kernel: ct.kernel, constraints: Sequence[Any], symbol: str, arch: str | None) -> bytes:
    """The kernel's bytecode. If `arch` is given, features that it lacks are refused."""
    definition = definition_of(kernel)
    output = io.BytesIO()
    try:
        ct.compilation.export_kernel(
            kernel,
            [cutile.signature(constraints, symbol)],
            output,
            gpu_code=arch,
            output_format="tileir_bytecode",
            bytecode_version=tileir.VERSION,
        )
    except ct.TileError as error:
        message = _reworded(error.message, cutile.function_of(kernel))
        raise CompileError(message, _location(error.loc) or definition) from None
    except (OSError, AssertionError, SyntaxError) as error:
        # Under `python -c`, Python 3.13 gives the command as the source of any `exec`.
        if not isinstance(error, OSError) and definition.file != "<string>":
            raise
        raise CompileError(
            f"cuTile needs the source of `{cutile.function_of(kernel).__name__}` and its "
            "helpers. Define them in a file or a notebook cell."
        ) from None
    except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
        raise CompileError(str(error), definition) from None
    return output.getvalue()


def _location(loc: Any) -> Location | None:
    """The innermost line that is the user's."""
    while loc is not None and (
        loc.filename is None or in_cutile(loc.filename) or loc.filename.endswith(_LINALG_FILE)
    ):
        loc = loc.call_site
    return None if loc is None else Location(loc.filename, loc.line)


def _uses_linalg(value: Any, seen: set[int]) -> bool:
    """Whether a frozen function, or a helper of it, names one of linalg's tile functions."""
    if id(value) in seen:
        return False
    seen.add(id(value))
    if isinstance(value, ModuleType) and value.__name__.endswith("(frozen)"):
        return any(_uses_linalg(each, seen) for each in vars(value).values())
    if not isinstance(value, FunctionType):
        return False
    names = value.__code__.co_names
    return not _ON_TILES.isdisjoint([value.__name__, *names]) or any(
        _uses_linalg(value.__globals__.get(name), seen) for name in names
    )


def _reworded(message: str, function: FunctionType) -> str:
    if found := _NOT_A_POWER_OF_TWO.search(message):
        sizes = map(int, re.findall(r"-?\d+", found[1] or found[2]))
        size = next(n for n in sizes if n < 1 or n & (n - 1))
        better = 1 << max(size - 1, 0).bit_length()
        advice = f"Use {better}; the edge is padded for you."
        if size > 0 and _uses_linalg(function, set()):
            advice += (
                f" If {size} is the side of a matrix, also pass n={size} to each of linalg's tile "
                "functions, or they read that padding and give NaN."
            )
        return f"tile size {size} is not a power of two. {advice}"
    message = re.sub(r"\s*Unknown location", "", message)
    if message.startswith("Internal error"):
        return (
            f"cuTile's compiler has failed here, which is its own fault ({message}). Write this "
            "another way. Known causes are a `for` loop that always returns in its first turn, and "
            "an inner loop that starts from constants and needs its outer loop only for its bounds "
            "or inside a branch. Put that loop under an `if` that tests the outer loop's counter."
        )
    if not message or re.search(r"\(<unknown>, line \d+\)$", message):  # it misread a lambda's line
        return (
            "cuTile can't compile this, and doesn't say why. If it calls a lambda from outside, write "
            "that with `def`. If it has a `while` whose test never changes, mend that."
        )
    if found := _ON_ARRAYS.fullmatch(message):
        return (
            f"linalg.{found[1]} works on whole arrays, from the host. "
            f"Inside a kernel, use linalg.tile_{found[1].removesuffix('_graph')} on a tile."
        )
    return with_remedy(message)
