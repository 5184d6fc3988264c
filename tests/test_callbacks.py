import ctypes
import gc
import math
import pickle
import shutil
import subprocess

import numpy as np
import pytest
from numba import carray, types
from support import define

import gpulab as gl


def square(x):
    return x * x


@gl.cfunc("float64(float64)")
def bell(x):
    return math.exp(-square(x))


@gl.cfunc("float64(CPointer(float64), int32)")
def norm2(x, n):
    total = 0.0
    for i in range(n):
        total += square(x[i])
    return math.sqrt(total)


@gl.cfunc("void(CPointer(float32), int64, float32)")
def fill(out, n, value):
    carray(out, n)[:] = value


# A signature, a body in x and y, the arguments, and what C's rules make of them.
TYPED = [
    ("float32(float32, float32)", "x * 1.0 / y", (1, 3), np.float32(1 / 3)),
    ("float64(float32, float64)", "x + y", (0.1, 0), float(np.float32(0.1))),
    ("int32(int32, int32)", "x * y", (2**20 + 1, 2**12), 2**12),
    ("int8(int8, uint8)", "x + y", (-3, 250), -9),
    ("uint16(int16, int64)", "x // y", (-7, 2), 65532),
    ("int64(float64, boolean)", "x if y else 0.0", (-2.7, True), -2),
    ("boolean(uint64, uint64)", "x > y", (2**63 + 1, 5), True),
    ("float64(int32, int32)", "x / y", (1, 0), math.inf),
]


def typed(signature, body):
    return gl.cfunc(signature)(define(f"def f(x, y): return {body}")["f"])


@pytest.mark.parametrize(("signature", "body", "args", "expected"), TYPED)
def test_the_declared_types_hold(xp, signature, body, args, expected):
    f = typed(signature, body)
    assert f(*args) == expected
    result, listed = f.declaration[:-2].split(" f(")
    x, y = listed.split(", ")
    source = f"__global__ void k(double* out, {x} x, {y} y) {{ {result} r = f(x, y); *out = r; }}"
    call = gl.CudaModule(source, link={"f": f})["k"][1, 1].bind(out := xp.zeros(1), *args)
    if xp is not np:
        call()
        assert float(out[0]) == expected


def test_the_types_hold_for_a_compiled_caller_too():
    narrow = typed("int8(float32, int32)", "x + y")
    assert gl.cfunc("float64(float64)")(lambda x: narrow(x, 200) / 2)(0.5) == -28


def test_numpys_functions_of_scalars_work_on_both_sides(xp):
    unary = "exp exp2 expm1 log log1p sqrt abs fabs square sign floor ceil tanh arctan isnan"
    terms = [f"np.{name}(x)" for name in unary.split()]
    terms += [f"np.{name}(x, 0.3)" for name in ("power", "maximum", "minimum", "fmod", "hypot")]
    plain = define(f"def f(x): return {' + '.join(terms)}", np=np)["f"]
    f = gl.cfunc("float64(float64)")(plain)
    assert f(1.7) == pytest.approx(plain(1.7), rel=1e-14)
    module = gl.CudaModule("__global__ void k(double* x) { *x = f(*x); }", link={"f": f})
    if xp is not np:
        module["k"][1, 1](x := xp.full(1, 1.7))
        assert float(x[0]) == pytest.approx(plain(1.7), rel=1e-14)


def test_pointers_take_arrays_and_ctypes_pointers():
    x, out = np.array([3.0, 4.0]), np.zeros(3, "f4")
    assert norm2(x, 2) == norm2(x.ctypes.data_as(ctypes.POINTER(ctypes.c_double)), n=2) == 5
    assert fill(out, 2, 7) is None
    assert out.tolist() == [7, 7, 0]


