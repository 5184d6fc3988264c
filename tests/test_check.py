"""Each kind of mistake in several forms, and sound kernels that look like them."""

import gc
import tracemalloc

import cuda.tile as ct
import numpy as np
import pytest
from cases import kernels
from support import (
    ZERO,
    add,
    add_call,
    cover,
    define,
    elementwise,
    marked_lines,
    matmul_call,
    normal,
    wide,
)

import gpulab as gl
from gpulab.backends.cpu.checker import session, steps

PRELUDE = "i, lanes = ct.bid(0), ct.arange(8, dtype=ct.int32)"
LOCK = "while ct.atomic_cas(flag, 0, 0, 1, memory_order={}) == 1: pass"
BUMP = "ct.store(out, (0,), ct.load(out, (0,), (8,)) + 1)"
UNLOCK = "ct.atomic_xchg(flag, 0, 0, memory_order={})"
RAGGED = "t = ct.load(x, (0,), (8,))"

# x has 5 floats, k 5 ints and m is 5×5; out has 8 floats and flag 4 ints. "!" marks the line.
KERNELS = {
    "padding stored": ("undefined", 1, f"!{RAGGED}; ct.store(out, (0,), t)"),
    "padding in a maximum": ("undefined", 1, f"!{RAGGED}; ct.store(x, (0,), t - ct.max(t))"),
    "padding times zero": ("undefined", 1, f"!{RAGGED}; ct.store(out, (0,), t * (lanes < 5))"),
    "padding in a branch": ("undefined", 1, f"!{RAGGED}; if ct.sum(t) > 0: ct.store(x, (0,), 1.0)"),
    "padding in a bound": ("undefined", 1, "!n = ct.sum(ct.load(k, (0,), (8,))); for j in range(n): ct.atomic_add(out, 0, 1.0)"),
    "padding as an index": ("undefined", 1, "!j = ct.load(k, (0,), (8,)); ct.atomic_add(out, j, 1.0)"),
    "padding in argmax": ("undefined", 1, f"!{RAGGED}; ct.atomic_add(flag, 0, ct.argmax(t))"),
    "padding in a reverse scan": ("undefined", 1, f"!{RAGGED}; ct.store(x, (0,), ct.cumsum(t, reverse=True))"),
    "padding in a product": ("undefined", 1, "!p = ct.load(m, (0, 0), (8, 8)); ct.store(m, (0, 0), p @ p)"),
    "padding through a loop": ("undefined", 1, "s = ct.zeros((8,), ct.float32); for j in range(k.shape[0]):; !    s += ct.load(x, (0,), (8,)); ct.store(out, (0,), s)"),
    "padding never stored": (None, 1, f"{RAGGED}; ct.store(x, (0,), ct.exp(t))"),
    "padding after a scan": (None, 1, f"{RAGGED}; ct.store(x, (0,), ct.cumsum(t))"),
    "padding masked in a scatter": (None, 1, f"{RAGGED}; ct.scatter(x, lanes % 5, t, mask=lanes < 5)"),
    "padding masked with and": (None, 1, f"{RAGGED}; ct.store(out, (0,), ct.where((t > 0) & (lanes < 5), t, 0.0))"),
    "integer padding times zero": (None, 1, "ct.atomic_add(flag, 0, ct.sum(ct.load(k, (0,), (8,)) * (lanes < 5)))"),
    "padding as an unused index": (None, 1, "ct.store(x, (0,), ct.gather(out, ct.load(k, (0,), (8,))))"),
    "padding in unused rows": (None, 1, "p = ct.load(m, (0, 0), (8, 4)); ct.store(m, (0, 0), p @ ct.transpose(p))"),
    "padding left by extract": (None, 1, f"{RAGGED}; ct.store(x, (0,), ct.sum(ct.extract(t, (0,), (4,))))"),
    "padding of gather": (None, 1, "ct.store(out, (0,), ct.gather(x, lanes))"),
    "overlapping tiles": ("race", 2, "!out.tiled_view((4,), traversal_steps=(3,)).store((i,), ct.ones((4,), ct.float32))"),
    "one ragged tile for two blocks": ("race", 3, "!ct.store(x, (min(i, 1),), ct.ones((4,), ct.float32))"),
    "tiles with gaps between": (None, 2, "x.tiled_view((2,), traversal_steps=(3,)).store((i,), ct.load(x, (2,), ()) + ct.ones((2,), ct.float32))"),
    "reading a neighbour": ("race", 2, "v = ct.load(out, (1 - i,), (4,)); !ct.store(out, (i,), v)"),
    "all read and the last writes": ("race", 3, "v = ct.load(out, (0,), ()); if i == 2:; !    ct.store(out, (0,), v + 1)"),
    "colliding lanes": ("race", 1, "!ct.scatter(x, lanes % 5, lanes.astype(ct.float32))"),
    "zeroing beside atomics": ("race", 2, "if i == 0: ct.store(out, (0,), 0.0); !ct.atomic_add(out, 0, 1.0)"),
    "an atomic of block scope": ("race", 2, "!ct.atomic_add(out, 0, 1.0, memory_scope=ct.MemoryScope.BLOCK)"),
    "a relaxed lock": ("race", 3, f"{LOCK.format('RELAXED')}; !{BUMP}; {UNLOCK.format('RELEASE')}"),
    "a relaxed unlock": ("race", 3, f"{LOCK.format('ACQUIRE')}; !{BUMP}; {UNLOCK.format('RELAXED')}"),
    "work after the unlock": ("race", 3, f"{LOCK.format('ACQUIRE')}; {UNLOCK.format('RELEASE')}; !{BUMP}"),
    "a lock for each block": ("race", 3, f"while ct.atomic_cas(flag, i, 0, 1) == 1: pass; !{BUMP}; ct.atomic_xchg(flag, i, 0)"),
    "a correct lock": (None, 70, f"{LOCK.format('ACQUIRE')}; {BUMP}; {UNLOCK.format('RELEASE')}"),
    "the last block sums": (None, 5, "ct.store(x, (i,), 1.0); if ct.atomic_add(flag, 0, 1) == 4: ct.atomic_add(out, 0, ct.sum(ct.gather(x, lanes)))"),
    "interleaved writes": (None, 2, "ct.scatter(out, 2 * ct.arange(4, dtype=ct.int32) + i, 1.0)"),
    "a block writes twice": (None, 2, "for j in range(k.shape[0]): ct.store(out, (i,), ct.full((4,), j, ct.float32))"),
    "slots from a counter": (None, 8, "ct.scatter(out, ct.atomic_add(flag, 0, 1), 1.0)"),
    "a negative tile": ("bounds", 2, "!ct.store(out, (i,), ct.load(x, (i - 1,), (4,), padding_mode=ZERO))"),
    "an unchecked ragged tile": ("bounds", 1, "!ct.store(out, (0,), ct.load(x, (0,), (8,), check_bounds=False))"),
    "an unchecked scatter": ("bounds", 1, "!ct.scatter(x, lanes, 1.0, check_bounds=False)"),
    "a slice past the end": ("bounds", 1, "!ct.store(out, (0,), ct.load(x.slice(0, 1, 9), (0,), (8,)))"),
    "a subtile past the end": ("bounds", 1, "!ct.store(x, (0,), ct.extract(ct.load(out, (0,), (8,)), (i + 4,), (4,)))"),
    "a masked unchecked gather": (None, 1, "ct.store(out, (0,), ct.gather(x, lanes, mask=lanes < 5, check_bounds=False))"),
    "a store behind a false test": ("unwritten", 2, "if i > 0:; !    ct.store(out, (i,), ct.ones((4,), ct.float32))"),
    "a lock that is never freed": ("hang", 2, f"!{LOCK.format('ACQUIRE')}"),
    "a count that skips its end": ("hang", 1, "j = i; !while j != 7: j += 2; ct.atomic_add(flag, 0, j)"),
    "a long loop that ends": (None, 1, "j = i; while j != 700: j += 2; ct.atomic_add(flag, 0, j)"),
}  # fmt: skip


