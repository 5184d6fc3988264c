"""Adapters, and launches through wgpu."""

import gc
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import cuda.tile as ct
import numpy as np
import pytest
from numba import types

import gpulab as gl
from gpulab import cli, linalg
from gpulab.backends.webgpu import launching
from gpulab.backends.webgpu.backend import BACKEND, WebGpuDevice
from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.wgpu_internals import timestamp_period_ns


def sent(x, dtype=None):
    return gl.asarray(x, dtype, device="webgpu")


@gl.kernel
def axpy(x, y, out, a, T: ct.Constant[int] = 32):
    i = ct.bid(0)
    ct.store(out, (i,), a * ct.load(x, (i,), (T,)) + ct.load(y, (i,), (T,)))


@gl.kernel
def count_up(arrays):
    for i in range(len(arrays)):
        ct.store(arrays[i], (0,), ct.load(arrays[i], (0,), (8,)) + ct.astype(i + 1, ct.int8))


@gl.kernel
def positive(x):
    ct.assert_(ct.load(x, (ct.bid(0),), (4,)) > 0, "not positive")


def python(code, **variables):
    env = {name: x for name, x in (os.environ | variables).items() if x is not None}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    done = subprocess.run([sys.executable, "-c", code], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.smoke
def test_new_arrays_reuse_a_launchs_encoding(webgpu, monkeypatch):
    made, make = [], launching.submission_of
    monkeypatch.setattr(launching, "submission_of", lambda *a: made.append(1) or make(*a))
    kernel = gl.kernel(axpy)
    for turn in range(12):
        x, y, out = (sent(np.arange(100) + turn * n, "f4") for n in (1, 2, 0))
        kernel[4](x, y, out, 2.0)
        assert np.array_equal(out, 3 * np.arange(100) + 4 * turn)
    assert len(made) == 1


def test_launches_that_differ_share_no_encoding(webgpu):
    host = np.arange(512, dtype="f4")
    cuts = [
        lambda x, y: (x[:64], y[:64], y[64:128]),
        lambda x, y: (x[:64], y[:64], x[64:128]),
        lambda x, y: (x[:64], x[256:320], x[64:128]),
        lambda x, y: (x[:64], y[:64], y[128:192]),
        lambda x, y: (x[3:67], y[1:129:2], x[3:67]),
    ]
    for cut in cuts:
        for grid, a in [(2, 2.0), (1, 2.0), (2, 3.0)]:
            ours, theirs = (sent(host), sent(-host)), (host.copy(), -host)
            axpy[grid](*cut(*ours), a)
            axpy[grid](*cut(*theirs), a)
            assert np.array_equal(ours, theirs)
    with pytest.raises(gl.LaunchError, match="`x` has a negative stride"):
        axpy[1](ours[0][::-1], *ours, 1.0)
    x, y, out = sent([1.0], "f4"), sent([-0.0], "f4"), sent([1.0], "f4")
    for a in (0.0, -0.0):
        axpy[1](x, y, out, a)
        assert np.signbit(float(out[0])) == np.signbit(a)


def test_a_lists_arrays_are_gathered_and_copied_back(webgpu):
    for _ in range(2):
        theirs = [np.arange(300, dtype="i1") % 50 for _ in range(2)]
        ours = list(map(sent, theirs))
        for a, b in (ours, theirs):
            count_up[1]([a[1:6], b[257:260], a[7:9]])
        assert np.array_equal(ours, theirs)


def test_empty_arrays_and_grids_launch(webgpu):
    empty, out = sent(np.zeros(0, "f4")), sent(np.ones(4, "f4"))
    axpy[1](empty, empty, empty, 1.0)
    axpy[0](out, out, out, 1.0)
    assert np.array_equal(out, np.ones(4))


def test_a_failure_is_raised_and_then_forgotten(webgpu):
    x = sent([1, 1, 1, 1, 1, 0, 1, 1], "i4")
    with pytest.raises(gl.LaunchError, match=r"block \(1, 0, 0\).*not positive"):
        positive[2](x)
    x[5] = 1
    positive[2](x)


def test_a_launch_keeps_no_buffer_alive(webgpu):
    x, out = sent(np.ones(32, "f4")), sent(np.zeros(32, "f4"))
    axpy[1](x, x, out, 1.0)
    alive = weakref.ref(x.allocation)
    del x
    gc.collect()
    assert alive() is None and np.array_equal(out, np.full(32, 2))


def test_threads_share_the_device(webgpu):
    shared = sent(np.zeros((10, 4), "i1"))

    def work(number):
        one, total = sent(np.ones(64, "f4")), sent(np.zeros(64, "f4"))
        for turn in range(10):
            axpy[2](one, total, total, float(number))
            shared[turn, number] = int(total[63])

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert np.array_equal(shared, np.outer(np.arange(1, 11), np.arange(4)))


def test_mixed_devices_are_refused(webgpu):
    host = np.ones(32, "f4")
    with pytest.raises(gl.LaunchError, match=r'`y` is on the host.*device="webgpu"') as caught:
        axpy[1](sent(host), host, sent(host), 1.0)
    assert f"`x` is on the {webgpu.name}" in str(caught.value)


def test_the_standard_device_has_only_what_any_browser_has(webgpu, monkeypatch):
    monkeypatch.setenv("GPULAB_WEBGPU_STANDARD", "1")
    x = sent(np.ones(32))
    assert replace(x.device.capabilities, cuts_loops=False) == Capabilities()
    assert "standard WebGPU" in x.device.name
    with pytest.raises(gl.CompileError, match=r"float64|f64"):
        axpy[1].bind(x, x, x, 1.0).prepare()
    monkeypatch.setenv("GPULAB_WEBGPU_STANDARD", "0")
    assert pickle.loads(pickle.dumps(x.device)) is x.device is not BACKEND.device()
    monkeypatch.setenv("GPULAB_WEBGPU_STANDARD", "yes")
    with pytest.raises(gl.DeviceError, match="GPULAB_WEBGPU_STANDARD is 'yes'"):
        sent([1])


def test_an_adapter_is_chosen_by_part_of_its_name(webgpu, monkeypatch):
    monkeypatch.setenv("GPULAB_WEBGPU_ADAPTER", webgpu.adapter.model[1:].upper())
    assert BACKEND.device() is webgpu
    monkeypatch.setenv("GPULAB_WEBGPU_ADAPTER", "Voodoo 2")
    with pytest.raises(gl.DeviceError, match=r"'Voodoo 2'.*no adapter's name") as caught:
        sent([1])
    assert webgpu.adapter.name in str(caught.value)


def test_a_software_adapter_is_labelled(webgpu, capsys):
    is_llvmpipe = "llvmpipe" in webgpu.name
    assert webgpu.capabilities.cuts_loops == is_llvmpipe
    assert webgpu.name.startswith("software adapter ") == webgpu.adapter.software >= is_llvmpipe
    cli.doctor()
    assert f"ok       WebGPU        {webgpu.adapter.name} (" in capsys.readouterr().out


def test_the_timestamp_period_is_in_nanoseconds(webgpu):
    assert 0.01 < timestamp_period_ns(webgpu.connection.device.queue) < 1e4


def test_an_array_past_the_buffer_limit_is_refused(webgpu):
    with pytest.raises(gl.DeviceError, match=r"takes 4,398,046,511,104 B.*holds at most"):
        webgpu.empty(None, (2**20, 2**20), "f4")


def test_a_lost_device_says_so(webgpu):
    doomed = WebGpuDevice(webgpu.index)
    x = doomed.asarray(np.ones(32, "f4"))
    axpy[1](x, x, x, 1.0)
    doomed.connection.device.destroy()
    for use in (
        lambda: axpy[1](x, x, x, 1.0),
        x.to_numpy,
        doomed.wait,
        lambda: doomed.asarray([1]),
    ):
        with pytest.raises(gl.DeviceError, match=r"has been lost.*Restart Python"):
            use()


def test_a_process_is_quiet_and_survives_a_fork_and_a_shortage(webgpu):
    done = python(
        """
import os, resource, sys, psutil, gpulab as gl
gl.asarray([1], device="cpu")
assert "wgpu" not in sys.modules
x = gl.asarray([1], device="webgpu")
if not os.fork():
    try:
        gl.to_numpy(x)
    except gl.DeviceError as error:
        print(error, flush=True)
    os._exit(0)
os.wait()
if x.device.adapter.software:
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, -1))
    try:
        x.device.empty(None, (2**30,), "u1")
    except gl.DeviceError as error:
        print(error)
print(gl.to_numpy(x))
""",
        XDG_RUNTIME_DIR=None,
    )
    assert "forked" in done.stdout and done.stdout.endswith("[1]\n") and "XDG" not in done.stderr
    assert ("no room for 1,073,741,824 B" in done.stdout) == webgpu.adapter.software


@pytest.mark.parametrize(
    ("setup", "words"),
    [
        ("sys.modules['wgpu'] = None", 'pip install ".[webgpu]"'),
        (
            "os.environ['VK_ICD_FILENAMES'] = os.environ['VK_DRIVER_FILES'] = os.devnull",
            "mesa-vulkan",
        ),
    ],
)
def test_what_is_missing_is_named(webgpu, setup, words):
    code = f"""
import os, sys, gpulab as gl, gpulab.cli
{setup}
try:
    gl.asarray([1], device="webgpu")
except gl.DeviceError as error:
    print(error)
gpulab.cli.doctor()
"""
    said, *rows = python(code).stdout.splitlines()
    assert words in said and f"absent   WebGPU        {said}" in rows


def recorded(x, **options):
    with gl.Graph.record() as graph:
        axpy[1](x, x, x, 1.0)
    return graph.compile(**options)


def nll(p, row):
    return (p[0] - row) ** 2


def first(pointer):
    return pointer[0]


def double(value):
    return 2 * value


def mapped(x):
    return gl.Graph({"x": 1.0, "y": (double, "x")}).compile("y", inputs=["x"]).map({"x": x})


CUDA = 'extern "C" __global__ void one(float* x) { *x = 1; }'


@pytest.mark.parametrize(
    ("use", "name"),
    [
        (recorded, "A recorded graph"),
        (lambda x: recorded(x, fuse=True), "A recorded graph"),
        (lambda x: gl.profile(axpy[1].bind(x, x, x, 1.0)), "gl.profile"),
        (lambda x: linalg.cholesky(x.reshape(4, 4)), "gpulab.linalg"),
        (lambda x: linalg.cholesky_solve(np.eye(16, dtype="f4"), x), "gpulab.linalg"),
        (lambda x: linalg.cholesky_graph(x.reshape(4, 4)), "gpulab.linalg"),
        (lambda x: gl.minimize(nll, [0.0], data=x), "A fit"),
        (lambda x: gl.objective(nll, data=x), "A fit"),
        (mapped, "A graph of functions"),
        (lambda x: gl.CudaModule(CUDA)["one"][1, 1](x), r"A kernel in CUDA C\+\+"),
        (lambda x: gl.cfunc(types.float32(types.CPointer(types.float32)))(first)(x), "A gl.cfunc"),
    ],
)
def test_what_needs_more_than_launches_is_refused_by_name(webgpu, use, name):
    with pytest.raises(gl.Error, match=f"{name} doesn't work on arrays that are on .*WebGPU"):
        use(sent(np.ones(16, "f4")))
