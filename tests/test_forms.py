"""A launch's cache is keyed on what the compiled code depends on: on no less, and on no more."""

import dataclasses
import enum
import itertools
import operator
import sys
import threading
from typing import Annotated

import cuda.tile as ct
import numpy as np
import pytest
from support import add

import gpulab as gl
from gpulab.runtime import binding
from gpulab.runtime.arrays import Array

LENGTHS = 0, 1, 2, 3, 16, 17, 32


@dataclasses.dataclass(frozen=True)
class Pair:
    x: object
    scale: float


class Mode(enum.IntEnum):
    ONE = 1


def maker(library, xp):
    """Gives a view of one block of memory, so that views overlap, from an offset and strides."""
    memory = xp.zeros(2**14, "f4")
    if library == "torch":
        tensor = pytest.importorskip("torch").from_dlpack(memory)
        return lambda start, shape, strides: tensor.as_strided(shape, strides, start)
    strided = xp.lib.stride_tricks.as_strided
    return lambda start, shape, strides: strided(memory[start:], shape, [4 * s for s in strides])


def some_view(random, view, rank):
    shape = [int(n) for n in random.choice(LENGTHS, rank, p=[0.04] + [0.16] * 6)]
    strides, reach = [0] * rank, int(random.choice([1, 1, 1, 2, 4]))
    for axis in random.permutation(rank):
        strides[axis] = int(random.choice([reach] * 8 + [0, 1]))
        reach = min(reach * max(shape[axis], 1) + int(random.choice([0, 0, 1])), 100)
    return view(int(random.choice([0, 0, 1, 4, 64, 4096, 8192])), shape, strides)


def words_of(argument):
    if isinstance(argument, Array):
        return [argument.address, *argument.shape, *argument.strides]
    return [tuple(tuple(words_of(x)) for x in argument)] if type(argument) is list else [argument]


def assert_as_if_checked_afresh(kernel, *values):
    call = kernel[1].bind(*values)
    fresh = binding.Binding(kernel.forms.parts(call.values))
    assert [*call.words] == [word for each in fresh.arguments for word in words_of(each)]
    assert [*map(id, call.owners)] == [id(array.owner) for array in fresh.arrays]
    if all(array.size for array in fresh.arrays):  # nothing is assumed of memory that isn't there
        assert call.binding.key == fresh.key


@pytest.mark.parametrize("library", ["xp", "torch"])
@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_a_cached_launch_assumes_what_a_checked_one_would(xp, library, rank):
    one, two = gl.kernel(lambda x: None), gl.kernel(lambda x, y: None)
    random, view = np.random.default_rng(rank), maker(library, xp)
    for _ in range(500):
        assert_as_if_checked_afresh(one, some_view(random, view, rank))
    assert_as_if_checked_afresh(two, *[some_view(random, view, rank)] * 2)
    for _ in range(200):
        assert_as_if_checked_afresh(two, *(some_view(random, view, min(rank, 1)) for _ in "xy"))


@pytest.mark.parametrize("count", [3, 8])
def test_the_overlaps_of_many_arrays_are_told_apart(xp, count):
    kernel, random, view = gl.kernel(lambda xs: None), np.random.default_rng(0), maker("xp", xp)
    for _ in range(200):
        starts = 16 * random.integers(0, 6 * count, count)
        arrays = [view(int(start), [int(random.choice([16, 48]))], [1]) for start in starts]
        assert_as_if_checked_afresh(kernel, tuple(arrays))
        assert_as_if_checked_afresh(kernel, arrays)


def test_numbers_constants_and_nesting_are_told_apart(xp):
    @gl.kernel
    def kernel(x, free, C: ct.Constant):
        pass

    x = xp.zeros(16, "f4")
    values = [0, 1, True, 1.0, 0.0, -0.0, np.float32(2), np.int64(2), Mode.ONE, None, (), (1,)]
    values += [(1, 2), (1.0, (2,)), np.float32, np.float16, np.dtype("f4"), ct.int8]
    for _ in range(2):
        for value in values:
            assert_as_if_checked_afresh(kernel, x, value, 1)
            assert_as_if_checked_afresh(kernel, Pair(x, np.float32(3)), 1, value)


def test_a_static_length_is_part_of_the_key(xp):
    @gl.kernel
    def kernel(x: Annotated[ct.Array, ct.ArrayAnnotation(static_shape_dims=(-1,))]):
        pass

    for length in (3, 5, 3):
        assert_as_if_checked_afresh(kernel, xp.zeros((2, length), "f4"))


def test_what_a_first_launch_would_refuse_a_later_one_does_too(xp):
    kernel, x = gl.kernel(lambda x, n: None), xp.zeros(8, "f4")
    kernel[1].bind(x, 1)
    with pytest.raises(gl.LaunchError, match="32 bits"):
        kernel[1].bind(x, 2**31)
    with pytest.raises(gl.LaunchError, match="negative stride"):
        kernel[1].bind(x[::-1], 1)
    with pytest.raises(gl.LaunchError, match="IndexedWithInt64"):
        kernel[1].bind(xp.broadcast_to(x[:1], (2**31 + 8,)), 1)
    assert kernel[1].bind(x[:1][::-1], 1).arrays[0].strides in [(0,), (1,)]


