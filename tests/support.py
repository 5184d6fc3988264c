"""Kernels and helpers that several test files use."""

import functools
import hashlib
import inspect
import linecache
import textwrap

import cuda.tile as ct
import numpy as np

import gpulab as gl

ZERO = ct.PaddingMode.ZERO


@gl.kernel
def add(a, b, out, T: ct.Constant[int]):
    i = ct.bid(0)
    ct.store(out, (i,), ct.load(a, (i,), (T,)) + ct.load(b, (i,), (T,)))


@gl.kernel
def increment(x, out, TM: ct.Constant[int], TN: ct.Constant[int]):
    index = (ct.bid(0), ct.bid(1))
    ct.store(out, index, ct.load(x, index, (TM, TN)) + 1)


@gl.kernel
def matmul(a, b, out, TM: ct.Constant[int], TN: ct.Constant[int], TK: ct.Constant[int]):
    i, j = ct.bid(0), ct.bid(1)
    acc = ct.zeros((TM, TN), ct.float32)
    for k in range(ct.cdiv(a.shape[1], TK)):
        x = ct.load(a, (i, k), (TM, TK), padding_mode=ZERO)
        y = ct.load(b, (k, j), (TK, TN), padding_mode=ZERO)
        acc = ct.mma(x, y, acc)
    ct.store(out, (i, j), acc.astype(out.dtype))


def cover(args):
    return ct.cdiv(args["out"].shape[0], args["T"])


def cover_2d(args):
    return ct.cdiv(args["out"].shape[0], args["TM"]), ct.cdiv(args["out"].shape[1], args["TN"])


def add_call(n=1000, T=256):
    a = gl.xp.arange(n, dtype="f4")
    return add[cover].bind(a, 2 * a, gl.xp.zeros_like(a), T=T)


def matmul_call(m, n, k, tiles=(64, 64, 32), dtype="bfloat16"):
    a, b = gl.asarray(normal(m, k), dtype), gl.asarray(normal(k, n, seed=1), dtype)
    return matmul[cover_2d].bind(a, b, gl.xp.zeros((m, n), "f4"), *tiles)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "f4")


def wide(array):
    return gl.to_numpy(array).astype("f8")


def assert_equal(got, expected):
    np.testing.assert_array_equal(gl.to_numpy(got), gl.to_numpy(expected))


def run(kernel, grid, *args):
    """Launches on `gl.xp`'s device, and returns each array as the launch left it."""
    moved = [gl.asarray(x.copy()) if isinstance(x, np.ndarray) else x for x in args]
    gl.launch(None, grid, kernel, moved)
    return [gl.to_numpy(new) for new, old in zip(moved, args, strict=True) if new is not old]


def define(source, **namespace):
    """Runs source text so that cuTile can read it back."""
    source = textwrap.dedent(source)
    file = f"<test {hashlib.sha1(source.encode()).hexdigest()}>"
    linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    namespace = {"ct": ct, "gl": gl, "__name__": "generated", **namespace}
    exec(compile(source, file, "exec"), namespace)
    return namespace


@functools.cache
def elementwise(expression):
    """A kernel that stores an expression of the tiles x, y and z."""
    source = f"""
        @gl.kernel
        def kernel(xs, ys, zs, out, T: ct.Constant[int]):
            i = (ct.bid(0),)
            x, y, z = ct.load(xs, i, (T,)), ct.load(ys, i, (T,)), ct.load(zs, i, (T,))
            ct.store(out, i, {expression})
    """
    return define(source, **ct.RoundingMode.__members__)["kernel"]


def marked_lines(kernel):
    lines, first = inspect.getsourcelines(gl.kernel(kernel).function)
    return {number for number, line in enumerate(lines, first) if line.rstrip().endswith("# <-")}
