"""What is particular to PyTorch's tensors: their versions, their gradients, and that they can move."""

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpulab.errors import LaunchError
from gpulab.frontend import pytorch

Place = tuple[Any, Callable[[], int], int, str]  # tensor, its `data_ptr`, address when bound, name


def is_tensor(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def note_writes(tensors: Sequence[Any]) -> None:
    """Raises each tensor's version, as a write in place does, so that autograd notices it."""
    if tensors:
        pytorch.write_counter()(tensors)


def distinct(tensors: Iterable[Any]) -> list[Any]:
    """One tensor for each version counter. The views of a tensor share its counter."""
    return list({id(pytorch.base_of(t)): t for t in tensors}.values())


def places_of(arrays: Iterable[Any]) -> list[Place]:
    """Where each tensor among a call's arrays lies now, for `require_unmoved`."""
    found = (each for each in arrays if is_tensor(each.owner) and each.size)
    return list(
        {id(a.owner): (a.owner, a.owner.data_ptr, a.address, a.name) for a in found}.values()
    )


def require_unmoved(places: Sequence[Place]) -> None:
    """Raises if a bound tensor has other memory now, or if a tracer would miss the launch."""
    pytorch.refuse_tracers()
    for _, address_now, address, name in places:
        if address_now() != address:
            raise LaunchError(
                f"The tensor `{name}` has been given other memory since it was bound, as by "
                "resize_, .data = or module.to. Bind or record the launch again."
            )


def needs_gradient(value: Any) -> bool:
    """Whether autograd, backward or forward, would follow an operation on it now."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return torch.autograd.forward_ad.unpack_dual(value).tangent is not None