def test_declarations_and_device_code_need_no_gpu():
    assert norm2.declaration == "double norm2(double*, int);"
    assert fill.declaration == "void fill(float*, long long, float);"
    assert ".visible .func fill(" in fill.ptx  # it returns nothing
    assert isinstance(bell.ltoir, bytes)
    assert bell.ltoir != norm2.ltoir
    assert gl.cfunc(types.int32())(lambda: 3).declaration == "int lambda();"


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_a_cpp_library_calls_the_cpu_address(tmp_path):
    (tmp_path / "simpson.cpp").write_text(f"""
        {bell.declaration}
        extern "C" double simpson(decltype(bell)* f, double a, double b, int n) {{
          double h = (b - a) / n, sum = f(a) + f(b);
          for (int i = 1; i < n; ++i) sum += f(a + i * h) * (i % 2 ? 4 : 2);
          return sum * h / 3;
        }}""")
    command = ["g++", "-O2", "-shared", "-fPIC", "simpson.cpp", "-o", "simpson.so"]
    subprocess.run(command, cwd=tmp_path, check=True)
    simpson = ctypes.CDLL(tmp_path / "simpson.so").simpson
    simpson.restype = ctypes.c_double
    simpson.argtypes = [ctypes.c_void_p, ctypes.c_double, ctypes.c_double, ctypes.c_int]
    assert simpson(bell.cpu_address, -8, 8, 400) == pytest.approx(math.sqrt(math.pi), rel=1e-12)


def test_scipy_takes_it_as_a_low_level_callable():
    scipy = pytest.importorskip("scipy")
    value, _ = scipy.integrate.quad(scipy.LowLevelCallable(bell.ctypes), -np.inf, np.inf)
    assert value == pytest.approx(math.sqrt(math.pi))


