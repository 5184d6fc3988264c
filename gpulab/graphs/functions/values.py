"""Values as 64-bit words. A value is a scalar, or a tuple or list of values."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from gpulab.errors import GraphError, LaunchError
from gpulab.graphs.dag import brief
from gpulab.runtime import masks
from gpulab.runtime.describing import is_array

FLOAT, INT, BOOL = "float", "int", "bool"
DTYPES = {FLOAT: "f8", INT: "i8", BOOL: "?"}
_CONVERSIONS = {FLOAT: float, INT: int, BOOL: bool}
_KINDS = {float: FLOAT, int: INT, bool: BOOL}
_NUMPY_KINDS = {"f": FLOAT, "i": INT, "u": INT, "b": BOOL}
_KEPT = {FLOAT: (FLOAT, INT, BOOL), INT: (INT, BOOL), BOOL: (BOOL,)}


def is_nested(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def leaves(value: Any) -> list[Any]:
    if not is_nested(value):
        return [value]
    found: list[Any] = []
    for item in value:
        if is_nested(item):
            found += leaves(item)
        else:
            found.append(item)
    return found


def mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """The same nesting, of changed scalars."""
    if not is_nested(value):
        return change(value)
    items = [mapped(change, item) for item in value]
    return items if isinstance(value, list) else tuple(items)


def as_tuples(value: Any) -> Any:
    """With each list a tuple, as a task gets it."""
    return tuple(map(as_tuples, value)) if is_nested(value) else value


def filled(form: Any, scalars: Iterator[Any]) -> Any:
    return mapped(lambda _: next(scalars), form)


def kind_of(value: Any) -> str | None:
    """None for what is neither a number nor an array of numbers."""
    if kind := _KINDS.get(type(value)):
        return kind
    if isinstance(dtype := getattr(value, "dtype", None), np.dtype):
        return _NUMPY_KINDS.get(dtype.kind)
    return FLOAT if isinstance(value, float) else INT if isinstance(value, int) else None


def dask_collection(value: Any) -> str | None:
    """What a user calls it, if it is one."""
    if not hasattr(type(value), "__dask_graph__") or value.__dask_graph__() is None:
        return None
    package, _, rest = type(value).__module__.partition(".")
    if package != "dask":
        return f"lazy {type(value).__name__}"
    return "Delayed" if rest == "delayed" else f"Dask {rest.partition('.')[0]}"


def require_plain(value: Any) -> None:
    """Refuses what only looks like a number."""
    if type(value) not in _KINDS:
        if what := dask_collection(value):
            raise GraphError(f"a {what} has no value yet. Compute it first")
        try:
            masks.refuse_mask("the value", value)
        except LaunchError:
            raise GraphError(
                "it has masked values, and the mask would be lost. Fill them"
            ) from None


def converted(value: Any, kind: str) -> float | int:
    value = _CONVERSIONS[kind](value)
    if kind == INT and not -(2**63) <= value < 2**63:
        raise GraphError(f"an int of {value.bit_length()} bits doesn't fit in 64 bits with a sign")
    return value


def require_kind(given: str | None, kind: str, what: str) -> None:
    """An input keeps its type: it takes only what converts to that."""
    if given not in _KEPT[kind]:
        raise GraphError(f"it is of type {kind} in the graph, and can't take {what}")


def word(value: Any, kind: str) -> int:
    require_plain(value)
    if getattr(value, "ndim", 0):
        cure = "plan.map takes arrays" if is_array(value) else "For plan.map, use gl.asarray on it"
        raise GraphError(f"it takes one number here, not a {type(value).__name__}. {cure}")
    require_kind(kind_of(value), kind, brief(value))
    try:
        value = converted(value, kind)
    except OverflowError:
        raise GraphError("the number is too large for a float") from None
    return int(np.float64(value).view("i8")) if kind == FLOAT else int(value)


def paired(form: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """The scalars of `form`, each with its part of `value`."""
    if not is_nested(form):
        yield form, value
    elif not is_nested(value) or len(value) != len(form):
        raise GraphError(f"it holds {len(form)} values in the graph, and can't take {brief(value)}")
    else:
        for pair in zip(form, value, strict=True):
            yield from paired(*pair)


class Decoder:
    """Turns words back into a value whose scalars have the kinds in `form`."""

    def __init__(self, form: Any) -> None:
        self.form, self.kinds = form, leaves(form)
        self._flat = isinstance(form, list) and not any(map(is_nested, form))
        self._dtype = DTYPES[self.kinds[0]] if len(set(self.kinds)) == 1 else None

    def scalars(self, words: np.ndarray) -> Any:
        if self._dtype:
            found = typed(words, self.kinds[0]).tolist()
        else:
            pairs = zip(self.kinds, words.view("f8").tolist(), words.tolist(), strict=True)
            found = [real if kind == FLOAT else _CONVERSIONS[kind](n) for kind, real, n in pairs]
        return found if self._flat else filled(self.form, iter(found))

    def arrays(self, rows: Iterable[Any]) -> Any:
        """From an array of words for each scalar."""
        return filled(self.form, map(typed, rows, self.kinds))


def typed(words: Any, kind: str) -> Any:
    return words != 0 if kind == BOOL else words.view(DTYPES[kind])
