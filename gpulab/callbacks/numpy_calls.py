"""Finds the NumPy function that keeps code off the GPU. Numba's error names only its internals."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from gpulab.callbacks.numba_internals import TypedCall, typed_calls
from gpulab.errors import CompileError, Location


class LacksOnGpu(CompileError):
    """A library's function can't be compiled for the GPU. The error gives the calling line."""


@dataclass(frozen=True)
class NumpyCall:
    """`alone` makes only this call, with arguments of these `types`."""

    name: str
    location: Location
    alone: Callable[..., Any]
    types: tuple


def numpy_calls(dispatcher: Any) -> Iterator[NumpyCall]:
    """The calls of NumPy and `random` in code that was compiled for the CPU, helpers included."""
    return filter(None, map(_described, typed_calls(dispatcher, set())))


def _described(call: TypedCall) -> NumpyCall | None:
    function, is_method = call.callee, isinstance(call.callee, str)
    parameters = [f"a{i}" for i in range(len(call.kinds) - is_method)]
    labels = [""] * (len(parameters) - len(call.keywords)) + [f"{k}=" for k in call.keywords]
    arguments = ", ".join(label + name for label, name in zip(labels, parameters, strict=True))
    owner = getattr(function, "__self__", function)  # np.random's functions are methods
    module = getattr(owner, "__module__", None) or type(owner).__module__
    if is_method:
        name = target = f"array.{function}"
        parameters.append("array")
    elif found := re.match(r"numpy\b(\.random|\.linalg|\.fft|)", module):
        name, target = f"np{found[1]}.{function.__name__}", "function"
    elif module == "random":
        name, target = f"random.{function.__name__}", "function"
    else:
        return None
    alone = eval(f"lambda {', '.join(parameters)}: {target}({arguments})", {"function": function})
    return NumpyCall(name, Location(call.file, call.line), alone, call.kinds)
