"""A fit, an integral or a sample neither reads past an array nor changes its data's values."""

import numba
import numpy as np
import pytest

import gpulab as gl
from gpulab.callbacks.python_code import code_of
from gpulab.stats import objectives, on_cuda

TABLE = np.array([1.0, 0.9, 0.8, 0.7])
LOOK = "return TABLE[i]"


@numba.njit
def look(i):
    return TABLE[i]


def scaled(p, row):
    return (row[1] - p[0] * look(int(row[0]))) ** 2 / 2


def stepped(x):
    return look(int(x[0]))


def test_an_index_from_the_data(xp):
    bins = np.arange(1000) % 4
    y = xp.asarray(5 * TABLE[bins])
    for bad in (4, -5, 2**31 - 1, np.nan):
        columns = xp.asarray(np.where(np.arange(1000) == 501, bad, bins)), y
        if xp is np:
            with pytest.raises(gl.LaunchError, match="`scaled`, an index is out") as caught:
                gl.minimize(scaled, [1], columns=columns)
            assert caught.value.location.text == LOOK
        elif bad == bad:  # the int of a NaN is undefined
            fit = gl.minimize(scaled, [1], columns=columns)
            assert not fit.converged
            assert "index out of range" in fit.message
    assert gl.minimize(scaled, [1], columns=(xp.asarray(bins - 4), y)).x[0] == pytest.approx(5)


def test_an_index_from_a_parameter():
    with pytest.raises(gl.LaunchError, match="`stepped`, an index is out"):
        gl.minimize(stepped, [[1.5], [1e9]])


def test_an_index_from_a_point(xp):
    for job in (
        lambda: gl.integrate(stepped, [(0, 4.2)], samples=10_000, seed=0),
        lambda: gl.sample(stepped, [(0, 4.2)], 10, seed=0),
    ):
        with pytest.raises(gl.LaunchError, match=r"`stepped`, .*index .*is out of") as caught:
            job()
        assert caught.value.location.text == LOOK
    found = gl.integrate(stepped, [(0, 4)], samples=10_000, seed=0)
    assert found.value == pytest.approx(TABLE.sum(), rel=0.02)


def difference(p, row):
    return (p[0] - (row[0] - row[1])) ** 2 / 2


def test_on_a_gpu_only_an_index_that_varies_is_checked():
    def cubins(f):
        row, codes = (np.dtype("f8"), (2,)), (code_of(f), objectives.guarded(f))
        return [on_cuda.image_around(code, "fitting.cu", "sm_90", 1, row).cubin for code in codes]

    plain, checked = cubins(difference)
    assert plain == checked
    plain, checked = cubins(scaled)
    assert plain != checked
    image = on_cuda.image_around(objectives.guarded(stepped), "proposals.cu", "sm_90", 1)
    assert image.cubin.startswith(b"\x7fELF")


def test_integers_subtract_as_pythons_do(xp):
    for first, second in ("u2", "u2"), ("u8", "i1"), ("u1", "f4"):
        columns = xp.full(10, 3, first), xp.full(10, 5, second)
        assert gl.minimize(difference, [0], columns=columns).x[0] == pytest.approx(-2)
    assert gl.minimize(difference, [0], data=xp.asarray([[3, 5]], "u4")).x[0] == pytest.approx(-2)
    for large in (xp.full(10, 2**60 + 3), xp.full(10, 2**60)), (xp.full(1, 2**60), [2.0**60 - 256]):
        gap = int(large[0][0]) - int(large[1][0])
        assert gl.minimize(difference, [0], columns=large).x[0] == pytest.approx(gap)


@pytest.mark.parametrize(
    ("value", "dtype", "other"),
    [
        (2**53 + 1, "i8", "f8"),
        (2**63 - 1, "i8", "f4"),
        (2**64 - 1, "u8", "f8"),
        (2**63, "u8", "i8"),
    ],
)
def test_an_integer_that_a_row_cannot_hold(xp, value, dtype, other):
    columns = xp.ones(2, other), xp.asarray(np.array([1, value], dtype))
    with pytest.raises(gl.LaunchError, match=rf"`columns\[1\]` holds {value},"):
        gl.minimize(difference, [0], columns=columns)


def test_an_integer_that_a_list_would_round():
    with pytest.raises(gl.LaunchError, match=f"`data` holds {2**53 + 1},"):
        gl.minimize(difference, [0], data=[[1e30, 1], [2**53 + 1, 0.5]])


def in_place(x):
    y, n = x[0], int(x[0]) + 5
    y += 2
    y -= 1
    y *= 3
    y /= 2
    y **= 2
    n //= 2
    n %= 5
    n <<= 3
    n >>= 1
    n &= 14
    n |= 1
    n ^= 2
    return y + n


def test_operators_in_place_on_numbers_are_as_they_were(xp):
    found = gl.integrate(in_place, [(0, 1)], samples=10_000, seed=0)
    assert found.value == pytest.approx(5.25 + 11, rel=1e-3)
    codes = code_of(in_place), objectives.guarded(in_place)
    plain, checked = (on_cuda.image_around(code, "proposals.cu", "sm_90", 1) for code in codes)
    assert plain.cubin == checked.cubin
