"""A cfunc gives the CPU's answers on the GPU, linked or through a pointer, whatever it needs."""

import io
import math

import numpy as np
import pytest
from elftools.elf.elffile import ELFFile
from support import define

import gpulab as gl
from gpulab.backends.cuda import contexts, cubin, driver


def calls(module, arguments, names):
    return [f"{module}.{name}({arguments})" for name in names.split()]


OPERATORS = [f"x {sign} y" for sign in "+ - * / // % < <= == != > >=".split()]  # noqa: SIM905
BUILTINS = [
    "-x",
    "abs(x)",
    "bool(x)",
    "max(x, y)",
    "min(x, y)",
    "divmod(x, y)[0]",
    "divmod(x, y)[1]",
]
# Each expression, with the arguments for which it is defined. Outside them, C gives no answer.
FITS = "abs(x) < 2.0**63"
FLOATS = dict.fromkeys([
    *calls("math", "x", """acos acosh asin asinh atan atanh cos cosh degrees erf erfc exp exp2 expm1
        fabs gamma isfinite isinf isnan lgamma log log10 log1p log2 radians sin sinh sqrt tan tanh"""),
    *calls("math", "x, y", "atan2 copysign hypot nextafter pow"),
    *calls("np", "x", """abs arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conjugate cos
        cosh deg2rad degrees exp exp2 expm1 fabs float32 floor isfinite isinf isnan log log10 log1p
        log2 logical_not negative positive rad2deg radians reciprocal sign signbit sin sinh sqrt
        square tan tanh trunc"""),
    *calls("np", "x, y", """add arctan2 copysign divide equal float_power floor_divide fmax fmin fmod
        greater greater_equal hypot less less_equal logaddexp logaddexp2 logical_and logical_or
        logical_xor maximum minimum multiply not_equal power remainder subtract"""),
    *OPERATORS, *BUILTINS, "x ** y", "x ** 3", "x ** -2", "x ** 0.5", "round(x, 2)",
    "math.frexp(x)[0]", "math.frexp(x)[1]", "math.ldexp(x, 3)", "abs(complex(x, y))",
], "True") | dict.fromkeys(
    ["int(x)", "round(x)", "math.floor(x) + 0", "math.ceil(x) + 0", "math.trunc(x) + 0"], FITS
)  # fmt: skip
INTEGERS = dict.fromkeys([
    *OPERATORS, *BUILTINS, "x & y", "x | y", "x ^ y", "~x", "float(x)",
    *calls("math", "x", "exp log sqrt"),
    *calls("np", "x", "abs exp invert log sign sqrt square"),
    *calls("np", "x, y", """bitwise_and bitwise_or bitwise_xor divide floor_divide fmod gcd lcm
        maximum minimum remainder"""),
], "True") | dict.fromkeys([
    "x << y", "x >> y", "np.left_shift(x, y)", "np.right_shift(x, y)", "x ** y", "np.power(x, y)"
], "0 <= y < 32") | dict.fromkeys(
    ["1.5 ** y", "math.pow(1.5, y)", "math.ldexp(1.5, y)"], "-2000 < y < 2000"
)  # fmt: skip
C_TYPES = {"float64": "double", "float32": "float", "int64": "long long", "int32": "int"}


def edge_pairs(dtype):
    if dtype.startswith("float"):
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 1e-20, 0.1, 0.5, 1, 1.5, 2, 2.5, 3]
        sizes += [30.25, 200, 1e6 + 0.5, 1e22, limits.max, math.inf]
        values = [*sizes, *(-float(size) for size in sizes), math.nan]
    else:
        limits = np.iinfo(dtype)
        values = [
            0,
            1,
            2,
            3,
            7,
            31,
            1000,
            limits.max // 3,
            limits.max,
            -1,
            -2,
            -7,
            -1000,
            limits.min,
        ]
    return [each.ravel() for each in np.meshgrid(*[np.array(values, dtype)] * 2, indexing="ij")]


