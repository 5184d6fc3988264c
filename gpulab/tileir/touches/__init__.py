"""Which part of which array each memory op touches, as a function of block ids and loop counters."""

from gpulab.tileir.touches.forms import Atom, Form
from gpulab.tileir.touches.touch import Touch, TouchedAxis, Unknown
from gpulab.tileir.touches.walk import integer_forms, loop_counters, touches

__all__ = [
    "Atom",
    "Form",
    "Touch",
    "TouchedAxis",
    "Unknown",
    "integer_forms",
    "loop_counters",
    "touches",
]
