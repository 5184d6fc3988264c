import re

import cuda.tile as ct
import numpy as np
import pytest
from support import add, define, marked_lines

import gpulab as gl


def read_only(array):
    array.flags.writeable = False
    return array


def odd_stride():
    return np.zeros(8, [("flag", "u1"), ("value", "f4")])["value"]


ARGUMENTS = {
    "missing a required argument: 'T'": lambda a, out: add[1](a, a, out),
    "too many positional": lambda a, out: add[1](a, a, out, 8, 8),
    "unexpected keyword argument 'S'": lambda a, out: add[1](a, a, out, 8, S=8),
    "multiple values": lambda a, out: add[1](a, a, out, out=out),
    "`b` has dtype complex64": lambda a, out: add[1](a, a.astype("c8"), out, 8),
    "`b` has a negative stride": lambda a, out: add[1](a, a[::-1], out, 8),
    "`b` is a dict": lambda a, out: add[1](a, {}, out, 8),
    "`b` must be a list of one or more arrays": lambda a, out: add[1](a, [1.0], out, 8),
    "must have one dtype": lambda a, out: add[1](a, [a, a.astype("f8")], out, 8),
    "`T` is a ct.Constant": lambda a, out: add[1](a, a, out, a),
    "doesn't fit in 32 bits": lambda a, out: add[1](a, 2**31, out, 8),
    "negative size": lambda a, out: add[-1](a, a, out, 8),
    r"\(16777216,\) is too large": lambda a, out: add[2**24](a, a, out, 8),
    r"\(1, 65536\) is too large": lambda a, out: add[1, 65536](a, a, out, 8),
    r"\(1, -1\) has a negative size": lambda a, out: add[1, -1](a, a, out, 8),
    r"The grid is \(1, 1.0\)": lambda a, out: add[1, 1.0](a, a, out, 8),
    "one to three integers": lambda a, out: add[1, 1, 1, 1](a, a, out, 8),
    "The grid is 1.5": lambda a, out: add[1.5](a, a, out, 8),
    "The grid is None": lambda a, out: add[lambda args: None](a, a, out, 8),
    "needs a grid": lambda a, out: add(a, a, out, 8),
    "Expected a kernel": lambda a, out: gl.launch(None, (1,), add.function, (a, a, out, 8)),
    "go in a tuple": lambda a, out: gl.launch(None, (1,), add, out),
}


@pytest.mark.parametrize("message", ARGUMENTS)
def test_a_bad_launch_names_its_cause_and_touches_nothing(xp, message):
    a, out = xp.ones(8, "f4"), xp.zeros(8, "f4")
    for _ in range(3):  # the checks must hold after a good launch, too
        add[1](a, a, out, 8)
    out[:] = 0
    with pytest.raises(gl.LaunchError, match=message) as caught:
        ARGUMENTS[message](a, out)
    assert "\n" not in str(caught.value)
    assert not out.any()


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (read_only(np.zeros(8, "f4")), "writes `out`, which is read-only"),
        (np.zeros(8, ">f4"), "`out` has the wrong byte order"),
        (np.zeros(8, object), "`out` has dtype object"),
        (odd_stride(), "`out` has a stride or an address"),
    ],
)
def test_a_host_array_that_cant_be_used(out, message):
    a = read_only(np.ones(8, "f4"))
    with pytest.raises(gl.LaunchError, match=message):
        add[1](a, a, out, 8)
    assert not out.any()


@pytest.mark.gpu
def test_host_and_device_arrays_dont_mix():
    with pytest.raises(gl.LaunchError, match="`b` is on the host"):
        add[1](gl.xp.ones(8), np.ones(8), gl.xp.ones(8), 8)


def helper(t):
    return t + ct.zeros((3,), ct.float32)  # <-


@gl.kernel
def wrong_shapes(x):
    ct.store(x, (0,), ct.load(x, (0,), (4,)) + ct.load(x, (0,), (8,)))  # <-


@gl.kernel
def unknown_name(x):
    ct.store(x, (0,), missing)  # noqa: F821  # <-


@gl.kernel
def uses_try(x):
    try:  # <-
        ct.store(x, (0,), 1.0)
    finally:
        pass


@gl.kernel
def odd_range(x):
    ct.store(x, (0,), ct.arange(100, dtype=ct.float32))  # <-


@gl.kernel
def huge_tile(x):
    ct.store(x, (0,), ct.load(x, (0,), (2**25,)))  # <-


def test_padding_that_the_dtype_lacks(xp):
    @gl.kernel
    def kernel(x):
        ct.store(x, (0,), ct.load(x, (0,), (8,), padding_mode=ct.PaddingMode.NEG_INF))  # <-

    call = kernel[1].bind(gl.asarray(np.ones(5), "float8_e4m3fn"))
    for step in (call, lambda: gl.inspect(call)):
        with pytest.raises(gl.CompileError, match="no infinity") as caught:
            step()
        assert {caught.value.line} == marked_lines(kernel)


