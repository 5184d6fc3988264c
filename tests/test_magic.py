"""`%%tile` in a real IPython."""

import json
import textwrap
import zlib

import cuda.tile as ct
import numpy as np
import pytest

import gpulab as gl
from gpulab.runtime import devices

pytest.importorskip("anywidget")
from ipython_shell import open_tab
from ipywidgets.widgets.widget import _instances

KERNEL = """\
@ct.kernel
def bump(x, T: ct.Constant[int]):
    "Adds one."
    i = ct.bid(0)
    ct.store(x, (i,), ct.load(x, (i,), (T,)) + 1)
"""
CELL = KERNEL + 'x = gl.xp.zeros(10, "f4")\nct.launch(None, (3,), bump, (x, 4))\nx.tolist()'


def test_a_cell_runs_once_and_shows_a_panel(xp, shell):
    outcome = shell.ok(f"%%tile\n{CELL}")
    assert outcome.value == shell.ns["x"].tolist() == [1] * 10
    assert shell.ns["ct"] is ct
    assert ct.kernel is not gl.kernel
    [panel] = outcome.panels
    assert panel.titles == ("Timing", "Occupancy", "Memory", "Code", "Checks", "Values")
    assert ("No GPU" in outcome.text) == ("CPU time" in outcome.html) == (xp is np)
    assert "registers" in outcome.text
    assert "No findings" in open_tab(panel, "Checks").value
    assert shell.ns["x"].tolist() == [1] * 10


@pytest.mark.parametrize("opened", [0, 2, 6])
def test_a_replaced_panel_leaves_no_widget_open(shell, opened):
    before = set(_instances)
    [panel] = shell.ok(f"%%tile\n{CELL}", cell_id="same").panels
    for title in panel.titles[:opened]:
        open_tab(panel, title)
    made = set(_instances) - before
    assert made
    shell.ok(f"%%tile\n{CELL}", cell_id="same")
    assert not [_instances[key] for key in made if key in _instances]


PASTED = {
    "CRLF": CELL.replace("\n", "\r\n"),
    "CR": CELL.replace("\n", "\r"),
    "tabs": CELL.replace("    ", "\t"),
    "indented": "# a comment\n" + textwrap.indent(CELL, "    "),
    "indented with tabs": textwrap.indent(CELL.replace("    ", "\t"), "\t"),
    "hard spaces": "\ufeff" + CELL.replace("    ", "\u00a0" * 4),
    "names": CELL.replace("bump", "größe").replace("(x, T", "(λ, T").replace("(x, (i", "(λ, (i"),
    "a docstring and blank lines": f'\n\n"""About."""\n{CELL}\n\n',
    "a line magic": f"%colors nocolor\n{CELL}",
    "from import": "from cuda.tile import kernel as k, launch\n"
    + CELL.replace("ct.kernel", "k").replace("ct.launch", "launch"),
    "star import": "from cuda.tile import *\n"
    + CELL.replace("ct.kernel", "kernel").replace("ct.launch", "launch"),
    "full name": "import cuda.tile\n" + CELL.replace("ct.", "cuda.tile."),
    "hints": CELL.replace("@ct.kernel", "@ct.kernel(occupancy=2)"),
}


@pytest.mark.parametrize("name", PASTED)
def test_a_cell_works_as_people_paste_it(shell, name):
    assert shell.ok(f"%%tile --quiet\n{PASTED[name]}").value == [1] * 10


def test_the_meaning_holds_in_functions_and_for_earlier_imports(shell):
    shell.ok(f"import cuda.tile as ct\nfrom cuda.tile import launch as go\n{KERNEL}")
    shell.ok(
        "%%tile\ndef run(x):\n    go(None, (1,), bump, (x, 4))\nassert isinstance(bump, ct.kernel)"
    )
    assert shell.ok("x = np.zeros(4); run(x); x.tolist()").value == [1] * 4


