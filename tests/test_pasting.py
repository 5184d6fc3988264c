"""`tuning.code` runs where the search was made, on the arrays that were tuned."""

import dataclasses

import cuda.tile as ct
import numpy as np
import pytest
from support import add, assert_equal, cover

import gpulab as gl
from gpulab.measure.pasting import code_for


def test_it_uses_the_callers_names_and_not_the_parameters(xp):
    out, x, a = xp.ones(100, "f4"), xp.arange(100, dtype="f4"), xp.zeros(100, "f4")
    tuning = gl.tune(add[cover].bind(out, x, a, 16), [{"T": 64, "occupancy": 2}])
    assert tuning.code == "add.replace_hints(occupancy=2)[cover](out, x, a, T=64)"
    exec(tuning.code)
    assert_equal(a, np.arange(1, 101))
    assert_equal(out, np.ones(100))


def test_a_name_that_cant_be_known_is_no_other_variable():
    a, b, out = np.ones((3, 16), "f4")
    code = code_for(add[1].bind(a, b, out[:], 16), globals() | locals())
    assert code == "add[1](a, b, out=..., T=16)  # fill in out"
    with pytest.raises(gl.LaunchError, match="`out`"):
        exec(code)
    assert_equal(out, np.ones(16))


@dataclasses.dataclass(frozen=True)
class Pair:
    x: object
    gain: float


@ct.kernel
def many(pair, items, out, n, D: ct.Constant, MODE: ct.Constant, FLOOR: ct.Constant[float]):
    t = ct.load(pair.x, (0, 0), (4, 4), padding_mode=MODE).astype(D).astype(ct.float32)
    t += ct.load(items[1], (0, 0), (4, 4))
    ct.store(out, (0, 0), ct.maximum(t * pair.gain + n, FLOOR))


def test_every_kind_of_argument():
    x, held = np.arange(16, dtype="f4").reshape(4, 4), {"out": np.zeros((4, 4), "f4")}
    values = Pair(x.T, 2.0), [x, x], held["out"], 3, ct.float16, ct.PaddingMode.ZERO, -np.inf
    call = gl.kernel(many)[lambda args: args["n"] - 2].bind(*values)
    namespace = {"x": x, "held": held, "Pair": Pair, "plain": many, "ct": 5}
    exec(code_for(call, namespace), namespace)
    assert_equal(held["out"], 2 * (x.T + x) + 3)
    assert namespace["ct"] == 5


CELL = """%%tile --tune space
@ct.kernel
def double(x, out, T: ct.Constant[int]):
    ct.store(out, (ct.bid(0),), 2 * ct.load(x, (ct.bid(0),), (T,)))

out, x, space = gl.xp.arange(64, dtype="f4"), gl.xp.zeros(64, "f4"), {"T": [32]}
double[lambda args: 64 // args["T"]](out, x, 16)"""


def test_the_line_under_a_cell(xp, shell):
    line = "double[lambda args: 64 // args['T']](out, x, T=32)"
    assert line.replace("'", "&#x27;") in shell.ok(CELL).html
    shell.ok(f"x[:] = 0\n{line}")
    assert_equal(shell.ns["x"], 2 * np.arange(64))
