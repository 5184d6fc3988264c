"""Arrays that share memory get the right gradient from `gl.grad`, or are refused by name."""

import cuda.tile as ct
import pytest
from support import assert_equal

import gpulab as gl


@gl.kernel
def two(x, a, b):
    t = ct.load(x, (ct.bid(0), 0), (1, 4))
    ct.store(a, (ct.bid(0), 0), t * t)
    ct.store(b, (ct.bid(0), 0), t * 3)


@gl.kernel
def raw(x, out):
    t = x.get_raw_memory().load_offset(ct.bid(0) * x.strides[0] + ct.arange(4, dtype=ct.int32))
    ct.store(out, (ct.bid(0), 0), (t * t)[None])


def numbers(xp, *shape):
    return xp.arange(shape[0] * shape[1], dtype="f4").reshape(shape)


@pytest.mark.parametrize("start", [0, 3])
def test_outputs_that_share_elements_are_refused(xp, start):
    x, both = numbers(xp, 2, 4), numbers(xp, 2, 8)
    call = two[2].bind(x, both[:, :4], both[:, start : start + 4])
    with pytest.raises(gl.LaunchError, match="`a` shares memory with `b`"):
        gl.grad(call)
    with pytest.raises(gl.LaunchError, match="`b` shares memory with `a`"):
        gl.grad(call, of="a")


def test_only_an_overlap_with_an_output_in_of_counts(xp):
    @gl.kernel
    def each(x, outs, out):
        t = ct.load(x, (0,), (4,))
        ct.store(outs[ct.bid(0)], (0,), t)
        ct.store(out, (0,), t * 2)

    x, item, out = numbers(xp, 3, 4)
    call = each[2].bind(x, [item, item], out)
    with pytest.raises(gl.LaunchError, match=r"`outs\[0\]` shares memory with `outs\[1\]`"):
        gl.grad(call)
    assert_equal(gl.grad(call, of="out")({"out": 1})["x"], [2] * 4)


def test_views_that_share_no_element_are_taken_and_seeds_may_overlap(xp):
    whole = numbers(xp, 2, 12)
    for x, a, b in (xp.split(whole, 3, 1), [whole[:, i::3] for i in range(3)]):
        (call := two[2].bind(x, a, b))()
        back, before = gl.grad(call), whole.copy()
        for da, db in ((a, a), (x, whole[:, 1:5])):
            assert_equal(back({"a": da, "b": db})["x"], 2 * x * da + 3 * db)
        assert_equal(whole, before)
    with pytest.raises(gl.LaunchError, match="`a` shares memory with `x`"):
        gl.grad(two[2].bind(whole[:, :4], whole[:, 3:7], whole[:, 8:]))


def test_an_output_may_not_overlap_itself(xp):
    x, memory = numbers(xp, 2, 4), xp.zeros(8, "f4")
    for stride in (0, 3):
        b = xp.lib.stride_tricks.as_strided(memory, (2, 4), (4 * stride, 4))
        call = two[2].bind(x, x.copy(), b)
        with pytest.raises(gl.LaunchError, match="the output `b` may share memory"):
            gl.grad(call)
        assert_equal(gl.grad(call, of="a")({"a": 1})["x"], 2 * x)


def test_raw_memory_may_reach_between_an_inputs_elements(xp):
    both = numbers(xp, 2, 8)
    with pytest.raises(gl.LaunchError, match="`out` lies between the elements of `x`"):
        gl.grad(raw[2].bind(both[:, :4], both[:, 4:]))
    x, out = both[0, :4][None], xp.zeros(4, "f4")[None]  # NumPy gives a new axis the stride 0
    assert_equal(gl.grad(raw[1].bind(x, out))({"out": 1})["x"], 2 * x)
