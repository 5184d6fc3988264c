import math
import pickle

import numpy as np
import pytest
from ipython_shell import open_tab
from support import assert_equal

import gpulab as gl
from gpulab.measure.copies import without_data
from gpulab.measure.safe import launch_safely
from gpulab.runtime.call import intercepted

SOURCE = """
#include <cuda_fp16.h>
struct Shift { int by; float scale; };

extern "C" __global__ void __launch_bounds__(256)
apply(const double* __restrict__ x, double* out, int n) {  // one, two
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) out[i] = wave(x + i, 1);
}

__global__ void reverse(float* x) {
  extern __shared__ float dynamic[];
  __shared__ float fixed[64];
  dynamic[threadIdx.x] = fixed[threadIdx.x] = x[threadIdx.x];
  __syncthreads();
  x[threadIdx.x] = (dynamic[63 - threadIdx.x] + fixed[63 - threadIdx.x]) / 2;
}

namespace lab {
template <class T> __global__ void shift(T* x, Shift s, bool on, const void*) {
  if (on) x[threadIdx.x] = (float(x[threadIdx.x]) + s.by) * s.scale;
}
}
"""


@gl.cfunc("float64(CPointer(float64), int32)")
def wave(x, n):
    return n * math.exp(x[0]) + 1


@pytest.fixture(scope="module")
def module():
    return gl.CudaModule(SOURCE, link={"wave": wave})


def apply_call(module, n=1000):
    grid = lambda args: -(-args["n"] // 256)
    return module["apply"][grid, 256].bind(gl.xp.linspace(0, 1, n), gl.xp.zeros(n), n=n)


def test_the_compiler_gives_the_parameters(module):
    assert module.names == ["apply", "reverse", "lab::shift"]
    assert str(module["apply"]) == "apply(const float64* x, float64* out, int32 n)"
    assert str(module["lab::shift<__half>"]).endswith(
        "(float16* x, struct s, bool on, const void* arg3)"
    )


def test_a_call_knows_its_grid_and_its_effects(xp, module):
    call = apply_call(module)
    assert isinstance(call, gl.Call)
    assert (call.grid, call.replace(n=10).grid, call.replace(block=32).block) == ((4,), (1,), (32,))
    assert [{a.name for a in arrays} for arrays in call.effects()] == [{"x", "out"}, {"out"}]
    seen = []
    with intercepted(lambda call, proceed: seen.append(call)):
        module["apply"][4, 256](*call.args.values())
    assert repr(seen) == "[<Call apply[4](x=float64[1000], out=float64[1000], n=1000)>]"
    again = pickle.loads(pickle.dumps(without_data(call))).on(call.args)
    assert gl.inspect(again) == gl.inspect(call)


def test_a_module_that_is_pickled_twice_keeps_its_functions(module):
    again = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(module))))
    assert (again.link.keys(), again.fingerprint) == (module.link.keys(), module.fingerprint)


def test_inspect_shows_the_function_inlined(xp, module):
    found = gl.inspect(apply_call(module))
    assert (found.threads, found.shared_bytes, found.spill_bytes, found.tile_ir) == (256, 0, 0, "")
    assert "DFMA" in found.sass
    assert "CALL" not in found.sass
    assert "BAR" not in found.sass  # that is another kernel's
    assert ".entry apply" in found.ptx
    assert any("stay idle" in line for line in found.advice)
    assert gl.inspect(apply_call(module), arch="sm_120").arch == "sm_120"


def test_inspect_counts_both_kinds_of_shared_memory(xp, module):
    call = module["reverse"][1, 64, 100_000].bind(xp.zeros(64, "f4"))
    found = gl.inspect(call, arch="sm_90")
    assert (found.shared_bytes, found.limiter, found.blocks_per_sm) == (100_256, "shared", 2)
    assert not any("hint" in line or "tile" in line for line in found.advice)
    with pytest.raises(gl.LaunchError, match="300,256 B of shared memory; sm_90 has 232,448"):
        gl.inspect(call.replace(shared_bytes=300_000), arch="sm_90")


def test_a_launch_says_that_it_needs_a_gpu(module):
    for job in (apply_call(module), lambda: gl.bench(apply_call(module))):
        with pytest.raises(gl.DeviceError, match="needs a GPU"):
            job()


def test_recorded_launches_depend_through_pointers_that_write(xp, module):
    x, a, b, c = (xp.zeros(256) for _ in range(4))
    with gl.Graph.record() as graph:
        for source, target in ((x, a), (x, b), (a, c)):
            module["apply"][1, 256](source, target, 256)
    assert graph.dependencies == {0: set(), 1: set(), 2: {0}}
    if xp is not np:
        graph.compile().run()
        np.testing.assert_allclose(c.get(), math.exp(2) + 1)


