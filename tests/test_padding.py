"""Whether a load's padding may reach the answer, which decides the tile sizes that may be tuned."""

import math
import random

import cuda.tile as ct
import numpy as np
import pytest
from support import define, normal

import gpulab as gl
from gpulab.examples import attention
from gpulab.measure.auto.reach import reach_of

SOURCE = """
@gl.kernel
def kernel(x, y, w, out, T: ct.Constant[int]):
    n, total = x.shape[1], ct.zeros((4, 1), ct.float32)
    row = 4 * ct.bid(0) + ct.arange(4, dtype=ct.int32)[:, None]
    square = ct.load(w, (0, 0), (4, 4))
    for j in range(ct.cdiv(n, T)):
        t = ct.load(x, (ct.bid(0), j), (4, T), padding_mode=ct.PaddingMode.ZERO)
        u = ct.load(y, (ct.bid(0), j), (4, T), padding_mode=ct.PaddingMode.ZERO)
        col = j * T + ct.arange(T, dtype=ct.int32)[None, :]
        {}
        total += ct.sum(t, 1, keepdims=True)
    ct.store(out, (ct.bid(0), 0), total)
"""
HARMLESS = [
    "t = ct.where(col < n, ct.exp(t), 0.0)",
    "t = ct.where(col < ct.abs(ct.sum(square)).astype(ct.int32) + 9, ct.exp(t), 0.0)",
    "t = ct.where(col >= n, 0.0, t + 1)",
    "t = ct.where(~(n <= col) & (t < 9), t + 1, 0.0)",
    "t = ct.exp(ct.where(col < n, t, -inf))",
    "t = ct.exp(ct.where(col < n, t, -1e9) * 0.5)",
    "t = ct.exp(ct.where(col <= row, t, -inf))",
    "t = ct.exp(ct.where((row - col >= 0) & (row - col < 3), t, -inf))",
    "t = ct.exp(t + ct.where(col < n, 0.0, -inf))",
    "t = (t + 1) * (col < n)",
    "t = ct.where(t > 0, t, 0.1 * t)",
    "t = ct.where(t < 0, 1.0, 0.0)",
    "t = ct.where(col != row, t, 0.0)",
    "t = ct.maximum(t, 0.0) * col",
    "t = square @ t",
    "t = ct.exp(ct.where(col < n, square @ t, -inf))",
    "t = ct.exp(t); if (j + 1) * T > n: t = ct.where(col < n, t, 0.0)",
    "t = ct.where(col < n, ct.exp(t), 0.0).transpose().transpose()",
    "t = ct.broadcast_to(ct.sum(t, 0, keepdims=True), (4, T))",
    "t = t + u",
    "t = (t - u) ** 2",
    "t = ct.maximum(t - u, 0.0) + ct.abs(t - u)",
    "t = u * ct.exp(t)",
    "t = ct.where(u > 0, ct.exp(t), 0.0)",
    "t = ct.gather(x, (row, col)) - ct.gather(y, (row, col))",
    "t = ct.exp(ct.gather(x, (row, col), padding_value=-inf))",
    "t = ct.where((ct.abs(col - row) <= 99) & (col < n), t + 1, 0.0)",
    "t = ct.where(col < ct.minimum(row + 99, n), t + 1, 0.0)",
    "t = ct.where(col < row + 1, t + 1, 0.0)",
    "c = (ct.cdiv(n, T) - 1 - 2 * j) * T + col; t = ct.where(c < n, ct.gather(x, (row, c)) + 1, 0.0)",
]
HARMFUL = [
    "t = ct.exp(t)",
    "t = ct.exp(ct.where(col >= 1, t, -inf))",
    "t = ct.exp(ct.where(col != row, t, -inf))",
    "t = ct.exp(ct.where(t > 30, 30.0, t))",
    "t = ct.exp(ct.where(row < x.shape[0], t, -inf))",
    "t = ct.exp(ct.where(col < n, t, 0.0))",
    "t = ct.where(col < n, t, 0.0) - ct.sum(square)",
    "t = ct.where((col < n) | (t < 9), t + 1, 0.0)",
    "t = ct.where(t <= 0, 1.0, 0.0)",
    "t = ct.exp(square @ t)",
    "t = ct.exp(ct.broadcast_to(ct.sum(t, 0, keepdims=True), (4, T)))",
    "t = ct.cumsum(t, 1) * (t == 0)",
    "if n > 0: t = ct.exp(t)",
    "for _ in range(w.shape[0]): t = t * 0.5; t = ct.exp(t)",
    "t = ct.exp(t - u)",
    "t = (t - u) ** 0",
    "t = ct.where(u >= 0, ct.exp(t), 0.0)",
    "t = ct.gather(x, (row, col), padding_value=1.0)",
    "t = ct.exp(ct.gather(x, (row, n - 1 - col)))",
    "t = ct.where(ct.abs(col - row) <= 99, t + 1, 0.0)",
    "t = ct.where((col - row) * (col - row) <= 99 * 99, t + 1, 0.0)",
    "t = ct.where(col - ct.bid(0) < 99, t + 1, 0.0)",
    "t = ct.where(col - row < 99, t + 1, 0.0)",
    "t = ct.where(row + 99 < col, 0.0, t + 1)",
    "t = ct.where(col <= row + n, t + 1, 0.0)",
    "t = ct.where(col < (ct.bid(0) + 1) * 64, t + 1, 0.0)",
    "t = ct.where(ct.arange(1, dtype=ct.int32)[:, None] < n, t + 1, 0.0)",
    "t = ct.where(ct.arange(4 * T, dtype=ct.int32).reshape((4, T)) // T < 4, t + 1, 0.0)",
    "t = ct.where(ct.arange(4 * T, dtype=ct.int32).reshape((4, T)) < 999, t + 1, 0.0)",
    "while ct.min(t) < 0: t = t + 1",
]


