"""`gl.torch_op`: a kernel as a PyTorch operator."""

import copy
import dataclasses
import enum
import functools
import pickle
import subprocess
import sys
import warnings
import weakref
from pathlib import Path

import cloudpickle
import cuda.tile as ct
import numpy as np
import pytest
from support import ZERO, add, cover, cover_2d, define, matmul
from test_package import code_blocks

import gpulab as gl

torch = pytest.importorskip("torch")
close = torch.testing.assert_close


@gl.kernel
def rms(x, w, out, eps, N: ct.Constant[int]):
    i = ct.bid(0)
    row = ct.load(x, (i, 0), (1, N), padding_mode=ZERO)
    scale = ct.rsqrt(ct.sum(row * row) / x.shape[1] + eps)
    ct.store(out, (i, 0), row * scale * ct.load(w, (0,), (N,), padding_mode=ZERO))


@gl.kernel
def exp(out, x, T: ct.Constant[int] = 8):
    ct.store(out, (ct.bid(0),), ct.exp(ct.load(x, (ct.bid(0),), (T,))))


@gl.kernel
def times(a, b, out, T: ct.Constant[int]):
    i = (ct.bid(0),)
    ct.store(out, i, ct.load(a, i, (T,)) * ct.load(b, i, (T,)))


@gl.kernel
def summary(x, squares, total, largest):
    tile = ct.load(x, (0,), (8,), padding_mode=ZERO)
    ct.store(squares, (0,), tile * tile)
    ct.atomic_add(total, (0,), ct.sum(tile))
    ct.store(largest, (0,), ct.argmax(tile, 0, keepdims=True))


def rows(args):
    return args["x"].shape[0]


def like_x(args):
    return {"out": torch.empty_like(args["x"])}


def like_a(args):
    return {"out": torch.empty_like(args["a"])}


def summaries(args):
    x = args["x"]
    largest = x.new_empty(1, dtype=torch.int32)
    return {"total": x.new_zeros(1), "largest": largest, "squares": torch.empty_like(x)}


def rms_reference(x, w, eps=0.5):
    return x * torch.rsqrt((x * x).mean(1, keepdim=True) + eps) * w


def rms_backward(args, seeds):
    with torch.enable_grad():
        x, w = args["x"].requires_grad_(), args["w"].requires_grad_()
        dx, dw = torch.autograd.grad(rms_reference(x, w, args["eps"]), (x, w), seeds["out"])
    return {"x": dx, "w": dw}


def exp_backward(args, seeds):
    dx = torch.empty_like(args["x"])
    times[cover](args["out"], seeds["out"], dx, T=args["T"])
    return {"x": dx}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    return request.param


@pytest.fixture(scope="module", params=["own", "derived"])
def op(request):
    backward = rms_backward if request.param == "own" else None
    return gl.torch_op(rms[rows], outputs=like_x, backward=backward)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.manual_seed(0)
    torch.compiler.reset()


def leaf(*shape, device="cpu", dtype=torch.float64):
    return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)


def assert_same_function(got, expected, *inputs, **tolerances):
    """In value and in gradient."""
    ours, theirs = got(*inputs), expected(*inputs)
    close(ours, theirs, **tolerances)
    seed, wrt = torch.randn_like(theirs), [x for x in inputs if x.requires_grad]
    close(*(torch.autograd.grad(y, wrt, seed) for y in (ours, theirs)), **tolerances)


def test_it_passes_opcheck_and_gradcheck(op, device):
    x, w = leaf(3, 7, device=device), leaf(7, device=device)
    close(op(x, w, 0.5, N=8), rms_reference(x, w))
    verdicts = torch.library.opcheck(op, (x, w, 0.5), {"N": 8})
    assert set(verdicts.values()) == {"SUCCESS"} and len(verdicts) >= 4
    assert torch.autograd.gradcheck(lambda x, w: op(x, w, 0.5, 8), (x, w), nondet_tol=1e-12)


