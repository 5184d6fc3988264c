"""Puts a call's arguments in the order of a function's parameters, as quickly as Python does."""

import inspect
from collections.abc import Callable
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from gpulab.errors import LaunchError


@cache
def _listing(count: int) -> CodeType:
    parameters = "".join(f"v{i}, " for i in range(count))
    return eval(f"lambda {parameters}: ({parameters})").__code__


def orderer(function: FunctionType, names: tuple[str, ...]) -> Callable[..., tuple]:
    """A function with the same parameters, which returns its arguments as a tuple.

    Python itself then matches keywords and defaults, and raises a TypeError if they don't fit.
    """
    code = _listing(len(names)).replace(co_varnames=names)
    return FunctionType(code, {}, function.__name__, function.__defaults__)


def ordered(function: FunctionType, args: tuple, kwargs: dict[str, Any]) -> tuple:
    """Does what an `orderer` does, more slowly, and with an error that lists the parameters."""
    signature = inspect.signature(function)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        raise LaunchError(
            f"{function.__name__}({', '.join(signature.parameters)}): {error}."
        ) from None
    bound.apply_defaults()
    return tuple(bound.arguments.values())
