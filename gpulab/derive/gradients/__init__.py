"""Reverse-mode gradients of tile kernels, as cuTile source. docs/ir.md has the steps."""

from gpulab.derive.gradients.backward import Backward, grad

__all__ = ["Backward", "grad"]
