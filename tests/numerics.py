"""Single ops on awkward values. On a GPU, `python tests/numerics.py FILE` records its answers."""

import functools
import itertools
import multiprocessing
import sys
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from support import elementwise, run

import gpulab as gl
from gpulab.runtime.arrays import named_dtype

SIZE = 256
FLOATS = ("float16", "bfloat16", "float32", "float64")
FP8 = ("float8_e4m3fn", "float8_e5m2")
INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")


@dataclass(frozen=True)
class Case:
    """`ulps` is how far apart the backends may be. `tame` inputs are finite and of moderate size."""

    expression: str
    dtype: str
    result: str
    ulps: int = 0
    tame: bool = False

    def __str__(self):
        return f"{self.dtype}: {self.expression}{' (tame)' * self.tame}"

    def answer(self):
        inputs = operands(self.dtype, self.tame)
        out = np.zeros(SIZE, named_dtype(self.result))
        return run(elementwise(self.expression), 1, *inputs, out, SIZE)[-1]


@functools.cache
def operands(name, tame):
    """x and y begin with every pair of the special values. RandomState's stream never changes."""
    dtype, random = named_dtype(name), np.random.RandomState(1)
    if name == "bool":
        return list(random.randint(0, 2, (3, SIZE)).astype(bool))
    if name in INTEGERS:
        limits = np.iinfo(dtype)
        special = [0, 1, 2, 7, limits.bits - 1, limits.bits, limits.max, limits.min, -1, -7]
        special = np.array([n % 2**64 for n in special], "u8").astype(dtype)
        values = np.frombuffer(random.bytes(3 * SIZE * dtype.itemsize), dtype).reshape(3, SIZE)
        values = values >> random.randint(0, limits.bits, values.shape).astype(dtype)
        if tame:
            return list((values % 11 - 3 * (limits.min < 0)).astype(dtype))
    else:
        limits = ml_dtypes.finfo(dtype)
        special = [
            0.0,
            -0.0,
            1,
            -2.5,
            np.inf,
            -np.inf,
            np.nan,
            limits.max,
            limits.smallest_subnormal,
            3,
        ]
        values = random.standard_normal((3, SIZE))
        if tame:
            return list((3 * values).astype(dtype))
        values = values * 2.0 ** random.randint(-12, 12, values.shape)
        ties = [1 + 2.0**-n for n in (3, 4, 8, 11, 24)]
        values[0, 100:125] = [*ties, *np.add(ties, 2.0**-40), *np.multiply(ties, -3)] + [
            255.5, 300, -129, 465, 65520, 70000, -70000, 3e9, 1e19, 1e-40,
        ]  # fmt: skip
    with np.errstate(all="ignore"):
        if name in ("bfloat16", *FP8):  # versions of ml-dtypes round a float64 differently
            values = values.astype("f4")
        values, special = values.astype(dtype), np.array(special).astype(dtype)
    values[0, :100], values[1, :100] = np.repeat(special, 10), np.tile(special, 10)
    return list(values)


