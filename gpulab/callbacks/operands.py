"""NumPy's rules for a ufunc that is given its `out`, as `a += b` is. Numba applies none of them.

An operand here is a pair of its Numba type and its LLVM value.
"""

import operator
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir as llvm
from numba import TypingError, types

from gpulab.callbacks import numba_internals
from gpulab.callbacks.numba_errors import CONSTANT_ARRAY

Operand = tuple[Any, Any]
FALSE, TRUE = map(llvm.IntType(1), (0, 1))

IN_PLACE: dict[Any, np.ufunc] = {
    operator.iadd: np.add,
    operator.isub: np.subtract,
    operator.imul: np.multiply,
    operator.itruediv: np.divide,
    operator.ifloordiv: np.floor_divide,
    operator.imod: np.remainder,
    operator.ipow: np.power,
    operator.ilshift: np.left_shift,
    operator.irshift: np.right_shift,
    operator.iand: np.bitwise_and,
    operator.ior: np.bitwise_or,
    operator.ixor: np.bitwise_xor,
}


def _certain(kind: Any) -> Any:
    return kind.type if isinstance(kind, types.Optional) else kind


def is_array(kind: Any) -> bool:
    return isinstance(_certain(kind), types.Array)


def type_of_copy(kind: Any) -> Any:
    """A type that fits both an array of this type and its copy."""
    kind = _certain(kind)
    return kind if kind.layout == "C" else kind.copy(layout="A")


def count_inputs(function: Any, given: list[Any]) -> int:
    """The number of inputs, if this is a call of a ufunc with arrays for `out`, and else 0.

    It raises if an `out` is read-only, or if NumPy wouldn't cast the result to it.
    """
    ufunc = numba_internals.function_of(function)
    if not isinstance(ufunc, np.ufunc) or not ufunc.nin < len(given) <= ufunc.nargs:
        return 0
    if not all(map(is_array, given[ufunc.nin :])):
        return 0
    for each in given[ufunc.nin :]:
        require_writable(each)
    _require_casts(ufunc, [types.unliteral(_certain(each)) for each in given])
    return ufunc.nin


def require_writable(kind: Any) -> None:
    """Numba forgets this check for a ufunc's `out` and for `.flat`."""
    kind = _certain(kind.array_type if isinstance(kind, types.NumpyFlatType) else kind)
    if isinstance(kind, types.Array) and not kind.mutable:
        raise TypingError(CONSTANT_ARRAY)


def _require_casts(ufunc: np.ufunc, given: list[Any]) -> None:
    elements = [each.dtype if is_array(each) else each for each in given]
    if not all(isinstance(each, types.Number | types.Boolean) for each in elements):
        return
    dtypes = (np.dtype(str(each)) for each in elements)
    try:
        ufunc.resolve_dtypes((*dtypes, *[None] * (ufunc.nargs - len(given))))
    except TypeError:
        inputs = " and ".join(map(str, elements[: ufunc.nin]))
        raise TypingError(
            f"`np.{ufunc.__name__}` of {inputs} can't be stored in an array of {elements[ufunc.nin]}. "
            "Give that array the result's dtype, or make a new one, as `a = a + b` does."
        ) from None


def _shape(context: Any, builder: Any, operand: Operand) -> list[Any]:
    return numba_internals.shape_of(context, builder, *operand) if is_array(operand[0]) else []


def misfit(context: Any, builder: Any, inputs: list[Operand], outs: list[Operand]) -> Any:
    """Whether the outs differ in shape, or an input can't be broadcast to it."""
    wanted, wrong = _shape(context, builder, outs[0]), FALSE
    for number, operand in enumerate([*inputs, *outs[1:]]):
        shape, stretches = _shape(context, builder, operand), number < len(inputs)
        if len(shape) > len(wanted) or (len(shape) < len(wanted) and not stretches):
            return TRUE
        for own, other in zip(reversed(shape), reversed(wanted), strict=False):
            differs = builder.icmp_signed("!=", own, other)
            if stretches:
                differs = builder.and_(differs, builder.icmp_signed("!=", own, own.type(1)))
            wrong = builder.or_(wrong, differs)
    return wrong


def apart(context: Any, builder: Any, operand: Operand, outs: list[Operand]) -> Any:
    """The input, or a copy if it could be written before it is read, as in `a[1:] += a[:-1]`."""
    kind, value = operand
    overlaps = [numba_internals.overlap(context, builder, operand, out) for out in outs]
    needed = reduce(builder.or_, overlaps)
    signature = type_of_copy(kind)(kind, types.boolean)
    return context.compile_internal(builder, _copied_if, signature, [value, needed])


def _copied_if(array: Any, needed: bool) -> Any:
    return array.copy() if needed else array
