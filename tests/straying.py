"""Kernels that stay inside their arrays only if their tiles divide the length."""

import cuda.tile as ct
import numpy as np
from support import define

STORE = "ct.store(out, (2 * i + k,), t)"
# The tiles that a block takes, and its last lines.
STRAYING = {
    "a loop of two tiles": (2, f"for k in range(2): {STORE}"),
    "two tiles": (2, f"for k in ct.static_iter(range(2)): {STORE}"),
    "a test that stops nothing": (2, f"for k in range(2):\n        if x.shape[0] > k: {STORE}"),
    "an unchecked store": (1, "ct.store(out, (i,), t, check_bounds=False)"),
    "an unchecked store behind a test": (1, "if x.shape[0] > i: ct.store(out, (i,), t, check_bounds=False)"),
    "an unchecked load": (1, "ct.store(out, (i,), ct.load(x, (i,), (T,), check_bounds=False))"),
    "an unchecked scatter": (1, "ct.scatter(out, i * T + ct.arange(T, dtype=ct.int32), t, check_bounds=False)"),
}  # fmt: skip
HEAD = """@gl.kernel
def kernel(x, out, T: ct.Constant[int]):
    i, t = ct.bid(0), ct.ones((T,), x.dtype)
    """


def straying_call(name, length):
    """With tiles of 8."""
    (tiles, body), x = STRAYING[name], np.ones(length, "f4")
    grid = lambda args: ct.cdiv(args["x"].shape[0], tiles * args["T"])
    return define(HEAD + body)["kernel"][grid].bind(x, x.copy(), 8)
