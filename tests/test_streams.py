"""One rule for streams, contexts and the allocator of results, at every entry point."""

import gc
from contextlib import nullcontext

import cuda.tile as ct
import numpy as np
import pytest
from gpu_work import LIBRARIES, CuPy, PyTorch, another_context, fill_late, in_new_thread
from support import add, define

import gpulab as gl
from gpulab import linalg
from gpulab.backends.cuda import contexts, lifetimes

pytestmark = pytest.mark.gpu

N = 96  # wide enough for Cholesky to need scratch memory
TWICE = """
__global__ void twice(const float* x, float* out) {
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  out[i] = 2 * x[i];
}"""


def matrix(scale):
    return ((np.eye(N) * 3 + 1) * scale).astype("f4")


@gl.kernel
def twice(x, out):
    index = (ct.bid(0), 0)
    ct.store(out, index, 2 * ct.load(x, index, (32, 128)))


@gl.kernel
def weigh(chunk, out, x):
    ct.store(out, (0,), ct.load(chunk, (0,), (8,)) * ct.gather(x, (0, 1)))


def squared_error(p, row):
    return (row[1] - p[0]) ** 2


def level(x, heights):
    return heights[1]


def doubled(x):
    return 2 * x


def filling(make):
    """An entry point that fills an array of the same library."""

    def prepare(x):
        work = make(x, out := x * 0)
        return lambda: (work(), out)[1]

    return prepare


def recorded(x, out):
    with gl.Graph.record() as graph:
        twice[3](x, out)
    return graph.compile().run


def mapped(x):
    plan = gl.Graph({"x": 1.0, "y": (doubled, "x")}).compile("y", inputs=["x"])
    return lambda: plan.map({"x": x[0]})


def chunked(x):
    ones = pytest.importorskip("dask.array").ones(32, chunks=8, dtype="f4")
    return lambda: gl.map_chunks(weigh[1], ones, constants={"x": x}).compute()


def checked(x):
    call, seen = twice[3].bind(x, x * 0), []

    def expect(args):
        seen.append(args["x"])
        return {"out": 2 * args["x"]}

    def run():
        assert gl.check(call, expect=expect).ok
        return seen.pop()

    return run


def benched(x):
    call = twice[3].bind(x, x * 0)

    def run():
        assert 0.4 < gl.bench(call).median_us < 5000
        return x

    return run


def solved(x):
    sides = x[0] * 0 + 1
    return lambda: linalg.cholesky_solve(x, sides)


def solution(a):
    return np.linalg.solve(np.tril(a) @ np.tril(a).T.astype("f8"), np.ones(N))


# By name: a function of the array that gives the work, and the right answer for the array's values.
CAPTURED = {
    "launch": (filling(lambda x, out: lambda: twice[3](x, out)), doubled),
    "call": (filling(twice[3].bind), doubled),
    "cuda": (filling(lambda x, out: gl.CudaModule(TWICE)["twice"][N, N].bind(x, out)), doubled),
    "cholesky": (lambda x: lambda: linalg.cholesky(x, check=False), np.linalg.cholesky),
    "solve": (solved, solution),
    "asarray": (lambda x: lambda: gl.asarray(x, "float64"), np.asarray),
    "narrow": (lambda x: lambda: gl.asarray(x, "float8_e5m2"), np.asarray),
    "recorded plan": (filling(recorded), doubled),
    "plan.map": (mapped, lambda a: 2 * a[0]),
}
WAITING = {
    "checked cholesky": (lambda x: lambda: linalg.cholesky(x), np.linalg.cholesky),
    "to_numpy": (lambda x: lambda: gl.to_numpy(x), np.asarray),
    "map_chunks": (chunked, lambda a: np.full(32, a[0, 1])),
    "check": (checked, np.asarray),
    "bench": (benched, np.asarray),
    "minimize": (
        lambda x: lambda: gl.minimize(squared_error, [0.0], data=x[2:]).x,
        lambda a: a[2, 1],
    ),
    "objective": (
        lambda x: lambda: gl.objective(squared_error, x[2:])([0.0]),
        lambda a: (a[2:, 1] ** 2).sum(),
    ),
    "args": (
        lambda x: lambda: gl.integrate(level, [(0, 1)], args=(x[2],), samples=1000).value,
        lambda a: a[2, 1],
    ),
}
ENTRY_POINTS = CAPTURED | WAITING


@pytest.fixture(params=LIBRARIES)
def library(request):
    return LIBRARIES[request.param]()


def assert_answer(result, name, scale):
    right = ENTRY_POINTS[name][1](matrix(scale))
    got = result.cpu().numpy() if hasattr(result, "cpu") else gl.to_numpy(result)
    np.testing.assert_allclose(got.astype("f8"), right, rtol=1e-3, atol=1e-6)


def within(context):
    def run(work):
        with context():
            return work()

    return run


