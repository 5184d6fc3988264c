"""Chains of small kernels from a seed. `python tests/fusion_chains.py 7` prints one.

The kernels are free of races, and keep their values near 1. Each array has the same shape, which
is seldom a multiple of any tile.
"""

import random
import sys

UNARY = (
    "ct.sin(v) + 1", "v * 0.5", "ct.tanh(v)", "ct.exp(-ct.abs(v))", "v / (1 + v * v)", "v + s",
    "ct.maximum(v, 0.25)", "ct.cos(v) * s", "v", "v * 0.5 + 0.25",
)  # fmt: skip
BINARY = ("(v + w) * 0.5", "v * ct.tanh(w)", "ct.minimum(v, w) + 0.5", "v * 0.5 - w * 0.25")
ROWS = (
    ("ZERO", "v * ct.rsqrt(ct.sum(v * v, 1, keepdims=True) / x.shape[1] + 1)"),
    ("ZERO", "v - ct.sum(v, 1, keepdims=True) / 64"),
    ("UNDETERMINED", "ct.cumsum(v, 1) / 32"),
    ("NEG_INF", "ct.exp(v - ct.max(v, 1, keepdims=True))"),
    ("POS_INF", "ct.tanh(v - ct.min(v, 1, keepdims=True))"),
)
DTYPES = ("float32",) * 4 + ("float16", "bfloat16", "float64")
LAYOUTS = ("plain",) * 5 + ("transposed", "strided", "shifted")

HOST = """\
import numpy as np
ZERO, UNDETERMINED = ct.PaddingMode.ZERO, ct.PaddingMode.UNDETERMINED
NEG_INF, POS_INF = ct.PaddingMode.NEG_INF, ct.PaddingMode.POS_INF

def load(x, index, tile, padding=UNDETERMINED, order="C"):
    return ct.load(x, index, tile, padding_mode=padding, order=order).astype(ct.float32)

def make(random, shape, dtype, layout="plain"):
    def new(*shape):
        return gl.asarray(random.uniform(-1, 1, shape), dtype)

    *rows, n = shape
    return {
        "plain": lambda: new(*shape),
        "transposed": lambda: new(*shape[::-1]).T,
        "strided": lambda: new(*rows, 2 * n)[..., ::2],
        "shifted": lambda: new(*rows, n + 3)[..., 3:],
    }[layout]()
"""


def _power_of_two(n):
    return 1 << (n - 1).bit_length()


