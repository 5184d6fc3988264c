"""Generated kernels through a launch, each measurement and every tab.

`GPULAB_SEEDS=1000 pytest -n auto tests/test_generated.py` runs more of them. With
`GPULAB_COMPILE_PRINTED=1`, every printed kernel is compiled and compared, not just the first 20.
"""

import os

import ml_dtypes
import numpy as np
import pytest
from generated import generate
from round_trip import assert_round_trip
from support import define

import gpulab as gl
from gpulab.measure import timing
from gpulab.measure.copies import Copy
from gpulab.measure.steps import Step
from gpulab.runtime.devices import host
from gpulab.tileir import Kind

pytest.importorskip("anywidget")
from ipython_shell import open_tab

from gpulab.notebook import attempts
from gpulab.notebook.views import code

SEEDS = int(os.environ.get("GPULAB_SEEDS", "100"))
COMPILED = SEEDS if os.environ.get("GPULAB_COMPILE_PRINTED") else 20


@pytest.fixture
def problems(monkeypatch):
    """What a panel would show as a note in place of a figure or a tab."""
    found, made = [], attempts.Attempt

    def noted(value=None, problem=""):
        found.extend(filter(None, [problem]))
        return made(value, problem)

    monkeypatch.setattr(attempts, "Attempt", noted)
    monkeypatch.setattr(timing, "_BUDGET_S", 0.005)
    # Sampling slows every other test on the card, so test_profile.py does it, for fewer seeds.
    monkeypatch.setattr(code, "profile", gl.inspect)
    return found


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_generated_kernel(xp, shell, problems, seed):
    case = generate(seed)
    if "ct.atomic_" in case.source:  # see `generate`
        space = define(case.source)
        unlaunched = space["kernel"][space["grid"]].bind(*space["arguments"])
        assert "mbarrier" not in gl.inspect(unlaunched).ptx
    outcome = shell.ok(case.cell)
    [panel] = outcome.panels
    tabs = {title: open_tab(panel, title) for title in panel.titles}
    assert not problems
    assert all(word in outcome.html for word in ("PU time", "GB/s", "registers", "occupancy"))
    # On a GPU the checker also compares the two backends.
    assert "No findings in all blocks" in tabs["Checks"].value

    call = shell.ns["kernel"][shell.ns["grid"]].bind(*shell.ns["arguments"])
    measured = gl.bench(call)
    assert 0 < measured.bytes_moved <= 2 * sum(a.size * a.dtype.itemsize for a in call.arrays)
    assert measured.flops is not None
    assert gl.inspect(call).blocks_per_sm >= 1
    assert_round_trip(call, compiled=seed < COMPILED)
    on_host = Copy(call, to=host()).call
    on_host()
    [written] = (array for array in on_host.arrays if array.name == "out")
    right = np.array(written.bits()).view(written.dtype)
    assert gl.check(call, expect={"out": right})
    assert_values_agree(call, right, seed)


def assert_values_agree(call, right, seed):
    """A kernel ends by storing `v`. Only a product may round apart from the plain run's."""
    block = tuple(np.random.default_rng(seed).integers(call.grid))
    run = gl.debug(call, block=block)
    stores = [steps for (_, name), steps in run.history.series.items() if name == "out[…]"]
    stored = Step(run.history, max(steps[-1] for steps in stores)).value
    part = right[tuple(slice(i * n, i * n + n) for i, n in zip(block, stored.shape, strict=True))]
    inside = stored[tuple(map(slice, part.shape))]
    assert inside.dtype == part.dtype and run["b"] == np.dot(block, (1, 2, 1)[: len(block)])
    if part.dtype.kind in "biu" or not call.program().body.find(Kind.MATMUL):
        assert inside.tobytes() == part.tobytes()
        return
    floats = [each.value for each in run.steps if each.name == "v"]
    eps = max(float(ml_dtypes.finfo(x.dtype).eps) for x in (part, *floats))
    scale = max(abs(x.astype("f8")).max() for x in floats)
    np.testing.assert_allclose(inside.astype("f8"), part.astype("f8"), rtol=0, atol=8 * eps * scale)
