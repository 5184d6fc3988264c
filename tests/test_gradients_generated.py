"""`gl.grad` of generated kernels, against central differences.

`GPULAB_SEEDS=1000 pytest -n auto tests/test_gradients_generated.py` runs more of them.
"""

import os
import re

import numpy as np
import pytest
from differences import assert_matches_differences
from generated import generate
from support import define, wide

import gpulab as gl
from gpulab.tileir import Kind

HOISTED = 192, 245, 522, 587  # cuTile would move an inner loop of their backward passes
CASES = {
    seed: generate(seed) for seed in (*range(int(os.environ.get("GPULAB_SEEDS", "50"))), *HOISTED)
}
SOURCES = {seed: case.source for seed, case in CASES.items() if re.search(r"'b?float", case.source)}


def call_of(source):
    space = define(source)
    return space["kernel"][space["grid"]].bind(*space["arguments"])


@pytest.mark.parametrize("seed", SOURCES)
def test_in_float64_it_matches_central_differences(xp, seed):
    source = re.sub(r"\b[bt]?float(8_\w+|16|32)", "float64", SOURCES[seed])
    assert_matches_differences(call_of(source))


@pytest.mark.parametrize("seed", list(SOURCES)[: len(SOURCES) // 4])
def test_in_its_own_dtypes_it_passes_the_checker_and_compiles_for_a_gpu(xp, seed):
    back = gl.grad(call_of(SOURCES[seed]))
    assert all(np.isfinite(wide(each)).all() for each in back({"out": 1}).values())
    for call in back.calls({"out": 1}):
        assert gl.check(call).findings == ()
        if call.kernel.__name__ == "kernel_backward":
            compiled, loops = gl.inspect(call, arch="sm_90"), call.program().body.find(Kind.LOOP)
            if any(loop.regions[0].find(Kind.UPDATE) for loop in loops):
                assert "mbarrier" not in compiled.ptx  # it could hang the GPU
            assert compiled.registers > 0
