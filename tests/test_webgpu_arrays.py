"""WebGPU arrays, against NumPy's."""

import copy
import pickle

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import gpulab as gl
from gpulab.backends.webgpu import memory
from gpulab.runtime.arrays import named_dtype
from gpulab.runtime.describing import DTYPES, describe


def sent(x, dtype=None):
    return gl.asarray(x, dtype, device="webgpu")


def assert_same(x, expected):
    found = gl.to_numpy(x)
    assert (x.shape, x.ndim, x.size) == (expected.shape, expected.ndim, expected.size)
    assert (x.dtype, found.dtype, found.shape) == (expected.dtype, expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


@pytest.mark.smoke
def test_every_dtype_comes_back_bit_for_bit(webgpu):
    for dtype in (named_dtype(n) for n in DTYPES if hasattr(np, n) or hasattr(ml_dtypes, n)):
        bits = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, 21 * 8, "u1")
        host = bits.view(dtype)[:21].reshape(3, 7)
        for each in (host, host.T, host[::-1, 1::2], host[1, 2, ...], host[:0]):
            assert_same(sent(each), each)


def test_data_is_cast_as_on_the_host(webgpu):
    values = [0.1, -1e6, 1.00390625001, np.inf]
    for dtype in ("float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", bool, None):
        with np.errstate(over="ignore"):
            assert_same(sent(values, dtype), gl.asarray(values, dtype, device="cpu"))
    assert_same(sent(np.arange(3, dtype=">i4")), np.arange(3, dtype="<i4"))
    assert_same(sent(sent([1.5, 2.5], "f4"), "i2"), np.array([1, 2], "i2"))


def test_it_moves_between_devices(webgpu):
    x = sent(np.arange(6, dtype="f4"))
    assert sent(x) is x and sent(x, "float32") is x
    moved = gl.asarray(x)
    assert isinstance(moved, gl.xp.ndarray)
    assert_same(sent(moved), np.arange(6, dtype="f4"))
    assert isinstance(gl.asarray(x, device="cpu"), np.ndarray)
    assert np.asarray(x, "i8").tolist() == [0, 1, 2, 3, 4, 5]
    for other in (pickle.loads(pickle.dumps(x)), copy.deepcopy(x), x.copy()):
        other[0] = 9
        assert (other.device, float(other[0]), float(x[0])) == (webgpu, 9, 0)


def test_views_and_assignments_are_numpys(webgpu):
    @settings(max_examples=120)
    @given(st.data(), array_shapes(min_dims=0, min_side=0), st.sampled_from(["u1", "f2", "i4"]))
    def compare(data, shape, dtype):
        whole = np.arange(np.prod(shape, dtype=int)).astype(dtype).reshape(shape)
        x = base = sent(host := whole)
        for _ in range(2):
            key = data.draw(basic_indices(host.shape, allow_newaxis=True))
            key = key if isinstance(key, tuple) else (key,)
            x, host = x[key].T, host[key if ... in key else (*key, ...)].T
            assert_same(x, host)
        values = (200 - np.arange(host.size)).astype(dtype).reshape(host.shape)
        value = data.draw(st.sampled_from([7, values]))
        host[...], x[...] = value, data.draw(st.sampled_from([np.asarray, sent]))(value)
        assert_same(base, whole)

    compare()


def test_reshape_gives_a_view_wherever_numpy_does(webgpu):
    whole = np.arange(96, dtype="i2").reshape(4, 4, 6)
    views = [lambda a: a, lambda a: a.T, lambda a: a[::2], lambda a: a[:, :, ::2]]
    views += [lambda a: a[:, None, 1:3], lambda a: a[::-1, ::-1, ::-1]]
    x = sent(whole)
    for view in views:
        for shape in (-1, (2, -1), (-1, 6), (2, 1, 2, -1, 1), (-1, 2, 3), (3, -1)):
            if np.shares_memory(expected := view(whole).reshape(shape), whole):
                assert_same(found := view(x).reshape(shape), expected)
                assert found.allocation is x.allocation
            else:
                with pytest.raises(ValueError, match="has no view of shape"):
                    view(x).reshape(shape)
    assert x[0, 0, :1].reshape(()).shape == () and x[:0].reshape(3, 0).shape == (3, 0)


def test_copies_on_the_device_spare_their_neighbours(webgpu, monkeypatch):
    monkeypatch.setattr(memory, "_STAGED_BYTES", 8)  # so that each takes several parts
    host, source = np.zeros(32, "u1"), np.arange(1, 33, dtype="u1")
    x, other = sent(host), sent(source)
    for start, first, count in [(1, 1, 2), (1, 5, 22), (2, 7, 13), (8, 0, 16), (3, 3, 0)]:
        host[start : start + count] = source[first : first + count]
        x[start : start + count] = other[first : first + count]
        assert_same(x, host)
    host[4:], x[4:] = host[:-4].copy(), x[:-4]
    assert_same(x, host)


def test_addresses_are_aligned_and_apart_from_the_hosts(webgpu):
    first, second = (describe("x", sent(np.zeros(5, "f4"))) for _ in range(2))
    assert first.address % 256 == second.address % 256 == 0 and first.address >= 2**62
    assert first.end <= second.address or second.end <= first.address
    assert describe("x", first.owner[2:]).address == first.address + 8


def test_it_describes_itself(webgpu):
    x = sent(np.ones((2, 3), "f4"))
    assert repr(x) == f"<WebGpuArray float32[2, 3] on the {webgpu.name}>"
    assert (len(x), x.nbytes, [row.shape for row in x]) == (2, 24, [(3,), (3,)])


@pytest.mark.parametrize(
    ("use", "kind", "words"),
    [
        (lambda x: x[[0, 1]], IndexError, "not list"),
        (lambda x: x[True], IndexError, "not bool"),
        (lambda x: x[2], IndexError, "out of bounds"),
        (lambda x: x[0, 0, 0], IndexError, "too many"),
        (lambda x: len(x[0, 0]), TypeError, "no axes"),
        (lambda x: x.reshape(4), ValueError, "size 6"),
        (lambda x: x.__setitem__(0, [1, 2]), ValueError, "broadcast"),
        (lambda x: x + 1, gl.LaunchError, "no operators"),
        (lambda x: 7 // x, gl.LaunchError, "no operators"),
        (lambda x: x & 1, gl.LaunchError, "no operators"),
        (abs, gl.LaunchError, "no operators"),
        (lambda x: x == 1, gl.LaunchError, "no operators"),
        (np.from_dlpack, BufferError, "gl.to_numpy"),
        (lambda x: sent([1j]), gl.LaunchError, "dtype complex128"),
        (lambda x: sent(np.ma.masked_less([1, 2], 2)), gl.LaunchError, "masked"),
    ],
)
def test_what_it_cant_do_is_refused(webgpu, use, kind, words):
    with pytest.raises(kind, match=words):
        use(sent(np.ones((2, 3), "f4")))


def test_an_unknown_device_is_refused_by_name():
    with pytest.raises(gl.LaunchError, match=r"`device` is 'metal'\. Give \"cpu\", \"gpu\""):
        gl.asarray([1], device="metal")
    if gl.runtime.devices.why_no_gpu():
        with pytest.raises(gl.DeviceError, match=r'`device` is "gpu", but .* give "webgpu"'):
            gl.asarray([1], device="gpu")
