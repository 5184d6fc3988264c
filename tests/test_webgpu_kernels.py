"""The recorded cases, the examples, the puzzles and the generated kernels agree with the CPU."""

import os

import numpy as np
import pytest
from cases import kernels
from shape_chains import chain_call
from test_cases import RECORDED, inputs
from test_package import code_blocks
from webgpu_corpus import EXAMPLES, GENERATED, SOLUTIONS
from webgpu_runs import answer, assert_agrees, moved, standard

import gpulab as gl

# The last two hold a tile that has just been exchanged.
SEEDS = sorted({*range(int(os.environ.get("GPULAB_SEEDS", 20))), 147, 163})


@pytest.mark.parametrize("name", sorted(set(kernels.CASES) - {"locked_sum"}))
def test_a_recorded_case_gives_the_answer_of_an_nvidia_gpu(webgpu, name):
    kernel, grid, args, tolerance = kernels.CASES[name]
    call = moved(gl.kernel(kernel)[grid].bind(*inputs(name)), webgpu)
    places = [i for i, arg in enumerate(args) if isinstance(arg, np.ndarray)]
    for place, got in zip(places, answer(call).values(), strict=True):
        expected = RECORDED[f"{name}/out/{place}"]
        np.testing.assert_allclose(got, expected, 0, tolerance and tolerance * abs(expected).max())


@pytest.mark.parametrize("name", [*EXAMPLES, *SOLUTIONS, *GENERATED])
def test_the_answer_is_the_cpus(webgpu, name):
    report = gl.check(moved((EXAMPLES | SOLUTIONS | GENERATED)[name](), webgpu))
    assert report.ok, report
    assert any("answer was compared with the CPU's" in note for note in report.notes)


@pytest.mark.parametrize("seed", SEEDS)
def test_tiles_move_between_threads_in_any_layout(webgpu, seed):
    assert_agrees(chain_call(seed), standard(webgpu))


def test_the_example_in_the_docs_runs(webgpu, shell):
    [block] = code_blocks("docs/webgpu.md")
    shell.ok(block)
