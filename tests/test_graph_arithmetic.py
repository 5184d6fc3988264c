"""Every function that a task may be, beside Python on edge values.

`documented` is the manual's table of differences. Anything else must be Python's answer, bit for bit.
"""

import itertools
import math
import operator
import random
import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from support import define

import gpulab as gl

pytestmark = pytest.mark.filterwarnings("ignore:Bitwise inversion")

inf, nan = math.inf, math.nan
LOWEST, HIGHEST = -(2**63), 2**63 - 1
_rng = random.Random(0)
_FLOATS = [0.0, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 2.675, 3.0, 1250.0, 710.0, 0.49999999999999994, inf]
_FLOATS += [5e-324, 2.0**-1022, 1e-200, 1e22, 1e300, 1.7976931348623157e308]
_FLOATS += [2.0**52 + 1, 2.0**53, 2.0**63, 2.0**63 - 1024]
_FLOATS += [_rng.uniform(0, 10.0 ** _rng.randint(-3, 6)) for _ in range(6)]
_INTS = [1, 2, 3, 7, 19, 21, 25, 63, 64, 65, 308, 1074, 1250, 2**31, 2**32 + 1, 2**53 + 1, HIGHEST]
_INTS += [_rng.getrandbits(bits) for bits in (8, 30, 50, 62)]
VALUES = {
    "f": [*_FLOATS, *(-x for x in _FLOATS), nan],
    "i": [0, *_INTS, *(-n for n in _INTS), LOWEST],
    "b": [False, True],
}

MISSING = {"cbrt", "comb", "dist", "fma", "fsum", "isclose", "lcm", "modf", "perm", "remainder"}
MISSING |= {"sumprod", "ulp"}
NOT_FOR_NUMBERS = {"is_", "is_not", "is_none", "is_not_none", "itemgetter", "length_hint"}
FUNCTIONS = {
    **{f"math.{n}": f for n, f in vars(math).items() if callable(f) and n not in MISSING},
    **{f"operator.{n}": getattr(operator, n) for n in set(operator.__all__) - NOT_FOR_NUMBERS},
    **{f.__name__: f for f in (abs, bool, divmod, float, int, max, min, pow, round)},
}
# Correctly rounded nowhere, so each library has its own last bits.
LAST_BITS = "a?(sin|cos|tan)h?|atan2|exp.*|log.*|erfc?|l?gamma|hypot|i?pow"
ONLY_TWO = {"math.gcd", "math.hypot"}


def cases():
    """Each function with each set of types that Python takes."""
    samples = {"f": 0.5, "i": 2, "b": True}
    for (name, function), count in itertools.product(sorted(FUNCTIONS.items()), (1, 2)):
        for kinds in itertools.product("fib", repeat=count):
            if name.startswith("math.__") or (name in ONLY_TWO and count == 1):
                continue
            in_place = name.startswith("operator.i") and hasattr(operator, name[10:])
            if in_place and "".join(kinds) not in ("ii", "fi"):  # only these have code of their own
                continue
            try:
                function(*map(samples.get, kinds))
            except TypeError:
                continue
            except (ValueError, ArithmeticError):
                if function is int:  # its second argument is a base
                    continue
            yield name, "".join(kinds)


def wrapped(n):
    return (n - LOWEST) % 2**64 + LOWEST


def any_special(found):
    return not math.isfinite(found)


def documented(name, args):
    """The answer that the manual gives, or a test of it."""
    function, short = FUNCTIONS[name], name.rpartition(".")[2]
    if name.startswith("operator.i") and hasattr(operator, short[1:]):
        short = short[1:]
    a, b = args[0], args[-1]
    whole = not any(isinstance(each, float) for each in args)
    if short == "divmod":
        return documented("operator.floordiv", args), documented("operator.mod", args)
    if short in ("lshift", "rshift") and not 0 <= b < 64:
        return -1 if short == "rshift" and a < 0 else 0
    if short in ("floordiv", "mod") and whole and b == 0:
        return 0
    if short == "pow" and whole and name != "math.pow":
        return wrapped(pow(a, b, 2**64)) if b >= 0 else pow(a, b % 2) if abs(a) == 1 else 0
    if short in ("int", "round", "floor", "ceil", "trunc") and len(args) == 1:
        return 0 if a != a else max(LOWEST, min(function(max(-1e30, min(a, 1e30))), HIGHEST))
    if short == "round" and whole:
        return wrapped(round(a, max(b, -30)))
    if short == "factorial":
        return wrapped(math.factorial(max(0, min(a, 70))))
    if short == "isqrt" and a < 0:
        return 0
    if short in ("min", "max"):
        return type(a + b if type(a) is not type(b) else a)(function(a, b))
    try:
        answer = function(*args)
    except (ValueError, ArithmeticError):
        return any_special
    if isinstance(answer, complex):
        return math.isnan
    if type(answer) is int:
        return wrapped(answer)
    inexact = short == "truediv" and whole and max(abs(a), abs(b)) > 2**53
    inexact |= short == "round" and abs(b) > 22
    if (inexact or re.fullmatch(LAST_BITS, short)) and answer and math.isfinite(answer):
        floor = 2e-15 if short == "lgamma" else 2e-323  # lgamma has zeros, where digits cancel
        return lambda found: math.isclose(found, answer, rel_tol=2e-15, abs_tol=floor)
    return answer


def agrees(found, expected):
    if isinstance(expected, tuple):
        return all(map(agrees, found, expected))
    return expected(found) if callable(expected) else repr(found) == repr(expected)


