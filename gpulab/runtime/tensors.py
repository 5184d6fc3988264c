"""PyTorch's versions, by which autograd notices that a saved tensor was overwritten."""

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