def test_opcheck_sees_a_fake_version_that_differs():
    def outputs(args):
        return {"out": args["x"].new_empty(5 if type(args["x"]) is torch.Tensor else 4)}

    with pytest.raises(Exception, match="test_faketensor failed"):
        torch.library.opcheck(gl.torch_op(exp[1], outputs=outputs), (torch.ones(5),))


def test_any_layout_and_any_choice_of_gradients(op, device):
    x, w = leaf(7, 3, device=device), leaf(14, device=device)
    ours, theirs = lambda x, w: op(x.T, w[::2], 0.5, 8), lambda x, w: rms_reference(x.T, w[::2])
    for inputs in ((x, w), (x.detach(), w), (x, w.detach())):
        assert_same_function(ours, theirs, *inputs)
    # The seed of a sum has strides of 0.
    assert_same_function(lambda *a: ours(*a).sum(), lambda *a: theirs(*a).sum(), x, w)
    assert_same_function(ours, theirs, leaf(7, 0, device=device), w)


def test_it_compiles_whole_and_once_for_all_shapes(op, device):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    model = lambda x, w: op(x.sin(), w, 0.5, N=16).cos()
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=counter)
    for m, n in ((3, 7), (5, 11)):
        x, w = leaf(m, n, device=device), leaf(n, device=device)
        assert_same_function(compiled, lambda x, w: rms_reference(x.sin(), w).cos(), x, w)
    assert counter.frame_count == 1


