"""A plan that `gl.grad` has kept serves only the calls for which it is right."""

import gc
import itertools
import weakref

import cuda.tile as ct
import numpy as np
import pytest
from support import ZERO, assert_equal, define, normal, wide

import gpulab as gl
from gpulab.derive.gradients import planning, recipes
from gpulab.derive.ownership import ownership_of


@gl.kernel
def square(x, out, by, step):
    t = ct.load(x, (ct.bid(0) * step,), (4,), padding_mode=ZERO)
    ct.store(out, (ct.bid(0),), t * t * by)


def assert_right(x, by=1.0, step=1, blocks=3, seed=None):
    seed = gl.asarray(normal(12)) if seed is None else seed
    found = gl.grad(square[blocks].bind(x, gl.xp.zeros(12, "f4"), by, step), "x")({"out": seed})
    places, expected = np.arange(4 * blocks), np.zeros(24)
    seeds = np.broadcast_to(seed if isinstance(seed, float) else wide(seed), 12)
    np.add.at(expected, places // 4 * step * 4 + places % 4, seeds[places])
    np.testing.assert_allclose(wide(found["x"]), 2 * by * wide(x) * expected[: len(x)], rtol=1e-5)


def test_other_addresses_floats_and_seeds_need_no_new_plan(xp, monkeypatch):
    memory = gl.asarray(normal(40, seed=1))
    assert_right(memory[:12])
    assert_right(memory[1:13])
    monkeypatch.setattr(planning, "choose", None)
    assert_right(memory[16:28], by=-3.0)
    assert_right(memory[17:29], by=0.5, seed=memory[3:27:2])
    assert_right(memory[:12], seed=memory[:12])
    assert_right(memory[:12], seed=2.0)
    assert_right(memory[:12], seed=-5.0)


def test_a_steering_number_a_grid_a_length_a_stride_and_a_seeds_dtype_each_count(xp):
    memory = gl.asarray(normal(40, seed=1))
    for step, blocks in ((1, 3), (0, 3), (2, 3), (1, 2)):
        assert_right(memory[:12], step=step, blocks=blocks)
    for x in (memory[:11], memory[:20], memory[:24:2], memory[:36:3]):
        assert_right(x)
    assert_right(memory[:12], seed=gl.asarray(normal(12), "float16"))


def test_an_overlap_is_judged_at_each_call(xp):
    @gl.kernel
    def first(x, y, out):
        ct.store(out, (0,), ct.load(x, (0,), (4,)) + y.shape[0])

    memory = xp.zeros(40, "f4")
    grad = lambda *starts: gl.grad(first[1].bind(*(memory[i : i + 8] for i in starts)))
    for starts in ((0, 12, 24), (0, 4, 8)):
        assert_equal(grad(*starts)({"out": 2})["x"], [2] * 4 + [0] * 4)
    with pytest.raises(gl.LaunchError, match="`out` shares memory with `x`"):
        grad(0, 12, 4)


def test_a_changed_global_gets_its_own_plan(xp):
    source = (
        "@gl.kernel\ndef kernel(x, out):\n    ct.store(out, (0,), GAIN * ct.load(x, (0,), (4,)))"
    )
    space = define(source, GAIN=2.0)
    call = space["kernel"][1].bind(xp.ones(4, "f4"), xp.ones(4, "f4"))
    before, space["GAIN"] = gl.grad(call), 5.0
    assert_equal(gl.grad(call)({"out": 1})["x"], [5] * 4)
    assert_equal(before({"out": 1})["x"], [2] * 4)


def test_the_items_of_a_list_may_change_their_lengths(xp):
    @gl.kernel
    def doubled(xs, out):
        ct.store(out, (ct.bid(0),), 2 * ct.load(xs[ct.bid(0)], (0,), (8,), padding_mode=ZERO))

    for lengths in ((3, 5), (6, 2)):
        call = doubled[2].bind([xp.ones(n, "f4") for n in lengths], xp.ones(16, "f4"))
        found = gl.grad(call)({"out": 1})["xs"]
        assert [each.tolist() for each in found] == [[2] * n for n in lengths]


def test_a_plan_holds_no_array():
    kernel, x, seed = gl.kernel(square), normal(12), normal(12)
    found = gl.grad(kernel[3].bind(x, normal(12), 1.0, 1))({"out": seed})["x"]
    alive = list(map(weakref.ref, (x, seed, found)))
    del x, seed, found
    gc.collect()
    assert [each() for each in alive] == [None] * 3


@pytest.mark.parametrize(
    ("index", "closed"),
    [
        ("(i, 0)", True),
        ("(j, i)", True),
        ("(0, 0)", True),
        ("(i, i)", False),
        ("(i + 1, j)", False),
    ],
)
def test_a_tiling_by_blocks_has_the_ownership_that_listing_gives(monkeypatch, index, closed):
    source = f"""
        @gl.kernel
        def kernel(x, out):
            i, j = ct.bid(0), ct.bid(1)
            ct.store(out, (i, j), ct.load(x, {index}, (2, 4)))
    """
    kernel, real, listed = define(source)["kernel"], recipes._ownership, []

    def compared(forward, array, ops, numbers):
        found = real(forward, array, ops, numbers)
        assert found == ownership_of(array, [forward.coverages[op] for op in ops], numbers)
        return found

    monkeypatch.setattr(recipes, "_ownership", compared)
    monkeypatch.setattr(recipes, "ownership_of", lambda *a: listed.append(a) or ownership_of(*a))
    monkeypatch.setattr(planning, "derive", lambda *_: None)
    for grid, shape in itertools.product(
        [1, 3, (1, 2), (3, 2), (2, 2, 2)], [(2, 3), (4, 8), (5, 9)]
    ):
        gl.grad(kernel[grid].bind(normal(*shape), normal(*shape)))
    assert bool(listed) != closed
