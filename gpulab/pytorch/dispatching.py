"""Defines an operator in PyTorch's dispatcher, with its fake version and its autograd formula.

`torch.library.custom_op` does the same, but it takes lists of tensors apart with pytrees at each call,
which costs more than the launches.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from gpulab.frontend.pytorch import uncompiled

_library = torch.library.Library("gpulab", "FRAGMENT")
# Each dispatch key is a bit, and the highest is served first. So one less than autograd's lowest
# bit is all the keys below autograd. The Python dispatcher's key must stay on at every level.
BELOW_AUTOGRAD = torch.DispatchKeySet.from_raw_repr(
    torch.DispatchKeySet(torch.DispatchKey.AutogradOther).raw_repr() - 1
).add(torch.DispatchKey.PythonDispatcher)


class Formula(NamedTuple):
    """An operator's rules for autograd. `given` is the tuple of its arguments.

    `tensors(given)` lists the tensors among them, and `save(ctx, given, results)` keeps what the
    backward needs. `backward(ctx, seeds, needs)` gives each of the tensors a gradient or None.
    """

    tensors: Callable[[tuple], Sequence[Any]]
    save: Callable[[Any, tuple, list[Any]], None]
    backward: Callable[[Any, list[Any], Sequence[bool]], list[Any]]


def define(name: str, schema: str, real: Callable, fake: Callable, formula: Formula) -> Any:
    """Registers and returns an operator. It must change no argument, and give new tensors."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, uncompiled(real), "CompositeExplicitAutograd")
    torch.library.register_fake(f"gpulab::{name}", fake, lib=_library)
    operator = getattr(torch.ops.gpulab, name).default

    def forward(ctx: Any, keys: Any, given: tuple, *tensors: Any) -> tuple:
        formula.save(ctx, given, results := operator.redispatch(keys, *given))
        return tuple(results)

    def backward(ctx: Any, *seeds: Any) -> tuple:
        return None, None, *formula.backward(ctx, list(seeds), ctx.needs_input_grad[2:])

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(name, (torch.autograd.Function,), methods)

    def with_autograd(keys: Any, *given: Any) -> list[Any]:
        keys &= BELOW_AUTOGRAD
        if torch.is_grad_enabled():
            tensors = formula.tensors(given)
            if any(tensor.requires_grad for tensor in tensors):
                return list(function.apply(keys, given, *tensors))
        # A result requires a gradient if `real` made it from such a tensor that is no argument.
        return [x.detach() if x.requires_grad else x for x in operator.redispatch(keys, *given)]

    _library.impl(name, uncompiled(with_autograd), "Autograd", with_keyset=True)
    return operator
