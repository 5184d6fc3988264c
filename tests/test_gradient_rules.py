"""Each rule of `gl.grad`, and each form of loop, branch and access, against central differences."""

import dataclasses

import numpy as np
import pytest
from differences import assert_matches_differences
from support import ZERO, define, wide

import gpulab as gl
from gpulab.derive.gradients import planning, recipes, rules
from gpulab.tileir import Kind
from gpulab.tileir.table import OPS

# Of the 4 × 8 tiles x and y, which lie between 0.5 and 1.5. Those of one row share a kernel.
EXPRESSIONS = [
    ["x + y", "x - y", "x * y", "x / y", "x / 3", "3 / x", "-x", "x % (y / 3)", "-x % y", "x // y * x"],
    ["ct.maximum(x, y)", "ct.minimum(x, y)", "ct.abs(x - 1)", "ct.where(x > y, x * x, y)"],
    ["ct.sqrt(x)", "ct.rsqrt(x)", "ct.exp(x)", "ct.exp2(x)", "ct.log(x)", "ct.log2(x)"],
    ["ct.sin(x)", "ct.cos(x)", "ct.tan(x / 2)", "ct.sinh(x)", "ct.cosh(x)", "ct.tanh(x)"],
    ["ct.atan2(x - 1, y - 1)", "x ** y", "x ** 2", "(-x) ** 3", "x ** 0.5", "2.0 ** x", "x ** -2"],
    ["x ** (ct.bid(0) + 2)", "ct.floor(x) * y", "ct.ceil(x) + y", "x.astype(ct.int32) * y"],
    ["ct.sum(x * y)", "ct.sum(x, 0)", "ct.sum(x, 1, keepdims=True)", "ct.sum(x, (0, 1)) * y"],
    ["ct.max(x)", "ct.max(x, 0)", "ct.min(x, 1, keepdims=True)", "ct.argmax(x, 0) * y"],
    ["ct.prod(x, 0)", "ct.prod(x, 1, keepdims=True)", "ct.cumprod(x, 1)", "ct.cumprod(x, 0, reverse=True)"],
    ["ct.cumsum(x, 0)", "ct.cumsum(x, 1, reverse=True)", "ct.cumsum(x[None], -1).reshape((4, 8))"],
    ["ct.reduce(x, 0, lambda a, b: ct.log(ct.exp(a) + ct.exp(b)), -1e30)"],
    ["ct.scan((x, y), 1, lambda a, b, c, d: (a * c, b * c + d), (1.0, 0.0))[1]"],
    ["x.reshape((8, 4)).transpose()", "x.reshape((2, 2, 8)).permute((2, 0, 1)).reshape((4, 8))"],
    ["ct.sum(x[:, None, :] * y[None], 0)", "ct.sum(ct.broadcast_to(x[None], (2, 4, 8)), 0)"],
    ["ct.sum(ct.cat((x, y * x), 0), 0)", "ct.extract(ct.cat((x, y), 1), (1, 0), (2, 16)).reshape((4, 8))"],
    ["ct.extract(x, (ct.bid(0), 0), (1, 8))", "ct.extract(x, (1, 3), (1, 1)).item() * y"],
    ["ct.insert(x, (1, 0), ct.extract(y, (0, 1), (2, 4)))", "ct.insert(x, (2, 0), ct.sum(y, 0)[None])"],
    ["x @ y.transpose() @ x", "ct.mma(x, y.transpose() @ x, y)"],
    ["(x.reshape((2, 4, 4)) @ y.reshape((2, 4, 4))).reshape((4, 8))"],
    ["(x.reshape((2, 4, 4)) @ ct.extract(y, (0, 0), (4, 4))).reshape((4, 8))"],
]  # fmt: skip

