"""Valid kernels from a seed: free of races and undefined values, and writing their output whole.

Each is the text of a cell, so a failing seed can be read and pasted: `python tests/generated.py 7`.
Control flow and addresses depend only on integers, so both backends take the same paths.
"""

import random
import re
import sys
from dataclasses import dataclass

FLOATS = ("float16", "bfloat16", "float32", "float64", "float8_e4m3fn", "float8_e5m2")
INTEGERS = ("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")

FLOAT_STEPS = (
    "ct.sin(v) + 1", "v * 0.5 + w", "ct.tanh(v - w)", "ct.exp(-ct.abs(v))", "ct.maximum(v, w)",
    "v / (1 + v * v)", "ct.sqrt(v * v + 1) * 0.5", "ct.where(w > 1, v, -v)", "ct.cos(v) * w",
    "v - ct.sum(v, -1, keepdims=True) / 256", "v - ct.max(v, -1, keepdims=True)",
    "ct.cumsum(v, -1) / 128", "ct.log(2 + ct.abs(v))", "v.astype(ct.bfloat16).astype(v.dtype)",
    "v * 0.5 + ct.reduce(v, -1, lambda a, b: ct.maximum(a, b), -1e4, keepdims=True) * 0.25",
)  # fmt: skip
INTEGER_STEPS = (
    "v + w", "(v * 3) % 17", "v // 2 - w", "(v ^ w) & 63", "(v << 1) % 101", "ct.minimum(v, w) + 1",
    "ct.where(v > w, v - w, w)", "(v + ct.sum(v, -1, keepdims=True)) % 29", "ct.cumsum(v, -1) % 7",
    "v % 9 + ct.argmax(v, -1, keepdims=True).astype(v.dtype)",
)  # fmt: skip
LAYOUTS = ("{}", "{}", "strided({})", "shifted({})", "transposed({})")

HOST = """\
import numpy as np

def array(shape, dtype, high=4):
    values = random.integers(0, high, shape) if "float" not in dtype else random.uniform(-2, 2, shape)
    return gl.asarray(values, dtype)

def strided(make, shape, dtype):
    return make((*shape[:-1], 2 * shape[-1]), dtype)[..., ::2]

def shifted(make, shape, dtype):
    return make((*shape[:-1], shape[-1] + 3), dtype)[..., 3:]

def transposed(make, shape, dtype):
    return make(shape[::-1], dtype).T
"""


@dataclass(frozen=True)
class Case:
    """`source` defines `kernel`, `grid` and `arguments`, given `ct` and `gl`."""

    source: str

    @property
    def cell(self):
        return f"%%tile\n{self.source}\nkernel[grid](*arguments)"


def indented(lines):
    return [f"    {line}" for line in lines]