@pytest.mark.parametrize("name", KERNELS)
def test_the_finding_and_its_line(xp, name, monkeypatch):
    monkeypatch.setattr(steps, "MAX_TURNS", 1000)
    kind, blocks, text = KERNELS[name]
    lines = [line[1:] + "  # <-" if line[0] == "!" else line for line in text.split("; ")]
    source = "\n    ".join(["@gl.kernel\ndef kernel(x, k, m, out, flag):", PRELUDE, *lines])
    kernel = define(source + "\n", ZERO=ZERO, **ct.MemoryOrder.__members__)["kernel"]
    arrays = xp.ones(5, "f4"), xp.ones(5, "i4"), xp.ones((5, 5), "f4"), xp.zeros(8, "f4")
    report = gl.check(kernel[blocks].bind(*arrays, xp.zeros(4, "i4")))
    if kind is None:
        assert report.ok, report
    else:
        assert {f.line for f in report.findings if f.kind == kind} == marked_lines(kernel), report


def test_a_finding_gives_the_argument_the_element_and_the_blocks():
    whole = np.zeros(9, "f4")
    call = add[2].bind(whole[:-1], np.zeros(8, "f4"), whole[1:], 4)
    [race] = gl.check(call).findings
    assert (race.kind, race.argument, race.element, race.blocks) == (
        "race",
        "out",
        (3,),
        ((0,), (1,)),
    )
    assert "out[3]" in race.message
    assert "separate array" in race.message
    assert gl.check(call, ignore=["race"]).ok