def test_inductor_runs_it_forward_and_backward(op, device, tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    # Its trials of the C++ compiler take many seconds, and this graph needs no C++.
    monkeypatch.setattr("torch._inductor.cpu_vec_isa.valid_vec_isa_list", lambda: [])
    model = lambda x, w: op(x.T, w, 0.5, N=8)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for m, n in ((3, 7), (4, 5)):
        x, w = leaf(n, m, device=device), leaf(n, device=device)
        assert_same_function(compiled, lambda x, w: rms_reference(x.T, w), x, w)


def test_tracers_keep_it_and_meta_tensors_need_no_launch(op):
    from torch.fx.experimental.proxy_tensor import make_fx

    class Model(torch.nn.Module):
        def forward(self, x, w):
            return op(x, w, 0.5, N=8)

    x, w = leaf(3, 7), leaf(7)
    for traced in (torch.export.export(Model(), (x, w)).module(), make_fx(Model())(x, w)):
        assert "torch.ops.gpulab.rms_" in traced.code
        close(traced(x + 1, w), rms_reference(x + 1, w))
    assert op(x.to("meta"), w.to("meta"), 0.5, N=8).shape == (3, 7)
    with torch.inference_mode():
        close(op(x + 1, w, 0.5, N=8), rms_reference(x + 1, w))


def test_a_backward_may_launch_kernels_and_read_the_outputs(device):
    op = gl.torch_op(exp[cover], outputs=like_x, backward=exp_backward)
    compiled = torch.compile(lambda x: op(x), fullgraph=True, backend="aot_eager")
    for function in (op, compiled):
        assert_same_function(function, torch.exp, leaf(21, device=device))


def test_a_backward_may_be_derived_with_other_tiles_and_hints(device):
    def backward(args, seeds):
        return gl.grad(exp[cover].bind(**args).replace(T=4)).replace(occupancy=4)(seeds)

    op = gl.torch_op(exp[cover], outputs=like_x, backward=backward)
    assert_same_function(op, torch.exp, leaf(21, device=device))


def test_a_derived_backward_lets_the_output_be_changed_in_place():
    op = gl.torch_op(exp[cover], outputs=like_x)
    assert_same_function(lambda x: op(x).mul_(2), lambda x: 2 * x.exp(), leaf(21))


@pytest.mark.parametrize("own", [True, False])
def test_several_outputs_come_in_their_order(device, own):
    def backward(args, seeds):
        assert list(seeds) == ["total", "squares"]
        return {"x": 2 * args["x"] * seeds["squares"] + seeds["total"]}

    op = gl.torch_op(summary[1], outputs=summaries, backward=backward if own else None)
    total, largest, squares = op(x := leaf(7, device=device))
    assert largest.item() == x.argmax() and not largest.requires_grad
    close((total[0], squares), (x.sum(), x * x))
    assert_same_function(lambda x: op(x)[0][0], torch.sum, x)  # the other has no seed
    assert_same_function(lambda x: op(x)[0] * op(x)[2], lambda x: x.sum() * x * x, x)
    assert set(torch.library.opcheck(op, (x,)).values()) == {"SUCCESS"}


@pytest.mark.parametrize("backward", [None, lambda args, seeds: dict.fromkeys("ab", seeds["out"])])
def test_one_tensor_may_be_two_arguments_and_a_seed_two_gradients(backward):
    op = gl.torch_op(add[cover], outputs=like_a, backward=backward)
    assert_same_function(lambda x: op(x, x, T=8), lambda x: 2 * x, leaf(11))
    assert set(torch.library.opcheck(op, (leaf(11), leaf(11), 8)).values()) == {"SUCCESS"}


def test_a_list_gets_a_derived_gradient_for_each_item(device):
    @gl.kernel
    def square_of_sum(xs, out):
        total = ct.zeros((8,), ct.float32)
        for i in range(len(xs)):
            total += ct.load(xs[i], (0,), (8,))
        ct.store(out, (0,), total * total)

    op = gl.torch_op(square_of_sum[1], outputs=lambda a: {"out": torch.empty_like(a["xs"][0])})
    a, b = torch.arange(8.0, device=device, requires_grad=True), torch.ones(8, device=device)
    op([a, b, a]).sum().backward()
    close(a.grad, 4 * (2 * a + b).detach())


def test_a_global_that_changes_before_the_backward_is_refused():
    source = """
        @gl.kernel
        def scaled(x, out):
            ct.store(out, (0,), GAIN * ct.load(x, (0,), (4,)))
    """
    space, x = define(source, GAIN=1.0), torch.ones(4, requires_grad=True)
    op = gl.torch_op(space["scaled"][1], outputs=like_x)
    y, space["GAIN"] = op(x), 5.0
    with pytest.raises(gl.LaunchError, match="has changed since the forward pass"):
        y.sum().backward()
    op(x).sum().backward()
    assert x.grad.tolist() == [5] * 4


def test_one_operator_serves_new_lengths_floats_offsets_and_lazy_seeds(device):
    op, memory = gl.torch_op(rms[rows], outputs=like_x), leaf(60, device=device)
    for start, count, eps in ((0, 3, 0.5), (0, 3, 2.0), (1, 3, 0.5), (0, 5, 0.5)):
        part = lambda m: (m[start : start + 7 * count].view(count, 7), m[:7])  # noqa: B023
        ours, theirs = op(*part(memory), eps, 8), rms_reference(*part(memory), eps)
        seed = torch._neg_view(torch.randn_like(ours))
        close(*(torch.autograd.grad(y, memory, seed) for y in (ours, theirs)))


def test_it_dispatches_below_autograd_as_pytorch_does():
    from gpulab.pytorch.dispatching import BELOW_AUTOGRAD

    assert torch._C._after_autograd_keyset == BELOW_AUTOGRAD
    other = leaf(5)
    op = gl.torch_op(exp[1], outputs=lambda args: {"out": other.clone()})
    assert not op(torch.zeros(5).double()).requires_grad


def test_it_saves_through_pytorchs_hooks_and_frees_what_it_saved(op):
    from torch.utils.checkpoint import checkpoint

    model, x, w = lambda x, w: op(x.sin(), w, 0.5, 8), leaf(3, 7), leaf(7)
    saving = lambda x, w: checkpoint(model, x, w, use_reentrant=False)
    assert_same_function(saving, lambda x, w: rms_reference(x.sin(), w), x, w)
    y = op(hidden := x.sin(), w, 0.5, 8)
    alive, hidden = weakref.ref(hidden.untyped_storage()), None
    y.sum().backward()
    assert alive() is None


def test_a_kept_output_is_refused_before_it_is_overwritten():
    kept = torch.empty(5)
    op = gl.torch_op(exp[1], outputs=lambda args: {"out": kept})
    first = op(torch.zeros(5))
    with pytest.raises(gl.LaunchError, match="an earlier result"):
        op(torch.ones(5))
    assert first.tolist() == [1] * 5


def test_an_input_that_the_kernel_never_reads_has_a_gradient_of_zero():
    @gl.kernel
    def first(a, b, out):
        ct.store(out, (0,), ct.load(a, (0,), (4,)))

    op, a, b = gl.torch_op(first[1], outputs=like_a), leaf(4), leaf(4)
    close(torch.autograd.grad(op(a, b).sum(), (a, b)), (torch.ones_like(a), torch.zeros_like(b)))
    close(torch.autograd.grad(op(a.detach(), b).sum(), b)[0], torch.zeros_like(b))


@pytest.mark.parametrize("own", [True, False])
def test_it_takes_an_autotuned_kernel(device, own):
    def backward(args, seeds):
        return {"a": seeds["out"] @ args["b"].T, "b": args["a"].T @ seeds["out"]}

    op = gl.torch_op(
        gl.autotune(matmul, space={"TK": [8, 16]})[cover_2d],
        outputs=lambda args: {"out": args["a"].new_empty(len(args["a"]), args["b"].shape[1])},
        backward=backward if own else None,
    )
    a, b = (leaf(*shape, device=device, dtype=torch.float32) for shape in ((19, 21), (21, 5)))
    model = lambda a, b: op(a, b, TM=16, TN=16, TK=16)
    for function in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        assert_same_function(function, torch.matmul, a, b, atol=1e-4, rtol=1e-4)


def test_it_launches_what_the_table_has_chosen(tmp_path):
    from gpulab.measure.autotuned.choosing import Chooser
    from gpulab.measure.autotuned.keys import key_of
    from gpulab.runtime.call import intercepted

    fast, x = gl.autotune(exp, space={"T": [8, 32]}, table=tmp_path / "tuned.json"), leaf(40)
    call = exp[cover].bind(torch.empty_like(x), x)
    chooser = Chooser(call, fast.space, fast.table)
    fast.table.add(chooser.entry_for(call, key_of(call, ["T"], None), {"T": 32}, "a GPU"))
    op, seen = gl.torch_op(fast[cover], outputs=like_x), []
    with intercepted(lambda call, proceed: (seen.append(call), proceed())):
        assert_same_function(op, torch.exp, x)
    assert (seen[0].args["T"], seen[0].grid) == (32, (2,))


class Sign(enum.Enum):
    PLUS, MINUS = 1, -1


@dataclasses.dataclass(frozen=True)
class Shift:
    by: object
    scale: float


@gl.kernel
def mixed(pair, out, shift, n, flag, sign: ct.Constant, dtype: ct.Constant, nothing: ct.Constant):
    load = lambda array: ct.load(array, (0,), (4,))
    total = load(pair[0]) * load(pair[1]) + load(shift.by) * shift.scale + n
    if flag and nothing is None and sign == Sign.MINUS:
        total = -total
    ct.store(out, (0,), total.astype(dtype))


@pytest.mark.parametrize("own", [True, False])
def test_it_takes_all_that_a_kernel_takes(own):
    def backward(args, seeds):
        (a, b), seed = args["pair"], -seeds["out"]
        return {"pair": (seed * b, seed * a), "shift.by": seed * args["shift"].scale}

    op = gl.torch_op(
        mixed[1],
        outputs=lambda args: {"out": torch.empty_like(args["pair"][0])},
        backward=backward if own else None,
    )

    def model(a, b, c, n=None, dtype=ct.float64):
        return op((a, b), Shift(c, 0.5), n or len(a), True, Sign.MINUS, dtype, nothing=None)

    compiled = lambda f: torch.compile(f, fullgraph=True, dynamic=True, backend="aot_eager")
    for function in (
        compiled(model),  # first, so that Dynamo meets the classes before any launch has
        compiled(lambda *tensors: model(*tensors, dtype=torch.float64)),
        functools.partial(model, n=np.int64(4), dtype=np.float64),
    ):
        inputs = leaf(4), leaf(4), leaf(4)
        assert_same_function(function, lambda a, b, c: -(a * b + c / 2 + 4), *inputs)


def test_a_list_a_wide_constant_and_no_tensor_at_all():
    @gl.kernel
    def last(xs, out):
        ct.store(out, (0,), ct.load(xs[len(xs) - 1], (0,), (4,)))

    @gl.kernel
    def fill(out, n, value: ct.Constant[int]):
        ct.store(out, (0,), ct.full((4,), value, ct.uint64))

    op = gl.torch_op(
        last[1],
        outputs=lambda args: {"out": torch.empty_like(args["xs"][0])},
        backward=lambda args, seeds: {"xs": [None, seeds["out"]]},
    )
    assert_same_function(lambda a, b: op([a, b]), lambda a, b: 0 * a + b, leaf(4), leaf(4))
    outputs = lambda args: {"out": torch.empty(args["n"], dtype=torch.uint64)}
    assert gl.torch_op(fill[1], outputs=outputs)(3, 2**63 + 1).tolist() == [2**63 + 1] * 3


CELL = """
import cuda.tile as ct, gpulab as gl, torch

@gl.kernel
def scale(x, out):
    ct.store(out, (0,), FACTOR * ct.load(x, (0,), (4,)))

op = gl.torch_op(scale[1], outputs=lambda args: {"out": args["x"].new_empty(LENGTH)})
"""


def test_a_cell_can_define_it_again(shell):
    x, operators = leaf(4), []
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        for factor, length in ((2, 4), (3, 4), (3, 2), (3, 2)):
            shell.ok(CELL.replace("FACTOR", str(factor)).replace("LENGTH", str(length)))
            if not operators:
                shell.ok("f = torch.compile(lambda x: op(x), fullgraph=True, backend='aot_eager')")
            operators.append(shell.ns["op"])
            assert_same_function(shell.ns["f"], lambda x: factor * x[:length], x)  # noqa: B023
    assert_same_function(operators[0], lambda x: 2 * x, x)


def test_a_name_is_used_again_only_for_the_same_outputs():
    """PyTorch's cache on disk would otherwise give a graph with another operator's shapes."""

    def stem(source, backward=None, **names):
        outputs = define(f"outputs = lambda args: {source}", torch=torch, **names)["outputs"]
        return repr(gl.torch_op(exp[1], outputs=outputs, backward=backward)).rpartition("_")[0]

    source = '{"out": torch.empty(min(n, 9))}'
    assert stem(source, n=4) == stem(source, n=4)
    stems = [stem(source, n=4), stem(source, n=5), stem(source.replace("9", "3"), n=4)]
    stems += [stem(source, exp_backward, n=4), stem(source), stem(source)]
    stems += [stem(source, n=[4]), stem(source, n=[4])]  # what is inside it may change
    assert len(set(stems)) == len(stems)


def test_a_model_that_holds_it_can_be_copied_and_pickled():
    op = gl.torch_op(exp[cover], outputs=like_x, backward=exp_backward)
    assert copy.deepcopy([op])[0] is op
    assert_same_function(pickle.loads(cloudpickle.dumps(op)), torch.exp, leaf(5))


def test_the_users_gradient_is_fitted_to_its_input():
    backward = lambda args, seeds: {"x": torch.arange(10)[::2]}
    op = gl.torch_op(exp[1], outputs=like_x, backward=backward)
    close(torch.autograd.grad(op(x := leaf(5)).sum(), x)[0], torch.arange(5.0).double() * 2)
    assert set(torch.library.opcheck(op, (x,)).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("launcher", "options", "words"),
    [
        (exp, {}, r"with its grid, not a Kernel. Write gl.torch_op\(kernel\[grid\]"),
        (exp[1.5], {}, "The grid is 1.5"),
        (exp[1], {"outputs": {"out": None}}, r"`outputs` must be a function of \(args\)"),
        (exp[1], {"backward": like_x}, r"`backward` must be a function of \(args, seeds\)"),
    ],
)
def test_a_bad_definition_is_refused(launcher, options, words):
    with pytest.raises(gl.LaunchError, match=words):
        gl.torch_op(launcher, **{"outputs": like_x, **options})


@pytest.mark.parametrize(
    ("use", "words"),
    [
        (lambda op, x, w: op(x, w, 0.5), r"rms\(x, w, eps, N\): `N` is neither given nor made"),
        (lambda op, x, w: op(x, w, x, 0.5, 8), "5 positional arguments, with 4 left"),
        (lambda op, x, w: op(x, w, out=x, eps=0.5, N=8), "`out` is made by `outputs`"),
        (lambda op, x, w: op(x, w, 0.5, n=8), "no parameter `n`"),
        (
            lambda op, x, w: op(w=w, eps=0.5, N=8),
            r"reads args\['x'\], which is none of the arguments",
        ),
        (lambda op, x, w: op(x, np.ones(7), 0.5, 8), "Argument 2 is a ndarray, .* Pass a tensor"),
        (lambda op, x, w: op(x, w, eps={}, N=8), "`eps` is a dict"),
        (lambda op, x, w: op(x, w.to(torch.complex64), 0.5, 8), "`w` has dtype complex64"),
        (lambda op, x, w: op.register_fake(like_x), "takes no more rules"),
    ],
)
def test_bad_arguments_are_refused(use, words):
    with pytest.raises(gl.LaunchError, match=words):
        use(gl.torch_op(rms[rows], outputs=like_x), leaf(3, 7), leaf(7))


@pytest.mark.parametrize(
    ("outputs", "words"),
    [
        (lambda args: torch.empty_like(args["x"]), "must return a dict .* not a Tensor"),
        (lambda args: {}, "not an empty one"),
        (lambda args: {"y": torch.empty(5)}, "gives `y`, which is no parameter"),
        (lambda args: {"out": np.empty(5)}, "a ndarray for `out`"),
        (lambda args: {"out": args["x"][:]}, "`out` shares its memory"),
        (lambda args: {"x": torch.ones_like(args["out"])}, "exp writes `out`, .* leave its inputs"),
    ],
)
def test_bad_outputs_are_refused_before_the_launch(outputs, words):
    with pytest.raises(gl.LaunchError, match=words):
        gl.torch_op(exp[1], outputs=outputs)(x := torch.zeros(5))
    assert not x.any()


def test_outputs_that_overlap_are_refused():
    def sharing(args):
        squares = torch.zeros(8)
        return {"squares": squares, "total": squares[:1], "largest": torch.zeros(1).int()}

    with pytest.raises(gl.LaunchError, match="`total` shares its memory"):
        gl.torch_op(summary[1], outputs=sharing)(leaf(8))
    y = gl.torch_op(exp[1], outputs=lambda args: {"out": args["x"].new_empty(1).expand(5)})(leaf(5))
    with pytest.raises(gl.LaunchError, match="the output `out` may share memory"):
        y.sum().backward()


def test_outputs_must_keep_their_names_and_their_own_errors_come_through():
    op = gl.torch_op(exp[1], outputs=lambda a: {"out" if len(a["x"]) > 4 else "x": torch.empty(5)})
    op(torch.zeros(5))
    with pytest.raises(gl.LaunchError, match="gave `out` before, and now `x`"):
        op(torch.zeros(4))
    with pytest.raises(IndexError):
        gl.torch_op(exp[1], outputs=lambda args: args["x"].shape[1])(torch.zeros(5))


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (None, "must return a dict of gradients .* not None"),
        ({}, "no gradient for `x`"),
        ({"x": None, "dx": None}, "a gradient for `dx`, which is none of the operator's inputs"),
        ({"x": np.ones(5)}, "a ndarray for `x`"),
        ({"x": torch.ones(4)}, r"shape \(4,\) on cpu, but `x` has shape \(5,\)"),
    ],
)
def test_a_bad_backward_is_refused(given, words):
    y = gl.torch_op(exp[1], outputs=like_x, backward=lambda args, seeds: given)(leaf(5))
    with pytest.raises(gl.LaunchError, match=words):
        y.sum().backward()


