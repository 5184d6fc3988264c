import dataclasses
import enum
import pickle
import subprocess
import sys
from typing import Annotated

import cloudpickle
import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from support import add, add_call, assert_equal, cover, cover_2d, define, increment, normal, run

import gpulab as gl
from gpulab.backends.cuda import gpus
from gpulab.runtime import devices
from gpulab.runtime.call import intercepted


@pytest.mark.parametrize("grid", [4, (4,), [4, 1], (4, 1, 1), np.int64(4), cover])
def test_each_form_of_grid(xp, grid):
    a, out = xp.arange(1000, dtype="f4"), xp.zeros(1000, "f4")
    for _ in range(3):  # later launches take a shorter way
        out[:] = 0
        add[grid](a, a, out, T=256)
        assert_equal(out, 2 * a)


def test_numbers_change_from_launch_to_launch(xp):
    @gl.kernel
    def fill(out, count, value, double):
        ct.store(out, (0,), count + value * (2 if double else 1))

    out = xp.zeros(1, "f4")
    for i in range(6):
        fill[1](out, i, i / 4, i % 2 == 1)
        assert out[0] == i + i / 4 * (1 + i % 2)
    with pytest.raises(gl.LaunchError, match="doesn't fit in 32 bits"):
        fill[1](out, 2**31, 0.5, True)


def test_constants_that_are_equal_but_not_the_same(xp):
    @gl.kernel
    def inverts(out, VALUE: ct.Constant):
        ct.store(out, (0,), 1 / ((ct.bid(0) + 1.0) * VALUE))

    out = xp.zeros(1, "f4")
    for value, inverse in [(0.0, np.inf)] * 3 + [(-0.0, -np.inf), (2, 0.5), (2, 0.5), (4, 0.25)]:
        inverts[1](out, value)
        assert out[0] == inverse


@pytest.mark.parametrize("dtype", [ct.float16, np.float16, np.dtype("f2")])
def test_a_dtype_as_a_constant(xp, dtype):
    @gl.kernel
    def rounds(out, DTYPE: ct.Constant):
        ct.store(out, (0,), ct.full((1,), 1.1, DTYPE).astype(out.dtype))

    assert run(rounds, 1, np.zeros(1), dtype)[0] == np.float16(1.1)


def test_a_call_waits_and_can_be_replaced(xp):
    call = add_call()
    assert (call.kernel, call.grid, list(call.args)) == (add, (4,), ["a", "b", "out", "T"])
    assert not call.args["out"].any()
    other = call.replace(T=np.int64(512), occupancy=2)
    assert (other.grid, other.kernel.hints, call.grid) == ((2,), {"occupancy": 2}, (4,))
    other()
    assert_equal(call.args["out"], 3 * call.args["a"])
    with pytest.raises(gl.LaunchError, match="`TT` is neither an argument"):
        call.replace(TT=1)


def test_a_kernel_is_a_cutile_kernel_and_wraps_one(xp):
    plain = ct.kernel(add.function, occupancy=2)
    wrapped = gl.kernel(plain, num_worker_warps=4)
    assert isinstance(wrapped, ct.kernel)
    assert wrapped.hints == {"occupancy": 2, "num_worker_warps": 4}
    assert isinstance(wrapped.replace_hints(occupancy=None), gl.Kernel)
    a = np.arange(8, dtype="i4")
    assert_equal(run(plain, (1,), a, a, 0 * a, 8)[2], 2 * a)


def test_an_empty_grid_and_empty_arrays_do_nothing(xp):
    a, out = xp.ones(8, "f4"), xp.zeros(8, "f4")
    for grid in (0, (3, 0), 0, 0):
        add[grid](a, a, out, 8)
    add[cover](a[:0], a[:0], out[:0], 8)
    add[1](a, a, out[:0], 8)
    assert not out.any()


def test_a_rebound_global_or_helper_is_seen(xp):
    space = define("""
        import types
        SCALE, OFFSET = 2, 0
        settings = types.ModuleType("settings")
        settings.__file__, settings.SHIFT = "settings.py", 0
        def inner(t):
            return t * SCALE
        def other(t):
            return t - 1
        @ct.function
        def outer(t):
            return inner(t) + settings.SHIFT
        @gl.kernel
        def kernel(x, out):
            ct.store(out, (0,), outer(ct.load(x, (0,), (4,))) + OFFSET)
    """)
    x, out = xp.arange(4, dtype="i4"), xp.zeros(4, "i4")
    call = space["kernel"][1].bind(x, out)

    def assert_gives(expected):
        for launch in (call, *[lambda: space["kernel"][1](x, out)] * 3):
            out[:] = 0
            launch()
            assert_equal(out, expected)

    assert_gives(2 * x)
    space["OFFSET"] = 10
    assert_gives(2 * x + 10)
    space["SCALE"] = 3
    assert_gives(3 * x + 10)
    space["inner"] = space["other"]
    assert_gives(x + 9)
    space["settings"].SHIFT = 1
    assert_gives(x + 10)


