"""Registers a kernel's forward and backward with PyTorch, as two custom operators."""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

import torch
from torch.autograd import forward_ad

from gpulab.errors import LaunchError
from gpulab.frontend import pytorch
from gpulab.graphs.launches.recording import is_recording
from gpulab.pytorch.backward import derived_gradients, own_gradients
from gpulab.pytorch.dispatching import Formula, define
from gpulab.pytorch.forward import OpKernel
from gpulab.pytorch.naming import new_name
from gpulab.pytorch.packing import SCHEMA, Operands, pack


class TorchOp(pytorch.operator_base()):  # type: ignore[misc]
    """What `gl.torch_op` returns. It takes the kernel's arguments, less its outputs."""

    def __init__(self, launcher: Any, outputs: Callable, backward: Callable | None) -> None:
        self._given = launcher, outputs, backward
        forward = OpKernel(launcher, outputs)
        self.__name__, self.__doc__ = forward.kernel.__name__, forward.kernel.__doc__
        name = new_name(forward.kernel, outputs, backward is not None)
        _register(name, forward, backward)
        self._operator = getattr(torch.ops.gpulab, name).default
        super().__init__(self._operator)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        packed = pack(args, kwargs)
        for tensor in packed.tensors:
            if forward_ad.unpack_dual(tensor).tangent is not None:  # PyTorch would drop it
                raise LaunchError(f"The operator {self.__name__} has no forward-mode derivative.")
        results = self._operator(*packed)
        return results[0] if len(results) == 1 else tuple(results)

    def __repr__(self) -> str:
        return f"<TorchOp {self._operator.name()}>"

    def __deepcopy__(self, memo: Any) -> "TorchOp":
        return self

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return TorchOp, self._given


def _refuse_recording(forward: OpKernel) -> None:
    if is_recording.get():
        raise LaunchError(
            f"gl.Graph.record can't take the operator {forward.kernel.__name__} with autograd: "
            "PyTorch's own steps would run now, on results that aren't there yet. Record it under "
            "torch.no_grad(), or capture the training step in a torch.cuda.graph."
        )


def _register(name: str, forward: OpKernel, own: Callable | None) -> None:
    def save(ctx: Any, given: tuple, results: list[Any]) -> None:
        _refuse_recording(forward)
        tensors, *ctx.others = given
        ctx.count, ctx.build = len(tensors), forward.kernel.build()
        ctx.save_for_backward(*tensors, *(results if own else ()))

    def differentiate(ctx: Any, seeds: list[Any], needs: Sequence[bool]) -> list[Any]:
        _refuse_recording(forward)
        if own is None:
            forward.require_unchanged(ctx.build)
        saved = list(ctx.saved_tensors)
        wanted = [place for place, need in enumerate(needs) if need]
        found = iter(back(saved[: ctx.count], *ctx.others, saved[ctx.count :], seeds, wanted))
        return [next(found) if need else None for need in needs]

    def gradients(*given: Any) -> list[Any]:
        if own is None:
            return derived_gradients(forward, Operands(*given[:4]), *given[5:])
        return own_gradients(forward, own, Operands(*given[:4]), *given[4:])

    def refuse(ctx: Any, seeds: list[Any], needs: Sequence[bool]) -> list[Any]:
        raise LaunchError(f"The operator {forward.kernel.__name__} has no second derivative.")

    # The backward launches kernels, which can't be traced, so it is an operator too.
    back = define(
        f"{name}_backward",
        f"({SCHEMA}, Tensor[] results, Tensor[] seeds, int[] wanted) -> Tensor[]",
        gradients,
        lambda tensors, *rest: [tensors[i].new_empty(tensors[i].shape) for i in rest[-1]],
        Formula(lambda given: [*given[0], *given[4], *given[5]], lambda *_: None, refuse),
    )
    define(
        name,
        f"({SCHEMA}) -> Tensor[]",
        lambda *given: forward.run(Operands(*given)),
        lambda *given: forward.fake(Operands(*given)),
        Formula(itemgetter(0), save, differentiate),
    )