@pytest.mark.parametrize("name", ENTRY_POINTS)
@pytest.mark.parametrize("place", ["side stream", "new thread", "another context"])
def test_work_is_ordered_on_its_arrays_stream(library, name, place):
    x = library.array(matrix(1))
    work = ENTRY_POINTS[name][0](x)
    for _ in range(2):  # a launch is checked the first time, and takes a short cut later
        assert_answer(work(), name, 1)
    run = {"new thread": in_new_thread, "another context": within(another_context)}
    for scale in (2, 4):
        contexts.synchronize(0)
        with library.side_stream() if place == "side stream" else nullcontext():
            fill_late(library, x, matrix(scale))
            assert_answer(run.get(place, within(nullcontext))(work), name, scale)


@pytest.mark.parametrize("name", CAPTURED)
@pytest.mark.parametrize("warm", [False, True])
def test_a_captured_graph_replays_it(library, name, warm):
    x = library.array(matrix(1))
    work = CAPTURED[name][0](x)
    for _ in range(2 * warm):
        work()
    contexts.synchronize(0)
    result, replay = library.capture(work)
    del work
    gc.collect()
    gl.xp.get_default_memory_pool().free_all_blocks()
    for scale in (2, 4):
        x[...] = library.array(matrix(scale))
        replay()
        assert_answer(result, name, scale)


@pytest.mark.parametrize("name", WAITING)
def test_what_waits_is_refused_and_spoils_no_capture(library, name):
    x, out = library.array(matrix(1)), library.array(matrix(0))
    work = WAITING[name][0](x)
    contexts.synchronize(0)

    def both():
        with pytest.raises(gl.Error, match="capture"):
            work()
        twice[3](x, out)

    library.capture(both)[1]()
    assert_answer(out, "launch", 1)


def test_results_come_from_the_first_arrays_allocator():
    torch, pool = PyTorch().torch, gl.xp.get_default_memory_pool()
    tensor, array = torch.eye(32, device="cuda").repeat(256, 1, 1), gl.xp.ones((256, 32, 32), "f4")
    contexts.synchronize(0)
    for _ in range(2):  # what earlier tests' graphs hold goes only after they have
        gc.collect()
        lifetimes.release()
    gc.disable()
    try:
        ours, theirs = pool.used_bytes(), torch.cuda.memory_allocated()
        results = [linalg.cholesky(tensor), linalg.cholesky_solve(tensor, array)]
        assert (pool.used_bytes(), torch.cuda.memory_allocated()) == (ours, theirs + 2 * 2**20)
        results.append(linalg.cholesky_solve(array, tensor))
        assert pool.used_bytes() == ours + 2**20
    finally:
        gc.enable()
    assert list(map(type, results)) == [torch.Tensor, torch.Tensor, gl.xp.ndarray]


@pytest.mark.parametrize("tensor_first", [False, True])
def test_arrays_of_two_libraries_are_ordered_on_both_streams(tensor_first):
    libraries = [PyTorch(), CuPy()][:: 1 if tensor_first else -1]
    a, b = (each.array(np.zeros(8, "f4")) for each in libraries)
    out = libraries[1].array(np.zeros(8, "f4"))
    for turn in range(1, 5):
        with libraries[0].side_stream(), libraries[1].side_stream():
            fill_late(libraries[turn % 2], (a, b)[turn % 2], np.full(8, turn, "f4"))
            add[1](a, b, out, 8)
            assert libraries[1].host(out)[0] == 2 * turn - 1


def test_the_capturing_library_need_not_come_first():
    torch = PyTorch()
    a, out = gl.xp.ones(8, "f4"), torch.array(np.zeros(8, "f4"))
    replay = torch.capture(lambda: add[1](a, a, out, 8))[1]
    assert not out.any()
    a += 1
    replay()
    assert (out == 4).all()


class ByInterface:
    def __init__(self, array, stream):
        self.array, self.stream = array, stream

    @property
    def __cuda_array_interface__(self):
        return self.array.__cuda_array_interface__ | {"stream": self.stream.ptr}


class ByDLPack:
    def __init__(self, array, stream):
        self.array, self.stream = array, stream

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        with self.stream:
            return self.array.__dlpack__(**options)


class ByBoth(ByInterface, ByDLPack):
    pass


@pytest.mark.parametrize("kind", [ByInterface, ByDLPack, ByBoth])
@pytest.mark.parametrize("name", ["launch", "call", "cuda", "cholesky", "asarray", "to_numpy"])
def test_an_array_that_names_a_stream_is_read_after_it(kind, name):
    x, out, stream = gl.xp.array(matrix(1)), gl.xp.array(matrix(0)), CuPy().side_stream()
    given = kind(x, stream)
    launches = {
        "launch": lambda: twice[3](given, out),
        "call": twice[3].bind(given, out),
        "cuda": gl.CudaModule(TWICE)["twice"][N, N].bind(given, out),
    }
    work = launches.get(name) or ENTRY_POINTS[name][0](given)
    for scale in (1, 2, 4):
        with stream:
            fill_late(CuPy(), x, matrix(scale))
        result = work()
        assert_answer(out if name in launches else result, name, scale)


