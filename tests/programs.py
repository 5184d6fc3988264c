"""Calls on the CPU whose programs the IR's tests take apart: generated, recorded and the examples."""

import functools
import os

import numpy as np
from cases import kernels
from generated import generate
from support import define, normal

import gpulab as gl
from gpulab.backends import cpu
from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, stencil, twist
from gpulab.frontend.grids import padded
from gpulab.measure.copies import Copy

SEEDS = int(os.environ.get("GPULAB_SEEDS", "25"))


def generated(seed):
    space = define(generate(seed).source)
    arguments = (x if isinstance(x, int) else gl.to_numpy(x) for x in space["arguments"])
    return space["kernel"][space["grid"]].bind(*arguments)


def recorded(name):
    kernel, grid, args, _ = kernels.CASES[name]
    return gl.kernel(kernel)[grid].bind(*args)


def halves(*shapes):
    return [normal(*shape, seed=i).astype("bfloat16") for i, shape in enumerate(shapes)]


def persistent_gemm():
    call = gemm.bind(*halves((150, 40), (40, 70), (150, 70)))
    return call.kernel[3].bind(*(a.owner for a in call.arrays), TM=16, TN=32, TK=16, GROUP=4)


EXAMPLES = {
    "gemm": persistent_gemm,
    "twist": lambda: twist.bind(
        normal(300, 80).astype("float8_e4m3fn"), *halves((80, 40), (300, 40))
    ),
    "attention": lambda: attention.bind(*halves(*[(2, 70, 16)] * 4)).replace(TQ=32, TK=16),
    "softmax": lambda: softmax.bind(normal(7, 100), normal(7, 100)),
    "layer_norm": lambda: layer_norm.bind(normal(7, 100), normal(100), normal(100), normal(7, 100)),
    "stencil": lambda: stencil.bind(normal(11, 150), normal(9, 148)),
    "histogram": lambda: histogram.histogram[3].bind(
        np.arange(2500, dtype="i4") % 19, np.zeros((2, 16), "i4"), 1024
    ),
}
CALLS = {
    name: functools.cache(make)
    for name, make in {
        **{f"seed {seed}": functools.partial(generated, seed) for seed in range(SEEDS)},
        **{name: functools.partial(recorded, name) for name in kernels.CASES},
        **EXAMPLES,
    }.items()
}


def launched(call, program):
    """Copies of the call's arrays, after `program` has run on them."""
    copy = Copy(call, everything=True).call
    cpu.run(program, padded(call.grid), copy.binding.arguments)
    return [array.bits().view(array.dtype).copy() for array in copy.arrays]


def listing(program):
    """All that a program says, with its values numbered in the order in which they appear."""
    numbers = {}

    def listed(values):
        return [(numbers.setdefault(value, len(numbers)), value.type) for value in values]

    def lines(region):
        return listed(region.parameters), [
            (op.name, list(op.operands), listed(op.inputs + op.results), op.attrs, op.location,
             [lines(inner) for inner in op.regions])
            for op in region.ops
        ]  # fmt: skip

    return lines(program.body), program.hints
