"""The kernels in cases/, against the answers that a GPU gave."""

from pathlib import Path

import numpy as np
import pytest
from cases import kernels, mistakes
from support import marked_lines, run

import gpulab as gl
from gpulab.measure.copies import Copy
from gpulab.runtime.devices import host

RECORDED = np.load(Path(kernels.__file__).with_suffix(".npz"))


def inputs(name):
    args = kernels.CASES[name][2]
    return [RECORDED.get(f"{name}/in/{i}", arg) for i, arg in enumerate(args)]


@pytest.mark.parametrize("name", kernels.CASES)
def test_matches_the_recorded_answer(xp, name):
    kernel, grid, args, tolerance = kernels.CASES[name]
    places = [i for i, arg in enumerate(args) if isinstance(arg, np.ndarray)]
    for place, got in zip(places, run(kernel, grid, *inputs(name)), strict=True):
        expected = RECORDED[f"{name}/out/{place}"]
        if tolerance:
            assert np.abs(got - expected).max() <= tolerance * np.abs(expected).max()
        else:
            np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("name", kernels.CASES)
def test_a_sound_kernel_has_no_finding(xp, name):
    kernel, grid, args, _ = kernels.CASES[name]
    moved = [gl.asarray(x) if isinstance(x, np.ndarray) else x for x in inputs(name)]
    expect = {
        parameter: RECORDED[f"{name}/out/{i}"]
        for i, parameter in enumerate(gl.kernel(kernel).parameters)
        if isinstance(args[i], np.ndarray)
    }
    report = gl.check(gl.kernel(kernel)[grid].bind(*moved), expect=expect)
    assert report.findings == ()
    assert report.coverage == 1


@pytest.mark.parametrize("name", mistakes.CASES)
def test_each_mistake_is_found_at_its_line(xp, name):
    kernel, grid, args, kind = mistakes.CASES[name]
    call = gl.kernel(kernel)[grid].bind(*args)
    if xp is not np:
        from gpulab.measure.copies import arrays_on, memory_spans

        call = call.on(arrays_on({span: xp.asarray(span.memory()) for span in memory_spans(call)}))
    before = Copy(call, everything=True, to=host()).arrays
    report = gl.check(call)
    if kind is None:
        assert report.ok, report
    else:
        assert {f.line for f in report.findings if f.kind == kind} & marked_lines(kernel), report
    for array in call.arrays:
        np.testing.assert_array_equal(gl.to_numpy(array.owner), before[array.name])
