"""How far rounding may move each element of a kernel's answer.

The kernel runs with a variance beside each value. Each op hands on the variances of its operands
and adds that of its own rounding, as though the errors were independent. So a sum that cancels
keeps the noise of its terms, and one cast to fp8 weighs as much as its share of the result.
"""

from gpulab.backends.cpu.noise.rules import SIGMAS
from gpulab.backends.cpu.noise.run import Noise, measure_noise

__all__ = ["SIGMAS", "Noise", "measure_noise"]
