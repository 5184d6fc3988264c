"""A damped Newton search within bounds, by finite differences, as a machine that asks for values.

It asks for `s[COUNT]` points; `point` gives each, and `advance` takes their values. So the same
code serves a CPU loop, a GPU thread, and a host that has the GPU sum over data. `s` holds its
numbers, and `m` a row for each of its vectors and matrices. Nothing here allocates, since a GPU
thread can't. Derivatives are in units of the steps, which are sized to change the function equally.
"""

import math
from typing import Any

from gpulab.callbacks import numba_cache

# The places in `s`, which has NUMBERS of them:
#   VALUE     the function at X, the lowest point so far
#   FLOOR     the function's scale, which keeps tolerances above 0 where VALUE is near 0
#   ROWS      the number of rows of data, or 1
#   TRIES     the attempts in this phase; STEPS counts the moves that were taken
#   ALPHA     the multiple of MOVE to try; RADIUS limits the first try, in steps
#   GAIN      the fall that MOVE promises; in the CROSS phase, the function at CENTRE
#   DEFINITE  whether the Hessian was positive definite without damping
PHASE, COUNT, VALUE, FLOOR, ROWS, TRIES, STEPS, ALPHA, RADIUS, GAIN, DEFINITE, NUMBERS = range(12)
# The rows of `m`. Differences are taken a STEP to each side of CENTRE. HELD marks the parameters
# that a bound stops, and SCALE gives the Hessian a unit diagonal. The Hessian has the rows from
# HESSIAN on, and its Cholesky factor has as many after those.
X, LOW, HIGH, STEP, CENTRE, SLOPE, MOVE, HELD, SCALE, HESSIAN = range(10)
# The phases ask for the value at the start, differences along each axis, differences along each
# pair of axes, and one point along the move. The last four end the search.
FIRST, AXES, CROSS, LINE, CONVERGED, NOT_FINITE, STALLED, ENDLESS = range(8)
MAX_STEPS = 500
FIRST_STEP = 1e-4  # of a parameter's size, or of 1

_part = numba_cache.njit(error_model="numpy", nogil=True)


def most_points(dims: int) -> int:
    return max(1 + 2 * dims, dims * (dims - 1))


@_part
def target(s: Any) -> float:
    """The second difference that stands well above rounding, and well below the next order."""
    return 1e-8 * s[FLOOR] + 1e-11 * abs(s[VALUE])


@_part
def least_pivot(s: Any) -> float:
    """Below this, a pivot of the Hessian with a unit diagonal is rounding."""
    return 1e-14 * (s[FLOOR] + abs(s[VALUE])) / target(s)


@_part
def point(s: Any, m: Any, number: int, out: Any) -> None:
    """Writes to `out` the point of that `number`, among those that the phase asks for."""
    dims, phase = m.shape[1], s[PHASE]
    first = second = -1
    sign = 1.0 - 2.0 * (number & 1)
    if phase == AXES:
        first = (number + 1) // 2 - 1
    elif phase == CROSS:
        first, second = 1, number // 2
        while second >= first:
            first, second = first + 1, second - first
    for i in range(dims):
        if phase == FIRST:
            out[i] = m[X, i]
        elif phase == LINE:
            out[i] = _moved(s, m, i)
        else:
            shift = sign * m[STEP, i] if i == first or i == second else 0.0  # noqa: SIM109
            out[i] = min(max(m[CENTRE, i] + shift, m[LOW, i]), m[HIGH, i])


@_part
def _moved(s: Any, m: Any, i: int) -> float:
    """Parameter `i` after the move that is being tried.

    A far bound is approached in stages, since a model often degenerates there.
    """
    x, low, high, near = m[X, i], m[LOW, i], m[HIGH, i], 100 * m[STEP, i]
    low = low if x - low < near else x + 0.8 * (low - x)
    high = high if high - x < near else x + 0.8 * (high - x)
    return min(max(x + s[ALPHA] * m[MOVE, i] * m[STEP, i], low), high)


@_part
def _ask(s: Any, phase: int, count: int) -> None:
    s[PHASE], s[COUNT] = phase, count


@_part
def _ask_axes(s: Any, m: Any) -> None:
    """Beside a bound the differences are taken a step inside it."""
    for i in range(m.shape[1]):
        x, size = m[X, i], abs(m[X, i])
        step = min(max(m[STEP, i], 1e-12 * size, 1e-150), 1e9 * max(size, 1.0))
        step = min(step, (m[HIGH, i] - m[LOW, i]) / 4)
        centre = min(max(x, m[LOW, i] + step), m[HIGH, i] - step)
        m[CENTRE, i], m[STEP, i] = centre, (centre + step) - centre
    _ask(s, AXES, 1 + 2 * m.shape[1])