# Bodies of a kernel (x, y, keys, out, s), on a grid of 3. x, y and out are 11 × 7, and s is a float.
ROWS = "(4, 8), padding_mode=ZERO"
BODIES = {
    "a float": "put(out, get(x) * s + ct.sin(s) * get(y))",
    "a float alone": "put(out, ct.full((4, 8), s, ct.float64) ** 2)",
    "a tile that all blocks read": f"put(out, get(x) * ct.load(y, (0, 0), {ROWS}))",
    "a tile read twice": f"put(out, get(x) * ct.load(x, (2 - b, 0), {ROWS}))",
    "one element": "put(out, get(x) * ct.load(y, (b, 2), ()))",
    "a transposed load": """
        t = ct.load(y, (0, 0), (8, 4), order=(1, 0), padding_mode=ZERO)
        put(out, get(x) * t.transpose())""",
    "a padding of -inf": """
        t = ct.load(x, (b, 0), (4, 8), padding_mode=ct.PaddingMode.NEG_INF)
        e = ct.exp(t - ct.max(t, 1, keepdims=True))
        put(out, e / ct.sum(e, 1, keepdims=True))""",
    "undefined padding": "put(out, ct.log(ct.load(x, (b, 0), (4, 8))) / ct.load(y, (b, 0), (4, 8)))",
    "a masked NaN": "put(out, ct.where(get(x) > 1, ct.sqrt(get(x) - 1), 0))",
    "a gather with repeats": """
        put(out, ct.gather(x, (ct.gather(keys, rows), columns - 1), padding_value=get(y)) ** 2)""",
    "a masked gather": "put(out, ct.gather(x, (rows, columns), mask=columns % 2 == 0) * get(y))",
    "a scatter": "ct.scatter(out, (10 - rows, columns), get(x) ** 2, mask=columns != 2)",
    "an atomic sum": "ct.atomic_add(out, (ct.gather(keys, rows), columns), get(x) * get(y))",
    "an atomic sum of tiles": "out.tiled_view((4, 8)).atomic_store_add((b % 2, 0), get(x) * get(y))",
    "overlapping tiles": """
        view = x.tiled_view((4, 8), traversal_steps=(2, 8), padding_mode=ZERO)
        put(out, view.load((b, 0)) ** 2)""",
    "a slice": f"""
        part = ct.load(x.slice(0, b + 1, b + 4), (0, 0), {ROWS})
        ct.store(out.slice(1, 2, 6), (b, 0), part * get(y))""",
    "raw memory": """
        offsets = rows * x.strides[0] + columns * x.strides[1]
        t = x.get_raw_memory().load_offset(offsets, mask=(rows < 11) & (columns < 7))
        put(out, t * t)""",
    "a store over a store": """
        put(out, get(x) ** 2)
        if b > 0:
            ct.scatter(out, (rows, columns), get(y) * 3, mask=columns < 3)""",
    "a store in each turn": """
        for i in range(3):
            ct.scatter(out, (rows, columns), get(x) * (i + 1), mask=columns >= i)""",
    "a sum onto a store": """
        put(out, get(x) ** 2)
        ct.atomic_add(out, (rows, columns), get(y) ** 3)""",
    "a branch on data": """
        t = get(x)
        if ct.sum(t) > ct.sum(get(y)):
            t = t * t
        elif b == 1:
            return
        put(out, t * get(y))""",
    "a chosen array": """
        source = x if b == 1 else y
        put(out, get(source) ** 2)""",
    "a sum over turns": f"""
        total = get(y)
        for i in range(b, 3):
            total += ct.load(x, (i, 0), {ROWS}) * get(y)
        put(out, total * total)""",
    "a recurrence": """
        p, q = get(x), get(y)
        for i in range(1, ct.load(keys, (b,), ()) + 4, 2):
            p, q = q, ct.sin(p) * s + q / i
        put(out, p * q)""",
    "more turns than are saved at once": """
        t = get(x)
        for _ in range(ct.load(keys, (b,), ()) * 0 + 63 + b * 33):
            t = t + ct.sin(t * get(y)) / 64
        put(out, t)""",
    "no turns": """
        t = get(x)
        for _ in range(5, b):
            t = t * t
        put(out, t)""",
    "nested loops with jumps": """
        t = get(x)
        for i in range(4):
            if i == b:
                continue
            for j in range(5):
                t = ct.tanh(t) + get(y) * j
                if j > i:
                    break
        put(out, t)""",
    "a while loop on data": """
        t = get(x)
        while ct.sum(t) < 200:
            t = t * 1.5 + get(y)
        put(out, t)""",
}  # fmt: skip
HEAD = f"""
def get(array):
    return ct.load(array, (ct.bid(0), 0), {ROWS})

def put(array, tile):
    ct.store(array, (ct.bid(0), 0), tile)

@gl.kernel
def kernel(x, y, keys, out, s):
    b = ct.bid(0)
    rows, columns = 4 * b + ct.arange(4, dtype=ct.int32)[:, None], ct.arange(8, dtype=ct.int32)
    if True:
        """


def uniform(*shape, seed=0):
    return gl.asarray(np.random.default_rng([seed, *shape]).uniform(0.5, 1.5, shape))


def expression_call(expressions):
    lines = [
        "@gl.kernel",
        "def kernel(xs, ys, out):",
        "    x, y = ct.load(xs, (ct.bid(0), 0), (4, 8)), ct.load(ys, (ct.bid(0), 0), (4, 8))",
    ]
    for i, each in enumerate(expressions):
        lines += [f"    t = ct.broadcast_to({each}, (4, 8)).astype(ct.float64)"]
        lines += [f"    ct.store(out, ({i}, ct.bid(0), 0), t[None])"]
    out = gl.xp.zeros((len(expressions), 8, 8))
    return define("\n".join(lines))["kernel"][2].bind(uniform(8, 8), uniform(8, 8, seed=1), out)


def body_call(name, layout=lambda x: x):
    kernel = define(HEAD + BODIES[name].strip(), ZERO=ZERO)["kernel"]
    x, y, out = (layout(uniform(11, 7, seed=seed)) for seed in range(3))
    return kernel[3].bind(x, y, gl.asarray(np.arange(12) * 5 % 4, "int32"), out, 0.75)


@pytest.mark.parametrize("expressions", EXPRESSIONS, ids=lambda each: each[0])
def test_an_expression(xp, expressions):
    assert_matches_differences(expression_call(expressions))