class _Chain:
    def __init__(self, seed):
        self.seed, self.random = seed, random.Random(seed)
        self.pick = self.random.choice
        self.m, self.n = self.pick([(32, 32), (24, 24), (16, 64), (19, 45), (40, 20), (1, 33)])
        self.rows = self.pick([1, 1, 4])
        self.kernels, self.arrays, self.launches, self.sums = [], {}, [], []
        self.values = [self.array(), self.array()]
        self.inputs = set(self.values)

    def array(self, shape=None):
        name = f"a{len(self.arrays)}"
        layout = self.pick(LAYOUTS)
        self.arrays[name] = shape or (self.m, self.n), self.pick(DTYPES), layout
        return name

    def source(self):
        return self.values[-1] if self.random.random() < 0.75 else self.pick(self.values)

    def target(self, may_be=(), not_in=()):
        """A new array, one of `may_be` in place, or an old one again."""
        old = [name for name in self.values if name not in not_in]
        name = self.pick([None] * 5 + [self.pick([*may_be, None]), self.pick([*old, None])])
        self.values.append(name := name or self.array())
        return name

    def launch(self, grid, arguments, *body):
        name = f"k{len(self.kernels)}"
        lines = [f"def {name}({', '.join(arguments)}):", *(f"    {line}" for line in body)]
        self.kernels.append("\n".join(["@gl.kernel", *lines]))
        self.launches.append(f"{name}[{grid}]({', '.join(arguments.values())})")

    def tiles(self):
        tile = self.pick([(1, 16), (1, 64), (4, 8), (8, 32), (16, 16), (32, 1)])
        counts = -(-self.m // tile[0]), -(-self.n // tile[1])
        if self.pick([True, False]):
            return tile, counts, "i, j = ct.bid(0), ct.bid(1)"
        return (
            tile,
            counts[0] * counts[1],
            f"i, j = ct.bid(0) // {counts[1]}, ct.bid(0) % {counts[1]}",
        )

    def unary(self):
        x, (tile, grid, index) = self.source(), self.tiles()
        self.launch(
            grid,
            {"x": x, "out": self.target(), "s": "0.75"},
            index,
            f"v = load(x, (i, j), {tile}, {self.pick(['ZERO', 'UNDETERMINED'])})",
            f"ct.store(out, (i, j), ({self.pick(UNARY)}).astype(out.dtype))",
        )

    def binary(self):
        x, y, (tile, grid, index) = self.source(), self.pick(self.values), self.tiles()
        other = self.pick(["same"] * 3 + ["bias", "column", "position"])
        w = f"load(y, (i, j), {tile})"
        if other == "bias":
            y, w = self.array((self.n,)), f"load(y, (j,), ({tile[1]},))"
        elif other == "column":
            y, w = self.array((self.m, 1)), f"load(y, (i, 0), ({tile[0]}, 1))"
        elif other == "position":
            w = f"((j * {tile[1]} + ct.arange({tile[1]}, dtype=ct.int32)) % 3).astype(ct.float32)"
        self.launch(
            grid,
            {"x": x, "y": y, "out": self.target()},
            index,
            f"v, w = load(x, (i, j), {tile}), {w}",
            f"ct.store(out, (i, j), ({self.pick(BINARY)}).astype(out.dtype))",
        )

    def flat(self):
        x, out, size = self.source(), self.target(), self.pick([16, 128])
        if {self.arrays[x][2], self.arrays[out][2]} != {"plain"}:
            return self.gathered(x, out)
        return self.launch(
            -(-self.m * self.n // size),
            {"x": f"{x}.reshape(-1)", "out": f"{out}.reshape(-1)", "s": "0.5"},
            f"i = ct.bid(0) * {size} + ct.arange({size}, dtype=ct.int32)",
            "v = ct.gather(x, i).astype(ct.float32)",
            f"ct.scatter(out, i, ({self.pick(UNARY)}).astype(out.dtype))",
        )

    def gathered(self, x, out):
        self.launch(
            (-(-self.m // 4), -(-self.n // 16)),
            {"x": x, "out": out, "s": "0.5"},
            "i = (ct.bid(0) * 4 + ct.arange(4, dtype=ct.int32))[:, None]",
            "j = (ct.bid(1) * 16 + ct.arange(16, dtype=ct.int32))[None, :]",
            "v = ct.gather(x, (i, j)).astype(ct.float32)",
            f"ct.scatter(out, (i, j), ({self.pick(UNARY)}).astype(out.dtype))",
        )

    def flipped(self):
        """On transposed views, or a transposition itself."""
        x, square = self.source(), self.m == self.n and self.pick([True, False])
        out = self.target(not_in=[x])
        self.launch(
            (-(-self.n // 8), -(-self.m // 16)),
            {"x": x if square else f"{x}.T", "out": f"{out}.T"},
            "v = load(x, (ct.bid(0), ct.bid(1)), (8, 16))",
            "ct.store(out, (ct.bid(0), ct.bid(1)), (v * 0.5 + 0.5).astype(out.dtype))",
        )

    def row(self):
        x, (padding, result) = self.source(), self.pick(ROWS)
        rows = self.pick([self.rows] * 4 + [2])
        self.launch(
            -(-self.m // rows),
            {"x": x, "out": self.target([x])},
            f"v = load(x, (ct.bid(0), 0), ({rows}, {_power_of_two(self.n)}), {padding})",
            f"ct.store(out, (ct.bid(0), 0), ({result}).astype(out.dtype))",
        )

    def two_passes(self):
        x, rows = self.source(), self.rows
        self.launch(
            -(-self.m // rows),
            {"x": x, "out": self.target([x])},
            f"total = ct.zeros(({rows}, 1), ct.float32)",
            "for k in range(ct.cdiv(x.shape[1], 16)):",
            f"    total += ct.sum(load(x, (ct.bid(0), k), ({rows}, 16), ZERO), 1, keepdims=True)",
            "for k in range(ct.cdiv(x.shape[1], 16)):",
            f"    v = load(x, (ct.bid(0), k), ({rows}, 16)) - total / 64",
            "    ct.store(out, (ct.bid(0), k), v.astype(out.dtype))",
        )

    def statistic(self):
        """A sum for each row, and then a kernel that reads it."""
        x, sums, (tile, grid, index) = self.source(), self.array((self.m,)), self.tiles()
        self.sums.append(sums)
        self.launch(
            -(-self.m // self.rows),
            {"x": x, "sums": sums},
            f"v = load(x, (ct.bid(0), 0), ({self.rows}, {_power_of_two(self.n)}), ZERO)",
            "ct.store(sums, (ct.bid(0),), (ct.sum(v, 1) / 32).astype(sums.dtype))",
        )
        self.launch(
            grid,
            {"x": x, "sums": sums, "out": self.target([x])},
            index,
            f"v = load(x, (i, j), {tile}) - load(sums, (i,), ({tile[0]},))[:, None]",
            "ct.store(out, (i, j), v.astype(out.dtype))",
        )

    def product(self):
        x, b = self.source(), self.array((self.n, self.n))
        b = self.pick([b, x, f"{x}.T"]) if self.m == self.n else b
        count, columns = -(-self.m // 16) * -(-self.n // 16), -(-self.n // 16)
        right = self.pick(["(k, j), (8, 16), ZERO"] * 2 + ["(k, j), (8, 16), ZERO, 'F'"])
        self.launch(
            self.pick([count, min(count, 2)]),
            {"a": x, "b": b, "out": self.target(not_in=[x])},
            f"for tile in range(ct.bid(0), {count}, ct.num_blocks(0)):",
            f"    i, j = tile // {columns}, tile % {columns}",
            "    acc = ct.zeros((16, 16), ct.float32)",
            "    for k in range(ct.cdiv(a.shape[1], 8)):",
            f"        acc = ct.mma(load(a, (i, k), (16, 8), ZERO), load(b, {right}), acc)",
            "    ct.store(out, (i, j), ct.tanh(acc / 8).astype(out.dtype))",
        )

    def neighbours(self):
        """Each block reads another block's rows too."""
        x, rows = self.source(), self.rows
        count, tile = -(-self.m // rows), (rows, _power_of_two(self.n))
        self.launch(
            count,
            {"x": x, "out": self.target(not_in=[x])},
            f"v = load(x, (ct.bid(0), 0), {tile}, ZERO)",
            f"w = load(x, ((ct.bid(0) + 1) % {count}, 0), {tile}, ZERO)",
            "ct.store(out, (ct.bid(0), 0), (v * 0.5 + w * 0.25).astype(out.dtype))",
        )

    def part(self):
        """Changes some columns of an array, through a view."""
        x, half = self.source(), self.n // 2
        self.launch(
            self.m,
            {"x": f"{x}[:, {self.pick([f':{half}', f'{half}:', '::2'])}]"},
            "ct.store(x, (ct.bid(0), 0), (load(x, (ct.bid(0), 0), (1, 32)) * 0.5).astype(x.dtype))",
        )

    def text(self):
        kinds = [self.unary, self.binary, self.row] * 3 + [self.flat, self.product] * 2
        kinds += [self.flipped, self.two_passes, self.statistic, self.neighbours, self.part]
        for _ in range(self.random.randint(2, 5)):
            self.pick(kinds)()
        made = [name for name in self.made() if name != self.values[-1]]
        scratch = [name for name in made if self.random.random() < 0.8]
        names = ", ".join(self.arrays)
        return "\n".join(
            [
                HOST,
                *(f"{kernel}\n" for kernel in self.kernels),
                "def arrays():",
                f"    random = np.random.default_rng({self.seed})",
                "    return {",
                *(f"        {n!r}: make(random, *{given})," for n, given in self.arrays.items()),
                "    }\n",
                f"def launch({names}):",
                *(f"    {line}" for line in self.launches),
                f"\nscratch = {scratch}",
            ]
        )

    def made(self):
        """The arrays that a launch writes whole before any reads them."""
        return [n for n in dict.fromkeys([*self.values, *self.sums]) if n not in self.inputs]


def generate(seed):
    """Source that defines `arrays()`, `launch(**arrays)` and the names in `scratch`."""
    return _Chain(seed).text()


if __name__ == "__main__":
    print(generate(int(sys.argv[1])))
