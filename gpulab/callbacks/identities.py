"""What a function's compiled code depends on, as a key for the cache on disk.

Only what is known to be plain data, or Python's or NumPy's own, has a key. A function that uses
anything else is compiled in each process.
"""

import builtins
import dis
import hashlib
import os
import sys
from importlib.metadata import version
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np

from gpulab import cache
from gpulab.backends.cuda import toolchain
from gpulab.callbacks import numba_internals
from gpulab.callbacks.python_code import PythonCode
from gpulab.frontend.freezing import code_objects

_LIBRARIES = {"builtins", "math", "cmath", "operator", "_operator", "numpy"}
_PLAIN = {bool, str, bytes, type(None), type(...)}
_CODE_FIELDS = (
    "co_code", "co_exceptiontable", "co_flags", "co_argcount", "co_posonlyargcount",
    "co_kwonlyargcount", "co_names", "co_varnames", "co_cellvars", "co_freevars",
)  # fmt: skip


class _NoIdentity(Exception):
    pass


def identity(function: Any) -> str | None:
    """The key of a `PythonCode` or of a library's function, or None if it can have none.

    The file and the line of its source are no part of the key.
    """
    if numba_internals.is_extended(lambda target: _is_a_librarys(target) or type(target) is str):
        return None
    is_code = isinstance(function, PythonCode)
    bodies = [each.__code__ for each in function.functions] if is_code else []
    names = {name for body in bodies for code in code_objects(body) for name in code.co_names}
    try:
        described = _CodeDescription(sorted(names)).of(
            function.interpreted if is_code else function
        )
    except _NoIdentity:
        return None
    settings = sorted(item for item in os.environ.items() if item[0].startswith("NUMBA_"))
    versions = sys.version, numba.__version__, llvmlite.__version__, np.__version__
    return cache.key(described, versions, settings, numba_internals.settings())


def gpu_compilers() -> tuple:
    """The versions of all that shapes a function's code for the GPU. It doesn't load numba-cuda."""
    return numba.__version__, version("numba-cuda"), cache.stamp(toolchain.library("nvvm"))


class _CodeDescription:
    """Describes a value as plain data. Of a module's attributes, only `names` count."""

    def __init__(self, names: list[str]) -> None:
        self._names = names
        self._met: dict[int, int] = {}  # functions and modules may lead back to themselves

    def of(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if kind is int:
            return "int", hex(value)
        if kind in (float, complex):  # as bits, since a NaN has a sign
            return kind.__name__, np.array(value).tobytes()
        if kind is tuple:
            return list(map(self.of, value))
        if kind is frozenset:
            return "set", sorted(repr(self.of(item)) for item in value)
        if kind is np.ndarray or (isinstance(value, np.generic) and _is_a_librarys(kind)):
            if value.dtype.kind not in "biufc":
                raise _NoIdentity
            digest = hashlib.sha256(value.tobytes()).hexdigest()
            return kind.__name__, value.dtype.str, value.shape, digest
        if kind is CodeType:
            return [getattr(value, name) for name in _CODE_FIELDS], self.of(value.co_consts)
        if kind is ModuleType or (kind is FunctionType and numba_internals.is_claimed(value)):
            if id(value) in self._met:
                return "again", self._met[id(value)]
            self._met[id(value)] = len(self._met)
            return self._module(value) if kind is ModuleType else self._function(value)
        if value is numba_internals.store_at:
            return ("store_at",)
        if _is_a_librarys(value):
            return "library", getattr(value, "__module__", None), value.__name__
        raise _NoIdentity

    def _module(self, module: ModuleType) -> Any:
        name, held = module.__name__, vars(module)
        if not (name.endswith("(frozen)") or name.partition(".")[0] in _LIBRARIES):
            raise _NoIdentity
        return "module", name, [(each, self.of(held[each])) for each in self._names if each in held]

    def _function(self, function: FunctionType) -> Any:
        try:
            cells = tuple(cell.cell_contents for cell in function.__closure__ or ())
        except ValueError:
            raise _NoIdentity from None
        steps = (s for code in code_objects(function.__code__) for s in dis.get_instructions(code))
        loaded = sorted({s.argval for s in steps if s.opname in ("LOAD_GLOBAL", "LOAD_NAME")})
        scope = vars(builtins) | function.__globals__
        named = tuple((name, scope[name]) for name in loaded if name in scope)
        keywords = tuple((function.__kwdefaults__ or {}).items())
        return "function", self.of(
            (function.__code__, cells, named, function.__defaults__, keywords)
        )


def _is_a_librarys(value: Any) -> bool:
    """Whether it is a function or a class that one of `_LIBRARIES` has under its name."""
    home = "numpy" if type(value) is np.ufunc else getattr(value, "__module__", None)
    if not isinstance(home, str) or home.partition(".")[0] not in _LIBRARIES:
        return False
    if type(value).__module__.partition(".")[0] not in _LIBRARIES:  # a wrapper that took its name
        return False
    return getattr(sys.modules.get(home), str(getattr(value, "__name__", "")), None) is value