def test_views_of_one_array_race_only_where_they_share_bytes():
    whole = np.zeros(16, "i4")
    assert gl.check(add[2].bind(whole[0::2], whole[0::2], whole[1::2], 4)).ok
    assert gl.check(add[2].bind(whole.view("i2")[16:24], whole[8:], whole[8:], 4)).ok is False
    assert gl.check(add[2].bind(whole.view("i2")[:8], whole[8:], whole[8:], 4)).ok


@pytest.mark.parametrize("expect", [None, lambda args: {"out": args["a"] + args["b"]}])
def test_a_clean_check_frees_its_copies_with_no_help_from_the_garbage_collector(expect):
    a, b, out = np.ones((3, 2**20), "f4")
    call = add[2**10].bind(a, b, out, 2**10)
    assert gl.check(call, expect=expect)
    gc.disable()
    tracemalloc.start()
    try:
        assert gl.check(call, expect=expect)
        held, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
        gc.enable()
    assert held < out.nbytes / 8 < peak


def test_a_mismatch_has_a_count_the_worst_element_and_a_heat_map(xp):
    call = add_call()
    right = 3 * np.arange(1000.0)
    assert gl.check(call, expect={"out": right}).ok
    right[[5, 700]] += 0.01, 9
    [finding] = gl.check(call, expect={"out": right}).findings
    assert (finding.kind, finding.count, finding.element, finding.blocks) == (
        "mismatch",
        2,
        (700,),
        ((2,),),
    )
    assert "ct.store" in finding.location.text
    assert "2100.0, not 2109.0" in finding.message
    assert np.flatnonzero(finding.heat).tolist() == [0, 700 // 16]
    assert gl.check(call, expect={"out": right}, atol=10).ok
    assert gl.check(call, expect={"out": right}, rtol=0.005).ok


@pytest.mark.parametrize(
    ("dtype", "passes", "fails"),
    [("bfloat16", 0.004, 0.05), ("f2", 5e-4, 0.01), ("f4", 1e-6, 1e-3), ("f8", 1e-9, 1e-6)],
)
def test_the_tolerance_fits_the_dtype(xp, dtype, passes, fails):
    a = gl.asarray(normal(64), dtype)
    call = add[1].bind(a, a, a.copy(), 64)
    assert gl.check(call, expect={"out": 2 * wide(a) * (1 + passes)}).ok
    assert not gl.check(call, expect={"out": 2 * wide(a) * (1 + fails)}).ok


def test_a_product_passes_against_float64_and_a_dropped_step_doesnt(xp):
    call = matmul_call(64, 64, 2048)
    a, b = wide(call.args["a"]), wide(call.args["b"])
    assert gl.check(call, expect={"out": a @ b}).ok
    assert not gl.check(call, expect={"out": a[:, 1:] @ b[1:]}).ok


def test_integers_are_exact_and_nan_equals_only_nan():
    big, odd = np.full(2, 2**60), np.array([np.nan, np.inf], "f4")
    assert not gl.check(add[1].bind(big, big, 0 * big, 2), expect={"out": 2 * big + 1}).ok
    call = add[1].bind(odd, odd, odd.copy(), 2)
    assert gl.check(call, expect={"out": odd}).ok
    assert gl.check(call, expect={"out": [0, -np.inf]}).findings[0].count == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [({"expect": {"o": 1}}, "names 'o'"), ({"expect": {"out": np.ones(3)}}, r"shape \(3,\)"),
     ({"expect": np.ones(3)}, "maps argument names"), ({"expect": {"out": "x"}}, "not real numbers"),
     ({"ignore": ["races"]}, "names 'races'"), ({"rtol": -1}, "`rtol` must be")],
)  # fmt: skip
def test_bad_options(options, message):
    with pytest.raises(gl.LaunchError, match=message):
        gl.check(add_call(), **options)


