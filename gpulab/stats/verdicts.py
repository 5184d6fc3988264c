"""Decides whether a search has ended at a minimum, and takes it further if that is in doubt.

newton.py takes its differences along the parameters. Where two of them are almost fully correlated,
as a line's slope and intercept are far from the origin, rounding hides the valley between them.
The search then goes on along the Hessian's own axes, in which the valley is as clear as its walls.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from gpulab.stats import newton
from gpulab.stats.newton import CONVERGED, ENDLESS, FLOOR, HELD, PHASE, STALLED, STEP, VALUE
from gpulab.stats.searches import Searches, Sums, run_together

_ROUNDS, _ROUND_STEPS = 12, 100
# The differences are good to about six digits, so errors keep three at this eigenvalue.
_LEAST_EIGENVALUE = 5e-4
_PLAIN_EIGENVALUE = 0.05  # above this, too little cancels for a check to be needed
_AGREEMENT = 0.01
_MOST_CONDITION = 1e12


@dataclass
class Ending:
    """Where a search ended. Its own coordinates, u, stand for the point `origin + basis @ u`."""

    s: np.ndarray
    m: np.ndarray
    origin: np.ndarray
    basis: np.ndarray
    box: np.ndarray

    def at(self, u: np.ndarray) -> np.ndarray:
        x = self.origin + u @ self.basis.T
        return np.clip(np.where(np.isnan(x), self.origin, x), *self.box)  # 0 * inf, on a runaway

    @property
    def x(self) -> np.ndarray:
        return self.at(self.m[newton.X])

    @property
    def steps(self) -> np.ndarray:
        """A column for each difference."""
        return self.basis * self.m[STEP]

    @property
    def hessian(self) -> np.ndarray:
        """In units of the steps."""
        return self.m[newton.HESSIAN : newton.HESSIAN + self.m.shape[1]]

    @property
    def loose(self) -> np.ndarray:
        """The coordinates that no bound holds."""
        return np.flatnonzero(self.m[HELD] == 0)

    def least_eigenvalue(self, kept: np.ndarray) -> float:
        """Of that part of the Hessian, with its diagonal scaled to 1."""
        block = self.hessian[np.ix_(kept, kept)]
        if not (block.diagonal() > 1e-3 * newton.target(self.s)).all():
            return 0.0
        scale = np.sqrt(block.diagonal())
        return float(np.linalg.eigvalsh(block / np.outer(scale, scale)).min(initial=1))

    def is_clear(self) -> bool:
        """Whether the function rises well above its rounding in every direction."""
        slopes, bends = abs(self.m[newton.SLOPE]), self.hessian.diagonal()
        pressed = np.maximum(slopes, bends) > 1e-3 * newton.target(self.s)
        rises = np.where(self.m[HELD], pressed, slopes < bends / 4).all()
        converged = self.s[PHASE] == CONVERGED
        return bool(converged and rises and self.least_eigenvalue(self.loose) > _LEAST_EIGENVALUE)

    def covariance(self) -> np.ndarray:
        """The inverse Hessian, in the user's parameters.

        If the Hessian is singular or indefinite, the parameters that a bound holds get NaN, and the
        others' errors are for those being fixed.
        """
        kept = np.arange(self.m.shape[1])
        if self.least_eigenvalue(kept) <= newton.least_pivot(self.s):
            kept = self.loose
        steps = self.steps[:, kept]
        found = steps @ np.linalg.solve(self.hessian[np.ix_(kept, kept)], steps.T)
        unknown = self.basis.any(axis=1) & ~steps.any(axis=1)
        found[unknown] = found[:, unknown] = np.nan
        return (found + found.T) / 2


def lowest(found: Searches, box: np.ndarray) -> Ending:
    """The search that ended lowest. One that converged wins a tie within rounding."""
    values = found.s[:, VALUE]
    slack = 1e-10 * (found.s[:, FLOOR] + np.where(np.isfinite(values), abs(values), 0))
    ranks = values - slack * (found.s[:, PHASE] == CONVERGED)
    best = np.argmin(np.where(np.isnan(ranks), np.inf, ranks))
    origin = np.where(box[0] < box[1], 0, found.base)
    return Ending(found.s[best], found.m[best], origin, np.eye(len(origin))[:, found.free], box)


def settled(first: Ending, make_sums: Callable[[], Sums]) -> Ending:
    """Checks an ending, and searches on if it is in doubt. The result's phase is the verdict.

    `make_sums` may compile, so it is called only when more values are needed.
    """
    if first.s[PHASE] == newton.NOT_FINITE or first.s[VALUE] < -1e200:
        return first
    if first.is_clear():
        plain = first.least_eigenvalue(first.loose) >= _PLAIN_EIGENVALUE
        if plain or _is_quadratic(first, make_sums(), _PLAIN_EIGENVALUE):
            return first
    sums, best, last, floor = make_sums(), first, first, first.s[FLOOR]
    for _ in range(_ROUNDS):
        basis, room = _turned(last)
        lengths = np.linalg.norm(basis, axis=1, keepdims=True)
        if not np.isfinite(lengths).all():
            break
        if np.linalg.cond(basis / np.where(lengths, lengths, 1)) > _MOST_CONDITION:
            break
        floor = max(floor, 1e13 * _noise(last, sums))
        last = _searched(last, basis, room, floor, sums)
        if last.s[PHASE] == newton.NOT_FINITE:
            break
        if last.is_clear() and _is_quadratic(last, sums):
            return last
        if last.s[VALUE] < best.s[VALUE] - newton.target(best.s):
            best = last
        if last.s[PHASE] != ENDLESS:
            floor /= 100  # shorter steps follow a valley that curves
    if best.s[PHASE] == CONVERGED:
        best.s[PHASE] = STALLED
    return best


def _turned(last: Ending) -> tuple[np.ndarray, np.ndarray]:
    """Steps along which the Hessian is diagonal, and the bounds in units of them.

    Bounds must stay a box, so a parameter that is beside one is moved by one step alone.
    """
    x, steps, hessian = last.x, last.steps, np.nan_to_num(last.hessian)
    free = np.flatnonzero(last.box[0] < last.box[1])
    gaps = np.minimum(x - last.box[0], last.box[1] - x)[free]
    beside = free[gaps < 2 * abs(steps[free]).max(axis=1)]
    # `inner` spans the moves that leave those parameters alone, and `outer` moves one each.
    sizes = np.linalg.norm(steps[beside], axis=1)
    rows = steps[beside] / sizes[:, None]
    inner, outer = np.linalg.svd(rows)[2][len(beside) :].T, np.linalg.pinv(rows)
    bends, axes = np.linalg.eigh(inner.T @ hessian @ inner)
    inner, target = inner @ axes, newton.target(last.s)
    bends = np.maximum(abs(bends), 1e-6 * target)
    outer -= inner @ (inner.T @ hessian @ outer / bends[:, None])
    basis = steps @ np.hstack([outer, inner * np.sqrt(target / bends)])
    basis[beside] = np.eye(len(beside), len(free)) * sizes[:, None]
    room = np.tile([[-np.inf], [np.inf]], len(free))
    room[:, : len(beside)] = (last.box - x)[:, beside] / sizes
    return basis, room


def _searched(
    last: Ending, basis: np.ndarray, room: np.ndarray, floor: float, sums: Sums
) -> Ending:
    """A search from where the last one ended, whose first steps are `basis`."""
    found = Searches.of(np.zeros((1, basis.shape[1])), room * newton.FIRST_STEP, 1)
    found.s[:, FLOOR], found.s[:, newton.STEPS] = floor, newton.MAX_STEPS - _ROUND_STEPS
    ending = Ending(found.s[0], found.m[0], last.x, basis / newton.FIRST_STEP, last.box)
    run_together(found, lambda points: sums(ending.at(points)))
    return ending


def _noise(last: Ending, sums: Sums) -> float:
    """The function's rounding error: the fourth differences of close values hold little else."""
    direction = last.steps @ np.sin(1.0 + np.arange(last.m.shape[1]))
    places = np.linspace(-0.1, 0.1, 21)[:, None]
    values = sums(np.clip(last.x + places * direction, *last.box))
    noise = float(np.median(abs(np.diff(values, 4)))) / 6
    return noise if np.isfinite(noise) else 0.0


