"""Compares a derived backward pass with central differences of the kernel itself."""

import numpy as np
from support import wide

import gpulab as gl


def assert_matches_differences(call, wrt=None, of=None, step=1e-6, tolerance=2e-6):
    """Along a random direction for each input. Its arrays hold float64. Returns the backward."""
    random, back = np.random.default_rng(0), gl.grad(call, wrt, of)
    arrays = {array.name: array.owner for array in call.arrays}
    before = {name: gl.to_numpy(array).copy() for name, array in arrays.items()}
    items = lambda name: [x for x in arrays if x == name or x.startswith(f"{name}[")]
    seeds = {x: random.normal(size=arrays[x].shape) for name in back.of for x in items(name)}

    def loss(name, move):
        for each, array in arrays.items():
            array[...] = gl.asarray(before[each] + move if each == name else before[each])
        (call if name in arrays else call.replace(**{name: call.args[name] + float(move)}))()
        return sum((wide(arrays[x]) * seed).sum() for x, seed in seeds.items())

    given = {name: [gl.asarray(seeds[x]) for x in items(name)] for name in back.of}
    found = back({name: each[0] if name in arrays else each for name, each in given.items()})
    assert tuple(found) == back.wrt
    for name, gradient in found.items():
        parts = zip(items(name), gradient, strict=True) if isinstance(gradient, list) else None
        for each, part in parts or [(name, gradient)]:
            assert part.shape == np.shape(before.get(each, 0))
            way = random.normal(size=part.shape)
            # A run-time float is a float32, so it takes a step that one can hold.
            size, allowed = (step, tolerance) if each in arrays else (2**-10, 1e-4)
            way = way if each in arrays else 1.0
            expected = (loss(each, size * way) - loss(each, -size * way)) / (2 * size)
            terms = wide(part) * way
            assert abs(terms.sum() - expected) <= allowed * (1 + np.linalg.norm(terms)), each
    return back
