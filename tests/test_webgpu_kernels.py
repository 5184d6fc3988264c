"""The recorded cases, the examples, the puzzles and the generated kernels agree with the CPU."""

import os

import cuda.tile as ct
import numpy as np
import pytest
from cases import kernels
from shape_chains import chain_call
from test_cases import RECORDED, inputs
from test_package import code_blocks
from webgpu_corpus import EXAMPLES, GENERATED, SOLUTIONS
from webgpu_runs import answer, assert_agrees, moved, standard

import gpulab as gl
from gpulab.backends.webgpu.capabilities import Capabilities
from gpulab.backends.webgpu.submissions import submission_of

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


@pytest.mark.parametrize(
    ("tile", "warps", "threads"),
    [
        (512, None, 128),
        (512, 1, 32),
        (512, 8, 256),
        (512, 32, 512),  # the adapter has no more
        (8192, 1, 64),  # or a thread would hold 256 elements
        (512, ct.ByTarget(sm_90=8), 128),
        (512, ct.ByTarget(sm_90=8, default=2), 64),
    ],
)
def test_the_hint_for_warps_sets_the_size_of_a_workgroup(tile, warps, threads):
    @gl.kernel(num_worker_warps=warps)
    def double(x, T: ct.Constant[int]):
        ct.store(x, 0, 2 * ct.load(x, 0, T))

    call = double[1].bind(np.ones(tile, "f4"), tile)
    assert (
        f"@workgroup_size({threads})" in submission_of(call, Capabilities(threads=512)).shader.wgsl
    )


@pytest.mark.parametrize("seed", range(12))
def test_the_answer_is_the_same_for_any_size_of_workgroup(webgpu, seed):
    warps = 2 ** (seed % 6)
    assert_agrees(chain_call(seed).replace(num_worker_warps=warps), webgpu)
    report = gl.check(moved(GENERATED[f"seed {seed}"]().replace(num_worker_warps=warps), webgpu))
    assert report.ok, report


def test_the_example_in_the_docs_runs(webgpu, shell):
    [block] = code_blocks("docs/webgpu.md")
    shell.ok(block)
