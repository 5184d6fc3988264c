"""Standard hard integrals over the unit cube: Genz's six families, Lepage's peaks, and a few more.

One function serves them all, so that it compiles once. Its last axis is narrow, and chooses.
"""

import math

import numpy as np
from scipy import integrate

NAMES = (
    "gaussian", "narrow gaussian", "oscillatory", "product peak", "corner peak", "cusp",
    "step", "two peaks", "three peaks", "singular", "ball",
)  # fmt: skip


def bell(x, centre, sharpness):
    total = 0.0
    for each in x:
        total += (each - centre) ** 2
    return math.exp(-sharpness * total)


def integrand(point):
    x, which = point[:-1], int(point[-1])
    dims, total, product = len(x), 0.0, 1.0
    if which < 2:
        return bell(x, 0.4, 1000.0) if which else bell(x, 0.5, 50.0)
    if which == 7:
        return bell(x, 1 / 3, 100.0) + bell(x, 2 / 3, 100.0)
    if which == 8:
        return bell(x, 0.23, 100.0) + bell(x, 0.39, 100.0) + bell(x, 0.74, 100.0)
    for each in x:
        total += each * each if which == 10 else each
        if which == 3:
            product /= 1 + 100 * (each - 0.3) ** 2
        elif which == 5:
            product *= math.exp(-10 * abs(each - 0.6))
        elif which == 9:
            product *= each**-0.4
    if which == 2:
        return math.cos(1 + 9 * total / dims)
    if which == 4:
        return (1 + total) ** (-dims - 1.0)
    if which == 6:
        return math.exp(2 * total) * (x[0] < 0.3 and x[1] < 0.7)
    return 1.0 * (total < 1) if which == 10 else product


def at_each(points, which):
    point, values = np.full(points.shape[1] + 1, 1.0 * which), np.empty(len(points))
    for i in range(len(points)):
        for axis in range(points.shape[1]):
            point[axis] = points[i, axis]
        values[i] = integrand(point)
    return values


def bounds(name, dims):
    which = NAMES.index(name)
    return [(0, 1)] * dims + [(which, which + 1)]


def exact(name, dims):
    def power(f, place=0.5):
        return integrate.quad(f, 0, 1, points=[place], epsabs=0)[0] ** dims

    def bells(sharpness, *centres):
        return sum(power(lambda x, c=c: bell([x], c, sharpness), c) for c in centres)

    rise, wave = lambda end: math.expm1(2 * end) / 2, 9j / dims
    return {
        "gaussian": bells(50, 0.5),
        "narrow gaussian": bells(1000, 0.4),
        "oscillatory": (np.exp(1j) * (np.expm1(wave) / wave) ** dims).real,
        "product peak": power(lambda x: 1 / (1 + 100 * (x - 0.3) ** 2)),
        "corner peak": 1 / math.factorial(dims + 1),
        "cusp": power(lambda x: math.exp(-10 * abs(x - 0.6)), 0.6),
        "step": rise(0.3) * rise(0.7) * rise(1) ** (dims - 2),
        "two peaks": bells(100, 1 / 3, 2 / 3),
        "three peaks": bells(100, 0.23, 0.39, 0.74),
        "singular": 0.6**-dims,
        "ball": (math.pi / 4) ** (dims / 2) / math.gamma(dims / 2 + 1),
    }[name]
