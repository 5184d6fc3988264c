"""What `gl.grad` takes and refuses, and what can be done with the kernels that it derives."""

import re

import cuda.tile as ct
import numpy as np
import pytest
from support import ZERO, assert_equal, define, marked_lines, matmul_call, normal, wide
from test_package import code_blocks

import gpulab as gl
from gpulab.backends.cuda import toolchain
from gpulab.derive.gradients import planning


@gl.kernel
def scaled(x, w, keys, out, total, by, T: ct.Constant[int]):
    t = ct.load(x, (ct.bid(0),), (T,), padding_mode=ZERO) * ct.load(w, (0,), (T,)) * by
    ct.store(out, (ct.bid(0),), t)
    ct.atomic_add(total, (0,), ct.sum(t))
    ct.store(keys, (ct.bid(0),), ct.argmax(t))


@gl.kernel
def iterate(x, out, turns, T: ct.Constant[int]):
    t = ct.load(x, (ct.bid(0),), (T,))
    for _ in range(turns):  # <-
        t = ct.sin(t)
    ct.store(out, (ct.bid(0),), t)


def scaled_call(n=20):
    x, w, blocks = gl.asarray(normal(n)), gl.asarray(normal(8, seed=1)), ct.cdiv(n, 8)
    written = gl.xp.zeros(blocks, "i4"), gl.xp.zeros(n, "f4"), gl.xp.zeros(1, "f4")
    return scaled[blocks].bind(x, w, *written, 2.0, T=8)


def test_by_default_it_takes_every_float_and_changes_no_array(xp):
    call, seeds = scaled_call(), {"out": gl.asarray(normal(20, seed=2)), "total": 3}
    given = [*(array.owner for array in call.arrays), seeds["out"]]
    before = [array.copy() for array in given]
    back = gl.grad(call)
    assert repr(back) == "<Backward of scaled, from out, total to x, w, by>"
    found, again = back(seeds), back(seeds)
    x, w, d = wide(call.args["x"]), np.resize(wide(call.args["w"]), 20), wide(seeds["out"]) + 3
    np.testing.assert_allclose(wide(found["x"]), 2 * d * w, rtol=1e-5)
    np.testing.assert_allclose(wide(found["by"]), (d * x * w).sum(), rtol=1e-5)
    assert found["by"].shape == () and not xp.shares_memory(found["x"], again["x"])
    for pair in zip(given, before, strict=True):
        assert_equal(*pair)


def test_wrt_and_of_choose(xp):
    call = scaled_call()
    found = gl.grad(call, "x", of="total")({"total": 1})
    assert list(found) == ["x"]
    np.testing.assert_allclose(wide(found["x"]), 2 * np.resize(wide(call.args["w"]), 20))


def test_a_number_seeds_a_float64_output_with_all_its_bits(xp):
    @gl.kernel
    def same(x, out):
        ct.store(out, (0,), ct.load(x, (0,), (4,)))

    back = gl.grad(same[1].bind(xp.ones(4), xp.ones(4)))
    for seed in (0.1, -1e-60, 1e60, 5e-324, 2**40 + 1, 0, -np.inf):
        assert back({"out": seed})["x"].tolist() == [seed] * 4
    fill, _ = back.calls({"out": 0.1})
    assert re.search(r"st\.global", gl.inspect(fill, arch="sm_90").ptx)


def test_empty_arrays_give_zeros(xp):
    found = gl.grad(scaled_call(0))({"out": 1, "total": 1})
    assert found["x"].shape == (0,) and not found["w"].any() and found["by"] == 0


def test_a_kernel_is_derived_once_for_all_lengths(monkeypatch):
    kernels = lambda n: [c.kernel for c in gl.grad(scaled_call(n)).calls({"out": 1, "total": 1})]
    first = kernels(20)
    monkeypatch.setattr(planning, "derive", None)
    assert kernels(20) == kernels(100) == first


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"wrt": "y"}, "`wrt` names `y`, which isn't a float input.*It has `x`, `w`, `by`"),
        ({"wrt": "keys"}, "`wrt` names `keys`, which is int32"),
        ({"wrt": "out"}, "`wrt` names `out`"),
        ({"wrt": "T"}, "`wrt` names `T`"),
        ({"wrt": []}, "one or more parameters"),
        ({"wrt": [np.zeros(2)]}, "as strings"),
        ({"of": "x"}, "`of` names `x`, which isn't a float array that it writes"),
    ],
)
def test_bad_names_are_refused(options, words):
    with pytest.raises(gl.LaunchError, match=words):
        gl.grad(scaled_call(), **options)


