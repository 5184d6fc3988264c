"""Code and memory outlive work in flight and captured graphs, and no longer than that."""

import gc
import itertools
import os
import time
import weakref

import numpy as np
import pytest
from gpu_work import LIBRARIES, CuPy, PyTorch
from support import add, define

import gpulab as gl
from gpulab import linalg
from gpulab.backends.cuda import contexts
from gpulab.measure.safe import launch_safely
from gpulab.runtime.worker import Lease

ADDS = "@gl.kernel\ndef k(x, out):\n    ct.store(out, (0,), ct.load(x, (0,), (256,)) + {})"
# Its variable is large enough for the module to be unloaded once nothing holds it.
CUDA_ADDS = """
__device__ float room[1 << 24];
__global__ void k(const float* x, float* out) {{
  room[threadIdx.x] = x[threadIdx.x];
  __threadfence();
  out[threadIdx.x] = *(volatile float*)&room[threadIdx.x] + {};
}}"""
KERNELS = {
    "tile": lambda n: define(ADDS.format(n))["k"][1],
    "cuda": lambda n: gl.CudaModule(CUDA_ADDS.format(n))["k"][1, 256],
}


def churn():
    """Collects, and then reuses whatever memory that has freed."""
    gc.collect()
    return [gl.xp.full(256, np.nan, "f4") for _ in range(16)]


def is_released(reference):
    """Another thread lets go of it, soon after its last use."""
    deadline = time.monotonic() + 5
    while reference() is not None and time.monotonic() < deadline:
        gc.collect()
        time.sleep(0.01)
    return reference() is None


@pytest.mark.gpu
def test_equal_code_is_loaded_once():
    def bound():
        return define(ADDS.format("STEP"), STEP=3)["k"][1].bind(*gl.xp.zeros((2, 256), "f4"))

    def handle(call):
        return int(call.prepare().nodes(call)[0].function.handle)

    first = handle(call := bound())
    assert handle(bound()) == first
    call()
    del call
    gc.collect()
    assert handle(bound()) == first


@pytest.mark.gpu
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("way", ["launched", "recorded"])
def test_code_that_a_plan_shares_lasts_as_long_as_a_capture_of_it(library, way):
    def plan_of(kernel):
        with gl.Graph.record() as graph:
            kernel(x, out)
        return graph.compile()

    step = 20 + len(library) + 10 * (way == "recorded")  # code that no other test has launched
    library = LIBRARIES[library]()
    x, out = (library.array(np.full(256, value, "f4")) for value in (1, 0))
    plan = plan_of(kernel := KERNELS["tile"](step))
    image = weakref.ref(plan.calls[0].prepare().nodes(plan.calls[0])[0].function.owner)
    contexts.synchronize(0)
    replay = library.capture(plan.run if way == "recorded" else kernel.bind(x, out))[1]
    del plan, kernel
    churn()
    plan_of(KERNELS["tile"](19))  # this unloads what was dropped
    replay()
    assert (library.host(out) == 1 + step).all()
    del replay
    assert is_released(image) if way == "recorded" else image()


@pytest.mark.gpu
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("kind", KERNELS)
def test_a_captured_launch_survives_collection_in_every_order(library, kind):
    library = LIBRARIES[library]()
    for order in itertools.permutations(["kernel", "call", "x"]):
        held = {"kernel": KERNELS[kind](5), "x": gl.xp.ones(256, "f4")}
        out, x = library.array(np.zeros(256, "f4")), weakref.ref(held["x"])
        held["call"] = held["kernel"].bind(held["x"], out)
        contexts.synchronize(0)
        replay = library.capture(held["call"])[1]
        for name in order:
            del held[name]
            others = churn()
            if not held:
                KERNELS[kind](6)(*others[:2])  # loading new code unloads what was dropped
            out[...] = 0
            replay()
            assert (library.host(out) == 6).all(), order
        del replay
        assert is_released(x)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KERNELS)
def test_work_in_flight_survives_its_kernel(kind):
    x, out = gl.xp.ones(256, "f4"), gl.xp.zeros(256, "f4")
    kernel, other = KERNELS[kind](7), KERNELS[kind](8)
    kernel(x, x.copy())
    CuPy().delay(0.5)
    kernel(x, out)
    del kernel
    other(*churn()[:2])
    assert (out == 8).all()


