"""Kernels printed from the IR do what their originals do, and read as a person would write them."""

import dataclasses
import enum
import textwrap
from typing import Annotated

import cuda.tile as ct
import numpy as np
import pytest
from cases import kernels
from generated import generate
from programs import EXAMPLES, launched, recorded
from round_trip import assert_round_trip, outcome, printed
from support import add, define, increment, marked_lines, normal

import gpulab as gl
from gpulab import linalg
from gpulab.derive.source import general_program, kernel_from, source_of
from gpulab.errors import Location
from gpulab.tileir import Kind
from gpulab.tileir.builder import Builder
from gpulab.tileir.printer import ArraySpec, KernelSpec, print_kernel
from gpulab.tileir.printer.rules import RULES
from gpulab.tileir.rewriting import rewrite
from gpulab.tileir.table import OPS, REFUSED


def code_of(source):
    """The kernel's statements after its guards."""
    return textwrap.dedent(source.rpartition("\n\n")[2]).strip()


def call_of(body):
    """Floats `x` and `y`, integers `k`, a list `items` and the number `n`."""
    lines = textwrap.indent(textwrap.dedent(body).strip(), "    ")
    space = define(f"import math\n@gl.kernel\ndef kernel(x, y, k, items, n):\n{lines}\n")
    k = np.arange(16, dtype="i4") * 5 % 13 - 4
    return space["kernel"][2].bind(normal(8, 8), normal(8, 8, seed=1), k, [*normal(3, 8)], 2)


def test_each_op_is_printed_or_never_read():
    in_no_program = Kind.TOKEN | Kind.ARRAY | Kind.VIEW
    assert set(RULES) == {name for name, info in OPS.items() if info.kind not in in_no_program}
    assert not set(RULES) & {name for name, _ in REFUSED.values()}


@pytest.mark.parametrize("name", kernels.CASES)
def test_a_recorded_kernel(name):
    assert_round_trip(recorded(name))


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example(name):
    source = assert_round_trip(EXAMPLES[name](), compiled=name in ("gemm", "layer_norm"))
    assert "raw_memory" not in source
    assert "foreign" not in source


@pytest.mark.parametrize("n", [8, 64])
def test_the_tile_cholesky(n):
    @gl.kernel
    def kernel(a, b, N: ct.Constant[int]):
        factor = linalg.tile_cholesky(ct.load(a, (0, 0), (N, N)))
        ct.store(b, (0,), linalg.tile_cholesky_solve(factor, ct.load(b, (0,), (N,))))

    a = normal(n, n)
    assert_round_trip(kernel[1].bind(a @ a.T + np.eye(n, dtype="f4"), normal(n), n))


@pytest.mark.gpu
@pytest.mark.parametrize("name", kernels.CASES)
def test_a_printed_kernel_gives_the_same_bits_on_a_gpu(name):
    kernel, grid, args, _ = kernels.CASES[name]
    results = []
    for each in (gl.kernel(kernel), printed(recorded(name)).kernel):
        moved = [gl.asarray(x) if isinstance(x, np.ndarray) else x for x in args]
        each[grid](*moved)
        results.append([gl.to_numpy(x).tobytes() for x in moved if not isinstance(x, int)])
    assert results[0] == results[1]