@pytest.mark.gpu
def test_launches(module):
    xp, call = gl.xp, apply_call(module)
    timing = gl.bench(call)
    assert timing.device != "cpu"
    assert not call.args["out"].any()
    call()
    np.testing.assert_allclose(call.args["out"].get(), np.exp(np.linspace(0, 1, 1000)) + 1)
    module["reverse"][1, 64, 100_000](x := xp.arange(64, dtype="f4"))
    assert_equal(x, np.arange(63, -1, -1))
    shift = np.array((3, 0.5), [("by", "i4"), ("scale", "f4")])[()]
    module["lab::shift<__half>"][1, 4](x := xp.ones(4, "f2"), shift, True, None)
    assert_equal(x, np.full(4, 2))
    with pytest.raises(gl.LaunchError, match="allow 256"):
        call.replace(block=512)()
    with pytest.raises(gl.DeviceError, match="on the host"):
        module["reverse"][1, 64, 256](np.zeros(64, "f4"))


@pytest.mark.gpu
def test_a_launch_goes_on_the_stream_of_its_tensors(module):
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros(2**24, dtype=torch.float64, device="cuda").cumsum(0).add(1)
        module["apply"][2**16, 256](x, out := torch.empty_like(x), 2**24)
        assert out[-1].item() == pytest.approx(math.e + 1)


def test_a_function_pointer_takes_a_cfunc_or_an_address(xp):
    source = "__global__ void k(double (*f)(double*, int), double* x) { *x = f(x, 3) + g(x, INT); }"
    module = gl.CudaModule(source, link={"g": wave}, options=["-DINT=1"])
    call = module["k"][1, 1].bind(wave, x := xp.zeros(1))
    assert "CALL.ABS" in gl.inspect(call).sass
    if xp is not np:
        call()
        assert float(x[0]) == 6
        call.replace(f=wave.gpu_address)()
        assert float(x[0]) == pytest.approx(4 * math.exp(6) + 2)


@pytest.mark.gpu
def test_a_safe_launch_survives_a_fault(module):
    launch_safely(call := apply_call(module))
    assert float(call.args["out"][0]) == 2
    bad = gl.CudaModule("__global__ void k(int* x) { *x = 1; __trap(); }")
    with pytest.raises(gl.LaunchError, match="unchanged"):
        launch_safely(bad["k"][1, 1].bind(x := gl.xp.zeros(1, "i4")))
    assert int(x[0]) == 0


X = np.zeros(8)


@pytest.mark.parametrize(
    ("shape", "args", "words"),
    [
        ((1, 8), (X, X), "lacks its argument `n`"),
        ((1, 8), (X, X, 8, 8), "takes 3 arguments"),
        ((1, 8), (X.astype("f4"), X, 8), r"`x` is declared const float64\*, but got .* float32"),
        ((1, 8), (X, X[::2], 4), "gaps"),
        ((1, 8), (X, np.frombuffer(bytes(64)), 8), "read-only"),
        ((1, 8), (X, 8, X), "Pass an array"),
        ((1, 8), (X, X, X), "got an array"),
        ((1, 8), (X, X, 8.0), "Pass an integer"),
        ((1, 8), (X, X, 2**31), "2147483647"),
        (1, (X, X, 8), "grid, block"),
        ((1.5, 8), (X, X, 8), "whole numbers"),
        (((1, 70_000), 8), (X, X, 8), "too large"),
        ((1, (64, 32)), (X, X, 8), "2048 threads"),
        ((1, 8, -1), (X, X, 8), "shared bytes"),
    ],
)
def test_bad_arguments(module, shape, args, words):
    with pytest.raises(gl.LaunchError, match=words):
        module["apply"][shape].bind(*args)


@pytest.mark.parametrize(
    ("name", "words"),
    [("aply", "apply, reverse"), ("shift", "template arguments"), ("a); int b", "not a kernel")],
)
def test_bad_kernel_names(module, name, words):
    with pytest.raises(gl.LaunchError, match=words):
        module[name]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("__global__ void k() { nope(); }", '"nope" is undefined'),
        ("__global__ void k() { int x }", 'expected a ";"'),
        ("__device__ int gone(); __global__ void k(int* x) { *x = gone(); }", "defines `gone`"),
        ('extern "C" __device__ float wave(double*, int);', r"which is `double wave\(const"),
        ('extern "C" __device__ double wave(double*, long long);', "doesn't match"),
        ("__device__ float wave(float); __global__ void k(float* x) { *x = wave(*x); }", "match"),
        ("__global__ void k(double* x) { *x = wave(x); }", "too few arguments"),
        (
            "__device__ double wave(double*, int) { return 0; } "
            "__global__ void k(double* x) { *x = wave(x, 1); }",
            "both linked and defined",
        ),
    ],
)
def test_errors_in_the_source_name_their_line(text, words):
    with pytest.raises(gl.CompileError, match=words) as caught:
        gl.CudaModule(f"// gone, wave\n\n{text}\n", link={"wave": wave})
    assert caught.value.line == 3
    assert str(caught.value).endswith(text)
    assert len(caught.value.message) < 250


