"""What is known of each line with no GPU: its counts, and what its instructions may wait for."""

import cuda.tile as ct
import numpy as np
import profiled
import pytest
from ipython_shell import open_tab

import gpulab as gl
from gpulab.examples import gemm, layer_norm
from gpulab.measure.line_work import LineWork, work_by_line
from gpulab.measure.sass import instructions_of
from gpulab.measure.stalls import Explainer
from gpulab.notebook.views.code import CodeView
from gpulab.notebook.views.line_figures import counts


def zeros(*shape, dtype="bfloat16"):
    return gl.asarray(np.zeros(shape, "f4"), dtype)


def product():
    return gemm.bind(zeros(512, 256), zeros(256, 1024), zeros(512, 1024))


def reasons(call, pattern, stall, arch="sm_90"):
    """What would be said of that stall, at each instruction that fits the pattern."""
    instructions = instructions_of(gl.inspect(call, arch=arch).listings)
    explainer = Explainer(instructions, call.code().origin.file)
    return {
        explainer.reason(at, stall).words for at, x in instructions.items() if x.matches(pattern)
    }


def test_a_wait_for_a_register_names_the_load_and_the_call_of_its_helper():
    call = layer_norm.bind(zeros(4, 1024), zeros(1024), zeros(1024), zeros(4, 1024))
    found = reasons(call, "", "long_scoreboard")
    assert "waiting for the load on line 10 (called on line 22)" in found
    assert not any("load on line 2" in words for words in found)
    assert "waiting for the store on line 23 to finish" in reasons(call, "", "drain")
    assert reasons(call, "MUFU", "mio_throttle") == {"queueing for the math functions' units"}
    assert reasons(call, "EXIT", "new_in_some_gpu") == {"waiting for something else"}


def test_a_wait_on_a_barrier_in_memory_names_the_bulk_copy():
    assert reasons(product(), r"NANOSLEEP\.SYNCS", "long_scoreboard") == {
        "waiting for the load on line 36 (called on line 43)",
        "waiting for the load on line 37 (called on line 43)",
        "idle until the load on line 36 (called on line 43) has a free buffer",
        "idle until the load on line 37 (called on line 43) has a free buffer",
        "idle until the store on line 39 (called on line 43) has its tile",
        "waiting for a free buffer for the tile on line 39 (called on line 43)",
        # The other SM's, before the block ends.
        "waiting for other warps at the barrier on line 37 (called on line 43)",
    }
    waits = reasons(product(), r"WARPGROUP\.DEPBAR", "barrier")
    assert waits == {"waiting for the matrix product on line 38 (called on line 43)"}


def test_a_wait_for_a_group_of_copies_names_them_all():
    call = product().replace(TM=64, TN=64, num_ctas=1, num_worker_warps=None)
    found = reasons(call, r"DEPBAR\.LE", "long_scoreboard", "sm_80")
    assert "waiting for the loads on lines 36 and 37 (called on line 43)" in found


def test_the_wait_for_a_product_has_a_line_of_the_kernel():
    listings = gl.inspect(product()).listings
    pairs = zip(listings.sass.lines, listings.sass.origins, strict=True)
    waits = [origins[0] for text, origins in pairs if "WARPGROUP.DEPBAR" in text]
    assert waits and set(waits) <= set(listings.source)


def test_bytes_and_flops_are_counted_by_line():
    found = {at.line: work for at, work in work_by_line(product()).items()}
    assert found == {
        36: LineWork(2 * 512 * 256 * 4, 0),  # once for each column of tiles
        37: LineWork(2 * 256 * 1024 * 2, 0),
        38: LineWork(0, 2 * 512 * 256 * 1024),
        39: LineWork(2 * 512 * 1024, 0),
    }


@gl.kernel
def steered(x, turns):
    v = ct.load(x, (ct.bid(0),), (64,))
    for _ in range(ct.load(turns, (0,), ())):
        v = v * v
    ct.store(x, (ct.bid(0),), v + ct.sum(v))


def test_what_the_data_decides_is_not_guessed():
    work = work_by_line(steered[3].bind(np.ones(192, "f4"), np.ones(1, "i4")))
    assert [*work.values()] == [
        LineWork(768, 0),
        LineWork(12, 0),
        LineWork(0, None),
        LineWork(768, 3 * (63 + 64)),
    ]
    figures = counts(work, None, work, "")
    assert figures["lines"][2]["cells"] == ["", "?"] and "? depends on" in figures["note"]


@pytest.mark.parametrize(("count", "text"), [(999, "999"), (999_999, "1M"), (2**37, "137G")])
def test_a_count_is_short(count, text):
    assert counts([0], None, {0: LineWork(count)}, "")["lines"][0]["cells"][0] == text


def test_cuda_source_that_is_no_file_gets_its_instructions_counted(shell):
    call = profiled.cuda("chase", np.zeros(256, "i4"), np.zeros(256, "f4"))
    view = CodeView(gl.inspect(call))
    view.shown = True
    assert view.figures["columns"] == ["instr."]
    counted = {view.source[row][0] for row in view.figures["lines"]}
    assert {11, 12, 13, 15} <= counted <= set(range(8, 17))


def test_with_no_gpu_the_code_tab_has_counts_and_says_why(shell):
    cell = "%%tile\nfrom gpulab.examples import softmax\nx = np.ones((64, 1024), 'f4')\n"
    saved = open_tab(shell.ok(f"{cell}softmax.bind(x, 0 * x)()").panels[0], "Code").saved_form()
    assert "Counts, not times" in saved and "A profile needs an NVIDIA GPU, but" in saved
    assert "<td>12</td><td>262k</td><td></td><td>row = ct.load(" in saved and len(saved) < 1500


def test_a_profile_shows_as_heat_and_saves_its_hottest_lines(shell):
    shell.ns["found"] = profiled.recorded()
    outcome = shell.ok("found")
    [view] = outcome.widgets
    assert (view.listed, view.source[view.selected][0]) == ("SASS", 13)
    [[words, _, _, [culprit]], *_] = view.figures["lines"][view.selected]["reasons"]
    assert (words, view.source[culprit][0]) == ("waiting for the load on line 12", 12)
    assert words in outcome.text and words in outcome.html and "<img" not in outcome.html
    assert len(view.saved_form()) < 2000
