"""The checks that `guarding` puts into compiled code, so that it fails where Python would raise.

Each is a Numba intrinsic, made once for each target.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from numba import types

from gpulab.callbacks import operands
from gpulab.callbacks.numba_internals import NumbaTarget, items_of, returned, shape_of, size_of_flat

_REASONS = {
    IndexError: "an index is out of range",
    UnboundLocalError: "a variable is read before it is set",
    ValueError: "the operands' shapes don't fit the array that takes the result",
}


class Checks:
    """The intrinsics for one target.

    `index(container, index)` checks a subscript that reads, `place` one that writes, and
    `bound(flag)` a local that may be unset.

    `operand[n](function, operands)` checks a call that may be of a ufunc with `out`. It gives
    operand `n`, which on the CPU is copied if it overlaps `out`, or nothing if `n` is None.
    """

    def __init__(self, target: NumbaTarget) -> None:
        self._target = target

        def index(_: Any, container: Any, index: Any) -> Any:
            return types.none(container, index), partial(generate, self._index)

        def place(_: Any, container: Any, where: Any) -> Any:
            operands.require_writable(container)
            return index(_, container, where)

        def bound(_: Any, flag: Any) -> Any:
            return types.none(types.boolean), partial(generate, self._bound)

        self.index, self.place, self.bound = map(self._target.intrinsic, (index, place, bound))
        self.operand = {position: self._operand(position) for position in (0, 1, None)}

    def _fail_if(
        self, context: Any, builder: Any, wrong: Any, error: type[Exception], loc: Any = None
    ) -> None:
        """Fails where `wrong` is true. With `loc`, the error's args are a reason, file and line."""
        with builder.if_then(wrong, likely=False):
            self._target.fail(context, builder, error, loc and (_REASONS[error], *loc))

    def _bound(self, context: Any, builder: Any, flag: tuple[Any, Any]) -> None:
        wrong = builder.not_(flag[1])
        self._fail_if(context, builder, wrong, UnboundLocalError, self._target.line_being_lowered())

    def _operand(self, position: int | None) -> Any:
        def operand(_: Any, function: Any, given: Any) -> Any:
            kinds = list(given) if isinstance(given, types.BaseTuple) else []
            inputs = operands.count_inputs(function, kinds)
            kind = types.none if position is None else kinds[position]
            may_copy = self._target.on_cpu and position in range(inputs) and operands.is_array(kind)
            result = operands.type_of_copy(kind) if may_copy else kind

            def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
                items = items_of(builder, values[1])
                if inputs:
                    loc, pairs = self._target.line_being_lowered(), zip(kinds, items, strict=True)
                    parts = [_certain(context, builder, *pair) for pair in pairs]
                    wrong = operands.misfit(context, builder, parts[:inputs], parts[inputs:])
                    self._fail_if(context, builder, wrong, ValueError, loc)
                if position is None:
                    return context.get_dummy_value()
                if may_copy:
                    return operands.apart(context, builder, parts[position], parts[inputs:])
                return returned(context, builder, kind, items[position])

            return result(function, given), lower

        return self._target.intrinsic(operand)

    def _index(
        self, context: Any, builder: Any, container: tuple[Any, Any], index: tuple[Any, Any]
    ) -> None:
        """Numba checks the index into a tuple, a list or a string by itself."""
        loc = self._target.line_being_lowered()
        kind, value = _certain(context, builder, *container)
        if isinstance(kind, types.NumpyFlatType):
            size = size_of_flat(context, builder, kind, value)
            # Here Numba doesn't count a negative index from the end.
            place = context.cast(builder, index[1], index[0], types.intp)
            self._fail_if(
                context, builder, builder.icmp_unsigned(">=", place, size), IndexError, loc
            )
        if not isinstance(kind, types.Buffer):
            return
        lengths = shape_of(context, builder, kind, value)
        parts = [index]
        if isinstance(index[0], types.BaseTuple):
            parts = list(zip(index[0], items_of(builder, index[1]), strict=True))
        for (kind, value), own in _with_axes(parts, lengths):
            kind, value = _certain(context, builder, kind, value)
            if isinstance(kind, types.Integer):
                wrong = _outside(context, builder, kind, value, own[0])
            elif _is_mask(kind):
                wrong = operands.FALSE
                for pair in zip(shape_of(context, builder, kind, value), own, strict=False):
                    wrong = builder.or_(wrong, builder.icmp_signed("!=", *pair))
            elif isinstance(kind, types.Array | types.Sequence | types.BaseTuple):
                test = _any_element_outside if isinstance(kind, types.Array) else _any_item_outside
                signature = types.boolean(kind, types.intp)
                wrong = context.compile_internal(builder, test, signature, [value, own[0]])
            else:
                continue
            self._fail_if(context, builder, wrong, IndexError, loc)


def generate(
    check: Callable[..., None], context: Any, builder: Any, signature: Any, values: Any
) -> Any:
    """An intrinsic's lowering that gives `check` a (type, value) pair for each argument."""
    check(context, builder, *zip(signature.args, values, strict=True))
    return context.get_dummy_value()


def _certain(context: Any, builder: Any, kind: Any, value: Any) -> tuple[Any, Any]:
    """Unwraps an Optional: the type and the value that a variable has where it isn't None."""
    if isinstance(kind, types.Optional):
        return kind.type, context.cast(builder, value, kind, kind.type)
    return kind, value


def _is_mask(kind: Any) -> bool:
    return isinstance(kind, types.Array) and kind.dtype == types.boolean


def _with_axes(parts: list[tuple[Any, Any]], lengths: list[Any]) -> Iterator[tuple[Any, list[Any]]]:
    """Each part of an index, with the lengths of the axes that it applies to."""
    counts = [
        0 if kind in (types.none, types.ellipsis) else kind.ndim if _is_mask(kind) else 1
        for kind, _ in parts
    ]
    axis = 0
    for part, count in zip(parts, counts, strict=True):
        taken = len(lengths) - sum(counts) if part[0] == types.ellipsis else count
        if own := lengths[axis : axis + taken]:
            yield part, own
        axis += taken


def _outside(context: Any, builder: Any, kind: Any, index: Any, length: Any) -> Any:
    index = context.cast(builder, index, kind, types.intp if kind.signed else types.uintp)
    if kind.signed:  # -length becomes 0, and anything lower wraps to a huge number
        index, length = builder.add(index, length), builder.add(length, length)
    return builder.icmp_unsigned(">=", index, length)


def _any_element_outside(indices: Any, length: int) -> bool:
    found = False
    for index in indices.flat:
        found |= not -length <= index < length
    return found


def _any_item_outside(indices: Any, length: int) -> bool:
    found = False
    for index in indices:
        found |= not -length <= index < length
    return found
