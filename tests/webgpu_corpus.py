"""The kernels that WebGPU is held to. Each table maps a name to a function that makes a call."""

import json
from functools import cache, partial
from pathlib import Path

import numpy as np
from cases import kernels
from generated import generate
from support import define, normal

import gpulab as gl
from gpulab.examples import attention, gemm, histogram, layer_norm, softmax, stencil, twist
from gpulab.runtime.arrays import named_dtype


def _recorded(name):
    kernel, grid, args, _ = kernels.CASES[name]
    return gl.kernel(kernel)[grid].bind(
        *(x.copy() if isinstance(x, np.ndarray) else x for x in args)
    )


def _floats(*shape, seed=0, dtype="bfloat16"):
    return normal(*shape, seed=seed).astype(named_dtype(dtype))


def _counted(dtype, bins):
    x = np.random.default_rng(0).integers(-30, 320, 7001).astype(dtype)
    return histogram.bind(x, np.zeros((3, bins), "i4"))


def _generated(seed):
    made = define(generate(seed).source)
    return made["kernel"][made["grid"]].bind(*made["arguments"])


@cache
def _solutions():
    """The cells of the solutions, of which the first has the imports and the helpers."""
    notebook = Path(__file__).parent.parent / "notebooks" / "10-solutions.ipynb"
    cells = (
        cell for cell in json.loads(notebook.read_text())["cells"] if cell["cell_type"] == "code"
    )
    sources = ("".join(line for line in cell["source"] if line[0] != "%") for cell in cells)
    return [source.replace("@ct.kernel", "@gl.kernel") for source in sources]


def _solution(number):
    calls = []

    def grade(launcher, *inputs, expected):
        calls.append(launcher.bind(*inputs, gl.xp.zeros(expected.shape, "f4")))

    define(_solutions()[number], **define(_solutions()[0]) | {"grade": grade})
    return calls[0]


RECORDED = {name: partial(_recorded, name) for name in kernels.CASES}
EXAMPLES = {
    "gemm": lambda: gemm.bind(_floats(300, 136), _floats(136, 264, seed=1), _floats(300, 264)),
    "twist": lambda: twist.bind(
        _floats(140, 144, dtype="float8_e4m3fn"), _floats(144, 264, seed=1), _floats(140, 264)
    ),
    "softmax": lambda: softmax.bind(30 * normal(7, 1000), normal(7, 1000)),
    "layer_norm": lambda: layer_norm.bind(5 + normal(7, 1000), *normal(2, 1000), normal(7, 1000)),
    "attention": lambda: attention.bind(*(_floats(2, 200, 48, seed=seed) for seed in range(4))),
    "stencil": lambda: stencil.bind(normal(21, 300), normal(19, 298)),
    "histogram": partial(_counted, "i4", 300),
    "byte_histogram": partial(_counted, "u1", 256),
}
SOLUTIONS = {f"puzzle {n}": partial(_solution, n) for n in range(1, len(_solutions()))}
GENERATED = {f"seed {seed}": partial(_generated, seed) for seed in range(100)}
CORPUS = (
    {f"case {name}": make for name, make in RECORDED.items()} | EXAMPLES | SOLUTIONS | GENERATED
)
