"""Whether a matmul got tensor cores, and which one like it would."""

from typing import Any

import cuda.tile as ct
import numpy as np
import yaml

from gpulab.backends.cpu.dtypes import dtype_of
from gpulab.backends.cuda.tiles import binary_of
from gpulab.backends.cuda.toolchain import Binary, compiler_pool
from gpulab.errors import CompileError, Location
from gpulab.runtime.kernel import Kernel
from gpulab.tileir import Op

Shape = tuple[int, int, int]


def lines_served(binary: Binary) -> set[Location]:
    """The source lines whose products got tensor cores, according to the compiler's remarks."""
    parts = binary.remarks.split("--- ")
    passed = (part.partition("\n")[2] for part in parts if part.startswith("!Passed"))
    entries = (yaml.safe_load(part) for part in passed if "RemarkTensorCore" in part)
    places = (entry["DebugLoc"] for entry in entries if "DebugLoc" in entry)
    return {binary.line(str(place["File"]), place["Line"]) for place in places}


def cause(op: Op) -> str:
    line = op.location and op.location.line
    reason = " They don't take float32." * (op.operand("x").type.element == "f32")
    return f"The matmul on line {line} got no tensor cores.{reason}"


def cure(op: Op, arch: str) -> str:
    """The least change with which the product, compiled alone, gets them."""
    x, y = op.operand("x").type, op.operand("y").type
    own = _dtype(x.element), _dtype(op.type.element)
    shape = m, n, k = x.shape[-2], y.shape[-1], x.shape[-1]
    shapes = shape, (max(m, 32), max(n, 32), max(k, 16)), (max(m, 64), max(n, 64), max(k, 32))
    other = ct.tfloat32 if x.element == "f32" else ct.bfloat16
    kinds = [own] * (x.element != "f32") + [(other, ct.float32)]
    tries = list(dict.fromkeys((each, *kind) for kind in kinds for each in shapes))
    with compiler_pool() as pool:
        outcomes = list(pool.map(lambda each: _is_served(arch, *each), tries))
    if True not in outcomes:
        return ""
    (m, n, k), dtype, _ = best = tries[outcomes.index(True)]
    changes = [f"both inputs cast with .astype(ct.{dtype.name})"] * (dtype != own[0])
    changes += [f"tiles of {(m, k)} and {(k, n)}"] * (best[0] != shape)
    if not changes:
        return "A plain 2-D matmul of these tiles gets them."
    return f"With {' and '.join(changes)}, such a matmul gets them."


def _dtype(element: str) -> Any:
    return ct.tfloat32 if element == "tf32" else getattr(ct, dtype_of(element).name, ct.bfloat16)


@Kernel
def _product(x, out, SHAPE: ct.Constant, IN: ct.Constant, SUM: ct.Constant):  # type: ignore[no-untyped-def]
    m, n, k = SHAPE
    left, right = ct.load(x, (0, 0), (m, k)).astype(IN), ct.load(x, (1, 0), (k, n)).astype(IN)
    ct.store(out, (0, 0), ct.mma(left, right, ct.zeros((m, n), SUM)).astype(out.dtype))


def _is_served(arch: str, shape: Shape, dtype: Any, sums: Any) -> bool:
    x, out = np.empty((2, 16, 16), np.float32)
    call = _product[1].bind(x, out, shape, dtype, sums)
    try:
        return bool(lines_served(binary_of(call, arch)))
    except CompileError:
        return False
