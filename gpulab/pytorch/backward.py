"""Finds the gradients of an operator's inputs, by the user's function or by `gl.grad`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gpulab.errors import LaunchError
from gpulab.pytorch.forward import OpKernel, leaves
from gpulab.pytorch.packing import Operands


def gradients(
    forward: OpKernel,
    own: Callable[..., Any] | None,
    packed: Operands,
    results: Sequence[Any],
    seeds: Sequence[Any],
    wanted: Sequence[int],
) -> list[Any]:
    """For the tensors at the places `wanted`. The forward's `results` are kept only for `own`."""
    made = forward.output_names(packed)
    names = forward.tensor_names(packed)
    by_name = {
        name: x.detach() for name, x in zip(made, seeds, strict=True) if x.is_floating_point()
    }
    wrt = {names[place]: packed.tensors[place] for place in wanted}
    # An operator runs below autograd. This brings that back, as in any other backward.
    with torch.inference_mode(False), torch.no_grad():
        packed = packed._replace(tensors=[tensor.detach() for tensor in packed.tensors])
        if own is None:
            found = _derived(forward, packed, by_name, wanted, list(wrt))
        else:
            inputs = forward.inputs(packed)
            args = inputs | {name: x.detach() for name, x in zip(made, results, strict=True)}
            found = _flattened(own(args, by_name), inputs, names)
    taken = [tensor.untyped_storage() for tensor in (*packed.tensors, *results, *seeds)]
    return [_fitted(name, found, tensor, taken) for name, tensor in wrt.items()]


def _derived(
    forward: OpKernel,
    packed: Operands,
    seeds: dict[str, Any],
    wanted: Sequence[int],
    wrt: list[str],
) -> Mapping[str, Any]:
    from gpulab.derive.gradients import grad

    # The derived kernels read no output, so fresh ones serve, and the forward's needn't be kept.
    with torch.enable_grad():
        for place in wanted:
            packed.tensors[place].requires_grad_()
        outputs = forward.outputs(inputs := forward.inputs(packed), packed)
    for name, tensor in outputs.items():
        if tensor.grad_fn is not None:
            raise LaunchError(
                f"`outputs` computes `{name}` from an input's values, and gl.grad sees only the "
                "kernel. Do that step in the kernel or outside the operator, or give a `backward`."
            )
    call = forward.call(inputs | outputs)
    read, written = ({array.name for array in arrays} for arrays in call.effects())
    seeds = {name: seed for name, seed in seeds.items() if name in written}
    lists = (name for name, value in inputs.items() if isinstance(value, list))
    wholes = {item: name for name in lists for item in leaves({name: inputs[name]})}
    used = [wholes.get(name, name) for name in wrt if name in read and seeds]
    return dict.fromkeys(wrt) | (leaves(grad(call, wrt=used)(seeds)) if used else {})


def _flattened(given: Any, inputs: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """What the user's backward has returned, with a name for each tensor of a list or a tuple."""
    if not isinstance(given, Mapping):
        raise LaunchError(
            '`backward` must return a dict of gradients by name, as in {"x": dx}, not '
            f"{'None' if given is None else f'a {type(given).__name__}'}."
        )
    if unknown := [name for name in given if name not in inputs and name not in names]:
        raise LaunchError(
            f"`backward` gives a gradient for `{unknown[0]}`, which is none of the operator's "
            f"inputs ({', '.join(inputs)})."
        )
    nothing = leaves({name: inputs[name] for name in inputs if given.get(name, 0) is None})
    return dict.fromkeys(nothing) | leaves(given)


def _fitted(name: str, found: Mapping[str, Any], like: Any, taken: list[Any]) -> Any:
    """The gradient as the fake version promises it: new, contiguous, and of its input's dtype."""
    if name not in found:
        raise LaunchError(
            f"`backward` gives no gradient for `{name}`, which requires one. For zero, give None."
        )
    if (gradient := found[name]) is None:
        return like.new_zeros(like.shape)
    if not isinstance(gradient, torch.Tensor):
        raise LaunchError(
            f"`backward` gives a {type(gradient).__name__} for `{name}`. It must be a tensor."
        )
    if (gradient.shape, gradient.device) != (like.shape, like.device):
        raise LaunchError(
            f"`backward` gives `{name}` a gradient of shape {tuple(gradient.shape)} on "
            f"{gradient.device}, but `{name}` has shape {tuple(like.shape)} on {like.device}."
        )
    gradient = gradient.detach().to_dense().resolve_neg()
    if (
        gradient.dtype != like.dtype
        or not gradient.is_contiguous()
        or gradient.storage_offset()
        or gradient.untyped_storage() in taken
    ):
        gradient = like.new_empty(like.shape).copy_(gradient)
    taken.append(gradient.untyped_storage())
    return gradient
