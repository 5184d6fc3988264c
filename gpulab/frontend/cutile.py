"""Every use of a private name of cuTile's. tests/test_cutile_names.py holds each to its meaning."""

import dataclasses
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any

import cuda.tile as ct
from cuda.tile._ir.core_ops import sym2var
from cuda.tile._ir.ir import Builder
from cuda.tile._ir.type import var2sym
from cuda.tile.compilation import CallingConvention, KernelSignature

from gpulab import forking

# cuTile loads its compiler when it first needs it.
forking.wait_for(
    "cuTile", lambda: getattr(sys.modules.get("cuda.tile._compile"), "_compiler_lock", None)
)


def function_of(kernel: ct.kernel) -> FunctionType:
    return kernel._pyfunc


def hints_of(kernel: ct.kernel) -> dict[str, Any]:
    """The hints that differ from their defaults."""
    options = kernel._compiler_options
    given = ((f, getattr(options, f.name)) for f in dataclasses.fields(options))
    return {field.name: value for field, value in given if value != field.default}


def for_target(hint: Any, arch: str) -> Any:
    """The value of a hint that may be a `ct.ByTarget`."""
    if not isinstance(hint, ct.ByTarget):
        return hint
    value = hint._by_target.get(arch, hint._default)
    return value if isinstance(value, int) else None


def by_target_keywords(hint: ct.ByTarget) -> dict[str, Any]:
    """The arguments that make this hint again. It doesn't survive pickling as it is."""
    return hint._by_target | {"default": hint._default} if for_target(hint, "") else hint._by_target


def unwrapped(function: FunctionType) -> FunctionType:
    """The function under `@ct.function`."""
    while getattr(function, "_cutile_function_wrapper", False):
        function = function.__wrapped__  # type: ignore[attr-defined]
    return function


@dataclasses.dataclass(frozen=True)
class Annotation:
    """What a parameter's annotation says of one value.

    `wide` marks a 64-bit integer. `array` also covers a list's items, and `items` are a tuple's.
    """

    constant: bool = False
    wide: bool = False
    array: ct.ArrayAnnotation = dataclasses.field(default_factory=ct.ArrayAnnotation)
    items: tuple["Annotation", ...] = ()

    def item(self, index: int) -> "Annotation":
        """The annotation of a tuple's item. One annotation may stand for them all."""
        return self.items[min(index, len(self.items) - 1)] if self.items else self


def annotations_of(kernel: ct.kernel) -> list[Annotation]:
    def read(node: Any) -> Annotation:
        if node.KIND != "leaf":
            items = node.items if node.KIND == "heterogeneous_tuple" else [node.each]
            return Annotation(items=tuple(map(read, items)))
        array = (node.list and node.list.element) or node.array or ct.ArrayAnnotation()
        return Annotation(node.constant, bool(node.scalar) and node.scalar.dtype == ct.int64, array)

    return [read(node) for node in kernel._annotated_function.parameter_annotations]


def signature(parameters: Sequence[Any], symbol: str) -> KernelSignature:
    """A kernel's signature, made without cuTile's check of its parameters.

    That check counts an alias group's members without looking into dataclasses.
    """
    result = KernelSignature((), CallingConvention.cutile_python_v3(), symbol)
    object.__setattr__(result, "parameters", tuple(parameters))
    return result


def evaluable(value: Any) -> Any:
    """In tile code: the value if `ct.static_eval` can take it, and None for a list or a tiled view."""


def _evaluable(_: Any, variable: Any) -> Any:
    try:
        var2sym(variable)
    except ct.TileTypeError:
        return sym2var(None)
    return variable


vars(_evaluable)["_is_coroutine"] = False
vars(evaluable)["_cutile_custom_implementation_handler"] = _evaluable


def compiles_a_fold() -> bool:
    """Inside `ct.static_eval`: whether the code is a reduce's or a scan's, which may have no effect."""
    return Builder.get_current().block_restriction is not None