@_part
def _take_axes(s: Any, m: Any, values: Any) -> int:
    """Takes the slopes and the Hessian's diagonal from the values, and adjusts the steps.

    It returns 0 if the differences will do, 1 if they must be taken again with the new steps, and 2
    if no step gives finite values.
    """
    dims, middle, outcome = m.shape[1], values[0], 0
    if s[FLOOR] == 0:  # the function's own scale, where that is below one for each row
        scale = abs(s[VALUE])
        for i in range(dims):
            bend = abs(values[1 + 2 * i] + values[2 + 2 * i] - 2 * middle)
            scale += 1e6 * bend if math.isfinite(bend) else 0.0
        s[FLOOR] = min(scale, s[ROWS]) if scale > 1e-290 else s[ROWS]
    s[TRIES] += 1
    for i in range(dims):
        below, above = values[1 + 2 * i] - middle, values[2 + 2 * i] - middle
        m[SLOPE, i], m[HESSIAN + i, i] = (above - below) / 2, above + below
        size = max(abs(above + below), 1e-10 * m[SLOPE, i] ** 2 / target(s))
        factor = min(max(math.sqrt(target(s) / size), 1e-3), 100.0)
        if not math.isfinite(above + below):
            factor, outcome = 0.03, 2 if s[TRIES] > 12 else 1
        elif 0.2 < factor < 5 or s[TRIES] > 8 or (factor > 1 and _at_widest(m, i)):
            factor = 1.0
        else:
            outcome = max(outcome, 1)
        m[STEP, i] *= factor
    return outcome


@_part
def _at_widest(m: Any, i: int) -> bool:
    return m[STEP, i] > 0.9 * min((m[HIGH, i] - m[LOW, i]) / 4, 1e9 * max(abs(m[X, i]), 1.0))


@_part
def _factor(s: Any, m: Any, damping: float) -> bool:
    """Cholesky's factor of the scaled Hessian of the free parameters, in the rows after it."""
    dims = m.shape[1]
    lower = HESSIAN + dims
    for i in range(dims):
        for j in range(i + 1):
            total = m[HESSIAN + i, j] * m[SCALE, i] * m[SCALE, j]
            if i == j:
                total = 1.0 if m[HELD, i] else total + damping
            for k in range(j):
                total -= m[lower + i, k] * m[lower + j, k]
            if i == j and not total > least_pivot(s):
                return False
            m[lower + i, j] = math.sqrt(total) if i == j else total / m[lower + j, j]
    return True


@_part
def _solve(m: Any) -> float:
    """Replaces the move, v, with the inverse of the factored matrix times v. Returns their product."""
    dims, product = m.shape[1], 0.0
    lower = HESSIAN + dims
    for i in range(dims):
        for k in range(i):
            m[MOVE, i] -= m[lower + i, k] * m[MOVE, k]
        m[MOVE, i] /= m[lower + i, i]
        product += m[MOVE, i] ** 2
    for i in range(dims - 1, -1, -1):
        for k in range(i + 1, dims):
            m[MOVE, i] -= m[lower + k, i] * m[MOVE, k]
        m[MOVE, i] /= m[lower + i, i]
    return product


@_part
def _leave_saddle(m: Any) -> None:
    """With no slope to follow, inverse iteration finds the direction that curves down most."""
    for i in range(m.shape[1]):
        m[MOVE, i] = 0.0 if m[HELD, i] else math.sin(1.0 + i)
    for _ in range(40):
        size = math.sqrt(_solve(m))
        for i in range(m.shape[1]):
            m[MOVE, i] /= size


