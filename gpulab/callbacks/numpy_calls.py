"""Finds the NumPy function that keeps code off the GPU. Numba's error names only its internals."""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from numba import types
from numba.core import ir

from gpulab.errors import Location


@dataclass(frozen=True)
class NumpyCall:
    """`alone` makes only this call, with arguments of these `types`."""

    name: str
    location: Location
    alone: Callable[..., Any]
    types: tuple


def numpy_calls(dispatcher: Any, seen: set[Any]) -> Iterator[NumpyCall]:
    """Those in code that has been compiled for the CPU, and in its helpers."""
    seen.add(dispatcher)
    for compiled in dispatcher.overloads.values():
        if not hasattr(typed := compiled.type_annotation, "blocks"):  # it came from a cache
            continue
        blocks = typed.blocks.values()
        values = {s.target.name: s.value for b in blocks for s in b.find_insts(ir.Assign)}
        for call in (call for block in blocks for call in block.find_exprs("call")):
            callee = typed.typemap[call.func.name]
            if isinstance(callee, types.Dispatcher):
                if callee.dispatcher not in seen:
                    yield from numpy_calls(callee.dispatcher, seen)
            elif found := _described(call, callee, values.get(call.func.name), typed.typemap):
                yield found


def _described(call: Any, callee: Any, origin: Any, typemap: Any) -> NumpyCall | None:
    variables = [*call.args, *(value for _, value in call.kws)]
    parameters = [f"a{i}" for i in range(len(variables))]
    labels = [""] * len(call.args) + [f"{keyword}=" for keyword, _ in call.kws]
    arguments = ", ".join(label + name for label, name in zip(labels, parameters, strict=True))
    function: Any = getattr(callee, "typing_key", None)
    owner = getattr(function, "__self__", function)  # np.random's functions are methods
    module = getattr(owner, "__module__", None) or type(owner).__module__
    if isinstance(getattr(callee, "this", None), types.Array) and hasattr(origin, "attr"):
        name = target = f"array.{origin.attr}"
        variables, parameters = [*variables, origin.value], [*parameters, "array"]
    elif found := re.match(r"numpy\b(\.random|\.linalg|\.fft|)", module):
        name, target = f"np{found[1]}.{function.__name__}", "function"
    else:
        return None
    alone = eval(f"lambda {', '.join(parameters)}: {target}({arguments})", {"function": function})
    given = tuple(types.unliteral(typemap[variable.name]) for variable in variables)
    return NumpyCall(name, Location(call.loc.filename, call.loc.line), alone, given)
