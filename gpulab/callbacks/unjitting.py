"""Takes `numba.njit` off a function's helpers, so that they are compiled with it and its checks."""

import inspect
from functools import lru_cache
from types import FunctionType, ModuleType
from typing import Any

from numba.extending import is_jitted

from gpulab.callbacks import numba_internals
from gpulab.callbacks.python_code import PythonCode, casting_call
from gpulab.frontend.freezing import Frozen


@lru_cache(maxsize=256)
def without_jit(code: PythonCode) -> PythonCode:
    """The code with its `njit` helpers made plain, or `code` itself if it has none."""
    copy = _Unjitted(code.function)
    return PythonCode(copy.function) if copy.changed else code


class _Unjitted(Frozen):
    def __init__(self, function: FunctionType) -> None:
        self.changed = False
        self._open: list[FunctionType] = []  # the function that is being copied, and its callers
        super().__init__(function)

    def _value(self, value: Any, attributes: list[str], path: tuple) -> Any:
        if is_jitted(value):
            self.changed = True
            # Inside itself it stays plain: with casts between, the recursion would be mutual.
            if value.py_func in self._open:
                return self._function(value.py_func)
            return _with_declared_types(value, self._function(value.py_func))
        if isinstance(value, ModuleType) and not value.__name__.endswith("(frozen)"):
            return value
        if isinstance(inner := getattr(value, "python_code", None), PythonCode):
            self.changed |= without_jit(inner) is not inner
            return without_jit(inner)
        return super()._value(value, attributes, path)

    def _function(self, original: FunctionType) -> FunctionType:
        self._open.append(original)
        copy = super()._function(original)
        self._open.pop()
        return copy


def _with_declared_types(dispatcher: Any, function: FunctionType) -> FunctionType:
    """If `njit` was given one signature, its casts still apply."""
    if (signature := numba_internals.declared_signature(dispatcher)) is None:
        return function
    names = list(inspect.signature(function).parameters)
    body, casts = casting_call(names, signature)
    namespace = {"f": function, "__name__": function.__module__, **casts}
    casting = eval(f"lambda {', '.join(names)}: {body}", namespace)
    code = function.__code__
    casting.__code__ = casting.__code__.replace(
        co_filename=code.co_filename, co_firstlineno=code.co_firstlineno
    )
    return casting