@pytest.mark.parametrize("kind", [ByInterface, ByDLPack, ByBoth])
def test_and_its_stream_waits_for_a_write(kind):
    x, out, stream = gl.xp.array(matrix(1)), gl.xp.array(matrix(0)), CuPy().side_stream()
    for scale in (1, 2, 4):
        fill_late(CuPy(), x, matrix(scale))
        twice[3](x, kind(out, stream))
        with stream:
            assert_answer(out, "launch", scale)


@pytest.mark.parametrize("kind", [ByInterface, ByDLPack])
def test_a_given_stream_waits_for_it_too(kind):
    x, out = gl.xp.array(matrix(1)), gl.xp.array(matrix(0))
    theirs, ours = CuPy().side_stream(), CuPy().side_stream()
    for scale in (1, 2, 4):
        with theirs:
            fill_late(CuPy(), x, matrix(scale))
        gl.launch(ours, 3, twice, (kind(x, theirs), out))
        with ours:
            assert_answer(out, "launch", scale)


def test_a_side_stream_is_followed_from_another_context(library):
    x, out = library.array(matrix(1)), library.array(matrix(0))
    for scale in (1, 2, 4):
        with library.side_stream():
            fill_late(library, x, matrix(scale))
            with another_context():
                twice[3](x, out)
            assert_answer(out, "launch", scale)


def test_cupy_still_works_in_a_thread_that_we_were_first_to_use():
    x = gl.xp.array(matrix(1))
    first_ours = lambda: (gl.asarray(x, "bfloat16"), linalg.cholesky(x), float((x + 1)[0, 1]))
    assert in_new_thread(first_ours)[2] == 2


def test_a_kernel_is_first_compiled_inside_a_capture(library):
    source = "@gl.kernel\ndef k(x):\n    ct.store(x, (0,), ct.load(x, (0,), (8,)) + 17)"
    pointing = "__global__ void k(float* x, float (*f)(float)) { x[0] = f(x[0]); }"
    kernel, module = define(source)["k"], gl.CudaModule(pointing)
    x, function = library.array(np.zeros(8, "f4")), gl.cfunc("float32(float32)")(doubled)
    replay = library.capture(lambda: (kernel[1](x), module["k"][1, 1](x, function)))[1]
    replay()
    assert library.host(x)[:2].tolist() == [34, 17]


def test_a_list_of_arrays_is_refused_in_a_capture():
    source = "@gl.kernel\ndef k(xs):\n    ct.store(xs[0], (0,), ct.load(xs[1], (0,), (8,)))"
    kernel, arrays = define(source)["k"], list(gl.xp.zeros((2, 8), "f4"))

    def both():
        with pytest.raises(gl.LaunchError, match="can't capture a launch that takes a list"):
            kernel[1](arrays)
        kernel[1](tuple(arrays))

    arrays[1] += 3
    CuPy().capture(both)[1]()
    assert (arrays[0] == 3).all()


def test_a_wrong_stream_is_named():
    x = gl.xp.array(matrix(1))
    for _ in range(2):
        with pytest.raises(gl.LaunchError, match="Expected a stream or None, not a str"):
            gl.launch("7", 3, twice, (x, x))
        twice[3](x, x)


def test_chunks_wait_for_what_was_queued_after_map_chunks(library):
    da, x = pytest.importorskip("dask.array"), library.array(matrix(1))
    ones = da.ones(64, chunks=8, dtype="f4")
    lazy = [
        gl.map_chunks(weigh[1], ones, constants={"x": x}),
        gl.map_chunks(lambda chunk, out: weigh[1](chunk, out, x), ones),
        gl.map_chunks(weigh[1], ones.map_blocks(gl.xp.asarray)[::-1], constants={"x": x}),
    ]
    for scale, each in enumerate(lazy * 2, 2):
        with library.side_stream():
            fill_late(library, x, matrix(scale))
            result = each.compute()
        assert (result == scale).all()  # Dask joins CuPy's chunks on the default stream


def test_a_chunks_function_may_use_pytorch():
    da, library = pytest.importorskip("dask.array"), PyTorch()
    library.array(np.zeros(1))

    def slowly(chunk, out):
        chunk, out = map(library.torch.from_dlpack, (chunk, out))
        library.delay(0.02)
        out.copy_(chunk + 1)

    for _ in range(2):
        assert (gl.map_chunks(slowly, da.ones(32, chunks=8)).compute() == 2).all()


def test_reversed_chunks_on_the_gpu():
    x = (
        pytest.importorskip("dask.array")
        .arange(64, chunks=32, dtype="f4")
        .map_blocks(gl.xp.asarray)
    )
    got = gl.map_chunks(add[1], x[::-1], x, constants={"T": 32}).compute()
    assert isinstance(got, gl.xp.ndarray)
    assert (got == 63).all()
