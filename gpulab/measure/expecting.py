"""The right answers that a user gives as `expect`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpulab.errors import LaunchError
from gpulab.runtime.binding import map_leaves
from gpulab.runtime.call import Call, intercepted
from gpulab.runtime.describing import is_array
from gpulab.runtime.transfer import numbers, to_numpy

Expect = Mapping[str, Any] | Callable[[dict[str, Any]], Mapping[str, Any]]


@dataclass(frozen=True)
class Expected:
    """A right answer, in a type that can be compared, and the dtype that it came in."""

    values: Any
    dtype: np.dtype

    @classmethod
    def of(cls, array: np.ndarray) -> "Expected":
        return cls(numbers(array.view(f"i{array.itemsize}"), array.dtype), array.dtype)

    def caveat(self, name: str) -> str:
        """A reference in a narrow float rounds after each step, and may be the one that is wrong."""
        if self.dtype.kind in "biu" or self.dtype.itemsize > 2:
            return ""
        return (
            f"`expect` gives `{name}` in {self.dtype}, so it has rounding errors of its own. If the "
            "differences are small, compute it in float32 or float64."
        )


def expectations(call: Call, expect: Expect | None) -> dict[str, Expected]:
    """`expect` on the host, checked against the call's arrays."""
    if expect is None:
        return {}
    does, example = "maps", 'expect={"out": a + b}'
    if callable(expect):
        with intercepted(None):
            expect = expect({name: map_leaves(_widened, name, x) for name, x in call.args.items()})
        does, example = "must return a dict that maps", 'lambda args: {"out": 2 * args["x"]}'
    if not isinstance(expect, Mapping):
        raise LaunchError(f"`expect` {does} argument names to arrays, as in {example}.")
    shapes = {array.name: array.shape for array in call.arrays}
    found: dict[str, Expected] = {}
    for name, value in expect.items():
        if f"{name}[0]" in shapes and isinstance(value, list | tuple):
            found |= expectations(call, {f"{name}[{i}]": item for i, item in enumerate(value)})
            continue
        if name not in shapes:
            raise LaunchError(f"`expect` names {name!r}, but the arrays are {', '.join(shapes)}.")
        array = to_numpy(value)
        if array.dtype.kind not in "biufV" or array.dtype.names or array.itemsize > 8:
            raise LaunchError(f"expect[{name!r}] holds {array.dtype}, not real numbers.")
        if array.shape != shapes[name] and array.shape:
            raise LaunchError(
                f"expect[{name!r}] has shape {array.shape}, but `{name}` has shape {shapes[name]}."
            )
        native = array.astype(array.dtype.newbyteorder("="), copy=False)
        found[name] = Expected.of(np.broadcast_to(native, shapes[name]))
    return found


def _widened(name: str, value: Any) -> Any:
    if not is_array(value):
        return value
    array = to_numpy(value)
    with np.errstate(invalid="ignore"):
        return array.astype(array.dtype if array.dtype.kind in "biu" else np.float64)
