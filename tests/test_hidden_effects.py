"""A launch that reaches memory other than its arrays' is never repeated, copied or reordered."""

import functools

import numpy as np
import pytest

import gpulab as gl
from gpulab.measure.safe import launch_safely

HEAD = """
__device__ int counter;
__device__ int aliased;
__device__ int* alias = &aliased;
__device__ int spilled;
__device__ const float table[4] = {1, 2, 3, 4};
__device__ float never_written[4] = {1, 2, 3, 4};
__constant__ float constants[4] = {1, 2, 3, 4};
struct Box { float* data; int n; };
struct Shape { virtual __device__ float area() { return 1; } };
__device__ __noinline__ void put(float* to, float value) { *to = value; }
__device__ __noinline__ float* next(float* p, int n) { return p + n; }
__device__ __noinline__ void tick() { counter++; }
__global__ void writer(int n) {
  counter = n; *alias = n;
  int* volatile slots[2] = {&spilled, nullptr};
  *slots[n] = n;
}
"""
FORM = "__global__ void k(float* x, const float* y, long long* t, int n, void* p) {{ {} }}"
VARIABLE, POINTER = "__device__ variable `{}`".format, "follows a pointer"

PLAIN = [
    "x[threadIdx.x] = y[blockIdx.x * n];",
    "x[t[0]] = y[t[1] - t[2]];",
    "for (float* q = x; q < x + n; q += 3) *q += 1;",
    "(n ? x : (float*)t)[1] = 2;",
    "float* q = n ? x : nullptr; if (q) *q = 1;",
    "atomicAdd(x + n, 1.f); atomicCAS((unsigned long long*)t, 0, n);",
    "((float4*)x)[n] = __ldg((const float4*)y);",
    "*(float*)((size_t)x & ~15ull) = 0;",
    "__shared__ float s[64]; s[n] = y[0]; __syncthreads(); x[0] = *(n ? s + 1 : x);",
    "extern __shared__ float s[]; put(s + n, 1); x[0] = s[0];",
    "float own[16]; for (int i = 0; i < n; ++i) own[i] = y[i]; x[0] = own[t[0]];",
    "put(next(x, n), 1);",
    "x[0] = table[n] + never_written[n] + constants[n];",
    "x[0] = sinf(y[0]) + pow((double)y[1], (double)y[2]) + tan((double)y[3]);",
    'printf("%d %s; [x]\\n", n, "a"); assert(n);',
    "t[0] = t[1] * n; t[2] = y - x;",
    "if (p) *(float*)p = 1;",
    'asm volatile("st.global.f32 [%0+4], %1;" :: "l"(x), "f"(1.f));',
    '__shared__ float s[4]; asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" :: '
    '"r"((unsigned)__cvta_generic_to_shared(s)), "l"(y)); x[0] = s[0];',
]
HIDDEN = {
    "x[0] = ++counter;": VARIABLE("counter"),
    "x[0] = counter;": VARIABLE("counter"),
    "x[0] = aliased;": VARIABLE("aliased"),
    "x[0] = spilled;": VARIABLE("spilled"),
    "tick();": VARIABLE("counter"),
    "t[0] = (long long)&counter;": VARIABLE("counter"),
    "static int calls; x[0] = ++calls;": "a static variable of `n[0-9]+::k`",
    "((float*)t[0])[n] += 1;": POINTER,
    "x[0] = *(float*)t[0];": POINTER,
    "*(n ? x : (float*)t[0]) = 1;": POINTER,
    "float* q = x; for (int i = 0; i < n; ++i) { *q = 1; q = (float*)t[i]; }": POINTER,
    "for (long long i = 0; i < n; ++i) ((volatile float*)t[0])[i] = 1;": POINTER,
    "((float*)t[0])[y - x] = 1;": POINTER,
    "put(next((float*)t[0], n), 1);": POINTER,
    "atomicAdd((int*)t[0], 1);": POINTER,
    "*(float*)0x7f0000000000 = 1;": POINTER,
    "x[0] = tex1Dfetch<float>(t[0], n);": POINTER,
    'asm volatile("{ .reg .u64 a; ld.u64 a, [%0]; st.u32 [a], 1; }" :: "l"(t));': POINTER,
    "t[0] = (long long)x;": "stores the address of `x`",
    "t[0] = (long long)malloc(n);": "calls `malloc`",
    "x[0] = ((float (*)())t[0])();": "calls a function by its address",
    "x[0] = ((Shape*)t)->area();": "a function by its address|follows a pointer",
}


@functools.cache
def module():
    """One for all the bodies, each in a namespace with its number."""
    bodies = enumerate([*PLAIN, *HIDDEN])
    kernels = (f"namespace n{number} {{ {FORM.format(body)} }}" for number, body in bodies)
    return gl.CudaModule(HEAD + "\n".join(kernels))


def call_of(body, p=None):
    x, y = np.zeros((2, 64), "f4")
    kernel = module()[f"n{[*PLAIN, *HIDDEN].index(body)}::k"]
    return kernel[1, 1].bind(x, y, np.zeros(4, "i8"), 1, p)


@pytest.mark.parametrize("body", PLAIN)
def test_a_kernel_that_stays_in_its_arrays_has_no_hidden_effect(body):
    call = call_of(body)
    assert call.hidden_effects() is None
    assert {array.name for array in call.effects().written} == {"x", "t"}


