"""What fits, integrals and samples share: a function of a 1-D array, on either backend."""

import math
import sys
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numba
import numpy as np
from numba import types

from gpulab.callbacks import guarding
from gpulab.callbacks.numba_errors import require_result
from gpulab.callbacks.python_code import PythonCode, code_of
from gpulab.callbacks.unjitting import without_jit
from gpulab.errors import CompileError, LaunchError, Location
from gpulab.runtime import masks
from gpulab.runtime.backend import Device

T = TypeVar("T")
MAX_DIMS = 64
VECTOR = types.float64[::1]
compiled = numba.njit(error_model="numpy", nogil=True)

_made: WeakKeyDictionary[PythonCode, dict[tuple, Any]] = WeakKeyDictionary()


def once(code: PythonCode, key: tuple, make: Callable[[], T]) -> T:
    """Keeps what was compiled around a function for as long as its code is kept."""
    made = _made.setdefault(code, {})
    if key not in made:
        made[key] = make()
    return made[key]


def guarded(f: Callable[..., float]) -> PythonCode:
    """The function with today's globals and checked indices. On a GPU a failed check gives NaN."""
    code = code_of(f)
    return once(code, ("guarded",), lambda: guarding.GuardedCode(without_jit(code).function))


def reporting(code: PythonCode, compiled_function: Callable[..., T]) -> Callable[..., T]:
    """Wraps a compiled function that calls `code` on the CPU, so that it raises LaunchErrors."""

    def call(*arguments: Any) -> T:
        try:
            return compiled_function(*arguments)
        except (LookupError, ValueError, NameError, ArithmeticError, AssertionError) as error:
            match error.args:
                case (str(reason), str(file), int(line)):  # from one of `checks`
                    place = Location(file, line)
                case _:
                    reason, place = f"{type(error).__name__}: {error}", code.definition
            raise LaunchError(f"In `{code.name}`, {reason.rstrip('.')}.", place) from None

    return call


def try_once(code: PythonCode, *arguments: Any) -> None:
    """Calls the function in Python, whose errors say more than compiled code's."""
    code.require_arity(len(arguments))
    once(code, ("raises nothing",), code.refuse_exceptions)
    copies = [a.copy() if isinstance(a, np.ndarray) else a for a in arguments]
    for array in (a for a in copies if isinstance(a, np.ndarray)):
        array.flags.writeable = False
    try:
        with np.errstate(all="ignore"):
            code.interpreted(*copies)
    except Exception as error:
        # The compiler reports other faults, and compiled code gives NaN for a math error.
        frames = traceback.extract_tb(error.__traceback__)
        files = {function.__code__.co_filename for function in code.functions}
        places = [Location(f.filename, f.lineno or 1) for f in frames if f.filename in files]
        place, text = places[-1] if places else code.definition, str(error)
        if "read-only" in text:
            raise CompileError("The function may not change its arguments.", place) from None
        if isinstance(error, IndexError) or "values to unpack" in text:
            shapes = " and ".join(str(np.shape(each)) for each in arguments)
            cure = " For rows that are arrays, give data=x[:, None]." * (
                "scalar" in text and len(arguments) == 2 and not np.ndim(arguments[1])
            )
            raise LaunchError(
                f"In `{code.name}`, {text.rstrip('.')}. It is given shape {shapes}.{cure}", place
            ) from None


def on_cpu(code: PythonCode, *argument_types: Any) -> Any:
    """The function's Numba dispatcher, after a check that it returns a number for these types."""
    require_result(code.return_type(argument_types), types.float64, code.definition)
    return code.dispatcher


@contextmanager
def working_on(device: Device) -> Iterator[Any]:
    """Makes the device current, and gives its backend's module: `on_cpu` or `on_cuda`."""
    device.refuse_capture("A fit, an integral or a sample")
    with device.current():
        yield device.backend.part_of(__package__)


def in_threads(work: Callable[[int, int], Any], count: int, piece: int) -> list[Any]:
    """`work(start, stop)` for each piece. The pieces don't depend on the number of cores."""
    spans = [(start, min(start + piece, count)) for start in range(0, count, piece)]
    if len(spans) < 2:
        return [work(*span) for span in spans]
    pool = ThreadPoolExecutor(numba.config.NUMBA_NUM_THREADS)
    try:
        return list(pool.map(lambda span: work(*span), spans))
    finally:
        pool.shutdown(cancel_futures=True)


def box(bounds: Any, *, open_ends: bool) -> np.ndarray:
    """The lows and the highs, as two rows."""
    masks.refuse_mask("`bounds`", bounds)
    try:
        pairs = [(None, None) if pair is None else tuple(pair) for pair in bounds]
        ends = [(-np.inf if a is None else a, np.inf if b is None else b) for a, b in pairs]
        low, high = found = (
            np.array([(float(a), float(b)) for a, b in ends]).reshape(-1, 2).T.copy()
        )
    except (TypeError, ValueError):
        raise LaunchError("`bounds` is a list of pairs, as [(low, high), ...].") from None
    if not 1 <= len(low) <= MAX_DIMS:
        raise LaunchError(f"`bounds` has {len(low)} pairs. It may have 1 to {MAX_DIMS}.")
    for axis, (a, b) in enumerate(zip(low.tolist(), high.tolist(), strict=True)):
        if not open_ends and not np.isfinite(b - a):
            raise LaunchError(f"bounds[{axis}] is {pairs[axis]}. Both ends must be finite.")
        if not (a < b or (open_ends and a == b and np.isfinite(a))):
            raise LaunchError(f"bounds[{axis}] is {pairs[axis]}. Its low must be below its high.")
    if not open_ends and not sys.float_info.min <= math.prod((high - low).tolist()) < math.inf:
        raise LaunchError(
            f"The volume within `bounds` is about 1e{np.log10(high - low).sum():.0f}, which "
            "float64 can't hold. Give the variables other units."
        )
    return found


def whole_number(name: str, value: Any, least: int, most: int) -> int:
    """The value as an int, if it is whole and in range. A float such as 1e6 will do."""
    number = isinstance(value, int | float | np.integer | np.floating) and not isinstance(
        value, bool
    )
    if not (number and least <= value <= most and value == int(value)):
        raise LaunchError(f"`{name}` is {value!r}. Give a whole number from {least:,} to {most:,}.")
    return int(value)