@pytest.mark.gpu
def test_arrays_outlive_a_launch_on_another_stream():
    stream, out = CuPy().side_stream(), gl.xp.zeros(256, "f4")
    for value in (1, 2, 3, 4):
        x = gl.xp.full(256, value, "f4")
        if value > 2:
            add[1](x, x, out, 256)  # a launch that was checked before takes another way
        contexts.synchronize(0)
        with stream:
            CuPy().delay()
        gl.launch(stream, 1, add, (x, x, out, 256))
        x = weakref.ref(x)
        others = [gl.xp.full(256, np.nan, "f4") for _ in range(16)]
        stream.synchronize()
        assert (out == 2 * value).all() and others
        assert is_released(x)


@pytest.mark.gpu
def test_a_graph_holds_the_scratch_memory_of_linalg():
    a = 4 * gl.xp.eye(200, dtype="f4")
    with CuPy().side_stream() as stream:
        stream.begin_capture()
        l = linalg.cholesky(a, check=False)
        graph = stream.end_capture()
        others = [gl.xp.full(8, 7, "i4") for _ in range(64)]
        graph.launch(stream)
        assert (l == a / 2).all()
        assert all((other == 7).all() for other in others)


@pytest.mark.gpu
def test_pytorchs_graph_still_reuses_its_own_tensors():
    library = PyTorch()
    x, addresses = library.array(np.ones(256, "f4")), set()

    def chain():
        y = x
        for _ in range(20):
            add[1](y, x, y := library.torch.empty_like(x), 256)
            addresses.add(y.data_ptr())
        return y

    y, replay = library.capture(chain)
    replay()
    assert (y == 21).all()
    assert len(addresses) == 2


@pytest.mark.gpu
def test_but_it_holds_those_from_before_the_capture():
    library = PyTorch()
    inputs = [library.array(np.ones(256, "f4")), library.torch.from_dlpack(gl.xp.ones(256, "f4"))]
    out, memory = library.array(np.zeros(256, "f4")), weakref.ref(inputs[0].untyped_storage())
    replay = library.capture(lambda: add[1](*inputs, out, 256))[1]
    inputs.clear()
    others = churn() + [library.array(np.full(256, np.nan, "f4")) for _ in range(16)]
    replay()
    assert (out == 2).all() and others
    del replay
    assert is_released(memory)


def own_bytes():
    """Of this process alone, since other tests may share the card."""
    nvml = pytest.importorskip("pynvml")
    nvml.nvmlInit()
    gc.collect()
    gl.xp.get_default_memory_pool().free_all_blocks()
    return process_bytes(nvml, os.getpid())


def process_bytes(nvml, pid):
    running = nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByIndex(0))
    found = [each.usedGpuMemory for each in running if each.pid == pid]
    return found[0] if found else pytest.skip("the driver doesn't list this process")


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KERNELS)
def test_defining_a_kernel_again_leaks_nothing(kind):
    x, sizes = gl.xp.ones(256, "f4"), []
    for turns in (3, 20):
        for _ in range(turns):
            KERNELS[kind](9)(x, x)
        sizes.append(own_bytes())
    assert sizes[1] - sizes[0] < 4 * 2**20


@pytest.mark.gpu
def test_the_worker_gives_its_memory_back():
    nvml, sizes = pytest.importorskip("pynvml"), []
    nvml.nvmlInit()
    for size in (256, 2**25):
        x = gl.xp.ones(size, "f4")
        launch_safely(add[size // 256].bind(x, x, out := gl.xp.empty_like(x), 256))
        assert (out == 2).all()
        sizes.append(process_bytes(nvml, Lease().worker.pid))
    assert sizes[1] - sizes[0] < 16 * 2**20


@pytest.mark.gpu
@pytest.mark.parametrize(("spare_mib", "words"), [(8, "snapshot"), (100, "timing")])
def test_a_full_card_costs_a_panel_its_timing_and_not_the_cell(
    shell, monkeypatch, spare_mib, words
):
    pool = gl.xp.cuda.MemoryPool()  # the usual one has whatever room earlier tests have left in it
    pool.set_limit(size=8 + spare_mib << 20)
    monkeypatch.setattr(gl.xp, "get_default_memory_pool", lambda: pool)
    with gl.xp.cuda.using_allocator(pool.malloc):
        shown = shell.ok(FULL_CELL)
    pool.set_limit(size=0)
    assert f"too full for {'a ' * (words == 'snapshot')}{words}" in shown.text
    assert shell.ns["later"].sum() == 2**21


FULL_CELL = """%%tile
@ct.kernel
def k(x, out):
    ct.store(out, (ct.bid(0),), ct.load(x, (ct.bid(0),), (1024,)) + 1)
x = gl.xp.ones(2**20, "f4"); out = gl.xp.empty_like(x)
k[1024](x, out)
later = out.copy()"""
