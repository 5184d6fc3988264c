"""The formulas for what each access touches, against what it does touch on the CPU backend."""

import itertools
import random
from collections import Counter, defaultdict

import numpy as np
import pytest
from programs import CALLS, EXAMPLES
from support import define, matmul_call

from gpulab.backends.cpu.machine import Machine
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cpu.plain import Plain
from gpulab.frontend.grids import padded
from gpulab.measure.copies import Copy
from gpulab.tileir.effects import accesses
from gpulab.tileir.touches import Touch, Unknown, touches


def observed(call):
    """For each op and block, how often it touches each element of each array."""
    parameters, seen = Parameters.of(Copy(call, everything=True).call), defaultdict(Counter)

    class Observed(Plain):
        def transfer(self, op):
            move, tile = super().transfer(op), self.accesses[op].tile

            def step(batch, site):
                blocks = batch.numbers().reshape(batch.shape + (1,) * len(tile))
                offsets, blocks = site.elements.lanes(np.broadcast_to(blocks, batch.shape + tile))
                origin = itertools.repeat(parameters.origin[site.buffer])
                seen[op].update(zip(origin, blocks.tolist(), offsets.tolist(), strict=False))
                move(batch, site)

            return step

    Machine(Observed(call.program()).code(), padded(call.grid), parameters).run()
    return seen


def predicted(touch, grid, tile, pointer):
    known = {("lane", axis): x for axis, x in enumerate(np.indices(tile, sparse=True))}
    found = Counter()

    def value(form):
        return form.evaluate(lambda atom: known[atom.name, atom.number])

    def turns(counters, block):
        if counters:
            for i in range(*map(value, counters[0].atom.arguments)):
                known["counter", counters[0].atom.number] = i
                turns(counters[1:], block)
            return
        offsets, active = value(touch.origin) + np.zeros(tile, int), np.ones(tile, bool)
        for position, stride, size in touch.axes:
            offsets = offsets + value(position) * value(stride)
            if size:
                active = active & (value(position) >= 0) & (value(position) < value(size))
        for condition in touch.when:
            active = active & (value(condition) == 1)
        found.update((pointer, block, offset) for offset in offsets[active].tolist())

    for block, index in enumerate(np.ndindex(grid[::-1])):
        known |= {("block", axis): i for axis, i in enumerate(index[::-1])}
        turns(touch.counters, block)
    return found


def verified(call):
    """What is known of each access in this launch, once it has been compared with a run."""
    program, grid, seen = call.program(), padded(call.grid), observed(call)
    numbers = [x.item() for x in Parameters.of(call).values()]
    found = []
    for op, touch in touches(program).items():
        touch = touch.at(grid, numbers) if isinstance(touch, Touch) else touch
        if isinstance(touch, Touch):
            claimed = predicted(touch, grid, accesses(program)[op].tile, numbers[touch.array])
            assert seen[op] == claimed if touch.exact else set(seen[op]) <= set(claimed), touch
        found.append(touch)
    return found


def verdicts(call):
    names = {True: "exact", False: "at most"}
    return [names[x.exact] if isinstance(x, Touch) else x.value for x in verified(call)]


def call_of(*lines, grid=5, n=3):
    body = "".join(f"    {line}\n" for line in lines)
    head = "def kernel(x, y, keys, n):\n    b, r = ct.bid(0), ct.arange(8, dtype=ct.int32)\n"
    kernel = define(f"@gl.kernel\n{head}{body}")["kernel"]
    return kernel[grid].bind(np.zeros(90, "f4"), np.zeros((21, 30), "f4"), np.ones(9, "i4"), n)


@pytest.mark.parametrize("name", CALLS)
def test_no_formula_is_wrong(name):
    found = verdicts(CALLS[name]())
    if name == "histogram":
        assert found == ["exact", "depends on data"]
    elif name in EXAMPLES:
        assert set(found) == {"exact"}
    elif name.startswith("seed"):
        assert "exact" in found


def test_a_products_tiles_are_named_by_block_and_counter():
    a, b, out = touches(matmul_call(100, 100, 100).program()).values()
    [k] = map(str, a.counters)
    assert [(x.array, *map(str, x.tile_index())) for x in (a, b, out)] == [
        (0, "block0", k), (5, k, "block1"), (10, "block0", "block1"),
    ]  # fmt: skip
    assert list(map(str, a.counters[0].atom.arguments)) == ["0", "div(parameter2 + 31, 32)", "1"]