@pytest.mark.parametrize("kernel", [wrong_shapes, unknown_name, uses_try, odd_range, huge_tile])
def test_a_compile_error_is_short_and_points_at_its_line(xp, kernel):
    with pytest.raises(gl.CompileError) as caught:
        kernel[1](xp.zeros(8, "f4"))
    assert {caught.value.line} == marked_lines(kernel)
    assert str(caught.value).count("\n") == 1
    assert str(caught.value).endswith("# <-")


def test_a_tile_size_that_is_no_power_of_two(xp):
    a = xp.zeros(300, "f4")
    with pytest.raises(
        gl.CompileError, match=r"line \d+: tile size 100 is not a power of two. Use 128"
    ):
        add[3](a, a, a, T=100)


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("t = ct.load(x, (0, 0), (8, x.shape[1]))", "ct.Constant[int]"),
        ("t = ct.arange(x.shape[0], dtype=ct.int32)", "ct.Constant[int]"),
        ("t = np.exp(t)", "ct.exp for np.exp"),
        ("t = np.sum(t)", "ct.exp for np.exp"),
        ("t = x + x", "with ct.load"),
        ("t = t.T", "Use ct.transpose(tile)."),
        ("t = t.sum()", "Use ct.sum."),
        ("t = sum(t)", "Use ct.sum."),
        ("for _ in range(x.shape[0]): t = ct.sum(t)", "keeps its dtype and shape"),
        ("t = t if t > 0 else -t", "use ct.where"),
        ("for n in (1, 2): t += n", "ct.static_iter"),
        ("ct.store(x, (0, 0), t.astype(ct.float64))", ".astype(array.dtype)"),
        ("ct.store(x, (0, 0), ct.sum(t, 1))", "shape (8,) doesn't fit an array with 2 axes"),
        ("ct.store(x, (0, 0), t[None])", "shape (1, 8, 8) doesn't fit an array with 2 axes"),
    ],
)
def test_a_habit_from_numpy_gets_its_remedy(xp, line, remedy):
    body = f"t = ct.load(x, (0, 0), (8, 8))\n    {line}\n    ct.store(x, (0, 0), t)"
    kernel = define(f"@gl.kernel\ndef k(x):\n    {body}\n", np=np)["k"]
    with pytest.raises(gl.CompileError) as caught:
        kernel[1](xp.ones((8, 8), "f4"))
    assert remedy in caught.value.message and caught.value.line in (4, 5)


def test_an_error_in_a_helper_points_at_the_helper():
    @gl.kernel
    def kernel(x):
        ct.store(x, (0,), helper(ct.load(x, (0,), (4,))))

    with pytest.raises(gl.CompileError, match="tile size 3") as caught:
        kernel[1](np.zeros(4, "f4"))
    assert {caught.value.line} == marked_lines(helper)


@pytest.mark.parametrize(
    ("hints", "message"),
    [
        ({"warps": 4}, "Unknown hint `warps`"),
        ({"occupancy": 99}, "occupancy"),
        ({"num_ctas": "2"}, "an int"),
    ],
)
def test_a_bad_hint(hints, message):
    with pytest.raises(gl.CompileError, match=message):
        add.replace_hints(**hints)


def test_a_hint_may_be_numpys_integer():
    assert repr(add.replace_hints(occupancy=np.int64(2)).hints) == "{'occupancy': 2}"


def test_a_kernel_with_no_source():
    space = {}
    exec("def kernel(x):\n    pass", space)
    with pytest.raises(gl.CompileError, match="needs the source"):
        gl.kernel(space["kernel"])[1](np.zeros(1))


@pytest.mark.parametrize("dtype", ["float9", "f4,,", ("f4", -1)])
def test_an_unknown_dtype(dtype):
    with pytest.raises(gl.Error, match=re.escape(f"Unknown dtype {dtype!r}")):
        gl.asarray([1], dtype)


def test_a_fault_of_cutiles_own_is_named_as_such():
    @gl.kernel
    def returns_at_once(x, n):
        j = 0
        while j < n:
            j += 1
            for _ in range(j):  # <-
                return
        ct.store(x, (0,), 1)

    with pytest.raises(gl.CompileError, match=r"its own fault.*always returns") as caught:
        returns_at_once[1](np.zeros(1, "i4"), 2)
    assert {caught.value.line} == marked_lines(returns_at_once)


def test_the_advice_for_a_loop_that_cutile_hoists_works():
    @gl.kernel
    def triangles(out, GUARDED: ct.Constant[bool]):
        for i in range(out.shape[0]):
            total = 0
            if not GUARDED or i >= 0:
                for j in range(i):
                    total += j
            ct.store(out, (i,), total)

    out = np.zeros(5, "i4")
    with pytest.raises(gl.CompileError, match="under an `if` that tests the outer loop's counter"):
        triangles[1](out, False)
    triangles[1](out, True)
    assert out.tolist() == [0, 0, 1, 3, 6]
