"""What gpulab assumes of Numba, numba-cuda and llvmlite, and that it leaves them and NumPy as they were."""

import operator
import re
import subprocess
import sys
from pathlib import Path
from types import FunctionType

import numba
import numpy as np
import pytest
from numba import types
from numba.extending import intrinsic

import gpulab as gl
from gpulab.callbacks import device_code
from gpulab.callbacks import numba_internals as internals
from gpulab.callbacks.python_code import PythonCode, numba_target

pytestmark = pytest.mark.smoke

UNARY = types.float64(types.float64)


def copied(function):
    return FunctionType(function.__code__, dict(function.__globals__))


def compile_for(gpu, function, signature=UNARY):
    if gpu:
        return device_code.compiled(
            device_code.device_function(function), signature, "f", "sm_90", False
        )
    return numba.njit(signature)(function)


@pytest.mark.parametrize("gpu", [False, True])
def test_a_rewrite_sees_a_functions_ir_once_and_its_result_is_compiled(gpu):
    def original(x):
        while x > 9:
            x = last = x / 2
        return last + 0.25

    target, function, seen = numba_target(gpu=gpu), copied(original), {"blocks": []}

    def rewrite(block):
        seen["blocks"].append(block)
        for statement in block.find_insts(target.ir.Assign):
            if isinstance(statement.value, target.ir.Const) and statement.value.value == 0.25:
                statement.value = target.ir.Const(0.75, statement.loc)
        return block

    def choose(candidate, function_ir):
        if candidate is not function:
            return None
        seen["all"], seen["headers"] = (
            list(function_ir.blocks.values()),
            target.loop_headers(function_ir),
        )
        seen["unset"] = target.read_before_set(function_ir)
        return rewrite

    target.rewrite(choose)
    compiled = compile_for(gpu, function)
    assert "0d3FE8000000000000" in compiled if gpu else compiled(10) == 5.75
    assert sorted(seen["blocks"], key=id) == sorted(seen["all"], key=id)
    assert len(seen["headers"]) == 1
    assert seen["unset"] == {"last"}


@pytest.mark.parametrize("gpu", [False, True])
def test_a_failure_knows_its_line_and_leaves_the_function(gpu):
    target, lines = numba_target(gpu=gpu), []

    @target.intrinsic
    def fail(_, x):
        def lower(context, builder, _, values):
            lines.append(target.line_being_lowered())
            with builder.if_then(builder.fcmp_ordered("<", values[0], values[0].type(0))):
                target.fail(context, builder, KeyError, ("why",))
            return values[0]

        return x(x), lower

    compiled = compile_for(gpu, function := lambda x: fail(x))
    assert lines == [(__file__, function.__code__.co_firstlineno)]
    if gpu:
        assert "0d7FF8000000000000" in compiled  # the C wrapper's NaN
    else:
        assert compiled(1) == 1
        with pytest.raises(KeyError, match="why"):
            compiled(-1)


def test_a_storing_function_widens_each_number_of_a_result():
    function = device_code.device_function(copied(lambda x: (np.float32(x), (x > 0, 7))))
    signature = types.Tuple([types.float64, types.int64, types.int64])(types.float64)
    ptx = device_code.compiled(function, signature, "f", "sm_90", False, storing=True)
    wrapper = re.search(r"(?s)\) f\(.*?ret;", ptx)[0]
    assert re.findall(r"st\.[fbu]64\s+\[%\w+(\+\d+)?\]", wrapper) == ["", "+8", "+16"]
    assert "cvt.f64.f32" in wrapper


def test_both_targets_have_each_class_of_the_ir_that_we_name():
    sources = "".join(file.read_text() for file in Path(gl.__file__).parent.rglob("*.py"))
    names = set(re.findall(r"self\.ir\.([A-Z]\w+)", sources))
    assert "Assign" in names
    for target in (internals.CPU, device_code.GPU):
        assert names <= set(vars(target.ir))