def test_too_much_static_shared_memory():
    with pytest.raises(gl.CompileError, match="80,000 B of shared memory, and the limit is 49,152"):
        gl.CudaModule("__global__ void k(int* x) { volatile __shared__ int s[20000]; *x = s[*x]; }")


def test_the_source_may_repeat_the_declaration():
    for pointer in ("double*", "const double*"):
        source = f"""extern "C" __device__ double wave({pointer}, int);
                     __global__ void k({pointer} x, double* y) {{ *y = wave(x, 1); }}"""
        assert gl.CudaModule(source, link={"wave": wave}).names == ["k"]


def test_a_function_that_writes_takes_no_const_pointer():
    @gl.cfunc("void(CPointer(float64))")
    def clear(x):
        x[0] = 0

    with pytest.raises(gl.CompileError, match=r"void clear\(double\*\)"):
        gl.CudaModule("__global__ void k(const double* x) { clear(x); }", link={"clear": clear})


@pytest.mark.parametrize(
    ("link", "words"),
    [
        ({"f": math.sin}, "gl.cfunc"),
        ({"a b": wave}, "can't name"),
        ({"class": wave}, "can't name"),
        ({"exp": wave}, "already has `exp`"),
        ([wave], "maps names"),
    ],
)
def test_bad_links(link, words):
    with pytest.raises(gl.CompileError, match=words):
        gl.CudaModule("", link=link)


DEFINE = "import gpulab as gl\n@gl.cfunc('float32(float32)')\ndef f(x): return 2 * x"
CELL = "%%cuda lib --link f again=f\n__global__ void k(float* x) {\n  *x = again(f(*x));\n}"


def test_the_magic_binds_a_module_and_lists_its_kernels(xp, shell):
    shell.ok(DEFINE)
    outcome = shell.ok(CELL)
    assert isinstance(shell.ns["lib"], gl.CudaModule)
    assert "k(float32* x)" in outcome.text
    assert "registers" in outcome.text
    shown = shell.ok("x = gl.xp.ones(1, 'f4')\ndisplay(gl.inspect(lib['k'][1, 1].bind(x)))")
    code = open_tab(shown.panels[0], "Code")
    assert code.languages == ["PTX", "SASS"]
    assert [3, "  *x = again(f(*x));"] in code.source
    sass = gl.inspect(shell.ns["lib"]["k"][1, 1].bind(shell.ns["x"])).listings.sass
    assert 3 in {origin.line for origins in sass.origins for origin in origins}


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--safe --check"])
def test_a_launch_in_a_tile_cell_gets_a_panel(shell, flags):
    shell.ok(DEFINE)
    shell.ok(CELL)
    outcome = shell.ok(f"%%tile {flags}\nx = gl.xp.ones(1, 'f4')\nlib['k'][1, 1](x)")
    assert float(shell.ns["x"][0]) == 4
    assert "µs on the" in outcome.text
    [panel] = outcome.panels
    pages = {title: open_tab(panel, title) for title in panel.titles}
    assert list(pages) == ["Timing", "Occupancy", "Memory", "Code", "Checks", "Values"]
    assert "which CUDA C++ doesn" in pages["Values"].value
    assert "read and written" in pages["Memory"].value
    assert pages["Code"].listing


@pytest.mark.parametrize(
    ("cell", "words"),
    [
        ("%%cuda\nint x;", "NAME"),
        ("%%cuda 3d\nint x;", "variable"),
        ("%%cuda lib --link g\nint x;", "`g` is not defined"),
        ("%%cuda lib --fast\nint x;", "--fast"),
        ("%%cuda lib\n\n__global__ void k() { y; }", r'Cell \d+, line 3: identifier "y"'),
    ],
)
def test_a_bad_cell_stops_and_keeps_the_old_module(shell, cell, words):
    shell.ns["lib"] = "old"
    with pytest.raises(gl.Error, match=words):
        shell.ok(cell)
    assert shell.ns["lib"] == "old"