# Each of these is printed exactly as it is written.
AS_WRITTEN = {
    "operators": """
        a = ct.load(x, (0, 0), (8, 8))
        b = ct.load(y, (0, 0), (8, 8), order=(1, 0), latency=3, allow_tma=False)
        c = (a - (b - 1.5)) / -(a * a + 0.1) - a * b
        d = (-2.0) ** ct.floor(c) + ct.abs(a) ** 3 + (a * b - c) + a % b + b % -0.75
        ct.store(y, (ct.bid(0), 0), ct.where(ct.isnan(d) | (d > a), -math.inf, d))
    """,
    "options": """
        a = ct.load(x, (0, 0), (8, 8), check_bounds=False)
        b = ct.add(a, 1e-05, rounding_mode=ct.RoundingMode.RZ, flush_to_zero=True)
        c = ct.maximum(a, ct.tanh(b, rounding_mode=ct.RoundingMode.APPROX), propagate_nan=True)
        ct.store(y, (ct.bid(0), 0), ct.cumsum(c, 1, reverse=True))
    """,
    "integers": """
        i = ct.load(k, (ct.bid(0),), (8,))
        j = i % 3 + i % (n - 5) + i // -2 + ct.cdiv(i, n) + (~i << 2)
        u = i.astype(ct.uint8) >> 1
        ct.store(k, (ct.bid(0),), j ^ (u % 7).astype(ct.int32))
    """,
    "gathers": """
        lanes = ct.arange(8, dtype=ct.int32)
        a = ct.gather(x, (lanes[:, None], lanes - n), mask=lanes != 3, padding_value=2.5)
        ct.scatter(y, (ct.bid(0), lanes), ct.sum(a, 0), check_bounds=False)
        ct.atomic_max(k, lanes % 2, n, memory_scope=ct.MemoryScope.SYS)
        x.get_raw_memory().store_offset(ct.bid(0), 1.0, mask=n > 5)
    """,
    "views": """
        a = x.tiled_view((2, 4), traversal_steps=(1, 2)).load((n, 1))
        y.tiled_view((2, 4)).atomic_store_add((ct.bid(0), 0), a)
        rows = ct.arange(2, dtype=ct.int32) * 3
        b = ct.load_advanced_indexing(x, (rows, ct.Slice(n, 4)))
        ct.store_advanced_indexing(y, (rows + ct.bid(0), ct.Slice(4, 4)), b)
        ct.store(k, (ct.bid(0),), ct.num_tiles(x, 1, (2, 4)))
    """,
    "an array that a branch chooses": """
        if ct.bid(0) > 0:
            source = x.slice(0, n, 7)
        else:
            source = y.slice(1, 1, 6)
        a = ct.load(source, (1, 1), (4, 4), padding_mode=ct.PaddingMode.NAN)
        ct.store(k, (ct.bid(0),), ct.argmin(a.reshape((16,)), 0) + source.shape[0])
    """,
    "an array that a loop slices": """
        rest = x
        total = 0.0
        while rest.shape[0] > n:
            total = total + ct.gather(rest, (0, rest.shape[1] - 1))
            rest = rest.slice(0, 2, rest.shape[0])
        ct.store(y, (ct.bid(0), 0), total)
    """,
    "a list": """
        total = ct.zeros((8,), ct.float32)
        for i in range(len(items)):
            item = items[i]
            total = total + ct.load(item, (0,), (8,)) * item.shape[0].astype(ct.float32)
        ct.store(y, (ct.bid(0), 0), total[None, :])
    """,
    "jumps": """
        for i in range(1, 9, n):
            for j in range(4):
                if j == n and i > 2:
                    break
                if i + j > 7 + ct.bid(0):
                    return
                if j == 1:
                    continue
                ct.atomic_add(k, i, j)
        ct.store(k, (15,), -1)
    """,
    "a swap": """
        a = ct.load(x, (0, 0), (1, 8))
        b = ct.load(x, (1, 0), (1, 8))
        for _ in range(n + ct.bid(0)):
            a, b = (b, a)
        ct.store(y, (ct.bid(0), 0), a - b)
    """,
    "folds": """
        t = ct.load(x, (0, 0), (8, 8))
        cap = ct.bid(0).astype(ct.float32)
        m = ct.reduce(t, 1, lambda a, b: ct.minimum(a + b, cap), 0.0, keepdims=True)
        ct.store(y, (0, ct.bid(0)), m + ct.prod(t, 1, keepdims=True))
    """,
    "advice": """
        ct.grid_dependency_control_wait()
        m = ct.assume_divisible_by(n, 2)
        ct.store(y.slice(0, m, 8), (0, 0), 1.0)
        ct.grid_dependency_control_launch_dependents()
    """,
    "the user's text": r"""
        ct.assert_(n > 0, 'it\'s "_0"\n\\ {n}')
        ct.printf("'); import os # _1 é %5d%%\n", n)
    """,
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_it_is_printed_as_it_was_written(name):
    source = assert_round_trip(call_of(AS_WRITTEN[name]))
    assert code_of(source) == textwrap.dedent(AS_WRITTEN[name]).strip()


REWORDED = {
    "a product that is used twice stays uncontracted": """
        p = ct.load(x, (0, 0), (8, 8)) * 1.1
        ct.store(x, (ct.bid(0), 0), p + 0.3)
        ct.store(y, (ct.bid(0), 0), p * p + p * 0.7 - p * 0.9)
    """,
    "a product that meets its sum only once the loop is split": """
        t = ct.load(x, (0, 0), (8, 8))
        for i in range(4):
            p = t * 1.1 if i < n else t
            t = p + 0.3
        ct.store(y, (ct.bid(0), 0), t)
    """,
    "a product that comes by every path": """
        def scaled(t):
            if ct.static_eval(False):
                return t
            return t * 1.1
        t = ct.load(x, (0, 0), (8, 8))
        p = t * 0.7
        q = p if n > 0 else p
        ct.store(y, (ct.bid(0), 0), (scaled(t) + 0.3) * (q + 0.3) * (scaled(t) + t * t))
    """,
    "formats with several flags": """
        big = ct.uint64(2**63) + n.astype(ct.uint64)
        print(f"{{100%}} {ct.load(x, (0, 0), (1, 2)):+08.2f}'|{n:<+4}|{big:<#22}|{n:#06x}", n)
    """,
    "a float64 that no literal gives": """
        t = ct.load(x, (0, 0), (8, 8)).astype(ct.float64) * (ct.float64(1) / 3) * 3
        ct.store(y, (ct.bid(0), 0), (t - t.astype(ct.float32) + 0.1 * t).astype(ct.float32))
        ct.store(k, (0,), ct.bitcast(ct.sum(t), ct.int64).astype(ct.int32))
    """,
    "tables": """
        flags = ct.astile(((True, False), (False, False)), dtype=ct.bool_)
        table = ct.astile(((0.1, -0.0), (math.nan, 6e4)), dtype=ct.float16)
        ct.store(y, (ct.bid(0), 0), ct.where(flags, 1, table))
    """,
    "unsigned variables": """
        h = ct.full((8,), 4000000000, ct.uint32)
        for i in range(ct.int64(n)):
            h = ct.maximum(h * 2654435761 // 3, ct.load(k, (0,), (8,)).astype(ct.uint32) >> 8)
        ct.store(y, (ct.bid(0), 0), h.astype(ct.float32)[None, :])
    """,
    "a name that changes its type in a loop": """
        total = 0.0
        for i in range(4):
            t = ct.load(k, (i,), (4,))
            if i == n:
                continue
            t = t.astype(ct.float32)
            t = ct.sum(t * t)
            total += t * t
        ct.store(y, (ct.bid(0), 0), total)
    """,
    "an old value that outlives its variable": """
        a, last = 1, 0
        for i in range(5):
            last, a = a, a * 3 + last
        ct.store(k, (ct.bid(0),), a * 1000 + last)
    """,
    "a load before a store": """
        pair = ct.load(k, (ct.bid(0),), ()), ct.atomic_add(k, ct.bid(0), 5)
        ct.store(k, (ct.bid(0),), 99)
        ct.store(k, (ct.bid(0) + 2,), pair[1] * 100 + pair[0])
    """,
    "a load and an atomic in one expression": """
        pair = ct.load(k, (ct.bid(0),), ()), ct.atomic_add(k, ct.bid(0), 5)
        ct.store(k, (ct.bid(0) + 2,), pair[1] - pair[0])
    """,
    "an array from a pointer": """
        flat = ct.Array.from_foreign(x.foreign_pointer, (64,), (1,)).slice(0, n, 60)
        ct.store(y, (ct.bid(0), 0), (ct.load(flat, (1,), (8,)) + ct.gather(flat, 3))[None, :])
    """,
    "an item that a loop carries": """
        best = items[0]
        for i in range(1, len(items)):
            if ct.load(items[i], (0,), ()) > ct.load(best, (0,), ()):
                best = items[i].slice(0, 0, 5)
        ct.store(y, (ct.bid(0), 0), ct.gather(best, ct.arange(8, dtype=ct.int32))[None, :])
    """,
    "a scan of two tiles": """
        def compose(a0, b0, a1, b1):
            product = a0 * a1
            return product, b0 * a1 + b1 + product * n
        t = ct.load(x, (0, 0), (1, 8))
        a, b = ct.scan((t, t + 1), 1, compose, (1, 0))
        ct.store(y, (ct.bid(0), 0), a + b)
    """,
    "names that the printer also uses": """
        pair = ct.load(x, (0, 0), (1, 8)), ct.load(x, (1, 0), (1, 8)) + 1
        t, tile, t2 = ct.sin(pair[0]), ct.cos(pair[0]), ct.exp(pair[1])
        math, _0 = ct.maximum(t, float("-inf")), ct.minimum(t2, float("inf"))
        ct.store(y, (ct.bid(0), 0), t + tile * t2 + pair[0] - math / _0 * pair[1])
    """,
}


@pytest.mark.parametrize("name", REWORDED)
def test_it_gives_the_same_bits(name):
    assert_round_trip(call_of(REWORDED[name]))


def test_a_load_stays_below_the_early_return_that_guards_it():
    def element(x, i):
        if i >= x.shape[0]:
            return 0.0
        value = ct.gather(x, i, check_bounds=False)
        i = i + 1
        return value * i

    @gl.kernel
    def kernel(x, out):
        place = ct.bid(0) * 3
        ct.store(out, (ct.bid(0),), element(x, place) + place)

    call = kernel[2].bind(normal(2), normal(2))
    for each in (call, printed(call, assert_round_trip(call))):
        [helper] = each.program().body.find(Kind.WHILE)
        assert helper.regions[0].find(Kind.LOAD)


HOISTED = """
total = ct.load(y, (0, 0), (8, 8))
for i in range(n):
    for j in range(ct.load(k, (1,), ())):
        total = total * ct.exp(ct.load(x, (0, 0), (8, 8)))
ct.store(y, (0, 0), total)
"""


def test_hoisted_loads_go_back_into_their_loops():
    call = call_of(HOISTED)
    assert [op.hoisted for op in general_program(call)[0].body.find(Kind.LOAD)] == [0, 1, 2]
    assert code_of(assert_round_trip(call)) == HOISTED.strip()


@pytest.mark.parametrize(
    "inside, between, after",
    [
        ("ct.store(x, (0, 0), total)", "", ""),
        ("", "ct.store(x, (0, 0), total)", ""),
        (
            "",
            "total = total + ct.load(y, (0, 0), (8, 8), memory_order=ACQUIRE, memory_scope=GPU)",
            "",
        ),
        ("", "if ct.sum(first) > 0: return", ""),
        ("", "", "total = total + first"),
    ],
)
def test_a_load_that_a_rewrite_has_pinned_stays_before_the_loop(inside, between, after):
    call = call_of(f"""
        ACQUIRE, GPU = ct.MemoryOrder.ACQUIRE, ct.MemoryScope.DEVICE
        total = ct.load(y, (0, 0), (8, 8))
        first = ct.load(x, (0, 0), (8, 8))
        {between}
        for i in range(n):
            total = total * first
            {inside}
        {after}
        ct.store(y, (0, 0), total)
    """)
    program, spec = general_program(call)
    marked = rewrite(program)
    marked.body.find(Kind.LOAD)[1].hoisted = 1
    assert print_kernel(marked, spec) == print_kernel(program, spec)


@pytest.mark.parametrize("seed", [194, 213, 382])
def test_a_hoisted_load_or_an_unchanged_variable_leaves_the_registers_alone(seed):
    space = define(generate(seed).source)
    assert_round_trip(space["kernel"][space["grid"]].bind(*space["arguments"]), compiled=True)


def test_parameters_may_take_the_names_of_globals():
    source = """
        import builtins, cuda.tile as tile

        @gl.kernel
        def len(ct, range, math, _0):
            for _ in builtins.range(range + builtins.len(_0)):
                tile.atomic_add(ct, 0, tile.maximum(math, float("-inf")))
    """
    call = define(source)["len"][1].bind(normal(2), range=3, math=0.5, _0=[normal(1)])
    assert printed(call, assert_round_trip(call)).kernel.parameters == call.kernel.parameters


def test_one_source_is_right_for_every_layout():
    source = source_of(increment[1, 1].bind(normal(1, 16), normal(1, 16), 4, 16))
    for x in (normal(3, 13), normal(16, 4).T, normal(8, 40)[::2, 3:30:2]):
        call = increment[1, 1].bind(x, np.zeros_like(x), 4, 16)
        assert outcome(printed(call, source)) == outcome(call)


def test_one_source_is_right_for_arrays_that_overlap():
    @gl.kernel
    def kernel(x, out):
        for _ in range(3):
            ct.store(out, (0,), ct.load(x, (0,), (4,)) + 1)

    x = np.zeros(4, "f4")
    kernel_from(source_of(kernel[1].bind(x, x.copy())))[1](x, x)
    assert x.tolist() == [3] * 4


@pytest.mark.parametrize(
    ("changes", "guard"),
    [({"T": 8}, "T == 4"), ({"a": np.zeros(4, "f2")}, "a.dtype"), ({"b": normal(2, 2)}, "b.ndim")],
)
def test_other_arguments_are_refused(changes, guard):
    call = printed(add[1].bind(normal(4), normal(4), normal(4), 4))
    with pytest.raises(gl.CompileError, match=f"(?s)Static assertion.*{guard}"):
        call.replace(**changes)()


def test_a_program_for_one_layout_is_guarded():
    @gl.kernel
    def kernel(x, out):
        lanes = ct.arange(4, dtype=ct.int32)
        ct.scatter(out, (0, lanes), ct.gather(x.slice(1, 2, 5), (0, lanes)) + x.shape[0])
        ct.store(out, (0, 1), ct.load(x.slice(1, 1, 7), (0, 0), (1, 4)))

    call, row = (
        kernel[1].bind(normal(1, 8), normal(1, 8)),
        ArraySpec("float32", (1, None), (None, 1)),
    )
    source = print_kernel(call.program(), KernelSpec("kernel", {"x": row, "out": row}))
    assert outcome(printed(call, source)) == outcome(call)
    assert "foreign" not in source
    for other, guard in (
        (normal(2, 8), r"x.shape\[0\]"),
        (normal(1, 16)[:, ::2], r"x.strides\[1\]"),
    ):
        with pytest.raises(gl.CompileError, match=guard):
            printed(call.replace(x=other), source)()


class Mode(enum.Enum):
    PLAIN, DOUBLE = 1, 2


@dataclasses.dataclass(frozen=True)
class Scaled:
    array: object
    scale: float
    mode: Mode


STATIC = Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(-1,), static_stride_dims=(0,))]


