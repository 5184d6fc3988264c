"""Graphs in Dask's spec that tests and benchmarks share. Each returns its tasks and last keys."""

import random
from operator import add, mul


def blend(a, b):
    return 0.5 * (a + b)


def damp(a, b):
    return 0.9 * a - 0.1 * b + 0.05


def nand(a, b):
    return not (a and b)


def xor(a, b):
    return a != b


def churn(x, turns):
    for _ in range(turns):
        x = 0.999 * x + 0.001
    return x


def chain(length):
    tasks = {"x": 1.0}
    for n in range(length):
        tasks["c", n] = ((add, mul)[n % 2], ("c", n - 1) if n else "x", (0.25, 0.999)[n % 2])
    return tasks, [("c", length - 1)]


def layers(width, depth):
    """Each task takes two neighbours of the layer before, and one sum takes the last layer."""
    tasks = {"x": 1.0} | {(0, n): (mul, "x", n % 16 / 16 + 0.01) for n in range(width)}
    for level in range(1, depth):
        for n in range(width):
            tasks[level, n] = (
                (blend, damp)[level % 2],
                (level - 1, n),
                (level - 1, (n + 1) % width),
            )
    return tasks | {"total": (sum, [(depth - 1, n) for n in range(width)])}, ["total"]


def tree(depth):
    tasks = {"x": 1.0} | {(0, n): (mul, "x", n + 0.5) for n in range(2**depth)}
    for level in range(1, depth + 1):
        for n in range(2 ** (depth - level)):
            tasks[level, n] = ((blend, add)[level % 2], (level - 1, 2 * n), (level - 1, 2 * n + 1))
    return tasks, [(depth, 0)]


def wavefront(side):
    tasks = {"x": 1.0}
    for i in range(side):
        for j in range(side):
            above, left = (i - 1, j) if i else "x", (i, j - 1) if j else "x"
            tasks[i, j] = (blend if i and j else damp, above, left)
    return tasks, [(side - 1, side - 1)]


def irregular(count, reach, seed=0):
    """Each task takes two of the `reach` tasks before it. One sum takes those that no task does."""
    rng, keys = random.Random(seed), ["x"]
    tasks, unused = {"x": 1.0}, {}
    for n in range(count):
        back = (rng.randrange(1, reach + 1) for _ in range(2))
        a, b = (keys[max(len(keys) - each, 0)] for each in back)
        tasks["r", n] = (rng.choice((blend, damp, mul)), a, b)
        keys.append(("r", n))
        unused["r", n] = None
        for key in (a, b):
            unused.pop(key, None)
    return tasks | {"total": (sum, list(unused))}, ["total"]


def circuit(width, depth, seed=0):
    """Gates in layers. Also returns the feed that makes the last layer the next state."""
    rng = random.Random(seed)
    tasks = {(0, n): rng.random() < 0.5 for n in range(width)}
    for level in range(1, depth + 1):
        for n in range(width):
            other = level - 1, rng.randrange(width)
            tasks[level, n] = (rng.choice((nand, xor, xor)), (level - 1, n), other)
    return tasks, [(depth, 0), (depth, 1)], {(0, n): (depth, n) for n in range(width)}


def busy(width, depth, turns):
    """Chains of tasks with a loop, side by side."""
    tasks = {"x": 0.5}
    for n in range(width):
        for level in range(depth):
            tasks["b", level, n] = (churn, ("b", level - 1, n) if level else "x", turns)
    return tasks, [("b", depth - 1, n) for n in range(width)]
