"""Standard hard minima, by Moré, Garbow and Hillstrom (1981), and functions that have none.

One function serves them all, so that it compiles once. Its last parameter is fixed, and chooses.
"""

import math

import numpy as np

import gpulab as gl

# Each with its usual start and its least value.
MINIMA = {
    "Rosenbrock": ((-1.2, 1), 0),
    "Freudenstein and Roth": ((0.5, -2), 48.9842),
    "Powell, badly scaled": ((0, 1), 0),
    "Brown, badly scaled": ((1, 1), 0),
    "Beale": ((1, 1), 0),
    "Jennrich and Sampson": ((0.3, 0.4), 124.362),
    "helical valley": ((-1, 0, 0), 0),
    "Box": ((0, 10, 20), 0),
    "Wood": ((-3, -1, -3, -1), 0),
    "Brown and Dennis": ((25, 5, -5, -1), 85822.2),
    "Meyer": ((0.02, 4000, 250), 87.9458),
}
NO_MINIMA = {
    "exp(-a)": (0,),
    "exp(-a) + b * b": (0, 1),
    "1 / (1 + a * a)": (1,),
    "log1p(exp(-a)) + (b - 1) ** 2 + 5": (0, 0),
    "(a * b - 2) ** 2": (1, 1),
    "(a * a + b * b - 1) ** 2": (2, 1),
    "a ** 3": (1,),
    "exp(-a - b) + (a - b) ** 2": (0, 1),
    "-atan(a)": (0,),
    "1 / a + b * b": (1, 1),
}
NAMES = [*MINIMA, "Powell, singular", *NO_MINIMA]
MEYER = (
    34780, 28610, 23650, 19630, 16370, 13720, 11540, 9744,
    8261, 7030, 6005, 5147, 4427, 3820, 3307, 2872,
)  # fmt: skip


def residual(which, i, a, b, c, d):
    if which == 5:
        return 2 + 2 * i - np.exp(i * a) - np.exp(i * b)
    if which == 7:
        return np.exp(-i * a / 10) - np.exp(-i * b / 10) - c * (math.exp(-i / 10) - math.exp(-i))
    if which == 9:
        t = i / 5
        return (a + t * b - math.exp(t)) ** 2 + (c + d * math.sin(t) - math.cos(t)) ** 2
    return a * np.exp(b / (45 + 5 * i + c)) - MEYER[i - 1]


def objective(p):
    a, b, c, d, which = p[0], p[1], p[2], p[3], int(p[4])
    if which in (5, 7, 9, 10):
        total = 0.0
        for i in range(1, 21 if which == 9 else 17 if which == 10 else 11):
            total += residual(which, i, a, b, c, d) ** 2
        return total
    turn = np.arctan(b / a) / (2 * math.pi) + 0.5 * (a < 0)
    valley = 100 * (b - a * a) ** 2 + (1 - a) ** 2
    coupling = 10.1 * ((b - 1) ** 2 + (d - 1) ** 2) + 19.8 * (b - 1) * (d - 1)
    return (
        valley,
        (a - 13 + ((5 - b) * b - 2) * b) ** 2 + (a - 29 + ((b + 1) * b - 14) * b) ** 2,
        (1e4 * a * b - 1) ** 2 + (np.exp(-a) + np.exp(-b) - 1.0001) ** 2,
        (a - 1e6) ** 2 + (b - 2e-6) ** 2 + (a * b - 2) ** 2,
        (1.5 - a + a * b) ** 2 + (2.25 - a + a * b * b) ** 2 + (2.625 - a + a * b**3) ** 2,
        0.0,
        100 * ((c - 10 * turn) ** 2 + (math.hypot(a, b) - 1) ** 2) + c * c,
        0.0,
        valley + 90 * (d - c * c) ** 2 + (1 - c) ** 2 + coupling,
        0.0,
        0.0,
        (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4,
        np.exp(-a),
        np.exp(-a) + b * b,
        1 / (1 + a * a),
        np.log1p(np.exp(-a)) + (b - 1) ** 2 + 5,
        (a * b - 2) ** 2,
        (a * a + b * b - 1) ** 2,
        a**3,
        np.exp(-a - b) + (a - b) ** 2,
        -math.atan(a),
        1 / a + b * b,
    )[which]


def fixed(name, start):
    return [0] * (4 - len(start)) + [NAMES.index(name)]


def minimize(name, start):
    rest = fixed(name, start)
    return gl.minimize(
        objective, [*start, *rest], bounds=[None] * len(start) + [(v, v) for v in rest]
    )
