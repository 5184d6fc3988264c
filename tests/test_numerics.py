"""The CPU backend gives the GPU's answers: recorded ones everywhere, and live ones on a GPU."""

import functools
from pathlib import Path

import numpy as np
import pytest
from numerics import CASES, operands

from gpulab.runtime.arrays import named_dtype


@functools.cache
def recorded():
    stored = np.load(Path(__file__).with_name("numerics.npz"))
    names = stored["names"].item().decode().split("\n")
    return dict(zip(names, np.split(stored["data"], stored["starts"][1:-1]), strict=True))


def disagreements(case, got, expected):
    if got.dtype.kind in "biu":
        wrong = got != expected
    else:
        # Floats of one sign are ordered like their bits.
        ours, theirs = (x.view(f"i{x.itemsize}").astype(object) for x in (got, expected))
        wrong = (abs(ours - theirs) > case.ulps) & ~((got != got) & (expected != expected))
    x, y, _ = operands(case.dtype, case.tame)
    return [f"x={x[i]} y={y[i]}: {got[i]}, not {expected[i]}" for i in np.flatnonzero(wrong)]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_the_recorded_answer(xp, case):
    expected = recorded()[str(case)].view(named_dtype(case.result))
    assert disagreements(case, case.answer(), expected) == []
