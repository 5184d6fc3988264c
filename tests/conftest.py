import gc
import os
import shutil
import signal
import tempfile

import pytest
from hypothesis import HealthCheck, settings

import gpulab as gl
from gpulab.runtime import devices
from gpulab.runtime.backend import backend_named

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
gc.set_threshold(2000, 10, 100)  # full collections would take a twentieth of the time

# These files start first, so that no worker is left with one at the end.
LONGEST = {
    "browser", "chunks", "extension", "generated", "graph_browser", "linalg_gradients",
    "notebooks", "package", "stale_views", "tolerance", "torch_op", "tune",
    "webgpu_browser", "webgpu_kernels",
}  # fmt: skip


def pytest_configure(config):
    if not hasattr(config, "workerinput"):  # xdist's workers inherit it
        os.environ["GPULAB_CACHE_DIR"] = folder = tempfile.mkdtemp(prefix="gpulab-tests-")
        config.add_cleanup(lambda: shutil.rmtree(folder, ignore_errors=True))


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.stem.removeprefix("test_") not in LONGEST)
    if reason := devices.why_no_gpu():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))


@pytest.fixture(autouse=True)
def default_device(request, monkeypatch):
    monkeypatch.setenv("GPULAB_DEVICE", "gpu" if request.node.get_closest_marker("gpu") else "cpu")


@pytest.fixture(autouse=True)
def interrupts_arrive():
    """Hypothesis times the garbage collector in a callback, where a KeyboardInterrupt is lost."""
    gc.callbacks[:] = (each for each in gc.callbacks if "hypothesis" not in str(each.__module__))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a script's `&` has it ignored


@pytest.fixture(autouse=True, scope="module")
def no_garbage_is_left():
    """A failed future logs its traceback when collected. Inside `ast.parse`, that breaks Python 3.11."""
    yield
    gc.collect()
    gc.freeze()  # or each later collection would walk through all that this file has loaded


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def xp(default_device):
    """NumPy, and on a GPU, CuPy too."""
    return gl.xp


@pytest.fixture(params=["any", pytest.param("gpu", marks=pytest.mark.gpu)])
def webgpu(request):
    """The device of `device="webgpu"`. In the GPU suite its adapter must be a real one."""
    backend = backend_named("webgpu")
    if reason := backend.why_unusable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    device = backend.device()
    if request.param == "gpu" and device.adapter.software:
        pytest.fail(f"Vulkan doesn't reach the GPU: the best there is, is the {device.name}.")
    return device


@pytest.fixture
def shell(tmp_path, monkeypatch):
    from ipython_shell import Shell

    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = Shell()
    yield shell
    shell.close()
