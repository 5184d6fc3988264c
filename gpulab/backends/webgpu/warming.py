"""Brings a GPU to its full clock before it is timed.

WebGPU can neither read nor set the clock, so a yardstick's time stands for it. With no CUDA context,
an H100 starts to lower its clock after 1.8 s of idling or light work, to a sixth in the end. Samples
are too light to raise it soon. Work with no gaps does so in under 0.3 s, and all at once.
"""

import time
from collections.abc import Callable

from gpulab.runtime.backend import Job

_STEADY_S, _LONGEST_S = 0.5, 2.0
_BURST_US, _MOST_RUNS = 10_000, 100
_TOLERANCE = 1.03


class Warmer:
    """`yardstick` queues fixed work. `timed` waits for all earlier work, and gives a job's µs."""

    def __init__(self, yardstick: Job, timed: Callable[[Job], float]) -> None:
        self._yardstick, self._timed = yardstick, timed
        self._warm_us = 0.0  # the yardstick's time at the full clock, once that is known

    def is_warm(self) -> bool:
        """Any one run may meet other work on the GPU, so it has two tries."""
        return any(self._timed(self._yardstick) <= _TOLERANCE * self._warm_us for _ in range(2))

    def warm_up(self) -> None:
        """Keeps the GPU busy until it is as fast as it has been, or has stopped getting faster."""
        start = gained_at = time.perf_counter()
        best = at_last_gain = last = self._timed(self._yardstick)
        while last > _TOLERANCE * self._warm_us:
            if (now := time.perf_counter()) > min(gained_at + _STEADY_S, start + _LONGEST_S):
                self._warm_us = best  # a GPU that has grown hot may never reach its earlier pace
                return
            for _ in range(min(int(_BURST_US / last) + 1, _MOST_RUNS)):
                self._yardstick()
            best = min(best, last := self._timed(self._yardstick))
            if _TOLERANCE * best < at_last_gain:
                gained_at, at_last_gain = now, best
        self._warm_us = min(self._warm_us, best)
