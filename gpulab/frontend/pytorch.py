"""Every use of a private name of PyTorch's. tests/test_pytorch_names.py holds each to its meaning.

PyTorch is no requirement of ours, so it can't be given a ceiling. Each name has a public, slower
stand-in, for a version that lacks it.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, partial, wraps
from operator import attrgetter
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])
_modules = sys.modules
_WHY = "a gpulab launch is made outside the graph"


@cache
def _private(name: str, public: Any) -> Any:
    try:
        return attrgetter(name)(_modules["torch"])
    except AttributeError:
        return public


def current_stream(device: int) -> Callable[[], int]:
    """The public way builds a Stream object, which costs as much as a launch."""
    public = lambda device: _modules["torch"].cuda.current_stream(device).cuda_stream
    return partial(getattr(_modules["torch"]._C, "_cuda_getCurrentRawStream", public), device)


def count_writes(tensors: Sequence[Any]) -> None:
    _modules["torch"].autograd.graph.increment_version(tensors)


def base_of(tensor: Any) -> Any:
    """The tensor that it is a view of, or itself."""
    return tensor if (base := getattr(tensor, "_base", None)) is None else base


def _perhaps() -> bool:
    return True


def uncompiled(function: F) -> F:
    """Under `torch.compile` the function is a graph break, and nothing inside it is traced."""
    disabled: list[Callable[..., Any]] = []

    @wraps(function)
    def entry(*args: Any, **kwargs: Any) -> Any:
        if "torch._dynamo" not in _modules:
            return function(*args, **kwargs)
        compiler = _modules["torch"].compiler
        if compiler.is_dynamo_compiling():
            _modules["torch"]._dynamo.skip_frame(_WHY)
        if not _private("_C._dynamo.eval_frame.get_eval_frame_callback", _perhaps)():
            return function(*args, **kwargs)
        if not disabled:
            disabled.append(compiler.disable(function))
        return disabled[0](*args, **kwargs)

    # The caller's graph then ends here, and resumes after the call.
    vars(entry).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_WHY)
    return cast(F, entry)