@cache
def graph_of(kinds):
    """A task returns many functions' answers: compiling is what takes the time."""
    names, given = [name for name, own in cases() if own == kinds], "ab"[: len(kinds)]
    tasks = {key: VALUES[kind][0] for key, kind in zip(given, kinds, strict=True)}
    listed = ", ".join(given)
    for at in range(0, len(names), 14):
        calls = "".join(f"{name}({listed}), " for name in names[at : at + 14])
        space = define(f"import math, operator\ndef task({listed}): return {calls}")
        tasks["part", at] = (space["task"], *given)
    return names, gl.Graph(tasks), list(tasks)[len(given) :]


KINDS = ["f", "i", "b", "ff", "fi", "if", "ii", "bb"]


def assert_documented(kinds, rows, answers):
    names, wrong = graph_of(kinds)[0], {}
    for args, found in zip(rows, answers, strict=True):
        for name, each in zip(names, found, strict=True):
            if not agrees(each, expected := documented(name, args)):
                wrong.setdefault(name, []).append((args, each, expected))
    if wrong:
        pytest.fail(
            "\n".join(f"{name}: {len(each)}, as {each[:4]}" for name, each in wrong.items())
        )


def as_rows(column):
    if isinstance(column, tuple):
        return list(zip(*map(as_rows, column), strict=True))
    return column.tolist()


@pytest.mark.parametrize("kinds", KINDS)
def test_every_function_on_edge_values(xp, kinds):
    _, graph, keys = graph_of(kinds)
    rows = list(itertools.product(*map(VALUES.get, kinds)))
    columns = dict(zip("ab", map(xp.asarray, zip(*rows, strict=True)), strict=False))
    parts = graph.compile(keys, inputs=columns, engine="cpu").map(columns)
    assert_documented(kinds, rows, as_rows(sum(parts, ())))


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", KINDS)
def test_every_function_on_the_persistent_engine(kinds):
    _, graph, keys = graph_of(kinds)
    rows = list(itertools.product(*map(VALUES.get, kinds)))
    plan = graph.compile(keys, inputs=list("ab"[: len(kinds)]), engine="persistent")
    answers = [sum(plan.run(dict(zip("ab", row, strict=False))), ()) for row in rows]
    assert_documented(kinds, rows, answers)


def test_the_manual_lists_the_functions_that_are_missing():
    page = (Path(__file__).parents[1] / "docs" / "graphs.md").read_text("utf-8")
    listed = re.search(r"(?s)`math` \(not (.*?)\)", page)[1]
    assert set(re.findall(r"`(\w+)`", listed)) == MISSING


def in_operators(x, n, flag):
    y, m = x, n
    y **= n
    m /= 4
    return n < x, x == n, 0 <= x < n, ~int(flag), x**2, y, m, round(x, ndigits=2), n << 70 >> 70


def test_operators_are_mended_as_their_functions_are(xp):
    plan = gl.Graph({"x": 0.0, "n": 0, "r": (in_operators, "x", "n", True)})
    rows = [(2.0**53, 2**53 + 1), (2.675, 1), (2.0, -1074)]
    found = plan.compile("r", inputs=["x", "n"]).map(
        {"x": xp.asarray([x for x, _ in rows]), "n": xp.asarray([n for _, n in rows])}
    )
    assert as_rows(found) == [
        (False, False, True, -2, 2.0**106, inf, 2.0**51, 2.0**53, 0),
        (True, False, False, -2, 2.675 * 2.675, 2.675, 0.25, 2.67, 0),
        (True, False, False, -2, 4.0, 5e-324, -268.5, 2.0, 0),
    ]


def test_rounding_to_digits_near_ties(xp):
    rng = random.Random(1)
    digits = [rng.randint(-22, 22) for _ in range(20_000)]
    xs = [float(f"{rng.randint(-(10 ** rng.randint(0, 16)), 10**6)}5e{-n - 1}") for n in digits]
    plan = gl.Graph({"x": 0.0, "n": 0, "r": (round, "x", "n")}).compile("r", inputs=["x", "n"])
    found = plan.map({"x": xp.asarray(xs), "n": xp.asarray(digits)})
    np.testing.assert_array_equal(found.tolist(), list(map(round, xs, digits)))


@pytest.fixture(params=["cpu", pytest.param("persistent", marks=pytest.mark.gpu)])
def engine(request):
    return request.param


def test_min_and_max_of_long_lists_beside_nans(engine):
    rng, tasks = random.Random(2), {}
    for number in range(100):
        pool = [nan] * rng.randint(1, 6) + [0.0, -0.0, rng.random(), -rng.random()][
            : 2 + number % 3
        ]
        items = rng.choices(pool, k=rng.choice([7, 8, 36, 38, 72]))
        tasks["max", number], tasks["min", number] = (max, items), (min, *items)
    found = gl.get(tasks, list(tasks), engine=engine)
    assert list(map(repr, found)) == [repr(f(*args)) for f, *args in tasks.values()]


def extremes(a, b, c):
    items = a, b, c
    return max(a, b, c), min(a, b, c), max(items), min(*items), max(a, -1, c) + 0.0


def extremes_of_new_lists(a, b, c):
    return max([a, b, c]), min(np.array([a, b, c]))


def test_min_and_max_inside_a_task_beside_nans(xp):
    rows = list(itertools.product([nan, -0.0, 0.0, 1.0], repeat=3))
    columns = dict(zip("abc", map(xp.asarray, zip(*rows, strict=True)), strict=True))
    for task in [extremes, extremes_of_new_lists][: 1 + (xp is np)]:
        plan = gl.Graph(dict.fromkeys("abc", 0.0) | {"r": (task, *"abc")}).compile(
            "r", inputs=columns
        )
        for row, found in zip(rows, as_rows(plan.map(columns)), strict=True):
            assert repr(found) == repr(tuple(map(float, task(*row))))
