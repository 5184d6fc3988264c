"""`gl.torch_op`, and its checks of what it is given."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from gpulab.errors import Error, LaunchError
from gpulab.frontend.grids import sizes_of
from gpulab.measure.autotuned.launching import AutotunedLauncher
from gpulab.runtime.kernel import Launcher

Args = Mapping[str, Any]


def torch_op(
    launcher: Launcher | AutotunedLauncher,
    /,
    *,
    outputs: Callable[[Args], Args],
    backward: Callable[[Args, Args], Args] | None = None,
) -> Callable[..., Any]:
    """A PyTorch custom operator that launches a kernel. Autograd and `torch.compile` can follow it.

    Args:
        launcher: `kernel[grid]`, of a `gl.kernel` or a `gl.autotune`.
        outputs: `outputs(args)` gives a new tensor for each array that the kernel writes, by name.
        backward: `backward(args, seeds)` returns the inputs' gradients by name. Its `args` hold the
            outputs too, and `seeds` has the gradient of each float output. By default `gl.grad`
            derives it.

    Returns:
        The operator. It takes the kernel's arguments less the outputs, and returns the tensors of
        `outputs`: one, or a tuple.

    Example:
        >>> import torch
        >>> from gpulab.examples.softmax import softmax
        >>> op = gl.torch_op(
        ...     softmax[lambda args: args["x"].shape[0]],
        ...     outputs=lambda args: {"out": torch.empty_like(args["x"])},
        ... )
        >>> x = torch.randn(4, 100, requires_grad=True)
        >>> op(x, N=128).square().sum().backward()
        >>> x.grad.shape
        torch.Size([4, 100])
    """
    if not isinstance(launcher, Launcher | AutotunedLauncher):
        raise LaunchError(
            f"gl.torch_op takes a kernel with its grid, not a {type(launcher).__name__}. Write "
            "gl.torch_op(kernel[grid], outputs=...), with a kernel from gl.kernel or gl.autotune."
        )
    if not callable(launcher.grid):
        sizes_of(launcher.grid)
    _require_function("outputs", outputs, ["args"], '{"out": torch.empty_like(args["x"])}')
    if backward is not None:
        _require_function("backward", backward, ["args", "seeds"], '{"x": 2 * seeds["out"]}')
    try:
        from gpulab.pytorch.operators import TorchOp
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise Error(
            "gl.torch_op needs PyTorch, which is not installed. gl.grad works without it."
        ) from None
    return TorchOp(launcher, outputs, backward)


def _require_function(name: str, given: Any, parameters: list[str], result: str) -> None:
    try:
        inspect.signature(given).bind(*parameters)
    except TypeError:
        listed = ", ".join(parameters)
        raise LaunchError(
            f"`{name}` must be a function of ({listed}), as in lambda {listed}: {result}."
        ) from None
    except ValueError:  # a built-in function that doesn't tell its parameters
        pass
