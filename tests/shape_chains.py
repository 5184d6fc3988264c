"""Seeded kernels that move, fold and multiply tiles of integers, so that every answer is exact.

`python tests/shape_chains.py SEED` prints one.
"""

import math
import random
import sys

import numpy as np
from support import define

_MOST_ELEMENTS = 2**12


class _Chain:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.pick = self.random.choice
        self.first = self.shape = self.any_shape(2 ** self.random.randint(3, 12))

    @property
    def size(self):
        return math.prod(self.shape)

    def any_shape(self, size):
        shape = [1] * self.random.randint(1, 3)
        while math.prod(shape) < size:
            shape[self.random.randrange(len(shape))] *= 2
        return tuple(shape)

    def axis(self):
        return self.random.randrange(len(self.shape))

    def with_length(self, axis, length):
        return (*self.shape[:axis], length, *self.shape[axis + 1 :])

    def reshape(self):
        self.shape = self.any_shape(self.size)
        return f"t = t.reshape({self.shape})"

    def permute(self):
        order = tuple(self.random.sample(range(len(self.shape)), len(self.shape)))
        self.shape = tuple(self.shape[axis] for axis in order)
        return f"t = t.permute({order})"

    def costly(self):
        """Long enough that the tile is held, and has to be exchanged."""
        return "t = (((t * 3 + 1) ^ (t >> 2)) % 101 + (t & 7) * n) // 3 - t % 5"

    def mixed(self):
        return f"t = t + t.permute({tuple(reversed(range(len(self.shape))))}).reshape({self.shape})"

    def reduce(self):
        fold = self.pick(["ct.sum(t, {}", "ct.max(t, {}", "ct.argmin(t, {}"]).format(
            axis := self.axis()
        )
        if self.pick([True, False, False]):
            self.shape = self.with_length(axis, 1)
            return f"t = {fold}, keepdims=True)"
        return f"t = t - {fold}, keepdims=True)"

    def scan(self):
        axis, reverse = self.axis(), self.pick([True, False])
        scans = [f"ct.cumsum(t, {axis}", f"ct.scan((t | 1, t), {axis}, affine, (1, 0)"]
        choice = self.random.randrange(2)
        return f"t = {scans[choice]}, reverse={reverse}){'[1]' * choice}"

    def part(self):
        axis = self.axis()
        shape = self.with_length(axis, max(self.shape[axis] // self.pick([2, 4, 64]), 1))
        count = self.shape[axis] // shape[axis]
        index = lambda: ", ".join(
            self.pick([str(count - 1), f"n % {count}", f"ct.max(t) & {count - 1}"])
            if a == axis
            else "0"
            for a in range(len(shape))
        )
        extract = f"ct.extract(t, ({index()},), {shape})"
        if self.pick([True, False]):
            return f"t = ct.insert(t, ({index()},), {extract} * 2)"
        self.shape = shape
        return f"t = {extract}"

    def cat(self):
        if 2 * self.size > _MOST_ELEMENTS:
            return self.part()
        axis = self.axis()
        self.shape = self.with_length(axis, 2 * self.shape[axis])
        return f"t = ct.cat((t, t * t), {axis})"

    def product(self):
        if len(self.shape) < 2 or self.size // self.shape[-1] * self.shape[-2] > 2**12:
            return self.permute()
        swap = f"{len(self.shape) - 2}, {len(self.shape) - 1}"
        self.shape = (*self.shape[:-1], self.shape[-2])
        factors = f"(t % 7).astype(ct.float32), (t % 3).astype(ct.float32).transpose({swap})"
        return f"t = ct.matmul({factors}).astype(ct.int32)"

    def row(self):
        shape = self.with_length(axis := self.axis(), 1)
        index = tuple("i" if a == axis and self.shape[a] > 2 else 0 for a in range(len(shape)))
        return f"t = t + ct.extract(t, ({', '.join(map(str, index))},), {shape})"

    def loop(self):
        step = self.pick([self.mixed, self.scan, self.row])()
        return f"for i in range(n):\n        if ct.sum(t) % 3 != i:\n            {step}"

    def source(self):
        kinds = [self.reshape, self.permute, self.costly, self.mixed, self.reduce, self.scan]
        kinds += [self.part, self.cat, self.product, self.loop]
        steps = [self.pick(kinds)() for _ in range(5)]
        lines = [
            "def affine(a, b, c, d):",
            "    return a * c, b * c + d",
            "@gl.kernel",
            "def kernel(x, out, n):",
            f"    t = ct.load(x, {(0,) * len(self.first)}, {self.first}, padding_mode=ct.PaddingMode.ZERO)",
            *(f"    {step}" for step in steps),
            f"    ct.store(out, {(0,) * len(self.shape)}, t)",
        ]
        return "\n".join(lines)

    def array(self, shape, seed):
        ragged = [max(length - self.pick([0, 0, 1, 4]), 1) for length in shape]
        values = np.random.default_rng(seed).integers(-50, 50, ragged, "i4")
        return np.asarray(values, order=self.pick("CCF"))


def chain_call(seed):
    chain = _Chain(seed)
    kernel = define(chain.source())["kernel"]
    return kernel[1].bind(chain.array(chain.first, seed), chain.array(chain.shape, seed), 3)


if __name__ == "__main__":
    print(_Chain(int(sys.argv[1])).source())