def chooser(dtype, table):
    """One cfunc for a whole table: its first argument chooses the expression."""
    lines = [
        f"    if which == {number} and {domain}: return np.float64({expression})\n"
        for number, (expression, domain) in enumerate(table.items())
    ]
    f = define(f"def f(which, x, y):\n{''.join(lines)}    return 0.0", math=math, np=np)["f"]
    return gl.cfunc(f"float64(int32, {dtype}, {dtype})")(f)


def on_the_cpu(f, count, x, y):
    pairs = list(zip(x.tolist(), y.tolist(), strict=True))
    return np.array([[f.ctypes(which, *pair) for pair in pairs] for which in range(count)])


def differences(table, x, y, got, wanted, dtype):
    """The first of each expression. Two libraries of functions differ in their last few bits."""
    limits = np.finfo(dtype if dtype.startswith("float") else "float64")
    sides = np.clip([got, wanted], limits.min, limits.max)  # infinity is one bit past the largest
    close = np.isclose(*sides, 64 * limits.eps, 2 * limits.smallest_subnormal, equal_nan=True)
    return [
        f"{expression} at {x[i]}, {y[i]} is {got[row, i]}, not {wanted[row, i]}"
        for row, expression in enumerate(table)
        for i in np.flatnonzero(~close[row])[:1]
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", C_TYPES)
def test_every_function_on_edge_values(dtype):
    table = FLOATS if dtype.startswith("float") else INTEGERS
    f, (x, y), number = chooser(dtype, table), edge_pairs(dtype), C_TYPES[dtype]
    rest = f"""const {number}* x, const {number}* y, double* out) {{
        out[blockIdx.y * gridDim.x + blockIdx.x] = f(blockIdx.y, x[blockIdx.x], y[blockIdx.x]); }}"""
    pointer = f'extern "C" __global__ void k(double (*f)(int, {number}, {number}), {rest}'
    outs, grid = gl.xp.zeros((3, len(table), len(x))), (len(x), len(table))
    given = gl.asarray(x), gl.asarray(y)
    foreign = gl.xp.RawKernel(pointer, "k", options=("-rdc=true",))
    foreign(grid, (1,), (np.uint64(f.gpu_address), *given, outs[0]))
    gl.CudaModule(pointer)["k"][grid, 1](f, *given, outs[1])
    gl.CudaModule(f"__global__ void k({rest}", link={"f": f})["k"][grid, 1](*given, outs[2])
    wanted = on_the_cpu(f, len(table), x, y)
    assert [differences(table, x, y, got, wanted, dtype) for got in outs.get()] == [[]] * 3


@pytest.mark.parametrize("dtype", ["float64", "int64"])
def test_remainders_and_quotients_are_numpys(dtype):
    table = dict.fromkeys(calls("np", "x, y", "fmod remainder") + ["x % y"], "True")
    table["np.floor_divide(x, y)"] = "True" if dtype == "float64" else "y != -1"
    x, y = edge_pairs(dtype)
    with np.errstate(all="ignore"):
        wanted = np.array([np.fmod(x, y), x % y, x % y, x // y], "f8")
    wanted[3, (y == -1) & (dtype == "int64")] = 0
    got = on_the_cpu(chooser(dtype, table), len(table), x, y)
    assert differences(table, x, y, got, wanted, dtype) == []


def test_a_negative_power_of_zero_is_infinite():
    f = gl.cfunc("float64(float64, int64)")(lambda x, n: x**n + x**-2)
    assert [f(0, -1), f(2, -1), f(2, 3)] == [math.inf, 0.75, 8.25]


TABLE = np.arange(8200.0)  # more than constant memory holds


def ordinary(x):
    return (x + 1) ** x + x % 0.3 + math.atan2(x, 2) + math.sqrt(x) + TABLE[int(x * 2000)]


@pytest.fixture(scope="module")
def compiled():
    return gl.cfunc("float64(float64)")(ordinary)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_the_code_behind_a_pointer_keeps_its_callees_and_uses_no_constant_bank(compiled, arch):
    image = compiled.addressable(arch)
    sections = [each.name for each in ELFFile(io.BytesIO(image.cubin)).iter_sections()]
    assert any("sqrt" in name for name in sections)
    assert any("pow" in name for name in sections)
    assert [name for name in sections if "constant" in name] == [".nv.constant0.take_address"]
    assert cubin.stack_bytes(image.cubin, "take_address") > 0


def test_what_the_gpu_has_no_room_for_is_named(compiled):
    with pytest.raises(gl.CompileError, match="Global arrays .* 65,600 B"):  # noqa: RUF043
        gl.CudaModule("__global__ void k(double* x) { *x = f(*x); }", link={"f": compiled})
    recursive = define("def f(n): return 1.0 if n < 2 else f(n - 1) + f(n - 2)")["f"]
    with pytest.raises(gl.CompileError, match="line 1: f is recursive"):
        gl.cfunc("float64(float64)")(recursive).addressable("sm_90")


def with_variables(count):
    """A function that keeps so many values at once, most of them on its stack."""
    names = [f"v{i}" for i in range(count)]
    lines = [f"{name} = x + {i}" for i, name in enumerate(names)] + ["for _ in range(int(x) + 3):"]
    lines += [f"    {name} = 0.5 * {name} + 0.25 * {names[i - 7]}" for i, name in enumerate(names)]
    lines += [f"x += {name}" for name in names] + ["return x"]
    return define(
        "def f(x):\n    " + "\n    ".join(["x = ordinary(x) % 4", *lines]), ordinary=ordinary
    )["f"]


def caller(doubles):
    """A kernel with a stack and constant memory of its own."""
    return f"""
        __constant__ double own[64] = {{-1, -2, -3}};
        extern "C" __global__ void k(double (*f)(double), const double* x, double* y) {{
          int i = blockIdx.x * blockDim.x + threadIdx.x;
          volatile double kept[{doubles}];
          for (int j = 0; j < {doubles}; ++j) kept[j] = j;
          y[i] = f(x[i]) + 0 * own[i % 64];
          for (int j = 0; j < {doubles}; ++j) y[i] += kept[j] - j;
        }}"""


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("variables", "doubles", "way"),
    [(50, 120, "foreign"), (120, 120, "foreign"), (30, 500, "cfunc"), (30, 500, "address")],
)
def test_the_stack_holds_both_the_kernel_and_the_function(variables, doubles, way):
    with contexts.current(0):
        gl.xp.cuda.runtime.deviceSetLimit(driver.api().CUlimit.CU_LIMIT_STACK_SIZE, 1024)
    f, x = gl.cfunc("float64(float64)")(with_variables(variables)), np.linspace(0, 4, 2**16)
    arrays = gl.asarray(x), gl.xp.zeros(len(x))
    if way == "foreign":
        kernel = gl.xp.RawKernel(caller(doubles), "k", options=("-rdc=true",))
        kernel((64,), (1024,), (np.uint64(f.gpu_address), *arrays))
    else:
        gl.CudaModule(caller(doubles))["k"][64, 1024](
            f if way == "cfunc" else f.gpu_address, *arrays
        )
    np.testing.assert_allclose(arrays[1].get()[::97], [*map(f, x[::97])], rtol=1e-9)


@pytest.mark.gpu
def test_a_function_of_pointers_with_no_result():
    @gl.cfunc("void(CPointer(float32), int8, boolean)")
    def root(x, i, negate):
        x[i] = math.sqrt(x[i]) / (-3 if negate else 3)

    source = "__global__ void k(void (*f)(float*, signed char, bool), float* x) { f(x, 1, true); }"
    gl.CudaModule(source)["k"][1, 1](root, x := gl.xp.full(2, 81, "f4"))
    assert x.tolist() == [81, -3]
