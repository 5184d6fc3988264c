"""The CPU's roof, measured with NumPy."""

import numpy as np

from gpulab.measure.roofline import Roof
from gpulab.runtime.backend import Device, nothing

_best_on_host = [0.0, 0.0]  # GB/s and TFLOP/s


def roof(host: Device, unit: tuple[str, bool], gb_per_s: float, tflops: float) -> Roof:
    """A busy machine gives too low a roof, so one that a kernel beats is measured again."""
    if gb_per_s >= _best_on_host[0] or tflops >= _best_on_host[1]:
        source, target, side = np.ones(2**22, "f4"), np.ones(2**22, "f4"), 512
        square = np.ones((side, side), "f4")
        copy_us = min(host.sample(lambda: np.copyto(target, source), nothing, 0.02))
        product_us = min(host.sample(lambda: square @ square, nothing, 0.02))
        rates = 2 * source.nbytes / copy_us / 1e3, 2 * side**3 / product_us / 1e6
        _best_on_host[:] = map(max, _best_on_host, rates)
    beyond = (
        "The roof was measured again. Small arrays stay in the CPU's caches, and the CPU backend "
        "does work that blocks have in common only once."
    )
    return Roof(_best_on_host[0], _best_on_host[1], "this CPU: NumPy's copy and matmul", beyond)
