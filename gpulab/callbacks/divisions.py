"""NumPy's remainders, whole quotients and negative powers, where Numba's differ from them.

Numba's np.fmod reads negative integers as unsigned, its np.remainder ends the process with SIGFPE
when the least integer meets -1, its np.floor_divide(1, 0.1) is 10, not 9, and its 0.0 ** -2 raises
even under NumPy's error model.
"""

import operator
from collections.abc import Callable
from functools import partial
from itertools import product
from typing import Any

import numpy as np
from numba import types


def _power(original: Callable, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    x, n = values
    negative = builder.icmp_signed("<", n, n.type(0))
    found = original(builder, (x, builder.select(negative, builder.neg(n), n)))
    return builder.select(negative, builder.fdiv(found.type(1), found), found)


def _quotient(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    x, y = values
    exact = context.get_function(operator.floordiv, signature)(builder, values)
    return builder.select(builder.fcmp_ordered("==", y, y.type(0)), builder.fdiv(x, y), exact)


def _remainder(floored: bool, context: Any, builder: Any, signature: Any, values: Any) -> Any:
    x, y = values
    zero, one = y.type(0), y.type(1)
    # The answer for 0 and -1 is 0, as it is for 1.
    traps = builder.icmp_unsigned("<=", builder.add(y, one), one)
    rest = builder.srem(x, builder.select(traps, one, y))
    if not floored:
        return rest
    signs_differ = builder.icmp_signed("<", builder.xor(rest, y), zero)
    wrong_side = builder.and_(signs_differ, builder.icmp_signed("!=", rest, zero))
    return builder.select(wrong_side, builder.add(rest, y), rest)


# For `NumbaTarget.mend`.
LOOPS: dict[np.ufunc, dict[str, Callable]] = {
    np.fmod: {f"{kind}{kind}->{kind}": partial(_remainder, False) for kind in "bhilq"},
    np.remainder: {f"{kind}{kind}->{kind}": partial(_remainder, True) for kind in "bhilq"},
    np.floor_divide: {"ff->f": _quotient, "dd->d": _quotient},
}
FUNCTIONS: dict[tuple, Callable] = dict.fromkeys(
    product(
        (operator.pow, operator.ipow, pow),
        (types.float32, types.float64),
        (types.int32, types.int64),
    ),
    _power,
)
