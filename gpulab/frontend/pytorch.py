"""Every use of a private name of PyTorch's. tests/test_pytorch_names.py holds each to its meaning.

PyTorch is optional, so pyproject.toml can't limit its version. The names that every launch needs
have a public, slower stand-in, for a version that lacks them.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

from gpulab.errors import LaunchError

F = TypeVar("F", bound=Callable[..., Any])
dynamo: Any = None  # these four are set once it is loaded
_compiler: Any = None
_watcher = _modes = cast(Callable[[], Any], lambda: True)
_modules = sys.modules
_WHY = "a gpulab launch is made outside the graph; gl.torch_op makes an operator that stays in it"


def _private(name: str, public: Any) -> Any:
    try:
        return attrgetter(name)(_modules["torch"])
    except AttributeError:
        return public


def current_stream(device: int) -> Callable[[], int]:
    """A function that gives the handle of PyTorch's current stream on that GPU.

    The public way builds a Stream object, which costs as much as a launch.
    """
    public = lambda device: _modules["torch"].cuda.current_stream(device).cuda_stream
    return partial(getattr(_modules["torch"]._C, "_cuda_getCurrentRawStream", public), device)


@cache
def write_counter() -> Callable[[Sequence[Any]], None]:
    """A function that raises some tensors' versions. The public one takes three times as long."""
    return _private("_C._increment_version", _modules["torch"].autograd.graph.increment_version)


def tests_for_kinds(
    samples: Sequence[Any],
) -> tuple[Callable[..., bool], list[Callable[..., bool]]]:
    """Functions that test whether tensors are of the same kind as the samples.

    A kind is the class, dtype, device, rank, lazy flags and strides of 1. The first function takes
    all the tensors and is quicker, but may refuse one that comes twice. The list has one for each.
    """
    return _test_for(*samples), list(map(_test_for, samples))


def _test_for(*samples: Any) -> Callable[..., bool]:
    ones = lambda tensor: [1 if stride == 1 else None for stride in tensor.stride()]
    if guards := _private("_C._dynamo.guards.TensorGuards", None):
        free, strides = [[None] * each.ndim for each in samples], list(map(ones, samples))
        return guards(*samples, dynamic_dims_sizes=free, dynamic_dims_strides=strides).check
    kind = lambda t: (t.dtype, t.device, t.is_neg(), ones(t))
    types, kinds = list(map(type, samples)), list(map(kind, samples))
    return lambda *values: list(map(type, values)) == types and list(map(kind, values)) == kinds


def base_of(tensor: Any) -> Any:
    """The tensor that it is a view of, or itself."""
    return tensor if (base := getattr(tensor, "_base", None)) is None else base


def dynamo_is_loaded() -> bool:
    global dynamo, _compiler, _watcher, _modes
    if dynamo is None and "torch._dynamo" in _modules:
        _watcher = _private("_C._dynamo.eval_frame.get_eval_frame_callback", _watcher)
        _modes = _private("_C._len_torch_dispatch_stack", _modes)
        _compiler, dynamo = _modules["torch"].compiler, _modules["torch._dynamo"]
    return dynamo is not None


# Dynamo then calls it as it is. Tracing it would walk sys.modules, which any import can change.
vars(dynamo_is_loaded).update(_dynamo_marked_constant=True)


def is_watched() -> bool:
    """Whether `torch.compile` or `make_fx` may be tracing this. Ask `dynamo_is_loaded` first."""
    return _compiler.is_dynamo_compiling() or bool(_watcher() or _modes())


@cache
def _signs_of_tracers() -> tuple[Callable[[], Any], Callable[[], Any]]:
    return _private("_C._len_torch_dispatch_stack", lambda: True), _private(
        "_C._is_tracing", lambda: _modules["torch"].jit.is_tracing()
    )


def refuse_tracers() -> None:
    """Raises under a tracer that records only PyTorch's operators, and would miss our work."""
    has_modes, jit_traces = _signs_of_tracers()
    proxies = has_modes() and _modules.get("torch.fx.experimental.proxy_tensor")
    if jit_traces() or (proxies and proxies.get_proxy_mode()):
        tracer = "torch.jit.trace" if jit_traces() else "torch.export or make_fx"
        raise LaunchError(
            f"{tracer} would leave this work out. Wrap it in a torch.library.custom_op, as "
            "gl.torch_op does for a tile kernel."
        )


@cache
def unwatched(function: Callable[..., Any]) -> Callable[..., Any]:
    return _modules["torch"].compiler.disable(function)


def breaks_graph(function: F) -> F:
    """Marks the function so that `torch.compile` ends its graph at each call of it."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_WHY)
    return function


def uncompiled(function: F) -> F:
    """Under `torch.compile` the function is a graph break, and nothing inside it is traced."""

    @wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if dynamo_is_loaded() and is_watched():
            dynamo.skip_frame()  # this one then runs as plain Python
            return unwatched(function)(*args, **kwargs)
        return function(*args, **kwargs)

    return cast(F, breaks_graph(entry))


@cache
def operator_base() -> type:
    """A base for a callable that puts its arguments into a custom operator's schema, and calls that.

    `torch.library.opcheck` takes only PyTorch's own classes. It takes this for one, and checks the
    operator through the callable, so with the arguments that the user knows.
    """
    theirs = _modules["torch"].library.CustomOpDef

    def start(self: Any, overload: Any) -> None:
        self._opoverload = object.__new__(type(overload))
        vars(self._opoverload).update(vars(overload), _op=self)

    def refuse(self: Any, *args: Any, **kwargs: Any) -> None:
        raise LaunchError(
            "An operator from gl.torch_op takes no more rules. Give it `outputs` and `backward`."
        )

    rules = {name: refuse for name in vars(theirs) if name.startswith(("register_", "set_"))}
    return type("OperatorBase", (theirs,), {"__init__": start, **rules})