def test_a_gradient_that_would_be_lost_is_refused(op):
    x, w = leaf(3, 7), leaf(7)
    (dx,) = torch.autograd.grad(op(x, w, 0.5, 8).sum(), x, create_graph=True)
    with pytest.raises(gl.LaunchError, match="no second derivative"):
        dx.sum().backward()
    with pytest.raises(gl.LaunchError, match="no forward-mode derivative"):
        torch.func.jvp(lambda x: op(x, w, 0.5, 8), (x,), (x,))
    y = op(copied := x.clone(), w, 0.5, 8)
    copied.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_derived_backward_refuses_what_it_cannot_see():
    op = gl.torch_op(summary[1], outputs=lambda a: summaries(a) | {"total": a["x"][:1].clone()})
    for function in (op, torch.compile(lambda x: op(x), fullgraph=True, backend="aot_eager")):
        with pytest.raises(gl.LaunchError, match="`outputs` computes `total` from an input's"):
            function(leaf(5))[0].backward()


def test_without_pytorch_it_says_so():
    source = (
        "import sys, gpulab as gl; from gpulab.examples.softmax import softmax; gl.torch_op\n"
        "assert 'torch' not in sys.modules; sys.modules['torch'] = None\n"
        "gl.torch_op(softmax[1], outputs=lambda args: {})"
    )
    root = Path(__file__).parent.parent
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True, cwd=root)
    assert "Error: gl.torch_op needs PyTorch, which is not installed" in done.stderr