@_part
def _choose_move(s: Any, m: Any) -> None:
    """Solves for Newton's move, with as much damping as the Hessian needs, and asks to try it."""
    dims, small = m.shape[1], 1e-3 * target(s)
    damping, longest = 0.0, 1e-100
    for i in range(dims):
        for j in range(dims):
            m[SLOPE, i] += m[HESSIAN + i, j] * (m[X, j] - m[CENTRE, j]) / m[STEP, j]
        room = m[X, i] - m[LOW, i] if m[SLOPE, i] > 0 else m[HIGH, i] - m[X, i]
        bend = abs(m[HESSIAN + i, i])
        m[HELD, i] = room <= m[STEP, i] and room / m[STEP, i] * bend < abs(m[SLOPE, i])
        m[SCALE, i] = 0.0 if m[HELD, i] else 1 / math.sqrt(max(bend, small))
    while damping < 1e30 and not _factor(s, m, damping):
        damping = max(4 * damping, 1e-5)
    s[DEFINITE] = damping == 0
    if damping:
        _factor(s, m, 2 * damping)
    for i in range(dims):
        m[MOVE, i] = -m[SLOPE, i] * m[SCALE, i]
    gain = _solve(m) / 2
    if damping and gain < 1e-3 * small:
        _leave_saddle(m)
    for i in range(dims):
        m[MOVE, i] *= m[SCALE, i]
        if m[HELD, i]:
            room = (m[LOW, i] if m[SLOPE, i] > 0 else m[HIGH, i]) - m[X, i]
            m[MOVE, i] = math.copysign(2.0, -m[SLOPE, i])
            gain += abs(m[SLOPE, i] * room / m[STEP, i])
        longest = max(longest, abs(m[MOVE, i]))
    s[GAIN], s[TRIES] = gain, 0
    s[ALPHA] = s[RADIUS] / longest if damping or longest > s[RADIUS] else 1.0
    _ask(s, LINE, 1)


@_part
def _take_line(s: Any, m: Any, value: float) -> None:
    """Accepts the move that gave this value, or shortens it, or ends the search."""
    dims, size = m.shape[1], s[FLOOR] + abs(s[VALUE])
    close = s[DEFINITE] and s[GAIN] < 1e-13 * size
    # A full step that gains far less than it promised has jumped across the minimum.
    promised = 0.01 * s[GAIN] if s[DEFINITE] and s[ALPHA] == 1 and not close else 0.0
    better = math.isfinite(value) and value < s[VALUE] - promised
    if better:
        s[VALUE], longest = value, 0.0
        for i in range(dims):
            moved = _moved(s, m, i)
            longest = max(longest, abs(moved - m[X, i]) / m[STEP, i])
            m[X, i] = moved
        s[RADIUS] = max(2 * longest, s[RADIUS] / (4 if s[TRIES] else 1))
    s[TRIES] += 1
    stuck = s[DEFINITE] and s[GAIN] < 1e-11 * size and not better and s[TRIES] > 1
    if (close or stuck) and value != -math.inf:
        _ask(s, CONVERGED, 0)
    elif better and (s[STEPS] >= MAX_STEPS or value < -1e200):
        _ask(s, ENDLESS, 0)
    elif better:
        s[STEPS], s[TRIES] = s[STEPS] + 1, 0
        _ask_axes(s, m)
    elif s[TRIES] > 20:
        _ask(s, STALLED, 0)
    else:
        s[ALPHA] *= 0.3


@_part
def advance(s: Any, m: Any, values: Any) -> None:
    """Takes the values at the points that were asked for, and goes on to the next phase."""
    dims, phase, ready = m.shape[1], s[PHASE], False
    if phase == FIRST:
        s[VALUE], s[RADIUS] = values[0], 5e3
        for i in range(dims):
            m[STEP, i] = FIRST_STEP * (abs(m[X, i]) if m[X, i] else 1.0)
        if not math.isfinite(values[0]):
            _ask(s, NOT_FINITE, 0)
        elif dims:
            _ask_axes(s, m)
        else:
            _ask(s, CONVERGED, 0)
    elif phase == AXES:
        outcome, s[GAIN] = _take_axes(s, m, values), values[0]  # kept for the cross terms
        if outcome == 2:
            _ask(s, NOT_FINITE, 0)
        elif outcome == 1:
            _ask_axes(s, m)
        else:
            _ask(s, CROSS, dims * (dims - 1))
            ready = dims == 1
    elif phase == CROSS:
        number, ready = 0, True
        for i in range(dims):
            for j in range(i):
                both = (values[number] - s[GAIN]) + (values[number + 1] - s[GAIN])
                cross = (both - m[HESSIAN + i, i] - m[HESSIAN + j, j]) / 2
                m[HESSIAN + i, j] = m[HESSIAN + j, i] = cross
                number, ready = number + 2, ready and math.isfinite(cross)
        if not ready:
            _ask(s, NOT_FINITE, 0)
    else:
        _take_line(s, m, values[0])
    if ready:
        _choose_move(s, m)
