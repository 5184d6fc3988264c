"""Tells whether a user's option is a whole number."""

import operator
from typing import Any


def is_integer(value: Any) -> bool:
    """Every NumPy array has `__index__`, so only a call tells."""
    try:
        operator.index(value)
    except TypeError:
        return False
    return True
