"""Single ops give an NVIDIA GPU's recorded answers, but for the differences that the docs list."""

import re
from itertools import groupby

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from numerics import CASES, SIZE, operands
from support import define
from test_numerics import recorded
from webgpu_runs import answer, moved

import gpulab as gl
from gpulab.runtime.arrays import named_dtype

DIRECTED = ("=RZ", "=RM", "=RP", "=RA")
KEPT = sorted(
    (c for c in CASES if not any(m in c.expression for m in DIRECTED)),
    key=lambda c: (c.dtype, c.tame),
)
GROUPS = {key: list(group) for key, group in groupby(KEPT, lambda case: (case.dtype, case.tame))}


def answers(key, device):
    """One kernel has all the cases of a dtype, since a compile takes longer than a case."""
    cases = GROUPS[key]
    stores = "".join(f"; ct.store(outs[{i}], 0, {c.expression})" for i, c in enumerate(cases))
    source = f"""
        @gl.kernel
        def kernel(xs, ys, zs, outs):
            x, y, z = ct.load(xs, 0, {SIZE}), ct.load(ys, 0, {SIZE}), ct.load(zs, 0, {SIZE}){stores}
    """
    kernel = define(source, APPROX=ct.RoundingMode.APPROX)["kernel"]
    outs = tuple(np.zeros(SIZE, named_dtype(case.result)) for case in cases)
    found = answer(moved(kernel[1].bind(*operands(*key), outs), device))
    return {case: found[f"outs[{i}]"] for i, case in enumerate(cases)}


def subnormal(x, dtype):
    """Whether a driver may flush it. A narrow float is held in a float32."""
    return (x != 0) & (abs(x) < np.finfo("f8" if dtype == "float64" else "f4").tiny)


def undefined(case, x, y, z):
    """The elements whose answer is left to the driver."""
    if "float" not in case.dtype:
        return (y == 0) & any(sign in case.expression for sign in ("//", "%", "cdiv"))
    operands = {"x": x, "y": y, "z": z}
    used = re.findall(r"\b[xyz]\b", case.expression)
    flushed = np.any([subnormal(operands[name], case.dtype) for name in used], 0)
    if "/" in case.expression or "div" in case.expression:
        flushed |= subnormal(1 / y, case.dtype)
    return flushed.reshape(-1, 4).any(1).repeat(4) if "(64, 4)" in case.expression else flushed


def allowance(case, x, y, z, right):
    """The error that each element may have, as docs/webgpu.md gives it."""
    text, step = case.expression, float(ml_dtypes.finfo(named_dtype(case.result)).eps)
    own = 2.0**-52 if case.dtype == "float64" else 2.0**-23
    error = case.ulps * step * abs(right)
    if "x * y + z" in text:
        error += step * (abs(x * y) + abs(right))
    if any(name in text for name in ("/", "div", "sqrt")):
        error += max(3 * own, step) * abs(right)
    if any(name in text for name in ("exp", "sinh", "cosh", "pow")):
        error += 4 * own * abs(np.log(abs(right))) * abs(right)
    if any(name in text for name in ("sin(", "cos(", "tan(")):
        error = np.where(abs(x) < 1e4, error + 4 * own * abs(right), np.inf)
    return np.nan_to_num(error, nan=0.0, posinf=np.inf)


@pytest.mark.parametrize("key", GROUPS, ids=str)
def test_the_recorded_answers(webgpu, key):
    wrong = []
    for case, got in answers(key, webgpu).items():
        right = recorded()[str(case)].view(got.dtype)
        with np.errstate(all="ignore"):
            x, y, z = (each.astype("f8") for each in operands(*key))
            excused = undefined(case, x, y, z)
            if got.dtype.kind not in "biu":
                got, right = got.astype("f8"), right.astype("f8")
                excused |= (got != got) & (right != right)
                excused |= abs(got - right) <= allowance(case, x, y, z, right)
                held = "float32" if "tfloat32" in case.expression else case.result
                excused |= subnormal(right, held) & ((got == 0) | subnormal(got, held))
        bad = np.flatnonzero((got != right) & ~excused)
        wrong += [f"{case}: x={x[i]} y={y[i]}: {got[i]}, not {right[i]}" for i in bad[:2]]
    assert not wrong, "\n".join(wrong)


@gl.kernel
def modulo(x, y, out):
    ct.store(out, 0, ct.load(x, 0, 1024) % ct.load(y, 0, 1024))


def remainders(x, y, device):
    return answer(moved(modulo[1].bind(x, y, np.zeros_like(x)), device))["out"]


@pytest.mark.parametrize(("dtype", "reach"), [("f4", 36), ("f8", 78)])
def test_a_remainder_is_exact_or_else_nan(webgpu, dtype, reach):
    random = np.random.default_rng(0)
    y = random.uniform(1, 2, 1024) * 2.0 ** random.integers(-40, 40, 1024)
    signs = random.choice([-1, 1], (2, 1024))
    near = y * 2.0 ** random.uniform(-2, reach - 0.01, 1024)
    x, y = (signs * [near, y]).astype(dtype)
    np.testing.assert_array_equal(remainders(x, y, webgpu), x % y)
    far = (y * 2.0**reach * random.uniform(1.01, 1000, 1024)).astype(dtype)
    assert np.isnan(remainders(far, y, webgpu)).all()
    powers = (2.0 ** np.floor(np.log2(abs(y)))).astype(dtype)
    assert not remainders(far, powers, webgpu).any()
    edges = [0, 1e9, 3e9, 7, 2, np.inf, -np.inf, np.nan]
    x, y = (np.resize(each, 1024).astype(dtype) for each in np.meshgrid(edges, edges))
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(remainders(x, y, webgpu), x % y)