def test_each_kernel_gets_one_panel_and_a_semicolon_hides_the_value(shell):
    second = KERNEL.replace("bump", "other")
    launches = "x = np.zeros(4)\nfor _ in range(3): bump[1](x, 4)\nother[1](x, 4)\nx;"
    outcome = shell.ok(f"%%tile\n{KERNEL}{second}{launches}")
    assert (len(outcome.panels), outcome.value, shell.ns["x"].tolist()) == (2, None, [4] * 4)
    assert "first of 3 launches" in outcome.html
    assert shell.ok(f"%%tile --quiet\n{CELL}").bundles == []


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [("ct.bid(0)", "ct.bid(0))", 5, "unmatched"), ("+ 1", '+ "one"', 6, ""),
     ("(x, 4)", "(x, 100)", 6, "tile size 100 is not a power of two. Use 128"),
     ("(x, 4)", "(x,)", 8, "missing a required argument: 'T'")],
)  # fmt: skip
@pytest.mark.parametrize("blank_lines", [0, 2])
def test_an_error_gives_the_cells_own_line(shell, old, new, line, message, blank_lines, capsys):
    outcome = shell.run("\n" * blank_lines + f"%%tile\n{CELL.replace(old, new)}")
    assert isinstance(outcome.error, gl.Error)
    assert str(outcome.error).startswith(f"Cell 2, line {line + blank_lines}: ")
    assert message in str(outcome.error)
    assert capsys.readouterr().out.count("\n") == 2
    assert not np.any(shell.ns.get("x", 0))


def test_a_plain_python_error_stays_itself(shell):
    assert isinstance(shell.run("%%tile\n1 / 0").error, ZeroDivisionError)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("--fast", "Unknown flag: --fast"), ("--arch sm_12", "Unknown architecture"),
     ("--arch", "expected one argument"), ("--arch 'x", "closing quotation")],
)  # fmt: skip
def test_a_bad_flag_runs_nothing(shell, flags, message):
    assert message in str(shell.run(f"%%tile {flags}\n{CELL}").error)
    assert "bump" not in shell.ns


@pytest.mark.skipif(not devices.why_no_gpu(), reason="needs a machine with no GPU")
@pytest.mark.parametrize(
    ("line", "pointer"),
    [("import cupy; cupy.ones(1)", "gl.xp"), ("cp.ones(3)", "stream=None"),
     ("import torch; torch.cuda.current_stream()", 'device="cpu"'),
     ("import torch; torch.ones(3, device='cuda')", 'device="cpu"'),
     ("import torch; torch.ones(3).cuda()", 'device="cpu"'),
     ("ct.tune.exhaustive_search([4], None, lambda c: (3,), bump, lambda c: (x, c))", "gl.tune(")],
)  # fmt: skip
def test_host_code_for_a_gpu_gets_a_pointer(shell, line, pointer):
    shell.ok(f"%%tile --quiet\n{CELL}")
    error = shell.run(f"%%tile\n{line}").error
    assert isinstance(error, gl.DeviceError)
    assert "line 2" in str(error)
    assert pointer in str(error)


@pytest.mark.parametrize(
    "lines",
    ["await asyncio.sleep(0.01)\n{}", "{}\nawait asyncio.sleep(0.01, x.tolist())",
     "async with asyncio.Lock():\n    await asyncio.sleep(0)\n{}", "# await\n{}"],
)  # fmt: skip
def test_await(shell, lines):
    outcome = shell.ok(f"\n%%tile\nimport asyncio\n{lines.format(CELL)}")
    assert (outcome.value, len(outcome.panels)) == ([1] * 10, 1)


def test_await_where_the_shell_cant_wait_is_refused(shell):
    outcome = shell.run(
        "import asyncio\nget_ipython().run_cell_magic('tile', '', 'await asyncio.sleep(0)')"
    )
    assert "only if %%tile is its first line" in str(outcome.error)


@pytest.mark.parametrize("odd", "\x0c\x0b\x1c\x85\u2028")
def test_odd_line_ends_in_comments(shell, odd, recwarn):
    cell = f"# a{odd}b\n" + CELL.replace("ct.bid(0)", f"ct.bid(0)  # c{odd}d")
    assert shell.ok(f"%%tile --quiet\n{cell}").value == [1] * 10
    assert shell.run(f"%%tile\n{cell.replace('+ 1', '+ nothing')}").error.line == 7
    assert not recwarn


