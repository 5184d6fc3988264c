"""What gpulab assumes of PyTorch's private names. tests/test_forms.py holds the graph break."""

import pytest

from gpulab.frontend import pytorch

torch = pytest.importorskip("torch")


def test_a_write_is_counted_for_a_tensor_and_its_views():
    tensor = torch.zeros(4)
    assert pytorch.write_counter() is torch._C._increment_version
    pytorch.write_counter()((view := tensor[1:],))
    assert tensor._version == 1
    assert pytorch.base_of(view) is pytorch.base_of(tensor) is tensor


@pytest.mark.parametrize("public", [False, True])
def test_a_tensors_kind_is_told_apart(public, monkeypatch):
    assert torch._C._dynamo.guards.TensorGuards
    if public:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    x = torch.zeros(4, 6)
    both, (is_like, _) = pytorch.tests_for_kinds([x, x[0]])
    assert both(x[1:], x[1]) and not both(x, x) and not is_like(3)
    assert all(map(is_like, [x, x[1:], x[::2, :3], torch.zeros(1, 99)]))
    assert not any(
        map(is_like, [x.T, x[0], x[:, ::2], x.double(), x.to("meta"), torch._neg_view(x)])
    )


def test_we_can_tell_when_a_call_would_be_traced():
    torch.compiler.reset()
    assert pytorch.dynamo_is_loaded()
    seen, watcher = [], pytorch._watcher

    def asks():
        torch._dynamo.skip_frame()
        seen.append(bool(watcher()))

    torch.compile(lambda x: (asks(), x + 1), backend="eager")(torch.zeros(1))
    assert seen == [True] and not pytorch.is_watched()
    assert pytorch.unwatched(pytorch.is_watched)() is False


def test_the_public_sign_of_a_tracer_is_not_needed_beside_the_private_one(monkeypatch):
    monkeypatch.delattr(torch.jit, "is_tracing")
    pytorch._signs_of_tracers.cache_clear()
    pytorch.refuse_tracers()
    assert not any(sign() for sign in pytorch._signs_of_tracers())


def test_opcheck_calls_an_operator_through_its_wrapper():
    double = torch.library.custom_op(
        "gpulab_tests::double",
        lambda xs: 2 * xs[0],
        mutates_args=(),
        schema="(Tensor[] xs) -> Tensor",
    )
    double.register_fake(lambda xs: torch.empty_like(xs[0]))
    overload, seen = torch.ops.gpulab_tests.double.default, set()

    class Wrapper(pytorch.operator_base()):
        def __call__(self, *, x):
            seen.add(type(x).__name__)
            return overload([x])

    torch.library.opcheck(Wrapper(overload), (), {"x": torch.ones(2)})
    assert seen >= {"Tensor", "FunctionalTensor"}
    assert overload([torch.ones(1)]) == 2  # the operator itself is as it was


@pytest.mark.gpu
def test_the_quick_way_to_the_current_stream():
    current = pytorch.current_stream(0)
    assert current.func is torch._C._cuda_getCurrentRawStream
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert current() == side.cuda_stream
