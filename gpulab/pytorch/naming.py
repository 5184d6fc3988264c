"""Gives each operator a name of its own, so that an earlier one and its graphs stay as they were.

PyTorch keeps compiled graphs on disk, and knows an operator there by its name alone. So the name must
stand for all that a graph holds of it: what `outputs` makes, and whether those are saved.
"""

import builtins
import dis
import itertools
import re
import uuid
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch

from gpulab import cache
from gpulab.frontend.freezing import in_library
from gpulab.runtime.kernel import Kernel

_PLAIN = int | float | str | None | torch.dtype | torch.device
_counts: defaultdict[str, itertools.count] = defaultdict(itertools.count)


def new_name(kernel: Kernel, outputs: Callable[..., Any], saves_outputs: bool) -> str:
    """A name such as `rms_3f5d0c7e9a41_0`. The same code gets the same one in the next process."""
    described = kernel.build().frozen.fingerprint(), _described(outputs, ()), saves_outputs
    stem = re.sub(r"\W", "_", kernel.__name__, flags=re.ASCII).strip("_") or "kernel"
    name = f"{stem}_{cache.key(described)[:12]}"
    return f"{name}_{next(_counts[name])}"


def _described(value: Any, path: tuple[FunctionType, ...]) -> Any:
    """A description of a value for hashing, which is the same in every process.

    An opaque value, such as a model that a lambda reads, gets a random one, so no cache matches.
    """
    if isinstance(value, _PLAIN) or value is Ellipsis:
        return repr(value)
    if isinstance(value, tuple):
        return [_described(item, path) for item in value]
    if isinstance(value, ModuleType) and in_library(value.__name__, vars(value).get("__file__")):
        return value.__name__
    if isinstance(value, BuiltinFunctionType | type) and value.__module__ in ("builtins", "torch"):
        return value.__qualname__
    if isinstance(value, CodeType):
        loads = (i.argval for i in dis.get_instructions(value) if i.opname == "LOAD_GLOBAL")
        known = vars(builtins) | path[-1].__globals__
        read = tuple(known.get(name, object()) for name in loads)
        return value.co_code, value.co_names, _described((value.co_consts, read), path)
    if isinstance(value, FunctionType) and value not in path:
        with suppress(ValueError):  # a variable of its closure has no value yet
            cells = tuple(cell.cell_contents for cell in value.__closure__ or ())
            defaults = value.__defaults__, tuple((value.__kwdefaults__ or {}).items())
            return _described((value.__code__, cells, defaults), (*path, value))
    return uuid.uuid4().hex