def test_an_unchanged_kernel_is_not_compiled_again(xp, shell, monkeypatch):
    from gpulab.backends.cuda import toolchain

    shell.ok(f"%%tile\n{CELL}")
    run, tools = toolchain.run, []
    monkeypatch.setattr(toolchain, "run", lambda *a, **k: tools.append(a[0]) or run(*a, **k))
    shell.ok(f"%%tile\n# moved down\n\n{CELL}")
    assert "tileiras" not in tools
    sass = gl.inspect(shell.ns["bump"][3].bind(shell.ns["x"], 4)).listings.sass
    [added] = {
        origins[0] for line, origins in zip(sass.lines, sass.origins, strict=True) if "FADD" in line
    }
    assert str(added) == "Cell 3, line 8"


def test_a_ratio_says_when_it_is_within_noise():
    from gpulab.measure.timing import Timing
    from gpulab.notebook.history import Edit, comparison

    def edit(*samples):
        return Edit("Cell 1", "T=8", Timing("H100", samples), (), {}, [])

    assert comparison(edit(100, 100), edit(101, 101))[0] == "within noise"
    assert comparison(edit(80, 100, 120), edit(90, 110, 130))[0] == "within noise"
    assert comparison(edit(100, 100), edit(110, 110)) == (
        "1.10× slower",
        "after this edit (T=8)",
    )


def test_another_architecture_and_one_that_lacks_a_type(shell):
    assert "sm_120:" in shell.ok(f"%%tile --arch sm_120\n{CELL}").text
    narrow = CELL.replace("+ 1", "+ ct.ones((4,), ct.float8_e5m2).astype(ct.float32)")
    assert "not supported on sm_80" in shell.ok(f"%%tile --arch sm_80\n{narrow}").text


def test_earlier_edits_are_shown(shell):
    cell = CELL.replace("bump", "edited")
    changes = [("", ""), ("+ 1", "+ 2"), ("", ""), ("(3,), edited, (x, 4)", "(2,), edited, (x, 8)"),
               ("@ct.kernel", "@ct.kernel(occupancy=2)")]  # fmt: skip
    for old, new in changes:
        cell = cell.replace(old, new)
        outcome = shell.ok(f"%%tile\n{cell}")
    edits = open_tab(outcome.panels[0], "Timing").children[0].charts[-1]
    labels = [label for _, label in edits["y"]["ticks"]]
    assert labels == ["Cell 2", "Cell 4: 1 → 2", "Cell 5: T=8", "Cell 6: occupancy=2"]
    assert "after this edit (occupancy=2)" in outcome.html
    assert "after this edit (occupancy=2)" in outcome.text


def test_a_run_time_number_is_an_edit(shell):
    cell = CELL.replace("bump", "stepped").replace("(x, T", "(x, step, T").replace("+ 1", "+ step")
    for step in (1.0, 2.0):
        outcome = shell.ok(f"%%tile\n{cell.replace('(x, 4)', f'(x, {step}, 4)')}")
    assert "after this edit (step=2.0)" in outcome.text


def test_tabs_work_from_the_snapshot_and_only_when_opened(xp, shell, monkeypatch):
    from gpulab.backends.cuda import toolchain

    tools, run = [], toolchain.run
    monkeypatch.setattr(toolchain, "run", lambda *a, **k: tools.append(a[0]) or run(*a, **k))
    [panel] = shell.ok("""%%tile
        SHIFT = 0
        @ct.kernel
        def pick(table, where):
            ct.store(where, (0,), ct.gather(table, ct.load(where, (0,), ()) + SHIFT))
        table, where = gl.xp.arange(9, 0, -1), gl.xp.array([2])
        pick[1](table, where)
    """).panels
    assert set(tools) <= {"tileiras"}
    shell.ok("SHIFT = 1")
    assert open_tab(panel, "Memory").touched["arrays"]["table"]["reads"] == [((2, 3),)]


