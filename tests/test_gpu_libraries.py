"""PyTorch's and Numba's arrays, and the order of launches on streams."""

import subprocess
import sys

import cuda.tile as ct
import numpy as np
import pytest
from support import add, add_call, assert_equal

import gpulab as gl
from gpulab.backends.cuda import gpus

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@gl.kernel
def slow_fill(out, turns):
    value = ct.zeros((1024,), ct.float32)
    for _ in range(turns):
        value = ct.minimum(value + 0.5, 7.0)
    ct.store(out, (0,), value)


def test_cutile_itself_launches_a_kernel_of_ours():
    call = add_call()
    ct.launch(gl.xp.cuda.get_current_stream(), call.grid, add, tuple(call.args.values()))
    assert_equal(call.args["out"], 3 * call.args["a"])


@pytest.mark.parametrize("place", ["cuda", "cpu"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_torch_tensors(torch, place, dtype):
    a = torch.arange(64, dtype=getattr(torch, dtype), device=place).requires_grad_()
    for x in (a, a.detach(), a.detach(), a.detach()):
        out = torch.zeros_like(a)
        add[2](x, x, out, 32)
        assert torch.equal(out, 2 * a)
    call = add[2].bind(a, a, out, 32)
    assert gl.check(call, expect={"out": 2 * a}).ok
    assert gl.bench(call).bytes_moved == 2 * 64 * a.element_size()


def test_torch_fp8(torch):
    x = torch.tensor([1.0, 2.5], device="cuda").to(torch.float8_e4m3fn)
    assert gl.to_numpy(x).astype("f4").tolist() == [1, 2.5]
    assert torch.from_dlpack(gl.asarray([1, 2.5], "float8_e4m3fn")).float().tolist() == [1, 2.5]


def test_numba_arrays(monkeypatch):
    monkeypatch.setattr(np, "row_stack", np.vstack, raising=False)
    cuda = pytest.importorskip("numba.cuda")
    stream = cuda.stream()
    a, out = (
        cuda.to_device(np.arange(8, dtype="f4"), stream),
        cuda.device_array(8, "f4", stream=stream),
    )
    add[1](a, a, out, 8)
    assert_equal(out, 2 * np.arange(8))


def test_a_launch_goes_on_cupys_current_stream():
    x, out = gl.xp.zeros((2, 1024), "f4")
    call = add[1].bind(x, x, out, 1024)
    for launch in (call, call, *[lambda: add[1](x, x, out, 1024)] * 3):
        with gl.xp.cuda.Stream(non_blocking=True):
            x[:] = out[:] = 0
            slow_fill[1](x, 200_000)
            launch()
            assert (out == 14).all()


def test_a_launch_waits_for_the_streams_of_both_libraries(torch):
    x, out = torch.zeros(1024, device="cuda"), gl.xp.zeros(1024, "f4")
    first = gl.xp.zeros(1024, "f4")
    for _ in range(3):
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()), gl.xp.cuda.Stream(non_blocking=True):
            slow_fill[1](x, 200_000)
            add[1](first, x, out, 1024)
            assert (out == 7).all()


def test_an_explicit_stream_is_used():
    x, stream = gl.xp.zeros(1024, "f4"), gl.xp.cuda.Stream(non_blocking=True)
    for _ in range(3):
        gl.launch(stream, (1,), slow_fill, (x, 5_000_000))
        assert not stream.done
        stream.synchronize()
    assert (x == 7).all()


def test_a_dead_context_is_explained(tmp_path):
    script = tmp_path / "crash.py"
    script.write_text(
        "import cuda.tile as ct, gpulab as gl\n"
        "@gl.kernel\n"
        "def fails(x):\n"
        "    ct.assert_(ct.load(x, (0,), ()) > 0)\n"
        "x = gl.xp.zeros(1)\n"
        "fails[1](x)\n"
        "for step in (lambda: gl.to_numpy(x), lambda: fails[1](x), lambda: gl.bench(fails[1].bind(x))):\n"
        "    try: step()\n"
        "    except gl.DeviceError as error: print(error)\n"
    )
    done = subprocess.run([sys.executable, script], capture_output=True, text=True)
    assert done.stdout.count("ends the CUDA context") == 3, done.stdout + done.stderr


def test_the_cards_memory_and_load():
    pytest.importorskip("pynvml")
    held = gl.xp.zeros(2**28, "u1")
    used = gpus.usage(0)
    assert held.nbytes < used.bytes_used < used.bytes_total
    assert 0 <= used.load <= 1