def through_pointer(address, x):
    source = """extern "C" __global__ void apply(double (*f)(double), const double* x, double* y) {
                  int i = blockIdx.x * blockDim.x + threadIdx.x;
                  y[i] = f(x[i]);
                }"""
    y = gl.xp.empty(len(x))
    gl.xp.RawKernel(source, "apply", options=("-rdc=true",))(
        (len(x) // 256,), (256,), (np.uint64(address), x, y)
    )
    return y.get()


@pytest.mark.gpu
def test_a_foreign_kernel_calls_the_gpu_address():
    x = gl.xp.linspace(-2, 2, 1024)
    np.testing.assert_allclose(through_pointer(bell.gpu_address, x), np.exp(-(x.get() ** 2)))


@pytest.mark.gpu
def test_the_gpu_address_of_a_function_that_wants_many_registers():
    names = [f"v{i}" for i in range(30)]
    source = f"""
        def f(x):
            {", ".join(names)} = {", ".join(f"x + {i}" for i in range(30))}
            for _ in range(int(x) + 3):
                {", ".join(names)} = {", ".join(f"math.sin({n}) + v0" for n in names[1:] + names[:1])}
            return {" + ".join(names)}
    """
    f = gl.cfunc("float64(float64)")(define(source, math=math)["f"])
    x = np.linspace(0, 4, 2**16)
    found = through_pointer(f.gpu_address, gl.xp.asarray(x))
    np.testing.assert_allclose(found[::97], [f(each) for each in x[::97]], atol=1e-9)


def test_addresses_outlive_a_new_run_of_the_cell(xp, shell):
    cell = "import gpulab as gl\nK = {}\n@gl.cfunc('float64(float64)')\ndef f(x): return K * x"
    shell.ok(cell.format(2))
    old = shell.ns["f"]
    addresses = old.cpu_address, xp is not np and old.gpu_address
    shell.ok(cell.format(3))
    gc.collect()
    assert ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(addresses[0])(5) == 10
    assert shell.ns["f"](5) == 15
    if xp is not np:
        assert through_pointer(shell.ns["f"].gpu_address, xp.ones(256))[0] == 3
        assert through_pointer(addresses[1], xp.ones(256))[0] == 2


def test_both_sides_keep_the_globals_of_the_definition():
    space = define("def f(i): return TABLE[i] * K", TABLE=np.array([1.0, 2.0]), K=1.5)
    f, same = (gl.cfunc("float64(int32)")(space["f"]) for _ in range(2))
    before = same.ptx
    space["TABLE"][:], space["K"] = 0, 77.0
    assert f(1) == 3
    for bits in ("3FF8000000000000", "0, 0, 0, 0, 0, 0, 240, 63"):
        assert bits in before
        assert bits in f.ptx


def test_it_pickles():
    assert pickle.loads(pickle.dumps(bell))(1) == bell(1)


def test_a_keyword_only_parameter_is_named():
    with pytest.raises(gl.CompileError, match="`c` is keyword-only"):
        gl.cfunc("float64(float64)")(define("def f(x, *, c=2.0): return x * c")["f"])


def test_a_name_that_cpp_reserves_is_changed():
    function = gl.cfunc("float64(float64)")(define("def register(x): return x")["register"])
    assert function.declaration == "double register_(double);"


@pytest.mark.parametrize(
    ("body", "words", "line"),
    [
        ("return nope(x)", "`nope` is not defined", 5),
        ("return math.nope(x)", "nope", 5),
        ("return LIST[0]", "`LIST` is a list", 5),
        ("return helper(x)", "can't be compiled for the types", 3),
        ("return open('file')", "`open` can't be compiled", 5),
        ("assert x > 0; return x", "`raise` and `assert`", 5),
        ("return x, x", "and float64 is needed", 4),
        ("x += 1", "returns nothing", 4),
        ("if x: return x", "One path", 4),
    ],
)
def test_code_that_cannot_compile(body, words, line):
    f = define(
        f"\ndef helper(x):\n    return x + 'a'\ndef f(x):\n    {body}\n", math=math, LIST=[1]
    )["f"]
    with pytest.raises(gl.CompileError, match=words) as caught:
        gl.cfunc("float64(float64)")(f)
    assert caught.value.line == line
    assert len(str(caught.value)) < 250


def test_code_that_only_the_cpu_can_compile():
    f = gl.cfunc("float64(int32)")(lambda n: np.ones(n).sum())
    assert f(3) == 3
    with pytest.raises(gl.CompileError, match="can't make new arrays"):
        _ = f.ptx
    dot = gl.cfunc("float64(CPointer(float64))")(lambda x: carray(x, 2) @ carray(x, 2))
    with pytest.raises(gl.CompileError, match="Loop over the elements"):
        _ = dot.ptx


@pytest.mark.parametrize(
    "call",
    [
        "np.round(x, decimals=1)",
        "np.rint(x)",
        "np.ldexp(x, 2)",
        "np.spacing(x)",
        "np.interp(x, array, array)",
        "np.random.random()",
        "array.max()",
    ],
)
def test_a_numpy_function_that_the_gpu_lacks_is_named(call):
    source = f"def f(x): return np.exp(x) + helper(np.abs(x))\ndef helper(x):\n    return {call}"
    f = gl.cfunc("float64(float64)")(define(source, np=np, array=np.arange(3.0))["f"])
    assert f(1) > 0
    with pytest.raises(gl.CompileError) as caught:
        gl.CudaModule("__global__ void k(double* x) { *x = f(*x); }", link={"f": f})
    name = call.partition("(")[0]
    assert caught.value.message.startswith(f"`{name}` can't be compiled for the GPU")
    assert caught.value.line == 3


@pytest.mark.parametrize(
    ("signature", "words"),
    [
        ("float64(float65)", "`float65`"),
        ("float64(float64[:])", "no array types"),
        ("float64(float64", "The signature is"),
        ("complex128(float64)", "no type for complex128"),
        ("__import__('os')", "isn't one of Numba's types"),
        (square, "missing"),
        ("float64(float64, float64)", r"square\(x\) is given 2"),
        ("void(float64)", "not void"),
    ],
)
def test_bad_signatures(signature, words):
    with pytest.raises(gl.CompileError, match=words):
        gl.cfunc(signature)(square)


@pytest.mark.parametrize(
    ("args", "words"),
    [
        ((np.ones(2, "f4"), 2), "array of float32"),
        ((np.ones(4)[::2], 2), "gaps"),
        ((np.ones(2), 2.5), "Pass an integer"),
        ((np.ones(2), 2**31), "It holds"),
        (([1.0], 1), "norm2"),
        ((np.ones(2),), "missing"),
    ],
)
def test_bad_arguments(args, words):
    with pytest.raises(gl.LaunchError, match=words):
        norm2(*args)


def test_the_gpu_address_says_that_it_needs_a_gpu():
    from gpulab.runtime import devices

    if not devices.why_no_gpu():
        pytest.skip("there is a GPU")
    with pytest.raises(gl.DeviceError, match="needs a GPU"):
        _ = bell.gpu_address