def test_every_op_on_floats_has_a_rule():
    computing = Kind.ELEMENTWISE | Kind.MOVE | Kind.FOLD | Kind.MATMUL
    names = {name for name, info in OPS.items() if info.kind in computing}
    lacking = {name for name in names - {*rules.ELEMENTWISE, *rules.WHOLE} if name[-1] != "i"}
    # A bit cast is refused, and a scaled product is written as a plain one first.
    assert lacking == {"int_to_ptr", "itof", "offset", "bitcast", "mmaf_scaled"}


@pytest.mark.parametrize("name", BODIES)
def test_a_kernel(xp, monkeypatch, name):
    monkeypatch.setattr(recipes, "RING_BYTES", 0)
    back = assert_matches_differences(body_call(name))
    for call in back.calls({"out": uniform(11, 7)}):
        assert gl.check(call).findings == ()


LAYOUTS = {
    "by columns": lambda x: x.T.copy().T,
    "with gaps": lambda x: gl.xp.repeat(x, 2, 1)[:, ::2],
    "part of a wider array": lambda x: gl.xp.concatenate([x, x], 1)[:, 7:],
}


@pytest.mark.parametrize("name", ["a tile read twice", "a slice", "raw memory", "a scatter"])
def test_one_kernel_is_right_for_each_layout_in_turn(xp, name):
    call = body_call(name)
    for layout in LAYOUTS.values():
        arrays = {key: layout(call.args[key]) for key in ("x", "y", "out")}
        back = assert_matches_differences(call.replace(**arrays))
        seed = uniform(11, 7)
        np.testing.assert_allclose(
            wide(back({"out": layout(seed)})["x"]), wide(back({"out": seed})["x"])
        )


@pytest.mark.parametrize("name", ["a float", "a tile that all blocks read", "a recurrence"])
def test_a_block_that_takes_many_of_the_forwards(xp, monkeypatch, name):
    monkeypatch.setattr(planning, "sms_of", lambda device: 1)
    monkeypatch.setattr(planning, "BLOCKS_PER_SM", 2)
    back = assert_matches_differences(body_call(name))
    assert [call.grid for call in back.calls({"out": 1}) if "blocks" in call.args] == [(2,)]


def test_lists_tuples_and_dataclasses(xp):
    @dataclasses.dataclass(frozen=True)
    class Shift:
        by: object
        scale: float

    source = """
        @gl.kernel
        def kernel(xs, pair, shift, outs):
            get = lambda array: ct.load(array, (0,), (8,), padding_mode=ZERO)
            t = get(xs[ct.bid(0)]) * get(xs[0]) * get(pair[0]) + ct.sin(get(pair[1]))
            ct.store(outs[ct.bid(0)], (0,), t * get(shift.by) * shift.scale)
    """
    xs, pair = [uniform(5), uniform(7)], (uniform(8), uniform(6))
    outs = [gl.xp.zeros(5), gl.xp.zeros(7)]
    call = define(source, ZERO=ZERO)["kernel"][2].bind(xs, pair, Shift(uniform(9), 2.0), outs)
    assert gl.grad(call).wrt == ("xs", "pair[0]", "pair[1]", "shift.by", "shift.scale")
    back = assert_matches_differences(call, wrt=["xs", "pair", "shift.by"])
    assert back.wrt == ("xs", "pair[0]", "pair[1]", "shift.by")


@pytest.mark.parametrize(
    ("expression", "x", "expected"),
    [
        ("ct.max(x)", [1, 3, 3, 0], [0, 2, 2, 0]),
        ("ct.maximum(x, 0)", [-1, 0, 2, 3], [0, 0.5, 1, 1]),
        ("ct.abs(x)", [-1, 0, 2, -3], [-1, 0, 1, -1]),
        ("ct.prod(x)", [2, 0, 3, 4], [0, 96, 0, 0]),
        ("x ** 2", [-1, 0, 2, 3], [-2, 0, 4, 6]),
        ("x ** 0.0", [-1, 0, 2, 3], [0, 0, 0, 0]),
        ("ct.sqrt(x)", [0, 1, 4, 16], [np.inf, 0.5, 0.25, 0.125]),
        ("ct.where(x > 0, ct.log(x), 0)", [-1, 0, 2, np.nan], [0, 0, 0.5, 0]),
        ("ct.exp(x)", [0, np.nan, -np.inf, 0], [1, np.nan, 0, 1]),
    ],
)
def test_at_a_tie_a_kink_or_a_pole(xp, expression, x, expected):
    source = f"""
        @gl.kernel
        def kernel(xs, out):
            x = ct.load(xs, (0,), (4,))
            ct.store(out, (0,), ct.broadcast_to({expression}, (4,)))
    """
    call = define(source)["kernel"][1].bind(gl.asarray(x, "float32"), xp.zeros(4, "f4"))
    np.testing.assert_allclose(wide(gl.grad(call)({"out": 1})["xs"]), expected, rtol=1e-6)
