"""Seeded chains give the same arrays fused and unfused. GPULAB_SEEDS=1000 takes more of them."""

import os
import re

import fusion_chains
import numpy as np
import pytest
import support
from fusing import every_fusion_is_kept  # noqa: F401

import gpulab as gl

SEEDS = range(int(os.environ.get("GPULAB_SEEDS", 16)))


def recorded(chain):
    arrays = chain["arrays"]()
    with gl.Graph.record() as graph:
        chain["launch"](**arrays)
    return graph, arrays


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.filterwarnings("ignore:Launch .* writes only to `scratch`")
def test_a_chain_gives_the_same_arrays(xp, seed):
    chain = support.define(source := fusion_chains.generate(seed))
    (apart, expected), (graph, got) = recorded(chain), recorded(chain)
    unfused = apart.compile()
    plan = graph.compile(fuse=True, scratch=[got[name] for name in chain["scratch"]])
    # A sum may take another order in another kernel, and a narrow dtype can round that up.
    narrow = any(array.dtype.itemsize == 2 for array in got.values())
    exact = xp is np and not re.search(r"sum\(|mma\(", source)
    tolerance = 0 if exact else 0.02 if narrow else 2e-5
    for _ in range(2):  # the second run finds what the first has left
        unfused.run()
        plan.run()
        for name in got.keys() - chain["scratch"]:
            pair = support.wide(got[name]), support.wide(expected[name])
            np.testing.assert_allclose(*pair, tolerance, tolerance, equal_nan=False, err_msg=name)
    assert not [why for why in plan.dag.refusals if "compile" in why or "launches apart" in why]
    if xp is np:  # the CPU runs blocks in one order, so only the checker would see a race
        for task in plan.dag.mergers:
            report = gl.check(plan.calls[task])
            assert not [each for each in report.findings if each.kind == "race"], report
