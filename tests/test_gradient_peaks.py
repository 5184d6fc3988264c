"""A maximum gets no gradient if it cancels, as in a softmax, and keeps it if it may not."""

import numpy as np
import pytest
from differences import assert_matches_differences
from support import define

import gpulab as gl
from gpulab.examples import attention

HEAD = """
import math

@gl.kernel
def kernel(xs, out, turns):
    get = lambda i: ct.load(xs, (i, 0), (4, 4))
    put = lambda t: ct.store(out, (0, 0), ct.broadcast_to(t, (4, 4)))
    top, add = lambda t: ct.max(t, 1, keepdims=True), lambda t: ct.sum(t, 1, keepdims=True)
    x = get(0)
    m = top(x)
    e = ct.exp(x - m)
    """
RUNNING = """
    m, total = ct.full((4, 1), -math.inf, ct.float64), ct.zeros((4, 1), ct.float64)
    for i in range(turns):
        higher = ct.maximum(m, top(get(i)))
        total = total * ct.exp(m - higher) + add(ct.exp(get(i) - higher))
        m = higher
"""
GOING_ON = """
    total = add(e)
    for i in range(2, turns):
        higher = ct.maximum(m, top(get(i)))
        total = total * ct.exp(m - higher) + add(ct.exp(get(i) - higher))
        m = higher
"""
CANCELS = {
    "softmax": "put(e / add(e))",
    "logsumexp": "put(m + ct.log(add(e)))",
    "base 2": "e = ct.exp2(x * 3 - m * 3)\n    put(ct.log2(add(e)) / 3 - (x - m))",
    "a mask and a product": "e = ct.where(get(1) > 0, e, 0)\n    put(e @ get(2) / add(ct.exp(x - m)))",
    "a running maximum": RUNNING + "    put(m + ct.log(total))",
    "and a second pass": RUNNING + "    for i in range(turns):\n        put(ct.exp(get(i) - m) / total)",
    "one that goes on in a loop": GOING_ON + "    put(m + ct.log(total))",
}  # fmt: skip
REMAINS = {
    "no division": "put(e)",
    "an epsilon": "put(e / (add(e) + 0.5))",
    "a sum along the other axis": "put(e / ct.sum(e, 0, keepdims=True))",
    "a transpose": "put(e / add(e).transpose())",
    "a product along its axis": "put(get(1) @ e / add(e))",
    "another base": "put(m + ct.log2(add(e)))",
    "a mask of ones": "put(ct.where(get(1) > 0, e, 1) / add(e))",
    "a branch": "if turns > 1:\n        e = e * e\n    put(e / add(ct.exp(x - m)))",
    "no decay": RUNNING.replace(" * ct.exp(m - higher)", "") + "    put(m + ct.log(total))",
    "a running sum alone": RUNNING + "    put(total)",
    "a later loop": "for i in range(turns):\n        e = e * add(get(i))\n    put(e / add(e * e))",
    "a later loop of no turns": "for i in range(turns, 3):\n        e = get(i)\n    put(e)",
}


def call_of(body, turns=3):
    xs = gl.asarray(np.random.default_rng(1).normal(size=(12, 4)))
    return define(HEAD + body.strip())["kernel"][1].bind(xs, gl.xp.zeros((4, 4)), turns)


def shares_ties(back):
    """The rule for a maximum compares its operands with its result."""
    lines = back.source.partition("@ct.kernel")[2].splitlines()
    return any(" == " in line and "dtype" not in line and "ndim" not in line for line in lines)


@pytest.mark.parametrize("name", CANCELS | REMAINS)
def test_a_maximum(xp, name):
    back = assert_matches_differences(call := call_of((CANCELS | REMAINS)[name]))
    assert shares_ties(back) == (name in REMAINS)
    if name == "one that goes on in a loop":
        assert_matches_differences(call.replace(turns=2))


def test_attention_saves_only_its_running_maximum():
    arrays = [np.zeros((1, 32, 16), "f4") for _ in range(4)]
    back = gl.grad(attention.bind(*arrays).replace(TQ=16, TK=16), ["q", "k", "v"])
    assert back.saved_bytes == 2 * 2 * 16 * 4  # two blocks, two loops of one turn, and 16 rows
