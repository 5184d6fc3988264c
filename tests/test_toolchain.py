"""Each kind of GPU code compiles with no GPU. `make lowest` runs this with PyTorch's NVRTC."""

import math
from pathlib import Path

import numpy as np
import psutil
import pytest

import gpulab as gl
from gpulab import cache
from gpulab.backends.cuda import headers, linking, toolchain
from gpulab.examples import softmax
from gpulab.stats import objectives, on_cuda

pytestmark = pytest.mark.smoke
LIBRARIES = """
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cub/block/block_reduce.cuh>
#include <cuda/atomic>
#include <cuda/std/array>
#include <mma.h>
namespace cg = cooperative_groups;

__global__ void sums(const double* x, double* out) {
  using Reduce = cub::BlockReduce<double, 64>;
  __shared__ Reduce::TempStorage room;
  auto warp = cg::tiled_partition<32>(cg::this_thread_block());
  cuda::std::array<double, 2> found{
    Reduce(room).Sum(grow(x[threadIdx.x])), cg::reduce(warp, x[threadIdx.x], cg::plus<double>())};
  if (threadIdx.x == 0) out[0] = found[0];
  if (warp.thread_rank() == 0) cuda::atomic_ref<double>(out[1]).fetch_add(found[1]);
}
"""
CALLER = "__global__ void k(double* x) { x[0] = grow(x[0]); }"


@gl.cfunc("float64(float64)")
def grow(x):
    return math.exp(x) + 1


@pytest.fixture(scope="module")
def sums():
    return gl.CudaModule(LIBRARIES, link={"grow": grow})["sums"][1, 64]


def test_a_tile_kernel():
    x = np.ones((4, 256), "f4")
    assert "MUFU.EX2" in gl.inspect(softmax.bind(x, x.copy()), arch="sm_90").sass


def test_cooperative_groups_libcudacxx_and_cub_with_a_function_inlined(sums):
    sass = gl.inspect(sums.bind(np.ones(64), np.zeros(2)), arch="sm_90").sass
    assert all(word in sass for word in ("SHFL", "BAR.SYNC", "DFMA", "ATOM"))
    assert "grow" not in sass


@pytest.mark.gpu
def test_cooperative_groups_libcudacxx_and_cub_give_their_sums(sums):
    x, out = gl.xp.linspace(0, 1, 64), gl.xp.zeros(2)
    sums(x, out)
    np.testing.assert_allclose(out.get(), [(np.exp(x.get()) + 1).sum(), 32])


@pytest.mark.install
def test_pip_supplies_the_tools_and_the_headers():
    """A system toolkit would hide the lack of one."""
    found = [*map(toolchain.find, toolchain.TOOLS), *map(toolchain.library, toolchain.LIBRARIES)]
    found += headers.folders()
    assert len(headers.folders()) == len(headers.PACKAGES)
    assert [path for path in found if "site-packages" not in path] == []


@pytest.mark.parametrize("arch", ["sm_80", "sm_120"])
def test_a_function_is_linked_with_and_without_inlining(arch):
    for options in [], ["-rdc=true"]:
        call = gl.CudaModule(CALLER, link={"grow": grow}, options=options)["k"][1, 1]
        assert ("CALL" in gl.inspect(call.bind(np.ones(1)), arch=arch).sass) == bool(options)


@pytest.mark.parametrize("options", [[], ["-rdc=true"]])
def test_a_function_that_is_defined_twice(options):
    source = 'extern "C" __device__ double grow(double x) { return x; }' + CALLER
    with pytest.raises(gl.CompileError, match="`grow` is both linked and defined"):
        gl.CudaModule(source, link={"grow": grow}, options=options)


@pytest.mark.parametrize(
    ("file", "row"), [("fitting.cu", (np.dtype("f8"), ())), ("proposals.cu", None)]
)
def test_the_kernels_of_fits_integrals_and_samples(file, row):
    code = objectives.guarded((lambda p, x: p[0] * x) if row else (lambda p: p[0] ** 2))
    assert on_cuda.image_around(code, file, "sm_90", 1, row).cubin.startswith(b"\x7fELF")


@pytest.mark.parametrize(
    "part", ["libnvrtc", "libnvvm", "ptxas", "nvlink", "host_defines.h", "version.h"]
)
def test_another_version_of_any_part_misses_the_cache(part, monkeypatch):
    ltoir = [grow.python_code.ltoir(grow.signature, "grow", "sm_90")]
    source = f'#include <cuda_fp16.h>\nextern "C" __device__ double grow(double); {CALLER}'
    ptx = [grow.python_code.ptx(grow.signature, "grow", "sm_90")]

    def build():
        linking.build(source, ltoir=ltoir)
        linking.build(source, ptx=ptx, options=["-rdc=true"])

    build()
    stored, stamp = [], cache.stamp
    monkeypatch.setattr(cache, "store", lambda key, data: stored.append(key))
    build()
    assert not stored
    monkeypatch.setattr(cache, "stamp", lambda f: part in Path(f).name or stamp(f))
    build()
    assert stored


def test_a_listing_is_made_once_for_each_version_of_its_tool(monkeypatch):
    x = np.ones((4, 256), "f4")
    sass = lambda: gl.inspect(softmax.bind(x, x.copy()), arch="sm_90").sass
    first, run, stamp, tools = sass(), toolchain.run, cache.stamp, []
    monkeypatch.setattr(toolchain, "run", lambda *a, **k: tools.append(a[0]) or run(*a, **k))
    assert (sass(), tools) == (first, [])
    monkeypatch.setattr(cache, "stamp", lambda f: "nvdisasm" in Path(f).name or stamp(f))
    assert (sass(), tools) == (first, ["nvdisasm"])


def test_flags_for_the_machine_code_hold_when_a_function_is_inlined():
    source = "__global__ void k(float* x) { x[0] = plus(x[1] * x[2] + x[3]) / x[4]; }"
    plus = gl.cfunc("float32(float32)")(lambda x: x + 1)

    def inspected(*options):
        module = gl.CudaModule(source, link={"plus": plus}, options=options)
        return gl.inspect(module["k"][1, 1].bind(np.zeros(5, "f4")))

    assert "FFMA" in inspected("--prec-div=false").sass
    assert "FFMA" not in inspected("--prec-div=false", "--fmad=false", "-maxrregcount=32").sass


def test_a_tool_that_takes_too_long_ends_with_its_children(tmp_path, monkeypatch):
    tool = tmp_path / "tileiras"
    tool.write_text('#!/bin/sh\nsleep 60 &\necho $! > "$1"\nwait\n')
    tool.chmod(0o755)
    monkeypatch.setattr(toolchain, "find", lambda name: str(tool))
    with pytest.raises(gl.CompileError, match="took more than 1 s"):
        toolchain.run("tileiras", tmp_path / "child", timeout_s=1)
    child = int((tmp_path / "child").read_text())
    psutil.wait_procs([each for each in psutil.process_iter() if each.pid == child], 1)
    left = {each.info["status"] for each in psutil.process_iter(["status"]) if each.pid == child}
    assert left <= {psutil.STATUS_ZOMBIE}