def test_old_snapshots_make_room_and_a_huge_one_isnt_taken(shell, monkeypatch):
    monkeypatch.setenv("GPULAB_SNAPSHOT_MB", "1")
    cell = "%%tile\n" + KERNEL + "bump[4](np.zeros({}, 'f4'), 1024)"
    first, second, huge = (shell.ok(cell.format(n)).panels[0] for n in (200_000, 200_000, 300_000))
    assert "made room" in open_tab(first, "Checks").value
    assert "No findings" in open_tab(second, "Checks").value
    assert "capped at 1 MiB" in open_tab(huge, "Checks").value
    assert open_tab(huge, "Memory").touched["arrays"]["x"]["writes"] == [((0, 1024),)]


def test_check_shows_findings_as_text(xp, shell):
    racy = CELL.replace("ct.bid(0)", "0").replace("+ 1)", "+ 1)  # <b>")
    outcome = shell.ok(f"%%tile --check\n{racy}")
    assert "race (Cell 2, line 6)" in outcome.text
    assert "&lt;b&gt;" in outcome.html


def test_tune(xp, shell):
    outcome = shell.ok(f"%%tile --tune space\nspace = {{'occupancy': [1, 2, 0]}}\n{CELL}")
    view = outcome.widgets[-1]
    assert (view.progress.value, shell.ns["x"].tolist()) == (3, [1] * 10)
    assert "failed" in view.table.value
    assert "bump.replace_hints(occupancy=" in outcome.html
    assert ("nothing was timed" in outcome.html) == (xp is np) == (view.plot.charts == [])


@pytest.mark.parametrize(
    "expression",
    ["gl.inspect(call)", "gl.bench(call)", "gl.check(call, expect={'x': 5})", "gl.tune(call, [{}])",
     "gl.compare({'one': lambda size: call}, over=[1, 2])"],
)  # fmt: skip
def test_each_result_leaves_a_static_form(xp, shell, expression):
    shell.ok(f"%%tile --quiet\n{CELL}\ncall = bump[3].bind(x, 4)")
    outcome = shell.ok(expression)
    assert outcome.text == str(outcome.value)
    assert outcome.html


def test_safe_copies_back_on_success_and_loses_nothing_on_a_fault(xp, shell):
    assert shell.ok(f"%%tile --safe\n{CELL}").value == [1] * 10
    failing = KERNEL + '    ct.assert_(i < 2, "too far")\nbump[3](x, 4)'
    error = shell.run(f"%%tile --safe\n{failing}").error
    assert str(error).startswith("Cell 3, line 7: An assertion failed in block")
    assert "too far" in error.message
    assert shell.ok("%%tile --safe --quiet\nbump[2](x[::2], 2)\nx.tolist()").value == [2, 1] * 4 + [
        1,
        1,
    ]


@pytest.mark.gpu
def test_safe_survives_a_bad_address(shell):
    error = shell.run("""%%tile --safe
        @ct.kernel
        def wild(x):
            x.get_raw_memory().store_offset(ct.full((), 2**40, ct.int64), 1.0)
        x = gl.xp.ones(4, "f4")
        wild[1](x)
    """).error
    assert "used a bad address" in str(error)
    assert shell.ok("(x + 1).tolist()").value == [2] * 4


@pytest.mark.parametrize("example", ["softmax", "gemm"])
def test_every_tab_of_a_softmax_and_a_gemm(xp, shell, example):
    arrays = {"softmax": "x, 0 * x", "gemm": "*(gl.asarray(x, 'bfloat16') for _ in range(3))"}[
        example
    ]
    outcome = shell.ok(f"""%%tile
        from gpulab.examples import {example}
        x = gl.xp.ones((512, 512), "f4")
        {example}.bind({arrays})()
    """)
    [panel] = outcome.panels
    assert "Roofline" in open_tab(panel, "Timing").children[0].charts[1]["title"]
    assert "limited by" in open_tab(panel, "Occupancy").children[1].value
    memory, code = open_tab(panel, "Memory"), open_tab(panel, "Code")
    memory.element = ["out", [300, 400]]
    [((top, bottom), (left, right))] = memory.touched["arrays"]["out"]["writes"]
    assert top <= 300 < bottom and left <= 400 < right
    for language in code.languages:
        code.language = language
        assert any(origins for _, origins in json.loads(zlib.decompress(code.listing))), language
    assert "No findings" in open_tab(panel, "Checks").value
