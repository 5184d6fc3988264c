"""Built and rewritten programs, run on the CPU backend."""

import cuda.tile as ct
import numpy as np
import pytest
from programs import CALLS, launched, listing
from support import add_call, normal

import gpulab as gl
from gpulab.tileir import Kind
from gpulab.tileir.builder import ArrayParameter, Builder
from gpulab.tileir.inference import result_types
from gpulab.tileir.rewriting import Rewriter, rewrite, without_dead_code


@gl.kernel
def two_matrices(x, out):
    """Lends its launch to programs that take the same parameters."""


def run_on(program, grid, x, out):
    return launched(two_matrices[grid].bind(x, out), program)


def test_a_built_program_with_a_loop_a_branch_and_a_fold():
    b = Builder()
    x, out = b.array("f32", 2), b.array("bf16", 2)
    row, _, _ = b.emit("get_tile_block_id")
    zero, one = b.constant(0, "i32"), b.constant(1, "i32")

    def turn(k, total):
        tile = b.load(x, (row, k), (2, 8), padding=0.0)
        odd = b.op("cmpi", b.op("andi", k, 1), 0, predicate="ne")
        [term] = b.if_(odd, lambda: [b.op("mulf", tile, -0.5)], lambda: [b.op("tanh", tile)])
        return [b.op("addf", total, b.fold("reduce", term, 1, "addf", 0.0))]

    turns = b.op("divi", x.shape[1], 8, rounding="up")
    [total] = b.for_(zero, turns, one, [b.constant(1, "f32", (2,))], turn)
    column = b.op("ftof", b.op("reshape", total, shape=(2, 1)), element="bf16")
    b.store(out, (row, zero), b.op("mulf", column, 2))

    data = normal(5, 21)
    _, got = run_on(b.program(), 3, data, np.zeros((5, 1), "bfloat16"))
    terms = np.where(np.arange(21) // 8 % 2, -0.5 * data, np.tanh(data))
    np.testing.assert_allclose(got[:, 0].astype("f4"), 2 * (1 + terms.sum(1)), rtol=2**-7)


def test_the_builder_names_what_is_wrong():
    b = Builder()
    array, x, n = b.array("f32", 1), b.constant(1, "f32", (4,)), b.constant(1, "i32")
    for message, mistake in {
        "no op 'add'": lambda: b.op("add", x, x),
        r"addf differ: f32\[4\], i32\[\]": lambda: b.op("addf", x, n),
        "lacks its `y`": lambda: b.op("addf", x),
        "lacks its `predicate`": lambda: b.op("cmpi", n, n),
        "lacks its result's `element`": lambda: b.op("ftof", x),
        "lacks its result's `shape`": lambda: b.op("reshape", x),
        "takes no `axis`": lambda: b.op("negf", x, axis=0),
        "takes no further operand": lambda: b.op("negf", x, x),
        "must be a value": lambda: b.op("addf", 1, 2),
        "i32 can't hold 0.5": lambda: b.op("addi", n, 0.5),
        "1 axes, the index 2": lambda: b.load(array, (n, n), (4,)),
        r"both \(f16\[4\]\) and \(f32": lambda: b.store(array, (n,), b.constant(1, "f16", (4,))),
        r"for gets both \(f32\[4\]\) and \(i32": lambda: b.for_(n, n, n, [x], lambda i, v: [i]),
    }.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def rebuilt(b, op):
    """Makes each op anew, as a user of the builder would."""
    if op.regions or op.kind is Kind.ASSUME:
        assert not op.regions or result_types(op) == [value.type for value in op.results]
        return None
    named, new = dict(op.attrs), {key: [b.new[v] for v in x] for key, x in op.operands.items()}
    if "view" in named:
        parts = new.pop("pointer")[0], tuple(new.pop("shape")), tuple(new.pop("strides"))
        named["array"] = ArrayParameter(named["view"].element, *parts)
    named |= {key: new.pop(key)[0] for key in ("mask", "padding") if key in new}
    if op.results and op.kind in Kind.CONSTANT | Kind.IOTA | Kind.MOVE:
        named["shape"] = op.type.shape
    if op.results and op.kind not in Kind.ARITHMETIC | Kind.COMPARISON | Kind.MOVE | Kind.MATMUL:
        named["element"] = op.type.element
    return b.emit(op.name, *(value for group in new.values() for value in group), **named)


def with_dead_code(b, op):
    if op.kind is Kind.STORE:
        n = b.constant(3, "i32")
        b.for_(n, n, n, [n], lambda i, total: [b.op("addi", total, i)])


@pytest.mark.parametrize("name", CALLS)
def test_a_copy_a_rebuilt_program_and_a_pruned_one_do_the_same(name):
    call = CALLS[name]()
    program = call.program()
    copy, pruned = rewrite(program), without_dead_code(program)
    assert listing(copy) == listing(program) == listing(rewrite(program, rebuilt))
    assert listing(without_dead_code(rewrite(program, with_dead_code))) == listing(pruned)
    expected = [x.tobytes() for x in launched(call, program)]
    for changed in (copy, pruned):
        assert [x.tobytes() for x in launched(call, changed)] == expected


def test_a_rule_replaces_an_op_and_keeps_its_line():
    def subtracts(b, op):
        return [b.op("subf", *b.inputs(op))] if op.name == "addf" else None

    call = add_call()
    program = rewrite(call.program(), subtracts)
    a, b, out = launched(call, program)
    assert (out == a - b).all()
    assert [op.location for op in program.body.ops] == [
        op.location for op in call.program().body.ops
    ]
    with pytest.raises(ValueError, match="can't stand for"):
        rewrite(program, lambda b, op: [b.constant(0, "f32")] if op.name == "subf" else None)


@gl.kernel
def sums(x, out):
    total, peak = ct.zeros((1, 4), ct.float32), ct.zeros((1, 4), ct.float32)
    for i in range(x.shape[0]):
        row = ct.load(x, (i, 0), (1, 4))
        if i % 2:
            total, peak = total + row, ct.maximum(peak, ct.exp(row))
    ct.store(out, (0, 0), total)
    ct.store(out, (1, 0), peak)


def test_what_only_a_dropped_store_needs_is_dead():
    x = normal(6, 4)
    call = sums[1].bind(x, np.zeros((2, 4), "f4"))
    _, second = call.program().body.find(Kind.STORE)
    program = without_dead_code(rewrite(call.program(), lambda b, op: () if op is second else None))
    assert not {"exp", "maxf"} & {op.name for op in program.body.walk()}
    assert [len(op.results) for op in program.body.find(Kind.CONTROL)] == [1, 1]
    np.testing.assert_allclose(launched(call, program)[1], [x[1::2].sum(0), np.zeros(4)], 1e-6)


@gl.kernel
def doubled(x, out, leaves: ct.Constant[bool]):
    if leaves and ct.bid(0) > 0:
        return
    ct.store(out, (ct.bid(0), 0), 2 * ct.load(x, (ct.bid(0), 0), (1, 4)))


def test_two_programs_become_one():
    x, out = normal(3, 4), np.zeros((3, 4), "f4")
    first, b = doubled[3].bind(x, out, False).program(), Rewriter()
    given = [b.parameter(value.type.element) for value in first.body.parameters]
    b.inline(first, given)
    b.inline(first, given[5:] + given[:5])
    np.testing.assert_array_equal(run_on(b.program(), 3, x, out), [4 * x, 2 * x])
    with pytest.raises(ValueError, match="returns early"):
        b.inline(doubled[3].bind(x, out, True).program(), given)
