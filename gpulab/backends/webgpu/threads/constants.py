"""Tiles that depend on nothing."""

import numpy as np

from gpulab.backends.cpu.dtypes import decode_constant
from gpulab.backends.webgpu.threads import narrow
from gpulab.backends.webgpu.threads.layouts import Elements, branching, number_of
from gpulab.backends.webgpu.threads.nodes import constant
from gpulab.tileir import Op


def constant_elements(op: Op) -> Elements:
    type = narrow.TYPES[op.type.element]
    numbers = decode_constant(op.attrs["value"], op.type).ravel()
    with np.errstate(invalid="ignore"):
        nodes = [
            constant(n, type)
            for n in numbers.astype(type[0] + "8" if type != "bool" else "?").tolist()
        ]
    if len(nodes) == 1:
        return lambda index: nodes[0]
    return lambda index: branching(index, range(len(index)), lambda i: nodes[number_of(i).value])


def iota_elements(op: Op) -> Elements:
    return lambda index: narrow.wrapped(number_of(index), op.type.element)
