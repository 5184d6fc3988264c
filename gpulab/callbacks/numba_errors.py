"""Shortens Numba's errors to their cause and the user's line."""

import dis
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from types import FunctionType
from typing import Any

from numba import types

from gpulab.errors import CompileError, Error, Location

_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_PLACE = re.compile(r'File "([^"]+)", line (\d+)|at (\S.*?) \((\d+)\)')
_NOISE = ("Failed in ", "During:", "File ", "Internal error", "Enable logging")
_NO_ARRAYS = "The GPU can't make new arrays here. Loop over the elements."
CONSTANT_ARRAY = "The array is a constant, and can't be changed. Change a copy."
_REWORDINGS = [
    (r"(`np\.\w+` of [\w ]+ can't be stored in [^\n]+)", "{0}"),  # from operands.py
    (
        rf"{re.escape(CONSTANT_ARRAY)}|>>> (?:setitem|arr_fill)\((?:readonly array|list of )",
        CONSTANT_ARRAY,
    ),
    (r"NRT required but not enabled|numpy_empty_nd|_allocate\b", _NO_ARRAYS),
    (r"^<ufunc '(\w+)'>", "`np.{0}` can't be compiled for the GPU."),
    (r"arg mismatch: i8\*", "The GPU has no `@` or np.dot here. Loop over the elements."),
    (r"reflected list.*?variable '(\w+)'", "`{0}` is a list. Make it a tuple or a NumPy array."),
    (
        r"Cannot bind .*? to signature '\([^\n]*?\*, (\w+)",
        "`{0}` is keyword-only, which compiled code can't pass. Drop the `*` before it.",
    ),
    (r"yield in a closure", "A generator can't be compiled. Write a for loop."),
    (r"NameError: name '(\w+)' is not defined", "`{0}` is not defined."),
    (
        r"Untyped global name '(\w+)'.*?(?:<class '([\w.]+)'>|$)",
        "`{0}` can't be compiled. Use numbers, tuples, NumPy arrays, math and plain functions.",
    ),
    (
        r"Unknown attribute '(\w+)' of type Module\(<module '([\w.]+)",
        "`{1}.{0}` can't be compiled.",
    ),
    (r"unsupported NumPy function 'numpy\.([\w.]+)'", "`np.{0}` can't be compiled."),
    (
        r"No implementation of function Function\(<class 'tuple'>\).*?>>> tuple\((?:readonly )?array",
        "An array can't be spread with `*`, or made a tuple. Pass it whole, or write p[0], p[1].",
    ),
    (
        r"No implementation of function Function\(<built-in function (\w+)>\)"
        r".*?>>> \w+(\((?:readonly )?array\([^()]*\)\))\s*\n",
        "`{0}` can't be compiled for the types {1}. If it takes a number, give it one, as in x[0].",
    ),
    (
        r"No implementation of function Function\(<(?:[\w-]+ )*?'?([\w.]+)'?(?: at 0x|>| of )"
        r".*?>>> \w+(\(.*?\))\s*\n",
        "`{0}` can't be compiled for the types {1}.",
    ),
]


def require_result(returned: Any, wanted: Any, definition: Location) -> None:
    """Refuses a returned Numba type that can't become `wanted`, where None means any."""
    scalars = types.Integer | types.Float | types.Boolean
    if isinstance(returned, types.Optional) and wanted != types.void:
        raise CompileError("One path through the function returns nothing.", definition)
    if wanted is None or wanted in (returned, types.void):
        return
    if not (isinstance(returned, scalars) and isinstance(wanted, scalars)):
        given = "nothing" if returned == types.void else returned
        raise CompileError(f"The function returns {given}, and {wanted} is needed.", definition)


@contextmanager
def explained(functions: Sequence[FunctionType], definition: Location) -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module=r"numba(\..*)?")
            yield
    except Error:
        raise
    except Exception as error:
        # Numba reports what it can't compile with many classes, not all of them its own.
        text = _COLOUR.sub("", str(error))
        raise CompileError(
            _cause(text) or type(error).__name__, _place(text, functions) or definition
        ) from None


def _cause(text: str) -> str:
    for pattern, wording in _REWORDINGS:
        if found := re.search(pattern, text, re.S):
            return wording.format(*found.groups())
    lines = (line.strip() for line in text.splitlines())
    return next((line for line in lines if line and not line.startswith(_NOISE)), "")[:300]


def _place(text: str, functions: Sequence[FunctionType]) -> Location | None:
    """Numba names the innermost line first, and may shorten its path."""
    if missing := re.search(r"name '(\w+)' is not defined|has no attribute '(\w+)'", text):
        for function in functions:
            for step in dis.get_instructions(function):
                if step.opname.startswith("LOAD") and step.argval == (missing[1] or missing[2]):
                    return Location(function.__code__.co_filename, step.positions.lineno)  # type: ignore[union-attr,arg-type]
    files = {function.__code__.co_filename for function in functions}
    for found in _PLACE.finditer(text):
        named, line = found[1] or found[3], int(found[2] or found[4])
        for file in files:
            if file.endswith(named.lstrip("./")):
                return Location(file, line)
    return None