class _Writer:
    """In each function: tiles `v` and `w`, the block's number `b`, and `n` and `keys` from the host."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.seed, self.names, self.helpers = seed, 0, []
        self.dtype = self.pick(FLOATS + FLOATS + INTEGERS)
        self.floats = self.dtype in FLOATS
        self.compute = self.dtype
        if self.dtype not in ("float32", "float64", "int64") and (
            "16" not in self.dtype or not self.floats or self.pick([True, False])
        ):
            self.compute = "float32" if self.floats else "int32"
        self.tile = self.pick(
            [(16,), (64,), (128,), (1, 32), (4, 16), (16, 16), (32, 32), (2, 2, 8)]
        )
        self.grid = tuple(self.random.randint(1, 4) for _ in self.tile)
        self.shape = tuple(
            count * size - self.pick([0, self.random.randrange(size)])
            for count, size in zip(self.grid, self.tile, strict=True)
        )

    def name(self, stem):
        self.names += 1
        return f"{stem}{self.names}"

    def number(self, counters):
        """A small integer that is never negative."""
        from_data = "ct.load(keys, (b % keys.shape[0],), ())"
        return self.pick(["3", "n", "b % 3", "T // 2", from_data, *(f"{i} % 4" for i in counters)])

    def condition(self, counters):
        test = f"{self.number(counters)} {self.pick(['<', '>', '==', '!='])} {self.pick('0123')}"
        return self.pick([test, test, f"{test} and b > 0", f"not ({test}) or n > 9"])

    def block(self, depth, counters=(), jumps=()):
        count = self.random.randint(1, 3 if depth < 2 else 2)
        return [line for _ in range(count) for line in self.statement(depth, counters, jumps)]

    def statement(self, depth, counters, jumps):
        kinds = [self.arithmetic] * 2 + [self.gather, self.atomic, self.reload, self.product]
        if depth < 3:
            kinds += [self.for_loop, self.for_loop, self.while_loop, self.branch, self.helper]
        if jumps:
            kinds += [self.jump] * 2
        return self.pick(kinds)(depth, counters, jumps)

    def arithmetic(self, *_):
        return [f"v = {self.pick(FLOAT_STEPS if self.floats else INTEGER_STEPS)}"]

    def gather(self, depth, counters, jumps):
        lanes = f"ct.arange({self.tile[-1]}, dtype=ct.int32)"
        index = self.pick(
            [f"{lanes} * 2 + {self.number(counters)}", f"ct.gather(keys, {lanes} + b) * 5 - 1"]
        )
        return [f"v = v + ct.gather(table, {index}).astype(v.dtype)"]

    def atomic(self, depth, counters, jumps):
        lanes = "ct.arange(8, dtype=ct.int32)"
        index = self.pick([self.number(counters), f"{lanes} % 4", f"ct.gather(keys, {lanes} + b)"])
        return [f"ct.atomic_{self.update}(counts, {index}, {self.number(counters)} + 1)"]

    def reload(self, depth, counters, jumps):
        index = [f"ct.bid({axis})" for axis in range(len(self.tile))]
        index[-1] = f"({self.number(counters)}) % ct.cdiv(x.shape[-1], {self.tile[-1]})"
        return [
            f"w = ct.load(x, ({', '.join(index)},), {self.tile}, padding_mode=ZERO).astype(v.dtype)"
        ]

    def product(self, *context):
        if not self.floats or len(self.tile) != 2 or self.tile[0] != self.tile[1]:
            return self.arithmetic(*context)
        narrow = self.pick(["float16", "bfloat16", "tfloat32", "float32"])
        factors = f"v.astype(ct.{narrow}), w.astype(ct.{narrow})"
        return [f"v = (ct.mma({factors}, ct.zeros(v.shape, ct.float32)) / 32).astype(v.dtype)"]

    def for_loop(self, depth, counters, jumps):
        stop, counter = self.number(counters), self.pick(["_", self.name("i")])
        if self.random.random() < 0.15:
            return [
                f"for {self.name('s')} in ct.static_iter(range(2)):",
                *indented(self.block(3, counters)),
            ]
        bounds = self.pick([stop, stop, f"1, {stop}", f"b % 2, {stop} + 2, 2", f"0, {stop}, n"])
        inside = counters if counter == "_" else (*counters, counter)
        jumps = {*jumps, "break", "continue"}
        return [
            f"for {counter} in range({bounds}):",
            *indented(self.block(depth + 1, inside, jumps)),
        ]

    def while_loop(self, depth, counters, jumps):
        counter, stop = self.name("j"), self.number(counters)
        head = self.pick(
            [
                [f"while {counter} < {stop}:"],
                ["while True:", f"    if {counter} >= {stop}:", "        break"],
            ]
        )
        body = self.block(depth + 1, (*counters, counter), {*jumps, "break", "continue"})
        return [f"{counter} = 0", *head, f"    {counter} += 1", *indented(body)]

    def branch(self, depth, counters, jumps):
        heads = [f"if {self.condition(counters)}:"]
        heads += self.pick([[], ["else:"], [f"elif {self.condition(counters)}:", "else:"]])
        bodies = (indented(self.block(depth + 1, counters, jumps)) for _ in heads)
        return [line for head, body in zip(heads, bodies, strict=True) for line in (head, *body)]

    def jump(self, depth, counters, jumps):
        return [f"if {self.condition(counters)}:", f"    {self.pick(sorted(jumps))}"]

    def helper(self, depth, counters, jumps):
        name, passed = self.name("helper"), "v, w, x, table, keys, counts, b, n, T"
        early = self.pick([[], [f"if {self.condition(())}:", "    return w"]])
        body = [*early, *self.block(depth + 1), "return v"]
        self.helpers += [f"def {name}({passed}):", *indented(body), ""]
        return [f"v = {name}({passed})"]

    def host(self):
        def laid_out(dtype):
            layout = self.pick(LAYOUTS)
            given = f"{self.shape}, {dtype!r}"
            return f"array({given})" if layout == "{}" else layout.format(f"array, {given}")

        return [
            HOST,
            f"random, grid = np.random.default_rng({self.seed}), {self.grid}",
            f"x, out = {laid_out(self.dtype)}, {laid_out(self.dtype)}",
            f"table, keys = array((23,), {self.dtype!r}), array((11,), 'int32')",
            f"arguments = x, table, keys, array((4,), 'int32'), out, {self.random.randint(1, 3)}, 4",
        ]

    def source(self):
        self.update = self.pick(["add", "max", "or", "xor"])
        index = f"({', '.join(f'ct.bid({axis})' for axis in range(len(self.tile)))},)"
        store = f"ct.store(out, {index}, v.astype(out.dtype))"
        if len(self.tile) == 1 and self.pick([True, False]):
            lanes = f"ct.bid(0) * {self.tile[0]} + ct.arange({self.tile[0]}, dtype=ct.int32)"
            store = f"ct.scatter(out, {lanes}, v.astype(out.dtype))"
        body = [
            "b = ct.bid(0) + 2 * ct.bid(1) + ct.bid(2)",
            f"w = ct.load(x, {index}, {self.tile}, padding_mode=ZERO).astype(ct.{self.compute})",
            "v = w",
            *self.block(0),
        ]
        if self.random.random() < 0.4:
            body += [store, *self.block(1, (), {"return"}), *self.jump(0, (), {"return"})]
        hints = self.pick(["", "", "(occupancy=2)", "(num_worker_warps=4)", "(opt_level=1)"])
        kernel = [
            f"@gl.kernel{hints}",
            "def kernel(x, table, keys, counts, out, n, T: ct.Constant[int]):",
            *indented([*body, store]),
        ]
        return "\n".join(
            ["ZERO = ct.PaddingMode.ZERO", "", *self.helpers, *kernel, "", *self.host()]
        )


def generate(seed):
    source = _Writer(seed).source()
    if "ct.atomic_" in source:  # with TMA, the compiler's own barriers can deadlock the GPU
        source = source.replace("padding_mode=ZERO", "padding_mode=ZERO, allow_tma=False")
        source = re.sub(r"(ct\.store\(.*)\)$", r"\1, allow_tma=False)", source, flags=re.M)
    return Case(source)


if __name__ == "__main__":
    print(generate(int(sys.argv[1])).cell)
