"""A module's kernels and errors are the compiler's, whatever the text seems to say."""

import numpy as np
import pytest

import gpulab as gl

SOURCE = """
#define FILL(name, T) __global__ void name##_##T(T* x) { *x = 7; }
#define UNUSED __global__ void never(int* x) {}
#define RENAMED actual
FILL(fill, int)
#if 0
__global__ void dead(int* x) {}
template <class T> __global__ void dead_template(T* x) {}
namespace lost {
#endif
#ifdef WIDE /* a comment that
               goes on */
__global__ void pick(double* wide, int n) {}
#else
__global__ void pick(float* narrow, int n) {}
#endif
// __global__ void remark(int* x) {}
__global__ void promised(int* x);
__global__ void RENAMED(int* x) { *x = '}'; }
namespace a { __global__ void k(int* x, int* y) { *x = *y; } }
namespace b::c {
__global__ void k(int* y, int* x) { *x = *y + g(1); }
extern "C" __global__ void plain(int* out) {}
template <class T, int N> __global__ void scale(T* data) { *data *= N; }
template __global__ void scale<float, 3>(float*);
}
namespace { __global__ void hidden(int* h) { *h = 1; } }
static __global__ void local(int* s) { *s = 2; }
"""
LISTED = {
    "pick": "float32* narrow, int32 n",
    "a::k": "int32* x, int32* y",
    "b::c::k": "int32* y, int32* x",
    "b::c::plain": "int32* out",
    "b::c::scale": None,
    "b::c::scale<float, 3>": "float32* data",
    "hidden": "int32* h",
    "local": "int32* s",
    "actual": "int32* arg0",
    "fill_int": "int32* arg0",
}


@pytest.mark.parametrize("linked", [False, True])
def test_the_names_are_those_that_were_compiled(xp, linked):
    if linked:
        module = gl.CudaModule(SOURCE, link={"g": gl.cfunc("int32(int32)")(lambda i: i)})
    else:
        module = gl.CudaModule(SOURCE, options=["-Dg="])
    assert module.names == list(LISTED)
    for name, parameters in LISTED.items():
        if parameters:
            assert str(module[name]) == f"{name}({parameters})"
    assert "branch" not in module.warnings
    if xp is not np:
        module["fill_int"][1, 1](y := xp.zeros(1, "i4"))
        module["b::c::k"][1, 1](x=(x := xp.zeros(1, "i4")), y=y)
        assert int(x[0]) == 8


@pytest.mark.parametrize("flags", [[], ["-w"]])
def test_flags_choose_the_branch(flags):
    module = gl.CudaModule(SOURCE, options=["-Dg=", "-DWIDE", *flags])
    assert module["pick"].parameters == ("wide", "n")
    with pytest.raises(gl.LaunchError, match="Its kernels are pick, a::k"):
        module["dead"]
    with pytest.raises(gl.LaunchError, match="Give its namespace"):
        module["k"]


def test_overloads_are_named_as_such():
    module = gl.CudaModule("__global__ void k(int*) {}\n__global__ void k(float*) {}")
    assert module.names == ["k"]
    with pytest.raises(gl.LaunchError, match="Several have that name"):
        module["k"]


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("\n__global__ void k(int* x) {\n  if (x) {\n    *x = 1;\n}\n", 2, "never closed"),
        ("__global__ void k() {\n\n__global__ void j() {}\n", 1, "never closed.* line 3"),
        ("\n\nnamespace a {\n__global__ void k() {}\n", 3, "never closed"),
        ("__global__ void k() { y; }\n__global__ void j() {", 1, '"y" is undefined'),
        ("struct A {\n  int x;\n}\n\n", 3, '";" at the end'),
    ],
)
def test_an_error_at_the_end_of_the_source_has_a_line(text, line, words):
    with pytest.raises(gl.CompileError, match=words) as caught:
        gl.CudaModule(text)
    assert caught.value.line == line


def test_a_missing_brace_gets_its_cell(shell):
    with pytest.raises(gl.CompileError, match=r'Cell \d+, line 3: A "}" is missing'):
        shell.ok("%%cuda lib\n\n__global__ void k(int* x) {\n  *x = 1;\n")