def call_of(body, n=96, longer=0):
    kernel = define(SOURCE.format(body.replace("; ", "\n        ")), inf=math.inf)["kernel"]
    x, y = normal(8, n), normal(8, n + longer, seed=2)
    return kernel[2].bind(x, y, normal(4, 4, seed=1), np.zeros((8, 1), "f4"), 32)


def answer(call):
    call()
    return call.args["out"].copy()


@pytest.mark.parametrize("body", HARMLESS + HARMFUL)
def test_an_overhang_is_refused_just_where_it_changes_the_answer(body):
    call = call_of(body)
    other = call.replace(T=64)
    assert np.allclose(answer(call), answer(other), atol=1e-3) == (body in HARMLESS)
    assert (reach_of(other).differs_from(reach_of(call)) == "") == (body in HARMLESS)


def test_two_loads_hide_each_others_padding_only_if_they_end_together():
    call = call_of("t = t - u", longer=32)
    other = call.replace(T=64)
    assert not np.allclose(answer(call), answer(other), atol=1e-3)
    assert reach_of(other).differs_from(reach_of(call))


@pytest.mark.parametrize("length", [33, 96, 1120])
def test_causal_attention_takes_any_tiles(length):
    arrays = (np.ones((3, length, 16), "f2") for _ in range(4))
    call = attention.bind(*arrays).replace(TQ=32, TK=32)
    assert reach_of(call.replace(TQ=64, TK=128)).differs_from(reach_of(call)) == ""


def test_with_no_mask_the_queries_may_overhang_but_not_the_keys():
    source = """
        @gl.kernel
        def kernel(q, k, out, TQ: ct.Constant[int], TK: ct.Constant[int]):
            own = ct.load(q, (ct.bid(0), 0), (TQ, 16), padding_mode=ZERO)
            total = ct.zeros((TQ,), ct.float32)
            for j in range(ct.cdiv(k.shape[0], TK)):
                keys = ct.load(k, (j, 0), (TK, 16), padding_mode=ZERO)
                total += ct.sum(ct.exp(own @ keys.transpose()), 1)
            ct.store(out, (ct.bid(0),), total)
    """
    kernel = define(source, ZERO=ct.PaddingMode.ZERO)["kernel"]
    launcher = kernel[lambda args: ct.cdiv(96, args["TQ"])]
    call = launcher.bind(normal(96, 12), normal(96, 12), np.zeros(96, "f4"), 32, 32)
    assert reach_of(call.replace(TQ=64)).differs_from(reach_of(call)) == ""
    assert "edge of `k`" in reach_of(call.replace(TK=64)).differs_from(reach_of(call))


def test_a_search_keeps_to_the_sizes_that_divide_a_long_row_and_spends_its_trials_on_them():
    """A few padded lanes among so many are within the tolerance, so no trial would show them."""
    call = call_of("t = ct.exp(ct.where(t > 30, 30.0, t))", 128 * 393)
    tuning = gl.tune(call, "auto")
    trials, note = tuning.trials, tuning.notes[-1]
    assert "go past an array's edge" in note and "ct.where" in note
    tried = [trial.config["T"] for trial in trials if trial.status != "skipped"]
    assert max(tried) == 128
    assert len(tried) > len(trials) / 2


def test_a_check_names_padding_that_passes_a_mask():
    call = call_of("t = ct.exp(ct.where(col >= 1, t, -inf))", 90)
    right = np.exp(call.args["x"][:, 1:]).sum(1, keepdims=True)
    [finding] = gl.check(call, expect={"out": right}).findings
    assert "pads with 0, and that counts in the sum" in finding.message
    assert "padding_mode=ct.PaddingMode.NEG_INF" in finding.message


STEPS = [
    *(f"t = ct.where({test}, t, {fill})" for fill in ("0.0", "-inf", "2.0")
      for test in ("col < n", "col > 0", "row > 0", "t < 1", "t >= 0", "col != 5")),
    "t = ct.exp(ct.minimum(t, 2.0))", "t = t * -0.5", "t = t - 1", "t = t + 1", "t = ct.abs(t)",
    "t = ct.tanh(t)", "t = t * t", "t = square @ ct.maximum(t, 0.0)", "t = t / 4",
    "t = t - ct.max(t, 0, keepdims=True)", "t = ct.cumsum(t, 0)", "if n < 0: t = t + 1",
    "if n > 0: t = t - 2", "for _ in range(w.shape[0]): t = t * 2", "t = t - u", "t = t * u",
    "t = ct.where(u > 0, t, 0.0)", "u = u + 1", "t = ct.maximum(t, u)",
]  # fmt: skip


@pytest.mark.parametrize("seed", range(4))
def test_no_overhang_that_is_allowed_changes_the_answer(seed):
    draw, allowed = random.Random(seed), 0
    for _ in range(25):
        call = call_of(body := "; ".join(draw.choices(STEPS, k=draw.randint(2, 4))))
        other = call.replace(T=64)
        if not reach_of(other).differs_from(reach_of(call)):
            assert np.allclose(answer(call), answer(other), 1e-3, 1e-3, equal_nan=True), body
            allowed += 1
    assert allowed