def test_the_manuals_examples_run(device, shell, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device == "cuda")
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="aot_eager"))
    first, second = code_blocks("docs/pytorch.md")
    shell.ok(first)
    x, w = shell.ns["x"], shell.ns["w"]
    expected = torch.autograd.grad(rms_reference(x, w, 1e-6).square().sum(), (x, w))
    close((x.grad, w.grad), expected, atol=1e-3, rtol=1e-3)
    shell.ok(second)
    assert_same_function(shell.ns["softmax_op"], lambda x: x.softmax(1), x)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["capture", "make_graphed_callables", "reduce-overhead"])
def test_a_cuda_graph_replays_it_forward_and_backward(op, way):
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    from gpu_work import PyTorch

    x, w = leaf(33, 7, device="cuda"), leaf(7, device="cuda")
    model = lambda x, w: op(x, w, 0.5, N=8)
    step = lambda f: (y := f(x, w), *torch.autograd.grad(y.square().sum(), (x, w)))
    if way == "capture":
        with PyTorch().side_stream():
            step(model)
        torch.cuda.synchronize()
        results, replay = PyTorch().capture(lambda: [each.detach() for each in step(model)])
        run = lambda: (replay(), results)[1]
    elif way == "make_graphed_callables":
        run = functools.partial(step, torch.cuda.make_graphed_callables(model, (x, w)))
    else:
        run = functools.partial(step, torch.compile(model, fullgraph=True, mode=way))
    for _ in range(4):  # torch.compile warms up, records, and then replays
        with torch.no_grad():
            x.normal_()
        close([each.detach() for each in run()], list(step(rms_reference)))


def test_a_recording_takes_an_operator_only_without_autograd():
    op = gl.torch_op(exp[1], outputs=like_x)
    y = op(x := torch.ones(8, requires_grad=True))
    for step in (lambda: op(x), y.sum().backward):
        with pytest.raises(gl.LaunchError, match="can't take the operator exp"), gl.Graph.record():
            step()
    with torch.no_grad(), gl.Graph.record() as graph:
        twice = op(op(x))
    graph.compile().run()
    close(twice, x.exp().exp())