@pytest.mark.parametrize(
    ("seeds", "words"),
    [
        (np.zeros(20), "go in a dict"),
        ({"out": 1}, "`total` needs a seed"),
        ({"out": 1, "total": 1, "x": 1}, "`x` can't have a seed"),
        ({"out": np.zeros(19, "f4"), "total": 1}, r"shape \(20,\), but its seed has \(19,\)"),
        ({"out": np.zeros(20, "i4"), "total": 1}, "must hold floats"),
        ({"out": np.zeros(20, "f4")[::-1], "total": 1}, r"`seeds\['out'\]` has a negative stride"),
        ({"out": 10**400, "total": 1}, "`out` is too large for a float"),
        ({"out": [0.0] * 20, "total": 1}, "an array or a number, not a list"),
    ],
)
def test_bad_seeds_are_refused(seeds, words):
    with pytest.raises(gl.LaunchError, match=words):
        gl.grad(scaled_call())(seeds)


def test_it_takes_only_a_call_whose_output_is_apart():
    call = scaled_call()
    with pytest.raises(gl.LaunchError, match="bind"):
        gl.grad(scaled)
    with pytest.raises(gl.LaunchError, match=r"`by`, which is int32\. Pass a float"):
        gl.grad(call.replace(by=2), "by")
    with pytest.raises(gl.LaunchError, match=r"not a Backward. `back.calls\(seeds\)`"):
        gl.check(gl.grad(call))
    with pytest.raises(gl.LaunchError, match=r"give gl\.bench a lambda"):
        gl.bench(gl.grad(call))
    with pytest.raises(gl.LaunchError, match="`out` shares memory with `x`"):
        gl.grad(call.replace(out=call.args["x"]))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("ct.store(x, (0,), t * t)  # <-", "it overwrites `x`, which it reads in line 3"),
        ("ct.store(out, (0,), t + ct.load(out, (0,), (4,)))  # <-", "it overwrites `out`"),
        (
            """while ct.atomic_cas(lock, (0,), 0, 1) == 1:  # <-
        pass
    ct.store(out, (0,), t)
    ct.atomic_xchg(lock, (0,), 0)""",
            "a lock",
        ),
        (
            """bits = ct.bitcast(t, ct.int32) >> 1  # <-
    ct.store(out, (0,), ct.bitcast(bits, ct.float32))""",
            "this bit cast lies between",
        ),
        (
            """place = ct.atomic_add(lock, (0,), 1)  # <-
    ct.store(out, (place,), t)""",
            "the old value that this atomic returns",
        ),
        ("ct.atomic_xchg(out, ct.arange(4, dtype=ct.int32), t)  # <-", "only a sum has one"),
        (
            """fold = lambda a, b: a + ct.full((1,), b, ct.float32).item()  # <-
    ct.store(out, (0,), ct.scan(t, 0, fold, 0.0))""",
            "may only compute on scalars",
        ),
        (
            """for _ in range(x.shape[0]):  # <-
        x = x.slice(0, 1, x.shape[0])
        t += ct.load(x, (0,), (4,), padding_mode=ct.PaddingMode.ZERO)
    ct.store(out, (0,), t)""",
            "changes an array variable",
        ),
    ],
)
def test_what_has_no_gradient_is_refused_with_its_line(body, words):
    source = f"@gl.kernel\ndef kernel(x, lock, out):\n    t = ct.load(x, (0,), (4,))\n    {body}\n"
    kernel = define(source)["kernel"]
    with pytest.raises(gl.CompileError, match=words) as caught:
        gl.grad(kernel[1].bind(normal(4), np.zeros(1, "i4"), normal(4)))
    assert {caught.value.line} == marked_lines(kernel)


def test_a_bit_cast_off_the_path_is_allowed(xp):
    @gl.kernel
    def signed(x, y, out):
        negative = ct.bitcast(ct.load(y, (0,), (4,)), ct.int32) < 0
        ct.store(out, (0,), ct.load(x, (0,), (4,)) * ct.where(negative, -1.0, 1.0))

    x = gl.asarray([1, -1, -0.0, 2], "float32")
    assert_equal(gl.grad(signed[1].bind(x, x, x * 0))({"out": 1})["x"], [1, -1, -1, 1])


def test_a_backward_that_the_assembler_refuses_says_what_to_change(monkeypatch):
    back = gl.grad(iterate[1].bind(normal(2), normal(2), 3, T=2))

    def refuse(call):  # all that tileiras says of attention's at tiles of 128, after half a minute
        raise toolchain._failure("tileiras", "error: failed to compile Tile IR program\n", 5)

    monkeypatch.setattr(back.call.device, "compile", refuse)
    with pytest.raises(
        gl.CompileError, match=r"of iterate .* shared memory.*call\.replace"
    ) as caught:
        back({"out": 1})
    assert caught.value.location.file == __file__


