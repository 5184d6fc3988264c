"""Masks, lazy flags, versions, JAX and narrow casts: what an array says is honoured or refused."""

import dataclasses

import cuda.tile as ct
import ml_dtypes
import numpy as np
import pytest
from gpu_work import CuPy
from support import add, assert_equal

import gpulab as gl
from gpulab import linalg
from gpulab.backends.cpu.backend import cast
from gpulab.measure.safe import launch_safely
from gpulab.runtime import transfer

CUDA = """
__global__ void copy(const float* x, float* out) { out[threadIdx.x] = x[threadIdx.x]; }
__global__ void cheat(const float* x) { const_cast<float*>(x)[0] = 1; }"""


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def place(xp):
    return "cpu" if xp is np else "cuda"


@pytest.fixture
def jax_array(xp, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices("cpu" if xp is np else "gpu")[0]
    except RuntimeError:
        pytest.skip("JAX has no GPU")
    return lambda host: jax.device_put(host, device)


def copy_chunk(chunk, out):
    out[...] = chunk


@gl.kernel
def first_of(xs, out):
    ct.store(out, (0,), ct.load(xs[0], (0,), (4,)))


def launched(x):
    add[1](x, x, out := np.zeros(4, "f4"), 4)
    return out / 2


def listed(x):
    first_of[1]([x], out := np.zeros(4, "f4"))
    return out


def expected(x):
    ones = np.ones(4, "f4")
    return ones * gl.check(add[1].bind(ones, 0 * ones, 0 * ones, 4), expect={"out": x}).ok


def lazy(x):
    return pytest.importorskip("dask.array").from_array(x, chunks=2)


# Each gives back four ones, if it gets them.
READERS = {
    "launch": launched,
    "launch with a list": listed,
    "cuda": lambda x: gl.CudaModule(CUDA)["copy"][1, 4].bind(x, None).args["x"],
    "asarray": gl.asarray,
    "asarray of a list": lambda x: gl.asarray([x])[0],
    "narrowing asarray": lambda x: gl.asarray(x, "bfloat16"),
    "to_numpy": gl.to_numpy,
    "to_numpy of chunks": lambda x: gl.to_numpy(lazy(x)),
    "cholesky": lambda x: linalg.cholesky(x.reshape(4, 1, 1)).reshape(4),
    "cholesky of a list": lambda x: linalg.cholesky(list(x.reshape(4, 1, 1))).reshape(4),
    "solve": lambda x: linalg.cholesky_solve(np.eye(4), x),
    "cholesky_graph": lambda x: (linalg.cholesky_graph(x.reshape(2, 2)), x)[1],
    "map_chunks": lambda x: gl.map_chunks(copy_chunk, x).compute(),
    "map_chunks of chunks": lambda x: gl.map_chunks(copy_chunk, lazy(x)).compute(),
    "expect": expected,
}


@pytest.mark.parametrize("name", READERS)
def test_a_mask_is_refused_unless_it_hides_nothing(name):
    assert_equal(READERS[name](np.ma.array(np.ones(4, "f4"), mask=False)), np.ones(4))
    with pytest.raises(gl.LaunchError, match="masked values"):
        READERS[name](np.ma.array(np.ones(4, "f4"), mask=[0, 1, 0, 0]))


@pytest.mark.gpu
def test_masks_on_their_way_to_a_gpu():
    class Masked:
        __cuda_array_interface__ = gl.xp.ones(4).__cuda_array_interface__ | {"mask": object()}

    hiding = np.ma.array(np.ones(4, "f4"), mask=[0, 1, 0, 0])
    for work in (gl.asarray, lambda x: gl.asarray(x, "bfloat16"), gl.to_numpy, launched):
        for x in (hiding, Masked()):
            with pytest.raises(gl.LaunchError, match="mask"):
                work(x)


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
def test_tensors_with_no_plain_memory_are_refused(torch):
    ones = torch.ones(4)
    odd = {"masked": torch.masked.masked_tensor(ones, ones > 0), "sparse": ones.to_sparse()}
    for words, x in (odd | {"neither the CPU": ones.to("meta")}).items():
        with pytest.raises(gl.LaunchError, match=words):
            launched(x)


def negated(torch, values, place):
    """Holds `values`, with their negatives in its memory."""
    view = torch.complex(torch.zeros(1), -torch.tensor(values)).to(place).conj().imag
    assert view.is_neg()
    return view


def test_readers_honour_a_lazy_negation(torch, place):
    x = negated(torch, [1.0, 4.0], place)
    for got in (gl.to_numpy(x), gl.asarray(x), gl.asarray(x, "bfloat16"), gl.asarray(x, "f8")):
        assert gl.to_numpy(got).astype("f4").tolist() == [1, 4]
    assert linalg.cholesky(x.reshape(2, 1, 1)).flatten().tolist() == [1, 2]
    assert linalg.cholesky_solve(torch.eye(2, device=place), x).tolist() == [1, 4]
    a = gl.asarray([0.5, 2], "f4")
    assert gl.check(add[1].bind(a, a, 0 * a, 2), expect={"out": x}).ok
    conjugated = torch.tensor([1 + 2j], device=place).conj()
    assert gl.to_numpy(conjugated).tolist() == gl.asarray(conjugated).tolist() == [1 - 2j]


def test_work_on_bare_memory_refuses_it(torch, place):
    x, out = torch.ones(2, 4, device=place)
    for _ in range(2):  # the same memory is known by now, and would take the short cut
        add[1](x, x, out, 4)
    lazy_x, lazy_out = torch._neg_view(x), torch._neg_view(out)
    for work in (
        lambda: add[1](lazy_x, x, out, 4),
        lambda: add[1](x, x, lazy_out, 4),
        lambda: gl.CudaModule(CUDA)["copy"][1, 4](lazy_x, out),
        lambda: linalg.cholesky_graph(lazy_x.view(2, 2)),
    ):
        with pytest.raises(gl.LaunchError, match="resolve_neg"):
            work()
    with pytest.raises(gl.LaunchError, match="is a PyTorch tensor"):
        gl.map_chunks(copy_chunk, lazy_x)


@dataclasses.dataclass(frozen=True)
class Pair:
    x: object
    out: object


@gl.kernel
def copy_pair(pair):
    ct.store(pair.out, (0,), ct.load(pair.x, (0,), (4,)))


@gl.kernel
def copy_to_list(x, outs):
    ct.store(outs[0], (0,), ct.load(x, (0,), (4,)))


WRITERS = {
    "launch": lambda x, out: add[1](x, x, out, 4),
    "gl.launch": lambda x, out: gl.launch(0, 1, add, (x, x, out, 4)),
    "call": lambda x, out: add[1].bind(x, x, out, 4)(),
    "view": lambda x, out: add[1](x, x, out[1:], 4),
    "dataclass": lambda x, out: copy_pair[1](Pair(x, out)),
    "list": lambda x, out: copy_to_list[1](x, [out]),
    "safe": lambda x, out: launch_safely(add[1].bind(x, x, out, 4)),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_write_bumps_the_version_of_that_tensor_alone(torch, place, name):
    x, out = torch.ones(4, device=place), torch.zeros(4, device=place)
    for turn in (1, 2, 3):
        WRITERS[name](x, out)
        assert (x._version, out._version) == (0, turn)


@pytest.mark.gpu
def test_so_does_cuda(torch):
    x, out, module = torch.ones(4).cuda(), torch.zeros(4).cuda(), gl.CudaModule(CUDA)
    module["copy"][1, 4](x, out)
    assert (x._version, out._version) == (0, 1)
    module["cheat"][1, 1](x)
    assert x._version == 1


def test_autograd_notices_a_write_and_no_measurement(torch, place):
    weight = torch.nn.Parameter(torch.ones(4, device=place))
    saved = torch.full((4,), 3.0, device=place)
    loss, call = (weight * saved).sum(), add[1].bind(weight, weight, saved, 4)
    assert gl.check(call).ok and gl.bench(call).median_us
    loss.backward(retain_graph=True)
    assert weight.grad.tolist() == [3] * 4
    call()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_an_inference_tensor_has_no_version_to_bump(torch, place):
    with torch.inference_mode():
        x = torch.ones(4, device=place)
    for _ in range(2):
        add[1](x, x, x, 4)
    assert x.tolist() == [4] * 4


def test_linalg_never_drops_a_gradient(torch, place):
    plain = 4 * torch.eye(2, device=place)
    tracked = plain.clone().requires_grad_()
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(plain, plain)
        for work in (
            lambda: linalg.cholesky(tracked),
            lambda: linalg.cholesky(dual),
            lambda: linalg.cholesky_solve(tracked, plain),
            lambda: linalg.cholesky_solve(plain, 2 * tracked),
            lambda: linalg.cholesky_graph(tracked),
        ):
            with pytest.raises(gl.LaunchError, match="requires a gradient"):
                work()
    with torch.no_grad():
        assert linalg.cholesky(tracked).tolist() == [[2, 0], [0, 2]]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_a_jax_array_is_an_input(jax_array, dtype):
    x, out = jax_array(np.arange(4).astype(dtype)) + 1, gl.asarray(np.zeros(4), dtype)
    for _ in range(2):
        add[1](x, x, out, 4)
        assert gl.to_numpy(out).astype("f4").tolist() == [2, 4, 6, 8]
    assert gl.check(add[1].bind(x, x, out, 4), expect={"out": 2 * x}).ok
    assert gl.bench(add[1].bind(x, x, out, 4)).median_us
    assert gl.to_numpy(x).dtype == dtype
    assert gl.asarray(x, "f8").tolist() == [1, 2, 3, 4]
    assert linalg.cholesky((x * x).astype("f4").reshape(4, 1, 1)).ravel().tolist() == [1, 2, 3, 4]
    with pytest.raises(gl.LaunchError, match="writes `out`, which is read-only"):
        add[1](out, out, x, 4)


@pytest.mark.gpu
@pytest.mark.parametrize("xp", ["gpu"], indirect=True)
def test_a_jax_array_is_waited_for_and_outlives_the_launch(jax_array):
    big, out = jax_array(np.ones((4096, 4096), "f4")), gl.xp.zeros(4, "f4")
    copy = gl.CudaModule(CUDA)["copy"][1, 4]
    for turn in (1, 2, 3):
        CuPy().delay()
        copy((big @ big)[0, :4] * turn, out)
        others = [jax_array(np.zeros(4, "f4")) for _ in range(8)]
        assert out.tolist() == [4096 * turn] * 4 and others
    x = big[0, :4]
    CuPy().capture(lambda: add[1](x, x, out, 4))[1]()
    assert out.tolist() == [2] * 4


NARROW = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


def edge_values(source, target):
    """Every number of the target, the ties between them, their neighbours, and the source's ends."""
    every = np.arange(256**target.itemsize, dtype=f"u{target.itemsize}").view(target).astype("f8")
    finite, ends = np.unique(every[np.isfinite(every)]), np.finfo(source)
    beyond = finite[-1] + (finite[-1] - finite[-2]) * np.array([0.5, 1, 2])
    special = [np.nan, np.inf, 0, ends.max, ends.tiny, ends.smallest_subnormal, *beyond]
    ties = (finite[1:] + finite[:-1]) / 2
    values = np.concatenate([finite, ties, special, np.negative(special)]).astype(source)
    return np.concatenate([values, *(np.nextafter(values, source(to)) for to in (np.inf, -np.inf))])


def assert_same_bits(got, right):
    got, bits = gl.to_numpy(got), f"u{right.itemsize}"
    assert (got.shape, got.dtype) == (right.shape, right.dtype)
    np.testing.assert_array_equal(got.view(bits), right.view(bits))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", NARROW)
@pytest.mark.parametrize("source", [np.float16, np.float32, np.float64])
def test_a_narrowing_cast_has_the_hosts_bits(xp, source, target):
    dtype = np.dtype(getattr(ml_dtypes, target))
    values = edge_values(source, dtype)
    right = cast(values, dtype)
    if source is not np.float64:  # from which ml-dtypes rounds twice
        most = float(ml_dtypes.finfo(dtype).max) if dtype.itemsize == 1 else np.inf
        assert_same_bits(right, np.clip(values.astype("f4"), -most, most).astype(dtype))
    views = [
        lambda x: x,
        lambda x: x[:600].reshape(20, 30).T,
        lambda x: x[::-3],
        lambda x: x[:600].reshape(20, 30)[::-1, ::2],
        lambda x: x[7:8].reshape(()),
        lambda x: x[:0].reshape(0, 5),
    ]
    for view in views:
        for x in (values, xp.asarray(values)):
            assert_same_bits(gl.asarray(view(x), target), view(right))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("target", [*NARROW, "float32"])
@pytest.mark.parametrize("source", [*NARROW, "int16", "bool"])
def test_a_cast_from_any_narrow_type_of_another_library(torch, place, source, target):
    dtype, wanted = (transfer.dtype_from(name) for name in (source, target))
    bits = np.arange(2 if source == "bool" else 256**dtype.itemsize).astype(f"i{dtype.itemsize}")
    host = bits.view(dtype)
    right = host if dtype == wanted else cast(host, wanted)
    tensor = torch.tensor(bits, device=place).view(getattr(torch, source))
    for x in (host, gl.asarray(host), tensor):
        got = gl.to_numpy(gl.asarray(x, target))
        numbers = ~np.isnan(right.astype("f4"))
        assert np.isnan(got[~numbers].astype("f4")).all()
        assert_same_bits(got[numbers], right[numbers])


@pytest.mark.parametrize("name", ["a", "out"])
@pytest.mark.parametrize("move", ["resize_", "data"])
def test_a_tensor_that_has_moved_is_refused(xp, torch, name, move):
    a, out = (torch.ones(256, device="cpu" if xp is np else "cuda") for _ in range(2))
    call = add[1].bind(a, a, out, 256)
    with gl.Graph.record() as graph:
        call()
    uses = call, graph.compile().run, lambda: gl.check(call), lambda: gl.bench(call)
    for use in uses[:2]:
        use()
    moved = call.args[name]
    if move == "data":
        moved.data = moved.clone()
    else:
        moved.resize_(2**20)
    for use in uses:
        with pytest.raises(gl.LaunchError, match="has been given other memory"):
            use()