def _cases():
    for dtype in FLOATS:
        exact = ["x + y", "x - y", "x * y", "x * y + z", "x / y", "-x", "abs(x)", "ct.sqrt(x)"]
        exact += ["ct.floor(x)", "ct.ceil(x)", "ct.where(x < y, x, z)"]
        exact += [
            f"ct.{f}(x, y{nan})"
            for f in ("maximum", "minimum")
            for nan in ("", ", propagate_nan=True")
        ]
        yield from (Case(e, dtype, dtype) for e in exact)
        yield from (
            Case(e, dtype, "bool") for e in ("x < y", "x >= y", "x == y", "x != y", "ct.isnan(x)")
        )
        functions = (
            "exp",
            "exp2",
            "log",
            "log2",
            "rsqrt",
            "sin",
            "cos",
            "tan",
            "sinh",
            "cosh",
            "tanh",
        )
        close = [*(f"ct.{f}(x)" for f in functions), "ct.atan2(x, y)", "ct.pow(x, y)"]
        yield from (Case(e, dtype, dtype, 4) for e in close)
        tame = ("x % y", "x // y", "ct.pow(x, y.astype(ct.int32))")
        yield from (Case(e, dtype, dtype, 4, tame=True) for e in tame)
        for fold in ("max", "min", "argmax", "argmin"):
            for nan in ("", ", propagate_nan=True"):
                folded = f"ct.{fold}(x.reshape((64, 4)), 1, keepdims=True{nan})"
                result = "int32" if "arg" in fold else dtype
                yield Case(f"ct.broadcast_to({folded}, (64, 4)).reshape((256,))", dtype, result)
    for dtype, mode in itertools.product(("float32", "float64"), ("RZ", "RM", "RP")):
        for call in ("add(x, y", "sub(x, y", "mul(x, y", "truediv(x, y", "sqrt(x"):
            yield Case(f"ct.{call}, rounding_mode={mode})", dtype, dtype)
        yield Case(
            f"ct.add(ct.mul(x, y, rounding_mode={mode}), z, rounding_mode={mode})", dtype, dtype
        )
    for call in ("add(x, y", "mul(x, y", "truediv(x, y", "sqrt(x", "maximum(x, y"):
        yield Case(f"ct.{call}, flush_to_zero=True)", "float32", "float32")
    for call in ("tanh(x", "exp(x", "sqrt(x", "truediv(x, y"):
        yield Case(f"ct.{call}, rounding_mode=APPROX)", "float32", "float32", 2**13, tame=True)
    for dtype in INTEGERS:
        exact = ["x + y", "x - y", "x * y", "x & y", "x | y", "x ^ y", "~x", "-x", "abs(x)"]
        exact += ["ct.maximum(x, y)", "ct.minimum(x, y)", "ct.cumsum(x)", "ct.wrapping_mul(x, y)"]
        exact += ["x << y", "x >> y", "x // y", "x % y", "ct.cdiv(x, y)"]
        yield from (Case(e, dtype, dtype) for e in exact)
        yield from (Case(e, dtype, "bool") for e in ("x < y", "x >= y"))
    for expression in ("x & y", "x | y", "x ^ y", "~x", "x < y", "x == y"):
        yield Case(expression, "bool", "bool")
    for source, target in itertools.permutations(("bool", *INTEGERS, *FLOATS, *FP8), 2):
        if not ({source, target} & set(FP8) and {source, target} - set(FLOATS + FP8)):
            yield Case(f"x.astype(ct.{target.replace('bool', 'bool_')})", source, target)
    for source in ("float32", "float64"):
        yield Case(f"x.astype(ct.tfloat32).astype(ct.{source})", source, source)
        for target in ("float16", "bfloat16", "tfloat32"):
            yield Case(
                f"ct.astype(x, ct.{target}, rounding_mode=RZ).astype(ct.{source})", source, source
            )
    yield Case(
        "ct.astype(x, ct.tfloat32, rounding_mode=RA).astype(ct.float32)", "float32", "float32"
    )
    for mode in ("RZ", "RM", "RP"):
        yield Case(f"ct.astype(x, ct.float32, rounding_mode={mode})", "float64", "float32")


CASES = list(_cases())


def _recorded(case):
    try:
        return case.answer().view("u1")
    except gl.Error as error:
        print(case, error)
        return np.zeros(0, "u1")


if __name__ == "__main__":
    assert gl.xp is not np, "Recording needs a GPU."
    with multiprocessing.get_context("spawn").Pool(8) as pool:
        answers = pool.map(_recorded, CASES)
    starts = np.cumsum([0, *map(len, answers)])
    names = "\n".join(map(str, CASES)).encode()
    np.savez_compressed(sys.argv[1], names=names, starts=starts, data=np.concatenate(answers))