def test_another_compile_error_gets_no_advice_on_tiles(monkeypatch):
    back = gl.grad(iterate[1].bind(normal(2), normal(2), 3, T=2))

    def refuse(call):
        raise toolchain._failure("tileiras", "error: no such type on this card\n", 5)

    monkeypatch.setattr(back.call.device, "compile", refuse)
    with pytest.raises(gl.CompileError, match="backward pass of iterate") as caught:
        back({"out": 1})
    assert caught.value.message.endswith("no such type on this card")


def test_it_states_what_a_loop_saves_and_refuses_what_cannot_fit(xp):
    call = iterate[3].bind(xp.zeros(3000, "f4"), xp.zeros(3000, "f4"), 50, T=1024)
    back = gl.grad(call)
    assert back.saved_bytes == 3 * 50 * 1024 * 4 and "saving 614,400 bytes" in repr(back)
    *_, derived = back.calls({"out": 1})
    assert derived.args["saved_t"].nbytes == back.saved_bytes
    assert gl.grad(matmul_call(70, 70, 70)).saved_bytes == 0
    with pytest.raises(gl.LaunchError, match=r"2,000,000,000 turns.*22,888\.2 GiB") as caught:
        gl.grad(call.replace(turns=2 * 10**9))
    assert {caught.value.line} == marked_lines(iterate)


def test_no_barrier_of_tma_stands_beside_atomics_in_loops():
    """Together they can hang a GPU."""
    whole = matmul_call(256, 128, 128, (64, 64, 64))
    call = whole.kernel[3, 2].bind(*whole.values)  # not a whole product, so blocks share gradients
    [derived] = (c for c in gl.grad(call).calls({"out": 1}) if "d_out" in c.args)
    ptx = gl.inspect(derived, arch="sm_90").ptx
    assert re.search(r"(red|atom)\.global", ptx) and "mbarrier" not in ptx


def test_the_source_is_plain_cutile_and_gives_the_same_gradients(xp):
    back = gl.grad(scaled_call(), "x", "out")
    [derived] = back.calls({"out": gl.asarray(normal(20))})
    derived()
    assert "gpulab" not in back.source
    copy = derived.args | {"d_x": xp.zeros(20, "f4")}
    gl.launch(None, derived.grid, define(back.source)["scaled_backward"], tuple(copy.values()))
    assert_equal(copy["d_x"], derived.args["d_x"])


def test_its_calls_can_be_measured_tuned_and_exported(xp):
    products = gl.grad(matmul_call(70, 70, 70), "a").calls({"out": gl.asarray(normal(70, 70))})
    *_, derived = gl.grad(scaled_call()).calls({"out": 1, "total": 1})
    for call, space in ((derived, {"occupancy": [None, 2]}), (products[0], {"TK": [16, 32]})):
        assert gl.bench(call).bytes_moved > 0
        assert [trial.status for trial in gl.tune(call, space).trials] == ["ok", "ok"]
        exported = gl.export(call)
        assert "import gpulab" not in exported and callable(define(exported)["launch"])


def test_tuned_hints_go_back_into_it(xp, monkeypatch):
    back, seeds = gl.grad(scaled_call().replace(num_worker_warps=8)), {"out": 1, "total": 1}
    monkeypatch.setattr(planning, "derive", None)
    tuned = back.replace(occupancy=2).replace(num_worker_warps=None)
    hints = lambda each: {k: v for k, v in each.calls(seeds)[-1].kernel.hints.items() if v}
    assert hints(tuned).items() ^ hints(back).items() == {("occupancy", 2), ("num_worker_warps", 8)}
    assert "occupancy=2" in tuned.source and "occupancy" not in back.source
    assert_equal(tuned(seeds)["x"], back(seeds)["x"])
    with pytest.raises(gl.LaunchError, match="`T` is no hint"):
        back.replace(T=16)


def test_a_loop_with_little_to_save_keeps_many_turns():
    @gl.kernel
    def halve(x, out):
        t = ct.load(x, (0,), (4,))
        while ct.max(t) > 1:
            t = ct.sqrt(t)
        ct.store(out, (0,), t)

    assert gl.grad(halve[1].bind(normal(4), normal(4))).saved_bytes == 4096 * 16


def test_its_calls_get_panels(xp, shell):
    from ipython_shell import open_tab

    shell.ns["back"] = gl.grad(scaled_call(), "x", "out")
    [panel] = shell.ok("%%tile\nback({'out': 1});").panels[-1:]
    tabs = {title: open_tab(panel, title) for title in panel.titles}
    assert "No findings" in tabs["Checks"].value


def test_the_manuals_examples_run(shell):
    for block in code_blocks("docs/gradients.md"):
        shell.ok(block)
    assert shell.ns["tuning"].best and set(shell.ns["grads"]) == {"x", "w"}