@pytest.mark.parametrize("body", HIDDEN)
def test_any_other_is_found_and_not_timed(body):
    with pytest.raises(gl.LaunchError, match=f"isn't repeated.*({HIDDEN[body]})"):
        gl.bench(call_of(body))


def test_a_void_pointer_depends_on_what_it_is_given():
    body = "if (p) *(float*)p = 1;"
    assert call_of(body, np.zeros(1, "f4")).hidden_effects() is None
    assert call_of(body, 4096).hidden_effects() == "uses the bare address `p`"
    assert call_of(PLAIN[0], 4096).hidden_effects() is None


def test_addresses_in_integers_and_structs_and_a_const_that_is_cast_away():
    kernels = gl.CudaModule(f"""{HEAD}
        __global__ void number(unsigned long long a) {{ *(float*)a = 1; }}
        __global__ void boxed(Box b) {{ b.data[b.n] = 1; }}
        template <class T> static __global__ void cheat(const T* y) {{ put((float*)y, 1); }}""")
    assert POINTER in kernels["number"][1, 1].bind(4096).hidden_effects()
    assert POINTER in kernels["boxed"][1, 1].bind(np.zeros(1, "u8,i8")[0]).hidden_effects()
    cheat = kernels["cheat<float>"][1, 1].bind(np.zeros(1, "f4"))
    assert (cheat.hidden_effects(), cheat.effects().written) == (None, set(cheat.arrays))


def test_python_functions_touch_only_what_they_are_given():
    @gl.cfunc("void(CPointer(float32), float64)")
    def fill(p, value):
        p[0] = value

    kernels = gl.CudaModule(
        """__global__ void linked(float* x) { fill(x + 1, 2); }
        __global__ void loaded(float** x) { fill(*x, 2); }
        __global__ void pointed(float* x, void (*f)(float*, double)) { f(x, 2); }""",
        link={"fill": fill},
    )
    x = np.zeros(2, "f4")
    assert kernels["linked"][1, 1].bind(x).hidden_effects() is None
    assert POINTER in kernels["loaded"][1, 1].bind(np.zeros(1, "u8")).hidden_effects()
    assert kernels["pointed"][1, 1].bind(x, fill).hidden_effects() is None
    assert "by its address" in kernels["pointed"][1, 1].bind(x, 4096).hidden_effects()


def test_no_recorded_launch_passes_one():
    hidden, plain = "x[0] = ++counter;", PLAIN[0]
    with gl.Graph.record() as graph:
        for body in (plain, plain, hidden, plain, plain, hidden):
            call_of(body)()
    waits = [set(graph.dependencies[key]) for key in range(6)]
    assert waits[:5] == [set(), set(), {0, 1}, {2}, {2}]
    assert waits[5] >= {3, 4}


STATEFUL = """
__device__ int value;
__global__ void put(int v) { __nanosleep(1000000); value = v; }
__global__ void take(int* out) { out[0] = value++; }
__global__ void bump(void* p) { *(float*)p += 1; }
__global__ void plain(float* x) { x[0] += 1; }"""


@pytest.mark.gpu
def test_a_plan_keeps_their_order():
    kernels, outs = gl.CudaModule(STATEFUL), gl.xp.zeros((8, 1), "i4")
    with gl.Graph.record() as graph:
        for number, out in enumerate(outs):
            kernels["put"][1, 1](10 * number)
            kernels["take"][1, 1](out)
    graph.compile().run()
    assert outs.ravel().tolist() == list(range(0, 80, 10))


@pytest.mark.gpu
def test_safe_makes_them_here_and_says_so():
    kernels, out = gl.CudaModule(STATEFUL), gl.xp.zeros(1, "i4")
    for call in (kernels["put"][1, 1].bind(42), kernels["take"][1, 1].bind(out)):
        with pytest.warns(RuntimeWarning, match="--safe can't protect .* variable `value`"):
            launch_safely(call)
    assert out.item() == 42


@pytest.mark.gpu
def test_a_panel_makes_them_once_and_says_why(shell):
    shell.ok(f"%%cuda m\n{STATEFUL}")
    cell = 'm["bump"][1, 1](x.data.ptr); m["take"][1, 1](n); m["plain"][1, 1](y)'
    shell.ok(
        'import gpulab as gl; x, y, n = gl.xp.zeros(1, "f4"), gl.xp.zeros(1, "f4"), gl.xp.zeros(1, "i4")'
    )
    text = [shell.ok(f"%%tile\n{cell}") for _ in range(2)][1].text
    assert [shell.ns[name].item() for name in "xyn"] == [2, 2, 1]
    assert "bare address `p`" in text and "variable `value`" in text
    assert text.count(" runs)") == 1


@pytest.mark.gpu
def test_the_address_of_a_cfunc_is_no_hidden_effect():
    half = gl.cfunc("float64(float64)")(lambda x: x / 2)
    source = "__global__ void k(double* x, const void* f) { *x = ((double (*)(double))f)(*x); }"
    x = gl.xp.ones(1)
    call = gl.CudaModule(source, options=["-rdc=true"])["k"][1, 1].bind(x, half.gpu_address)
    assert gl.bench(call).median_us > 0
    call()
    assert x[0] == 0.5