@pytest.mark.parametrize(
    ("index", "box", "tile"),
    [
        ("b * 8 + r", "[(8 * block0, 8)]", "(block0,)"),
        ("b * 8 + r - 1", "[(8 * block0 - 1, 8)]", "None"),
        ("(b - 1) % n * 8 + r", "[(8 * mod(block0 - 1, parameter11), 8)]", "(mod(block0 - 1, parameter11),)"),
        ("b + 2 * r", "None", "None"),
    ],
)  # fmt: skip
def test_a_scatter_of_neighbours_is_a_box(index, box, tile):
    call = call_of(f"ct.scatter(x, {index}, 1.0)")
    [touch] = touches(call.program()).values()
    assert (str(touch.box()), str(touch.tile_index()), verdicts(call)) == (box, tile, ["exact"])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("i = b * 8 + r;for k in range(1, n + 4, 2):;  ct.scatter(x, i, 1.0);  i += n;"
         "ct.scatter(x, i, 1.0)", "exact, exact"),
        ("i = b;for k in range(n):;  ct.scatter(x, i, 1.0);  i += k", "unknown"),
        ("i = r[:, None] + 2 * r;for k in range(n):;  ct.scatter(x, i, 1.0, mask=r < 3);"
         "  i = ct.transpose(i)", "unknown"),
        ("for k in range(n):;  if k == b:;    continue;  ct.scatter(x, k, 1.0)", "exact"),
        ("for k in range(n):;  if k == b:;    break;  ct.scatter(x, k, 1.0)", "at most"),
        ("i = b;while i < n:;  ct.scatter(x, i, 1.0);  ct.scatter(x, b, 1.0);  i += 1", "unknown, at most"),
        ("if b > n:;  return;i = b;if b % 2:;  i = n;ct.scatter(x, i, 1.0)", "exact"),
        ("if ct.gather(keys, b) > 0:;  ct.scatter(x, b, 1.0)", "exact, at most"),
        ("ct.scatter(x, r, 1.0, mask=ct.gather(keys, r) > b)", "exact, at most"),
        ("ct.scatter(x, ct.gather(keys, r), 1.0)", "exact, depends on data"),
        ("z = x if b else x.slice(0, n, 20);ct.scatter(z, r, 1.0)", "unknown"),
        ("ct.store(y.slice(1, b, 25), (1, b), ct.zeros((4, 8), ct.float32), order=(1, 0))", "exact"),
        ("ct.scatter(y, (r.reshape((2, 4)).permute((1, 0)), ct.extract(r, b % 4, 2)), 1.0)", "exact"),
        ("for k in range(ct.num_tiles(y, 1, (4, 8))):;  ct.scatter(x, k, 1.0)", "exact"),
        ("x.tiled_view((4,), traversal_steps=(3,)).atomic_store_add((b,), ct.ones((4,), ct.float32))", "exact"),
        ("ct.store_advanced_indexing(y, (3 * r + b, ct.Slice(n, 4)), ct.ones((8, 4), ct.float32))", "exact"),
        ("ct.store_advanced_indexing(y, (ct.Slice(19, 4), 5 * r - b), ct.ones((4, 8), ct.float32))", "exact"),
        ("ct.scatter(x, b * 1000000007 % 64, 1.0)", "unknown"),
        ("ct.scatter(x, ct.int32(ct.int8(b * 100)), 1.0)", "unknown"),
        ("ct.scatter(x, b // (n - 4), 1.0)", "unknown"),
    ],
)  # fmt: skip
def test_what_is_known_of(source, expected):
    assert ", ".join(verdicts(call_of(*source.split(";")))) == expected


def expression(pick, depth):
    if not depth:
        return pick(["b", "b", "n", "r", "(b - 2)", "k"])
    x, y, c = expression(pick, depth - 1), expression(pick, depth - 1), pick([1, 2, 3, 7, 8, 2**30])
    return pick([
        f"({x} + {y})", f"({x} - {y})", f"({x} * {y})", f"({x} * {c})", f"({x} // {c})", f"({x} % {c})",
        f"({x} % {y})", f"({x} // {y})", f"ct.cdiv({x}, n)", f"ct.minimum({x}, {y})", f"abs({x})",
        f"ct.maximum({x}, {c})", f"({x} & {c})", f"({x} >> 1)", f"({x} << 2)", f"(-{x})",
        f"ct.where(({x} {pick(['<', '<=', '==', '!='])} {y}) {pick('&|^')} (b > 1), {x}, {c})",
        f"({x} >= {y}).astype(ct.int32)",
        f"({x}.astype(ct.{pick(['uint8', 'int8', 'uint32', 'int64'])}) // 2).astype(ct.int32)",
    ])  # fmt: skip


@pytest.mark.parametrize("seed", range(max(len(CALLS) // 10, 5)))
def test_random_index_arithmetic(seed):
    pick = random.Random(seed).choice
    stores = (f"  ct.scatter(x, {expression(pick, pick([1, 2, 3]))} + 20, 1.0)" for _ in range(12))
    found = verified(call_of("for k in range(b - 1, n):", *stores))
    assert found.count(Unknown.OTHER) < 10
    assert Unknown.DATA not in found
