"""Prints a value with as many digits as its error bears out."""

import math


def with_error(value: float, error: float) -> tuple[str, str]:
    """The error to two digits, and the value to the same decimal place."""
    if not (math.isfinite(value) and 0 < error < math.inf):
        return f"{value:.12g}", f"{error:.2g}"
    last = _exponent(error, 2) - 1
    value, error = round(value, -last) + 0.0, round(error, -last)  # the sum turns -0 into 0
    if -7 <= last <= 3:
        return f"{value:.{max(-last, 0)}f}", f"{error:.{max(-last, 0)}f}"
    shown = f"{value:.{min(_exponent(value, 16) - last, 16)}e}" if value else "0"
    return shown, f"{error:.1e}"


def _exponent(number: float, digits: int) -> int:
    return int(f"{number:.{digits - 1}e}".partition("e")[2])