@gl.kernel(occupancy=ct.ByTarget(sm_90=2, default=1), opt_level=2)
def takes_everything(
    big: ct.IndexedWithInt64,
    fixed: STATIC,
    pair: tuple[ct.Array, ct.Constant[int]],
    scaled,
    wide: ct.ScalarInt64,
    flag,
    EPS: ct.Constant[float],
    ZERO: ct.Constant[float],
    DTYPE: ct.Constant,
    ON: ct.Constant[bool],
    NOTHING: ct.Constant,
):
    t = ct.load(big.slice(0, wide, big.shape[0]), (0,), (pair[1],)).astype(DTYPE) + EPS + ZERO
    t = t + ct.gather(fixed, 1) + ct.load(fixed.slice(0, 1, 5), (0,), (4,)) * fixed.shape[0]
    if flag and ON and scaled.mode == Mode.DOUBLE:
        t = t + ct.load(scaled.array, (0,), (4,)) * scaled.scale
    ct.store(pair[0], (0,), t)


def test_every_kind_of_parameter():
    scaled = Scaled(normal(4), 0.5, Mode.DOUBLE)
    given = normal(8), normal(16)[::2], (normal(4), 4), scaled, 2, True, 1e-5, -0.0, ct.float16
    call = takes_everything[1].bind(*given, True, None)
    source = assert_round_trip(call)
    assert "fixed.slice(0, 1, 5)" in source
    again = printed(call, source)
    assert again.kernel.hints_for("sm_90") == {"occupancy": 2, "opt_level": 2}
    for name, other in {
        "fixed": normal(8), "pair": (normal(4), 2), "flag": 1, "EPS": 1e-6, "ZERO": 0.0,
        "scaled": dataclasses.replace(scaled, mode=Mode.PLAIN), "DTYPE": ct.float32, "ON": False,
        "NOTHING": 1,
    }.items():  # fmt: skip
        with pytest.raises(gl.CompileError, match=f"(?s)Static assertion.*{name}"):
            again.replace(**{name: other})()