def test_a_changed_closure_is_seen(xp):
    value = 1

    @gl.kernel
    def fill(out):
        ct.store(out, (0,), value)

    assert run(fill, 1, np.zeros(1, "i4"))[0] == 1
    value = 2
    assert run(fill, 1, np.zeros(1, "i4"))[0] == 2


def test_a_pickled_kernel_runs_in_a_process_that_never_saw_its_source():
    space = define("""
        from __future__ import annotations
        STEP = 5
        def helper(t):
            return t + STEP
        @gl.kernel(num_ctas=ct.ByTarget(sm_100=2))
        def kernel(x, T: ct.Constant[int]):
            ct.store(x, (0,), helper(ct.load(x, (0,), (T,))))
    """)
    script = (
        "import pickle, sys, numpy; k = pickle.load(sys.stdin.buffer); x = numpy.zeros(2, 'i4');"
        "k[1](x, 2); print(x, k.hints)"
    )
    for dumps in (pickle.dumps, cloudpickle.dumps):
        done = subprocess.run(
            [sys.executable, "-c", script], input=dumps(space["kernel"]), capture_output=True
        )
        assert done.stdout.decode().strip() == "[5 5] {'num_ctas': ByTarget(sm_100=2)}", done.stderr


@pytest.mark.parametrize("view", [np.s_[::2, 1::3], np.s_[3:, :7], np.s_[5:6], np.s_[:, 4:5]])
def test_strided_arrays_change_only_their_own_elements(xp, view):
    x, whole = xp.asarray(normal(30, 21)).T, xp.zeros((21, 30), "f4")
    increment[cover_2d](x[view], whole[view], 4, 8)
    expected = xp.zeros_like(whole)
    expected[view] = x[view] + 1
    assert_equal(whole, expected)


def test_a_broadcast_input(xp):
    x, out = xp.broadcast_to(xp.arange(5, dtype="f4"), (7, 5)), xp.zeros((7, 5), "f4")
    increment[cover_2d](x, out, 4, 4)
    assert_equal(out, x + 1)


@gl.kernel
def doubles_through_an_alias(x, y, n):
    for _ in range(n):
        ct.store(y, (0,), 2 * ct.load(x, (0,), (4,)))


@gl.kernel
def swaps(x, y):
    first, second = ct.load(x, (0,), (4,)), ct.load(y, (1,), (4,))
    ct.store(x, (0,), second)
    ct.store(y, (1,), first)


def test_one_array_passed_twice_loses_no_write(xp):
    for _ in range(3):
        x, y = xp.ones(4, "i4"), xp.ones(4, "i4")
        doubles_through_an_alias[1](x, y, 5)
        doubles_through_an_alias[1](x, x, 5)
        assert (x.tolist(), y.tolist()) == ([32] * 4, [2] * 4)
    x = xp.arange(8, dtype="i4")
    swaps[1](x, x)
    assert x.tolist() == [4, 5, 6, 7, 0, 1, 2, 3]


@dataclasses.dataclass(frozen=True)
class Affine:
    table: object
    scale: float


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@gl.kernel
def compound(items, pair, affine, SHAPE: ct.Constant[tuple], SIGN: ct.Constant[Sign], negate, out):
    item = items[ct.bid(0)]
    t = ct.load(item, (0,), SHAPE, padding_mode=ct.PaddingMode.ZERO) + ct.load(pair[0], (0,), SHAPE)
    t = t * affine.scale + ct.load(affine.table, (0,), SHAPE) + pair[1] + len(items)
    if SIGN == Sign.MINUS:
        t = -t
    if negate:
        t = -t
    ct.store(out, (ct.bid(0),), t)
    ct.store(item, (0,), ct.zeros(SHAPE, ct.float32))