def test_what_a_dispatcher_tells():
    def countdown(n, step=1):
        return n if n < 1 else lazy(n - step)

    during, lazy = [], numba.njit(countdown)
    internals.CPU.rewrite(
        lambda f, _: during.append(internals.is_being_compiled(lazy)) if f is countdown else None
    )
    assert internals.compiled_for(lazy, [types.int64]).signature.return_type == types.int64
    assert (set(during), internals.is_being_compiled(lazy)) == ({True}, False)
    assert internals.declared_signature(lazy) is None
    options = {"error_model": "numpy", **internals.NOT_FOR_PYTHON}
    safe = numba.njit(UNARY, **options)(lambda x: 1 / x)
    assert internals.declared_signature(safe) == UNARY
    assert not re.search("cpython|cfunc", safe.inspect_llvm(UNARY.args))
    assert not internals.may_raise(safe)
    assert internals.may_raise(numba.njit(UNARY)(lambda x: 1 / x))
    with pytest.raises(Exception, match="NRT required"):
        numba.njit(**internals.UNCOUNTED)(lambda n: np.empty(n))(1)


def test_functions_that_are_compiled_apart_are_named():
    def f(x):
        return x

    def into(x, out):
        pass

    class Boxed:
        def __init__(self):
            pass

    decorated = {
        ("f", "vectorize"): numba.vectorize(f),
        ("into", "guvectorize"): numba.guvectorize("()->()")(into),
        ("f", "cfunc"): numba.cfunc(UNARY)(f),
        ("f", "stencil"): numba.stencil(f),
        ("Boxed", "experimental.jitclass"): numba.experimental.jitclass([])(Boxed),
        None: numba.njit(f),
    }
    assert list(map(internals.compiled_apart, decorated.values())) == list(decorated)


def test_code_comes_back_from_our_cache():
    kept = {}
    first, second = numba.njit(lambda x: x + 1), numba.njit(lambda x: x + 2)
    for dispatcher in (first, second):
        internals.cache_with(dispatcher, kept.get, kept.__setitem__)
    assert [first(1), second(1), second(1.0)] == [2, 2, 3]
    assert len(kept) == 2


def test_typed_calls_are_found_in_helpers_too():
    helper = numba.njit(lambda x: np.round(x, decimals=2))
    outer = numba.njit(function := lambda a: helper(a.item()))
    outer(a := np.ones(1))
    line = function.__code__.co_firstlineno
    assert list(internals.typed_calls(outer, set())) == [
        ("item", (numba.typeof(a),), (), __file__, line),
        (np.round, (types.float64, types.int64), ("decimals",), __file__, line - 1),
    ]


def test_typed_operators_are_found_in_helpers_and_in_array_expressions():
    helper = numba.njit(lambda n: -n)
    outer = numba.njit(lambda a, n: (a * 2.0 + a, helper(n)))
    outer(a := np.ones(1), 1)
    found = {call.callee: call.kinds for call in internals.typed_operators(outer, set())}
    assert found.keys() == {None, operator.neg}
    assert numba.typeof(a) in found[None]


@pytest.mark.parametrize("gpu", [False, True, False, True])
def test_memory_is_reached_by_address_on_both_targets(gpu):
    view, store = internals.array_at(internals.ListedArray(types.float64, 2)), internals.store_at

    def corner(address):
        store(address + 40, 7.5)
        return view(address, (2, 3))[1:][0][2]

    compiled = compile_for(gpu, corner, types.float64(types.int64))
    memory = np.zeros(6)
    assert "st." in compiled if gpu else compiled(memory.ctypes.data) == memory[5] == 7.5


@pytest.mark.parametrize(
    ("function", "portable", "allocates"),
    [(lambda x: np.ones(int(x)).sum(), True, True), (lambda x: print((x,)) or x, False, False)],
)
def test_a_callee_is_copied_unless_it_needs_numbas_engine(function, portable, allocates):
    dispatcher = numba.njit(**internals.NOT_FOR_PYTHON)(function)
    compiled = internals.compiled_for(dispatcher, [types.float64])
    assert internals.CompiledCallee(compiled).portable == portable
    assert internals.may_allocate(dispatcher) == allocates
    assert internals.has_symbols(["NRT_Free"])
    assert not internals.has_symbols(["gpulab_has_no_such_symbol"])