def test_a_large_launch_is_sampled_and_says_so(xp, monkeypatch):
    monkeypatch.setattr(session, "MAX_WORK", 1)
    n = 2**21
    call = add_call(n, 1024)
    right = 3 * np.arange(n, dtype="f4")
    report = gl.check(call, expect={"out": right})
    assert (report.ok, report.coverage) == (True, 0.25)
    assert "25% of the blocks" in str(report)
    right[n // 2] = 0
    assert gl.check(call, expect={"out": right}).findings[0].element == (n // 2,)
    for extra, kind in ((1, "bounds"), (-1, "unwritten")):
        off = add[lambda args, extra=extra: cover(args) + extra].bind(**call.args)
        assert {finding.kind for finding in gl.check(off).findings} == {kind}


def test_a_sample_of_blocks_that_share_a_lock_is_clean(monkeypatch):
    monkeypatch.setattr(session, "MAX_WORK", 1)
    x, total = np.ones(8 * 200, "i4"), np.zeros(8, "i4")
    call = gl.kernel(kernels.locked_sum)[200].bind(x, np.zeros(1, "i4"), total)
    report = gl.check(call, expect={"total": total + 200})
    assert report.ok
    assert report.coverage < 1


@pytest.mark.gpu
def test_the_gpus_answer_is_compared_with_the_cpus():
    x = gl.asarray(normal(256))
    call = elementwise("ct.tanh(x, rounding_mode=APPROX)")[1].bind(x, x, x, 0 * x, 256)
    assert gl.check(call).ok
    [finding] = gl.check(call, rtol=0, atol=0).findings
    assert "differ from the CPU's" in finding.message


def test_an_index_past_the_end_of_a_list():
    @gl.kernel
    def fills(items):
        ct.store(items[ct.bid(0)], (0,), ct.ones((4,), ct.float32))

    items = [np.zeros(4, "f4") for _ in range(3)]
    assert gl.check(fills[3].bind(items), expect={"items": [1, 1, 1]}).ok
    findings = gl.check(fills[4].bind(items)).findings
    assert {finding.kind for finding in findings} == {"bounds"}
    assert "item 3 of a list of 3" in findings[0].message


def copy_tile(x, out, tile):
    if tile * 16 >= x.shape[0]:
        return
    ct.store(out, (tile,), ct.load(x, (tile,), (16,)))


def test_a_load_that_is_hoisted_above_its_guard(xp):
    kernel = define("@gl.kernel\ndef k(x, out):\n    f(x, out, ct.bid(0))\n", f=copy_tile)["k"]
    assert gl.check(kernel[4].bind(xp.ones(32, "f4"), xp.zeros(32, "f4")), expect={"out": 1})


@gl.kernel
def kept_rows(keep, out):
    if ct.load(keep, (ct.bid(0),), ()) != 0:
        ct.store(out, (ct.bid(0),), 1.0)


def test_skips_that_the_data_asks_for_and_skips_that_the_grid_makes(xp):
    keep = xp.array([1, 0, 1, 1], "i4")
    assert gl.check(kept_rows[4].bind(keep, xp.zeros(4, "f4")), expect={"out": keep})
    assert not gl.check(kept_rows[3].bind(keep, xp.zeros(4, "f4")), expect={"out": keep})


@pytest.mark.parametrize("blocks", [1, 4])
def test_an_output_with_a_stride_of_zero_is_a_race(xp, blocks):
    out = xp.lib.stride_tricks.as_strided(xp.zeros(1, "f4"), (16,), (0,))
    x = xp.arange(16, dtype="f4")
    report = gl.check(add[blocks].bind(x, x, out, 16 // blocks))
    assert [finding.kind for finding in report.findings] == ["race"]


def test_a_step_that_is_negative_at_run_time():
    source = "@gl.kernel\ndef k(out, step):\n    for i in range(9, 0, step):\n        ct.atomic_add(out, 0, i)\n"
    [finding] = gl.check(define(source)["k"][1].bind(np.zeros(1, "i4"), -3)).findings
    assert (finding.kind, finding.line) == ("undefined", 3)


@gl.kernel
def dot(x, y, z, out):
    a = ct.load(x, (0,), (8,))
    ct.store(z, (0,), ct.load(z, (0,), (8,)) + 1)
    ct.store(out, (0,), ct.sum(a * ct.load(y, (0,), (8,))))


@pytest.mark.parametrize("length", [5, 8])
def test_a_finding_names_the_other_loads_that_need_padding(length):
    x, y, z, out = (np.ones(n, "f4") for n in (length, 5, 5, 1))
    [finding] = gl.check(dot[1].bind(x, y, z, out)).findings
    assert finding.argument == "y" and "`z`" not in finding.message
    other = f"The padding of `x` on line {finding.line - 2} is undefined too."
    assert finding.message.endswith(other) == (length == 5)


@gl.kernel
def fill_by_rows(out):
    ct.store(out, (ct.bid(0), ct.bid(1)), ct.ones((4, 4), ct.float32))


@pytest.mark.parametrize(("grid", "swapped"), [((4, 2), True), ((2, 5), False)])
def test_a_tile_outside_asks_about_the_order_only_if_the_other_would_fit(grid, swapped):
    finding = gl.check(fill_by_rows[grid].bind(np.zeros((8, 16), "f4"))).findings[0]
    assert finding.kind == "bounds" and "with ct.cdiv" in finding.message
    assert ("in the wrong order?" in finding.message) == swapped


@pytest.mark.parametrize("length", [100, 2000])
def test_an_index_that_counts_elements_is_told_so(length):
    source = "@gl.kernel\ndef k(out):\n    ct.store(out, (32 * ct.bid(0),), ct.ones((32,), ct.float32))\n"
    call = define(source)["k"][ct.cdiv(length, 32)].bind(np.zeros(length, "f4"))
    assert "counts tiles, not elements" in gl.check(call).findings[0].message


@gl.kernel
def squared_distance(x, y, out):
    a, b = ct.load(x, (0,), (8,), padding_mode=ZERO), ct.load(y, (0,), (8,), padding_mode=ZERO)
    ct.store(out, (0,), ct.sum((a - b) ** 2))


@pytest.mark.parametrize("length", [7, 9])
def test_a_mismatch_names_the_part_of_an_input_that_is_never_read(length):
    call = squared_distance[1].bind(normal(length), normal(7), np.zeros(1, "f4"))
    [finding] = gl.check(call, expect={"out": [99.0]}).findings
    unread = "Part of `x` is never read: along axis 0, the loads stop after 8 of its 9 elements."
    assert (unread in finding.message, "pads with" in finding.message) == (length > 8, length < 8)
    assert (unread in gl.check(call).notes) == (length > 8)


@gl.kernel
def grand_total(x, out):
    ct.atomic_add(out, 0, ct.sum(ct.load(x, (ct.bid(0),), (64,))))


def test_a_mismatch_names_a_sum_that_did_not_start_at_zero(xp):
    call = grand_total[4].bind(xp.ones(256, "f4"), xp.full(1, 7, "f4"))
    hint = "It is off by the 7 that it held before the launch: zero `out` first."
    assert hint in str(gl.check(call, expect={"out": [256.0]}))
    assert "held before" not in str(gl.check(call, expect={"out": [200.0]}))


def test_a_grid_of_no_axes_is_one_block(xp):
    call = add[()].bind(*add_call(256).values)
    assert gl.check(call, expect=lambda args: {"out": 3 * args["a"]})
