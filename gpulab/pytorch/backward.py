"""Finds the gradients of an operator's inputs, by the user's function or by `gl.grad`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gpulab.derive import gradients
from gpulab.errors import LaunchError
from gpulab.pytorch.forward import OpKernel, leaves
from gpulab.pytorch.packing import Operands
from gpulab.runtime.tile_call import TileCall


def derived_gradients(
    forward: OpKernel, packed: Operands, seeds: Sequence[Any], wanted: Sequence[int]
) -> list[Any]:
    """The gradients of `packed.tensors` at the indices `wanted`, by `gl.grad`."""
    call, inputs = _forward_again(forward, packed, wanted)
    names, made = forward.tensor_names(packed), call.kernel.build().made
    if (known := made.get(key := ("operator", call.variant, names, *wanted))) is None:
        known = made[key] = _read_and_written(call, inputs, [names[place] for place in wanted])
    read, written = known
    pairs = zip(forward.output_names(packed), seeds, strict=True)
    given = {name: seed for name, seed in pairs if name in written and seed.is_floating_point()}
    found = leaves(gradients.grad(call, read)(given)) if read and given else {}
    return [_as_promised(found.get(names[place]), packed.tensors[place]) for place in wanted]


def own_gradients(
    forward: OpKernel,
    own: Callable[..., Any],
    packed: Operands,
    results: Sequence[Any],
    seeds: Sequence[Any],
    wanted: Sequence[int],
) -> list[Any]:
    """Like `derived_gradients`, by the user's function `own`, which also gets the `results`."""
    made, names = forward.output_names(packed), forward.tensor_names(packed)
    by_name = {
        name: x.detach() for name, x in zip(made, seeds, strict=True) if x.is_floating_point()
    }
    # An operator may run below autograd. This brings that back, as in any other backward.
    with torch.inference_mode(False), torch.no_grad():
        inputs = forward.inputs(packed._replace(tensors=[x.detach() for x in packed.tensors]))
        args = inputs | {name: x.detach() for name, x in zip(made, results, strict=True)}
        found = _flattened(own(args, by_name), inputs, names)
    taken = [tensor.untyped_storage() for tensor in (*packed.tensors, *results, *seeds)]
    return [_fitted(names[place], found, packed.tensors[place], taken) for place in wanted]


def _forward_again(
    forward: OpKernel, packed: Operands, wanted: Sequence[int]
) -> tuple[TileCall, Mapping[str, Any]]:
    """Binds the forward's call again, for `gl.grad`, and also returns its inputs.

    The derived kernels read no output, so fresh ones serve, and the forward's needn't be kept.
    """
    with torch.inference_mode(False):  # which turns autograd on, even below it
        for place in wanted:
            if not packed.tensors[place].requires_grad:  # as in a compiled graph
                packed.tensors[place] = packed.tensors[place].detach().requires_grad_()
        outputs = forward.outputs(inputs := forward.inputs(packed), packed)
    for name, tensor in outputs.items():
        if tensor.grad_fn is not None:
            raise LaunchError(
                f"`outputs` computes `{name}` from an input's values, and gl.grad sees only the "
                "kernel. Do that step in the kernel or outside the operator, or give a `backward`."
            )
    return forward.call(inputs | outputs), inputs


def _read_and_written(
    call: TileCall, inputs: Mapping[str, Any], wrt: list[str]
) -> tuple[tuple[str, ...], set[str]]:
    """The names in `wrt` that the kernel reads, and those of all the arrays that it writes.

    Among the first, an item of a list goes by the list's name.
    """
    read, written = ({array.name for array in arrays} for arrays in call.effects())
    lists = (name for name, value in inputs.items() if isinstance(value, list))
    wholes = {item: name for name in lists for item in leaves({name: inputs[name]})}
    return tuple(wholes.get(name, name) for name in wrt if name in read), written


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
    """The user's gradient, in memory of its own."""
    if name not in found:
        raise LaunchError(
            f"`backward` gives no gradient for `{name}`, which requires one. For zero, give None."
        )
    if (gradient := found[name]) is None:
        return _as_promised(None, like)
    if not isinstance(gradient, torch.Tensor):
        raise LaunchError(
            f"`backward` gives a {type(gradient).__name__} for `{name}`. It must be a tensor."
        )
    if (gradient.shape, gradient.device) != (like.shape, like.device):
        raise LaunchError(
            f"`backward` gives `{name}` a gradient of shape {tuple(gradient.shape)} on "
            f"{gradient.device}, but `{name}` has shape {tuple(like.shape)} on {like.device}."
        )
    gradient = _as_promised(gradient.detach().to_dense().resolve_neg(), like)
    if gradient.storage_offset() or gradient.untyped_storage() in taken:
        gradient = like.new_empty(like.shape).copy_(gradient)
    taken.append(gradient.untyped_storage())
    return gradient


def _as_promised(gradient: Any, like: Any) -> Any:
    """The gradient as the fake version promises it: contiguous, and of its input's dtype.

    A gradient of None gives zeros.
    """
    if gradient is None:
        return like.new_zeros(like.shape)
    if gradient.dtype == like.dtype and gradient.is_contiguous():
        return gradient
    return like.new_empty(like.shape).copy_(gradient)
