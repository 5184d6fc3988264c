"""`gl.map_chunks` reports a kernel that reads further than its halo, and no other."""

import warnings

import cuda.tile as ct
import numpy as np
import pytest
from support import ZERO, assert_equal, marked_lines, normal

import gpulab as gl

da = pytest.importorskip("dask.array")

X = normal(96, 96)


def grid(args):
    return tuple(map(ct.cdiv, args["out"].shape, (16, 16)))


def positions():
    steps = ct.arange(16, dtype=ct.int32)
    return ct.bid(0) * 16 + steps[:, None], ct.bid(1) * 16 + steps[None, :]


def reports(f, *arrays, chunks=48, **options):
    lazy = [da.from_array(x, chunks, asarray=False) for x in arrays or [X]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        gl.map_chunks(f, *lazy, **options).compute()
    return [str(each.message) for each in caught if each.category is RuntimeWarning]


def cure(*args, **options):
    """The depth that is advised."""
    [text] = reports(*args, **options)
    return eval(text.partition("Give depth=")[2].partition(".")[0])


@gl.kernel
def shifted(x, out, down, right):
    i, j = positions()
    centre = ct.gather(x, (i, j))
    other = ct.gather(x, (i + down, j + right))  # <-
    ct.scatter(out, (i, j), centre + other)


def by(down, right):
    return {"down": down, "right": right}


def test_a_stencil_with_no_depth(xp):
    for x in (X, xp.asarray(X)):
        [text] = reports(shifted[grid], x, constants=by(-1, 3))
        assert "depends on one 3 away along axis 1, where `depth` is 0" in text
        assert "Give depth={0: 1, 1: 3}." in text
        assert f"line {min(marked_lines(shifted))}: other = " in text


@pytest.mark.parametrize(("down", "right"), [(0, -2), (2, 0), (20, -5)])
def test_the_depth_that_is_advised_is_the_least_that_does(down, right):
    options = {"constants": by(down, right), "boundary": 0}
    depth = cure(shifted[grid], depth=1, **options)
    assert depth == {0: max(abs(down), 1), 1: max(abs(right), 1)}
    assert not reports(shifted[grid], depth=depth, **options)


def test_each_side_has_its_own_depth():
    assert not reports(shifted[grid], constants=by(2, -1), depth={0: (0, 2), 1: (1, 0)})
    assert cure(shifted[grid], constants=by(2, 0), depth={0: (2, 0)}) == {0: 2}


def test_the_array_s_true_edge_is_no_matter():
    assert not reports(shifted[grid], constants=by(0, 3), chunks=(48, 96))
    options = {"constants": by(0, 3), "chunks": 96, "depth": {1: 1}}
    assert not reports(shifted[grid], **options)
    assert cure(shifted[grid], boundary="reflect", **options | {"depth": 0}) == {1: 3}
    assert cure(shifted[grid], boundary="periodic", **options) == {1: 3}


def test_chunks_shorter_than_the_stencil(xp):
    assert cure(shifted[grid], X[:3], constants=by(-2, 0), chunks=(1, 96)) == {0: 2}


def test_it_names_a_dimension_and_can_be_made_an_error():
    x = pytest.importorskip("xarray").DataArray(X, dims=("lat", "lon")).chunk(lat=48)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*the halo is too small")
        with pytest.raises(RuntimeWarning, match=r"axis 'lat'.*depth=\{'lat': 1\}"):
            gl.map_chunks(shifted[grid], x, constants=by(1, 1)).compute()


@gl.kernel
def clamped_minimum(x, out):
    i, j = positions()
    above = ct.gather(x, (ct.maximum(i - 1, 0), j))
    ct.scatter(out, (i, j), ct.minimum(above, ct.gather(x, (i, j))))


@gl.kernel
def sliced(x, out):
    here = ct.bid(0), ct.bid(1)
    ct.store(out, here, ct.load(x.slice(1, 2, x.shape[1]), here, (16, 16), padding_mode=ZERO))


@gl.kernel
def window(x, out, weights):
    i, j = positions()
    k = ct.arange(8, dtype=ct.int32)[:, None, None]
    terms = ct.gather(x, (i[None], j[None] + k - 1)) * ct.gather(weights, k)
    ct.scatter(out, (i, j), ct.sum(terms, 0))


@gl.kernel
def over_time(x, out):
    i, j = positions()
    total = ct.zeros((16, 16), ct.float32)
    for t in range(x.shape[0]):
        total += ct.gather(x, (t, i, j + 1))
    ct.scatter(out, (i, j), total)


@gl.kernel
def thinned(x, out, extra):
    i, j = positions()
    ct.scatter(out, (i, j), ct.gather(x, (2 * i, j)) + ct.gather(x, (2 * i + 1 + extra, j)))


@gl.kernel
def beside_a_mask(x, mask, out):
    i, j = positions()
    ct.scatter(out, (i, j), ct.gather(x, (i, j)) * ct.gather(mask, (i + 3, j + 1)))


def test_other_ways_to_write_a_stencil():
    assert cure(clamped_minimum[grid]) == {0: 1}
    assert cure(clamped_minimum[grid], (9 * abs(X)).astype("u1")) == {0: 1}
    assert cure(sliced[grid]) == {1: 2}
    assert cure(over_time[grid], np.stack([X, X]), drop_axis=0) == {2: 1}
    assert cure(beside_a_mask[grid], X, X[0]) == {1: 1}
    assert cure(thinned[grid], coarsen={0: 2}, constants={"extra": 1}) == {0: 2}
    assert not reports(thinned[grid], coarsen={0: 2}, constants={"extra": 0})


def test_a_weight_of_zero_is_no_dependence(xp):
    assert not reports(window[grid], depth=1, constants={"weights": xp.ones(3, "f4")})
    assert cure(window[grid], depth=1, constants={"weights": xp.ones(5, "f4")}) == {0: 1, 1: 3}


def test_the_reaches_of_several_launches_add_up(xp):
    calls = []

    def thrice(x, out):
        calls.append(x.shape)
        first, second = x.astype("f4"), xp.empty_like(x)
        for source, target in ((first, second), (second, first), (first, out)):
            shifted[grid](source, target, 1, 0)

    assert cure(thrice, depth={0: 2}) == {0: 3}
    assert len(calls) == 4  # once for each chunk, and no more
    assert not reports(thrice, depth={0: 3})


@gl.kernel
def within_tiles(x, out, HOW: ct.Constant[int]):
    here, (i, j) = (ct.bid(0), ct.bid(1)), positions()
    tile = ct.load(x, here, (16, 16), padding_mode=ZERO)
    if HOW == 0:
        tile = tile - ct.sum(tile, 1, keepdims=True)
    elif HOW == 1:
        tile = ct.cumsum(tile, 0) + ct.cumsum(tile, 1, reverse=True)
    elif HOW == 2:
        tile = tile.transpose() + ct.gather(x, (i, j ^ 1))
    elif HOW == 3:
        tile = ct.where(i < 0, ct.gather(x, (i + 1, j)), tile)
    else:
        tile = ct.gather(x, (i + (tile > 99).astype(ct.int32) + tile.astype(ct.int32) // 99, j))
    ct.store(out, here, tile)


@pytest.mark.parametrize("how", range(5))
def test_what_is_no_stencil_is_not_reported(how):
    assert not reports(within_tiles[grid], abs(X), chunks=40, constants={"HOW": how})


def test_a_sum_over_a_tile_that_overhangs():
    @gl.kernel
    def total(x, out):
        ct.store(out, (0,), ct.sum(ct.load(x, (0,), (64,), padding_mode=ZERO), keepdims=True))

    assert not reports(total[1], X[0], coarsen=48)


def test_a_failure_of_the_check_leaves_the_job_alone(monkeypatch):
    for name in ("Rehearsal.reach", "Rehearsal"):
        monkeypatch.setattr(f"gpulab.chunks.halos.{name}", None)
        result = gl.map_chunks(shifted[grid], da.from_array(X, 48), constants=by(0, 0))
        assert_equal(result.compute(), 2 * X)