@pytest.mark.filterwarnings("ignore:overflow")
def test_a_float_past_float32s_range_is_infinite(xp):
    @gl.kernel
    def fill(out, value):
        ct.store(out, (0,), ct.full((4,), value, ct.float32))

    out = xp.zeros(4, "f4")
    for value, right in (1.5, 1.5), (-1e300, -np.inf), (np.nan, np.nan):
        fill[1](out, value)
        np.testing.assert_array_equal(gl.to_numpy(out), np.full(4, right))


@pytest.mark.parametrize("library", ["xp", "torch"])
def test_new_addresses_and_lengths_are_checked_only_once_for_each_kind(xp, library, monkeypatch):
    checks, check = [], binding._assumptions
    monkeypatch.setattr(binding, "_assumptions", lambda *a: checks.append(1) or check(*a))
    wrap = pytest.importorskip("torch").from_dlpack if library == "torch" else lambda x: x
    kernel, held = gl.kernel(add), []
    for length in range(2, 70):
        held.append([wrap(xp.full(length, value, "f4")) for value in (1, length, 0)])
        kernel[ct.cdiv(length, 32)](*held[-1], 32)
        assert (gl.to_numpy(held[-1][2]) == 1 + length).all()
    assert len(checks) == 3  # the form; then lengths that are multiples of 16, and the others


@pytest.mark.filterwarnings("error:Dynamo")
@pytest.mark.parametrize("way", ["index", "launch", "bound"])
def test_a_launch_under_torch_compile_is_a_graph_break(xp, way):
    torch = pytest.importorskip("torch")
    graphs = []

    def bound(*arrays):
        return add[ct.cdiv(len(arrays[0]), 32)].bind(*arrays, 32)

    def model(x):
        y, out = x * 2, torch.empty_like(x)
        if way == "index":
            add[lambda args: ct.cdiv(len(args["out"]), 32)](y, x, out, T=32)
        elif way == "launch":
            gl.launch(None, (ct.cdiv(len(x), 32),), add, (y, x, out, 32))
        else:
            bound(y, x, out)()
        return out + 1

    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    for length in (64, 64, 100):
        x = torch.from_dlpack(xp.arange(length, dtype="f4"))
        assert torch.equal(compiled(x), 3 * x + 1)
    made = [node.target for graph in graphs for node in graph.graph.nodes]
    assert {operator.mul, operator.add} <= set(made)  # the work on each side is still compiled
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"gpulab launch.*gl.torch_op") as refusal:
        torch.compile(model, backend="eager", fullgraph=True)(x)
    assert not isinstance(refusal.value, AssertionError)


def test_a_launch_compiles_while_another_thread_imports():
    torch, done = pytest.importorskip("torch"), threading.Event()

    def model(x):
        add[1](x, x, out := torch.empty_like(x), 32)
        return out + 1

    def import_for_ever():
        for number in itertools.takewhile(lambda _: not done.wait(1e-4), itertools.count()):
            sys.modules[f"imported_{number}"] = sys

    torch.compile(model, backend="eager")(torch.ones(32))  # PyTorch's own imports come first
    (thread := threading.Thread(target=import_for_ever)).start()
    try:
        for _ in range(3):
            torch.compiler.reset()
            assert torch.compile(model, backend="eager")(torch.ones(32))[0] == 3
    finally:
        done.set()
        thread.join()
        for name in [name for name in sys.modules if name.startswith("imported_")]:
            del sys.modules[name]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("way", ["index", "launch", "bound", "plan"])
def test_a_tracer_that_would_leave_the_launch_out_is_refused(xp, way):
    torch = pytest.importorskip("torch")
    from torch.fx.experimental.proxy_tensor import make_fx

    def model(x):
        {"index": lambda: add[1](x, x, out, 32), "bound": bound, "plan": plan.run,
         "launch": lambda: gl.launch(None, 1, add, (x, x, out, 32))}[way]()  # fmt: skip
        return out + x

    x, out = (torch.from_dlpack(xp.ones(32, "f4")) for _ in range(2))
    bound = add[1].bind(x, x, out, 32)
    with gl.Graph.record() as graph:
        bound()
    plan = graph.compile()
    model(x)
    with pytest.raises(gl.LaunchError, match="make_fx would leave"):
        make_fx(model)(x)
    if hasattr(torch.jit, "trace"):  # PyTorch 2.16 has none
        with pytest.raises(gl.LaunchError, match=r"jit\.trace would leave"):
            torch.jit.trace(model, x)


def test_a_jax_array_with_no_memory_is_refused():
    jax = pytest.importorskip("jax")
    x, out = jax.numpy.ones(32), np.zeros(32, "f4")
    with pytest.raises(gl.LaunchError, match="is being traced"):
        jax.jit(lambda x: add[1](x, x, out, 32))(x)
    x.delete()
    with pytest.raises(gl.LaunchError, match="has been deleted"):
        add[1](x, x, out, 32)
