"""A GPU keeps a fusion only if it is faster."""

from gpulab.derive.fusion.timing import fastest, variants

__all__ = ["fastest", "variants"]