def _is_quadratic(last: Ending, sums: Sums, softest: float = np.inf) -> bool:
    """Whether new values bear the Hessian out along its own axes, or those below an eigenvalue.

    Rounding can fake a slight curvature. So can a level valley that curves: a straight step leaves
    it and rises, but by the step's fourth power.
    """
    loose, centre = last.loose, last.m[newton.CENTRE]
    block = last.hessian[np.ix_(loose, loose)]
    scale = np.sqrt(block.diagonal())
    bends, axes = np.linalg.eigh(block / np.outer(scale, scale))
    bends, axes = bends[bends < softest], axes[:, bends < softest]
    moves = np.zeros((len(bends), len(centre)))
    moves[:, loose] = axes.T / scale * last.m[STEP, loose]
    room = np.minimum(centre - last.m[newton.LOW], last.m[newton.HIGH] - centre)
    most = 1 / (abs(moves) / room).max(axis=1, initial=0)
    lengths = np.minimum(np.sqrt(newton.target(last.s) / bends) / 3, most)
    moves *= lengths[:, None]
    values = sums(last.at(centre + np.vstack([moves, -moves, 0 * centre])))
    found = (values[:-1] - values[-1]).reshape(2, -1).sum(axis=0)
    return bool(np.allclose(found, bends * lengths**2, rtol=_AGREEMENT, atol=0))
