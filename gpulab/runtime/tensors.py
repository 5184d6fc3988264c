"""What autograd must know: that a saved tensor was overwritten, or a gradient would be lost."""

import sys
from collections.abc import Sequence
from typing import Any


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return isinstance(value, getattr(torch, "Tensor", ()))


def note_writes(tensors: Sequence[Any]) -> None:
    """Counts a write in place to each. `Call.written_tensors` finds those of a launch."""
    if tensors:
        sys.modules["torch"].autograd.graph.increment_version(tensors)


def needs_gradient(value: Any) -> bool:
    """Whether autograd, backward or forward, would follow an operation on it now."""
    if not is_tensor(value):
        return False
    torch = sys.modules["torch"]
    if value.requires_grad and torch.is_grad_enabled():
        return True
    return torch.autograd.forward_ad.unpack_dual(value).tangent is not None
