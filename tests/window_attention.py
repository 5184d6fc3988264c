"""Sliding-window attention, in which the first tile of keys is wholly masked for some rows."""

SOURCE = """\
import math
import numpy as np

@gl.kernel
def attention(q, k, v, out, WINDOW: ct.Constant[int], T: ct.Constant[int]):
    i, head = ct.bid(0), ct.bid(1)
    queries = ct.load(q, (head, i, 0), (1, T, 16)).reshape((T, 16))
    rows = i * T + ct.arange(T, dtype=ct.int32)[:, None]
    top = ct.full((T, 1), -math.inf, ct.float32)
    total, acc = ct.zeros((T, 1), ct.float32), ct.zeros((T, 16), ct.float32)
    for j in range(max(0, (i * T - WINDOW) // T), i + 1):
        columns = j * T + ct.arange(T, dtype=ct.int32)[None, :]
        s = queries @ ct.load(k, (head, j, 0), (1, T, 16)).reshape((T, 16)).transpose()
        s = ct.where((columns <= rows) & (columns > rows - WINDOW), s, -math.inf)
        new = ct.maximum(top, ct.max(s, 1, keepdims=True))
        p = ct.exp(s - new)  # <img src=x onerror=alert(1)>
        shrink = ct.exp(top - new)
        total = total * shrink + ct.sum(p, 1, keepdims=True)
        acc = acc * shrink + p @ ct.load(v, (head, j, 0), (1, T, 16)).reshape((T, 16))
        top = new
    ct.store(out, (head, i, 0), (acc / total)[None])

def reference(args):
    q, k, v = (args[name] for name in "qkv")
    back = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
    p = np.exp(q @ k.mT) * ((back >= 0) & (back < args["WINDOW"]))
    return {"out": p @ v / p.sum(-1, keepdims=True)}

q, k, v = gl.asarray(np.random.default_rng(0).standard_normal((3, 2, 128, 16), "f4"))
call = attention[4, 2].bind(q, k, v, gl.xp.zeros_like(q), WINDOW=12, T=32)
"""
GUILTY = 16  # the line of `p`
CAUSE = "-inf minus -inf, in row 11 of block (1, 0)"
