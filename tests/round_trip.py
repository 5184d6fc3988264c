"""Holds the kernel that is printed from a call to the call's own."""

import contextlib
import io
import re
from collections import Counter

import numpy as np

import gpulab as gl
from gpulab.derive.source import kernel_from, source_of
from gpulab.measure.copies import Copy
from gpulab.runtime.devices import host

COUNTED = re.compile(r"(?<![.\w])(UTMA\w+|UBLK\w+|[A-Z]+MMA)\b")


def printed(call, source=None):
    return kernel_from(source or source_of(call))[call.grid].bind(*call.args.values())


def outcome(call):
    """What a launch on the CPU leaves in copies of the arrays, and what it prints."""
    copy = Copy(call, everything=True, to=host()).call
    with contextlib.redirect_stdout(io.StringIO()) as text:
        copy()
    return {a.name: np.array(a.bits()).tobytes() for a in copy.arrays}, text.getvalue()


def machine_code(call):
    resources = gl.inspect(call, arch="sm_90")
    # Disassembling is slow, and the SASS has none of these unless the PTX does.
    sass = resources.sass if re.search(r"mma|\.bulk", resources.ptx) else ""
    return resources.registers, Counter(COUNTED.findall(sass))


def assert_round_trip(call, compiled=False):
    source = source_of(call)
    again = printed(call, source)
    assert outcome(again) == outcome(call), source
    if compiled:
        assert machine_code(again) == machine_code(call), source
    return source
