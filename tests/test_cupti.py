"""Our copy of CUPTI's structs and numbers, held to the installed headers by a C++ compiler."""

import ctypes
import shutil
import subprocess
from importlib import metadata

import pytest

from gpulab.backends.cuda import counters, cupti, headers, pc_sampling

PRELUDE = """
#include <cstddef>
#include <cupti_pcsampling.h>
#include <cupti_profiler_host.h>
#include <cupti_range_profiler.h>
#include <cupti_target.h>
template <class T> T taken_by(CUptiResult (*)(T*));
"""


def layout(name, struct):
    for field, _ in struct._fields_:
        ours = getattr(struct, field)
        yield f"offsetof({name}, {field}) == {ours.offset} && sizeof({name}::{field}) == {ours.size}"


def complaints(claims):
    if not shutil.which("g++"):
        pytest.skip("This needs g++.")
    wheel = metadata.distribution("nvidia-cuda-cupti").locate_file("nvidia/cu13/include")
    command = [
        "g++",
        "-fsyntax-only",
        "-xc++",
        "-",
        *(f"-I{f}" for f in (wheel, *headers.folders())),
    ]
    text = PRELUDE + "".join(f"static_assert({claim});\n" for claim in claims)
    return subprocess.run(command, input=text, capture_output=True, text=True).stderr


@pytest.mark.smoke
def test_structs_and_numbers_are_those_of_the_headers():
    claims = [f"{name} == {number}" for name, number in counters.MODES.items()]
    claims += [f"CUPTI_ERROR_{name} == {number}" for number, (name, _) in cupti.FAILURES.items()]
    for name, number in pc_sampling.ATTRIBUTES.items():
        claims.append(f"CUPTI_PC_SAMPLING_CONFIGURATION_ATTR_TYPE_{name} == {number}")
    for name, struct in cupti.RECORDS.items():
        claims += [*layout(name, struct), f"sizeof({name}) == {ctypes.sizeof(struct)}"]
    for function, struct in cupti.PARAMETERS.items():
        claims += layout(f"decltype(taken_by(cupti{function}))", struct)
    assert complaints(claims) == ""


def test_a_wrong_layout_is_noticed():
    class Swapped(ctypes.Structure):
        _fields_ = cupti.RECORDS["CUpti_PCSamplingStallReason"]._fields_[::-1]

    assert "static assertion failed" in complaints(layout("CUpti_PCSamplingStallReason", Swapped))


@pytest.mark.smoke
def test_the_library_has_each_function():
    assert all(hasattr(cupti.library(), f"cupti{function}") for function in cupti.PARAMETERS)


def test_a_refusal_says_how_to_get_access():
    [denied] = (n for n, (name, _) in cupti.FAILURES.items() if name == "INSUFFICIENT_PRIVILEGES")
    for status in (denied, 999):
        assert "RestrictProfilingToAdminUsers=0" in str(cupti.refusal("PCSamplingEnable", status))