def test_lists_tuples_dataclasses_enums_and_bools(xp):
    items, ones, out = (
        [xp.full(n, n, "f4") for n in (4, 2, 3)],
        xp.ones(4, "f4"),
        xp.zeros(12, "f4"),
    )
    compound[3](items, (ones, 10), Affine(ones, 0.5), (4,), Sign.MINUS, True, out)
    assert_equal(out, (np.array([4, 4, 4, 4, 2, 2, 0, 0, 3, 3, 3, 0]) + 1) * 0.5 + 14)
    assert not any(item.any() for item in items)


@gl.kernel
def chooses_an_array(a, b):
    target = a if ct.bid(0) % 2 else b
    ct.store(target, (ct.bid(0),), ct.bid(0) + 1)


def test_blocks_may_choose_different_arrays(xp):
    a, b = run(chooses_an_array, 4, np.zeros(4, "i4"), np.zeros(4, "i4"))
    assert (a.tolist(), b.tolist()) == ([0, 2, 0, 4], [1, 0, 3, 0])


@gl.kernel
def reaches_far(x: ct.IndexedWithInt64, far: ct.ScalarInt64, out):
    ct.store(out, (0,), ct.load(x, (far,), ()))
    ct.scatter(x, far + 1, ct.gather(x, far) + 1)


def test_indexing_with_64_bits(xp):
    x, out = xp.zeros(2**31 + 16, "u1"), xp.zeros(1, "u1")  # its pages stay untouched on the host
    x[2**31 + 3] = 41
    reaches_far[1](x, 2**31 + 3, out)
    assert (int(out[0]), int(x[2**31 + 4])) == (41, 42)
    with pytest.raises(gl.LaunchError, match=r"`a`.*IndexedWithInt64"):
        add[1](x, x, x, 4)


@gl.kernel
def static_rows(
    x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(0,))], out, T: ct.Constant[int] = 2
):
    ct.store(out, (0,), ct.sum(ct.load(x, (0,), (x.shape[0],))) * T)


def test_static_shapes_and_default_values(xp):
    for n in (4, 8):
        assert run(static_rows, 1, np.ones(n, "i4"), np.zeros(1, "i4"))[1] == 2 * n


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_any_array_with_dlpack_is_used_without_a_copy():
    a, out = np.arange(16, dtype="f4"), np.zeros(8, "f4")
    add[1](OnlyDLPack(a[::2]), a[:8], OnlyDLPack(out), 8)
    assert_equal(out, a[::2] + a[:8])
    assert_equal(gl.to_numpy(OnlyDLPack(out)), out)
    out.flags.writeable = False
    with pytest.raises(gl.LaunchError, match="read-only"):
        add[1](a, a, OnlyDLPack(out), 8)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_narrow_arrays_go_there_and_back(xp, name):
    x = gl.asarray([[1.0, -0.5], [3.0, 1e30]], name)
    back, out = gl.to_numpy(x), xp.zeros((2, 2), "f4")
    assert (x.shape, x.dtype, back.dtype) == ((2, 2), back.dtype, getattr(ml_dtypes, name))
    assert back[0].tolist() == [1, -0.5]
    assert np.isfinite(back[1, 1].astype("f4"))  # fp8 saturates, as on the GPU

    @gl.kernel
    def widens(x, out):
        ct.store(out, (0, 0), ct.load(x, (0, 0), (2, 2)).astype(ct.float32))

    widens[1](x, out)
    assert_equal(out, back.astype("f4"))


def test_every_launch_passes_the_interceptor(xp):
    call, seen = add_call(), []
    for _ in range(3):
        add[4](*call.args.values())
    call.args["out"][:] = 0
    with intercepted(lambda call, proceed: seen.append(call.grid)):
        call()
        add[4](*call.args.values())
        gl.launch(None, (4,), add, tuple(call.args.values()))
    assert seen == [(4,)] * 3
    assert not call.args["out"].any()


def test_the_device_setting(monkeypatch):
    assert gl.xp is np
    monkeypatch.setenv("GPULAB_DEVICE", "tpu")
    with pytest.raises(gl.DeviceError, match="cpu or gpu"):
        gl.asarray([1])
    if devices.why_no_gpu():
        monkeypatch.setenv("GPULAB_DEVICE", "gpu")
        with pytest.raises(gl.DeviceError, match="GPULAB_DEVICE is gpu, but"):
            gl.asarray([1])


def test_an_older_gpu_is_named_as_the_reason_for_the_cpu():
    t4 = gpus.Gpu(0, "Tesla T4", "sm_75", 40, 1.59e9, 2**22, 3.2e11)
    assert "Tesla T4 is sm_75" in gpus.why_unsupported(t4)
