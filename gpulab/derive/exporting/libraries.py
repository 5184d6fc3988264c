"""What an export imports, and what it must carry along as source."""

import sys
from itertools import accumulate
from types import FunctionType, ModuleType
from typing import Any

import cuda.tile as ct

from gpulab.frontend import cutile
from gpulab.frontend.freezing import in_library

USUAL_NAMES = {"cuda.tile": "ct", "numpy": "np", "cupy": "cp"}
_CARRIED_OF_OURS = (
    "gpulab.examples.",
    "gpulab.linalg.",
    "gpulab.derive.exporting.guards.",
    "gpulab.derive.gradients.kernels.",
)


def is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "gpulab"


def can_import(module: Any) -> bool:
    """Whether it is Python's or an installed library's, and shows no sign of needing gpulab."""
    if not isinstance(module, ModuleType) or sys.modules.get(module.__name__) is not module:
        return False
    name, members = module.__name__, vars(module)
    if not members.get("__file__"):
        return name == "cuda" or name.partition(".")[0] in sys.stdlib_module_names
    installed = name != "__main__" and not is_ours(name) and in_library(name, members["__file__"])
    return installed and not any(map(_comes_from_us, list(members.values())))


def _comes_from_us(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return is_ours(vars(value).get("__name__"))
    return is_ours((value if type(value) in (FunctionType, type) else type(value)).__module__)


def home_of(value: Any) -> tuple[ModuleType, str] | None:
    """A module that offers this very object, and its name there. The outermost is the public one."""
    if name := next((each for each in ct.__all__ if getattr(ct, each, None) is value), None):
        return ct, name
    own = str(value) if type(value).__name__ == "dtype" else getattr(value, "__name__", None)
    home = getattr(value, "__module__", None) or type(value).__module__
    if not isinstance(own, str) or not isinstance(home, str):
        return None
    name, outer_first = own.rpartition(".")[2], accumulate(home.split("."), "{}.{}".format)
    public = [home.lstrip("_")] if home.startswith("_") else []  # as `operator` is for `_operator`
    for module in map(sys.modules.get, (*public, *outer_first)):
        if module and vars(module).get(name) is value and can_import(module):
            return module, name
    return None


def why_not_carried(value: FunctionType | type) -> str | None:
    """Why this function's or class's source can't be copied into an export, or None if it can."""
    inner = cutile.unwrapped(value) if isinstance(value, FunctionType) else None
    module = inner.__globals__.get("__name__") if inner else value.__module__
    if is_ours(module) and not f"{module}.".startswith(_CARRIED_OF_OURS):
        return "is a part of gpulab"
    if can_import(sys.modules.get(module or "")):
        return f"comes from inside {module}, and has no name to import it by"
    return None