def test_what_an_intrinsic_reads_of_arrays():
    @intrinsic
    def facts(_, a, b, flat):
        def lower(context, builder, signature, values):
            shared = internals.overlap(context, builder, (a, values[0]), (b, values[1]))
            found = internals.shape_of(context, builder, a, values[0])
            found += [internals.size_of_flat(context, builder, flat, values[2])]
            found += [context.cast(builder, shared, types.boolean, types.intp)]
            return context.make_tuple(builder, signature.return_type, found)

        return types.UniTuple(types.intp, 4)(a, b, flat), lower

    f, x = numba.njit(lambda a, b: facts(a, b, a.flat)), np.ones((4, 3))
    assert [f(x[:2], other) for other in (x[:2], x[1:3], x[2:])] == [
        (2, 3, 6, n) for n in (0, 1, 0)
    ]


def test_a_returned_array_is_counted_and_a_borrowed_one_is_not():
    @intrinsic
    def same(_, a):
        return a(a), lambda context, builder, _, given: internals.returned(
            context, builder, a, given[0]
        )

    f, x = numba.njit(lambda a: same(a)[0] + internals.borrowed(a, (2,))[-1]), np.arange(3.0)
    assert f(x) == 1
    before = sys.getrefcount(x)
    f(x)
    assert sys.getrefcount(x) == before


# Numba alone gets each of these wrong, and 0.0 ** -2 raises.
USERS = """
import numba, numpy as np
from types import ModuleType

def remainders(n): return np.fmod(-7 * n, 3), np.fmod(np.array([-7 * n]), 3)[0]
def quotient(n): return np.floor_divide(n, 0.1)
def power(n): return 0.0 ** -n + pow(0.0, -n)

def state():
    answers = []
    for f in (remainders, quotient, power):
        try: answers.append(numba.njit(error_model="numpy")(f)(1))
        except ZeroDivisionError: answers.append(None)
    vars(np).pop("row_stack", None)  # as NumPy 2.5 has
    return answers

def names(): return {k: id(v) for k, v in vars(np).items() if not isinstance(v, ModuleType)}

before = state(), names()
import gpulab as gl
assert gl.cfunc("float64(float64)")(lambda x: np.exp(x)).ptx
assert gl.get({"r": (lambda n: (*remainders(n), quotient(n), power(n)), 1)}, "r") == (-1, -1, 9, np.inf)
assert names() == before[1]
assert state() == before[0], before[0]
"""


def test_the_users_numpy_and_njit_are_as_they_were():
    done = subprocess.run([sys.executable, "-c", USERS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_the_users_device_code_is_numba_cudas():
    def rounded(x):
        return round(x, int(x))

    limit = "0d4340000000000000"  # 2**53, from which ours keeps x as it is
    assert limit in gl.cfunc(UNARY)(rounded).ptx
    assert limit not in compile_for(True, rounded)
    assert gl.cfunc(UNARY)(lambda x: np.exp(x)).ptx
    assert np.exp not in device_code.ufuncs.ufunc_db()


def test_a_users_helper_that_we_compile_first_stays_numbas():
    helper = numba.njit(lambda n: np.floor_divide(n, 0.1))
    ours = PythonCode(lambda n: (np.floor_divide(n, 0.1), helper(n))).dispatcher
    assert ours(1.0) == (9, numba.njit(helper.py_func)(1.0))


def test_an_inner_function_is_mended_with_its_own():
    def outer(x):
        def inner(y):
            return np.floor_divide(y, 0.1)

        return sum([inner(x) for _ in range(2)])

    assert PythonCode(outer).dispatcher(1.0) == 18


def test_max_and_min_on_the_gpu_are_not_cudas_which_skip_a_nan():
    ptx = gl.cfunc("float64(float64, float64)")(lambda x, y: max(x, y) * min(x, y)).ptx
    assert re.findall(r"setp\.(\w+)\.f64|\b(?:max|min)\.f64", ptx) in (["gt", "lt"], ["lt", "gt"])