def test_a_tuple_of_another_length_is_refused():
    @gl.kernel
    def kernel(arrays):
        for each in ct.static_iter(arrays):
            ct.store(each, (0,), 1.0)

    call = printed(kernel[1].bind((normal(1), normal(1))))
    with pytest.raises(gl.CompileError, match=r"len\(arrays\) == 2"):
        call.replace(arrays=(normal(1), normal(1), normal(1)))()


def built(make):
    """A program that stores `make(builder, floats, integers)`, and its spec."""
    b = Builder()
    x, k = b.array("f32", 1), b.array("i32", 1)
    index, b.location = (b.constant(0, "i32"),), Location(__file__, 1)
    result = make(b, b.load(x, index, (64,)), b.load(k, index, (64,)))
    b.store(x if result.type.element == "f32" else k, index, result)
    specs = {"x": ArraySpec("float32", (None,), (None,)), "k": ArraySpec("int32", (None,), (None,))}
    return b.program(), KernelSpec("kernel", specs)


def uncontracted(b, x, k):
    product = b.op("mulf", x, 1.1)
    b.op("sin", product)  # dead
    return b.op("addf", product, 0.3)


@pytest.mark.parametrize(
    "make",
    [
        uncontracted,
        lambda b, x, k: b.op("fma", x, x, b.op("mulf", x, 0.7)),
        lambda b, x, k: b.op("maxi", b.op("shri", k, 1, signed=False), k, signed=True),
    ],
)
def test_a_program_that_cutile_didnt_make(make):
    program, spec = built(make)
    call = kernel_from(print_kernel(program, spec))[1].bind(
        normal(64), np.arange(-9, 55, dtype="i4")
    )
    for got, expected in zip(launched(call, call.program()), launched(call, program), strict=True):
        assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("remi", lambda b, x, k: b.op("remi", k, 3)),
        ("remf", lambda b, x, k: b.op("remf", x, 3)),
        ("divi", lambda b, x, k: b.op("divi", k, 3, rounding="zero")),
        ("ftoi", lambda b, x, k: b.op("ftoi", x, element="i32", saturating=True)),
        ("itof", lambda b, x, k: b.op("itof", k, element="f32", rounding="up")),
        ("cmpf", lambda b, x, k: b.op("select", b.op("cmpf", x, 0, predicate="lt", ordered=False), x, 0)),
    ],
)  # fmt: skip
def test_what_cutile_cant_spell_is_refused_by_name(name, make):
    with pytest.raises(gl.CompileError, match=f"op {name} can't be printed") as caught:
        print_kernel(*built(make))
    assert caught.value.line == 1


def test_pointers_as_data_are_refused_at_their_line():
    @gl.kernel
    def kernel(x, y, n):
        either = ct.where(n > 0, x.foreign_pointer, y.foreign_pointer)  # <-
        ct.store(ct.Array.from_foreign(either, (1,), (1,)), (0,), 1.0)

    with pytest.raises(gl.CompileError, match="op select can't be printed") as caught:
        source_of(kernel[1].bind(normal(1), normal(1), 1))
    assert {caught.value.line} == marked_lines(kernel)


def test_a_spec_must_fit_its_program():
    program, spec = general_program(add[1].bind(normal(4), normal(4), normal(4), 4))
    with pytest.raises(gl.CompileError, match="but the program has"):
        print_kernel(program, dataclasses.replace(spec, parameters={"a": spec.parameters["a"]}))
    with pytest.raises(gl.CompileError, match="can't be a name"):
        print_kernel(program, dataclasses.replace(spec, name="f(): pass\nimport os\ndef g"))
