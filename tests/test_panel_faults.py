"""What a `%%tile` cell still shows when something goes wrong, and what it refuses beforehand."""

import pytest
from ipython_shell import open_tab
from ipywidgets.widgets.widget import _instances

import gpulab as gl
from gpulab.measure.tuning import Tuning
from gpulab.notebook import markup, panel

KERNEL = """\
@ct.kernel
def fill(x, T: ct.Constant[int]):
    ct.store(x, (0,), ct.ones((T,), ct.float32))
x = gl.xp.zeros(4, "f4")
"""
CELL = KERNEL + "fill[2](x, 4)\n"


def broken(*_, **__):
    raise TypeError("<no luck>")


def test_the_panel_and_its_findings_show_when_a_later_line_raises(xp, shell):
    outcome = shell.run(f"%%tile --check --tune\n{CELL}assert x.sum() == 8")
    assert isinstance(outcome.error, AssertionError)
    assert "race (Cell 2, line 4)" in outcome.text
    assert len(outcome.widgets) == len(outcome.panels) == 1


def test_a_launch_that_fails_gets_no_panel_and_the_one_before_it_does(shell):
    failing = '@ct.kernel\ndef stop(x):\n    ct.assert_(ct.bid(0) > 0, "no")\nstop[1](x)'
    outcome = shell.run(f"%%tile\n{CELL}{failing}")
    assert isinstance(outcome.error, gl.LaunchError)
    assert len(outcome.panels) == 1
    assert "fill[2]" in outcome.text


@pytest.mark.parametrize(
    ("module", "name"),
    [(panel, name) for name in ("inspect", "bench", "check", "note_edit", "findings_html")]
    + [(markup, name) for name in ("timing_figures", "resource_figures", "bullets")],
)
def test_a_figure_that_fails_is_a_note(shell, monkeypatch, module, name):
    monkeypatch.setattr(module, name, broken)
    outcome = shell.ok(f"%%tile --check\n{CELL}")
    assert "failed with TypeError: &lt;no luck&gt;" in outcome.html
    assert "fill[2]" in outcome.text
    assert open_tab(outcome.panels[0], "Memory").grid == [2]


@pytest.mark.parametrize(
    ("title", "name"),
    [("Timing", "timing_view"), ("Occupancy", "occupancy_view"), ("Memory", "MemoryView"),
     ("Code", "code_view"), ("Checks", "check")],
)  # fmt: skip
def test_a_tab_that_fails_is_a_note(shell, monkeypatch, title, name):
    monkeypatch.setattr(panel, name, broken)
    [tabs] = shell.ok(f"%%tile\n{CELL}").panels
    assert "failed with TypeError: &lt;no luck&gt;" in open_tab(tabs, title).value


def test_an_interrupted_tab_says_so_and_works_when_opened_again(shell, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    [tabs] = shell.ok(f"%%tile\n{CELL}").panels
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(panel, "check", interrupted)
        open_tab(tabs, "Checks")
    assert "Interrupted. Run the cell again" in tabs.children[tabs.selected_index].children[0].value
    open_tab(tabs, "Timing")
    assert "race" in open_tab(tabs, "Checks").value


def test_an_interrupt_ends_all_of_a_cells_searches(shell, monkeypatch):
    tuned = []

    def interrupted(call, *rest):
        tuned.append(call.kernel.__name__)
        return Tuning(None, None, (), "cpu", interrupted=True)

    monkeypatch.setattr(panel, "tune_as", interrupted)
    outcome = shell.ok(f"%%tile --tune\n{CELL}{CELL.replace('fill', 'other')}")
    assert tuned == ["fill"]
    assert len(outcome.panels) == 2
    assert "Interrupted before tuning other." in outcome.text


@pytest.mark.parametrize(
    ("before", "flag", "line", "message"),
    [("", "space", "# space", "`space` is not defined"),
     ("", "{}", "", "the name of a variable"),
     ("space = 5", "space", "", "`space` is 5"),
     ("space = {'T': 4}", "space", "", "write 'T': [4]"),
     ("space = {'T': []}", "space", "", "no configuration"),
     ("space = [4]", "space", "", "a list of dicts"),
     ("space = {'T': [4]}", "space", "space = 'T'", "`space` is 'T'")],
)  # fmt: skip
def test_a_bad_space_runs_nothing(shell, before, flag, line, message):
    shell.ok(before or "pass")
    assert message in str(shell.run(f"%%tile --tune {flag}\n{CELL}{line}").error)
    assert "fill" not in shell.ns


@pytest.mark.parametrize("line", ["space = dict(T=[4])", "space = {}\nspace['T'] = iter([4])"])
def test_the_cell_may_replace_a_bad_space(shell, line):
    shell.ok("space = 5")
    assert "T=4" in shell.ok(f"%%tile --quiet --tune space\n{CELL}{line}").text


@pytest.mark.parametrize("flag", ["--tune", "--auto"])
def test_a_launch_that_is_no_tile_kernel_is_not_tuned(shell, flag):
    outcome = shell.run(
        f"%%tile {flag} --quiet\nfrom gpulab import linalg\nlinalg.cholesky(np.eye(3))"
    )
    assert "Only a tile kernel can be tuned, and cholesky" in f"{outcome.text}{outcome.error}"


@pytest.mark.parametrize("flag", ["--check", "--tune", "--check --quiet"])
def test_a_flag_with_no_launch_says_so(shell, flag):
    assert (
        f"This cell launched no kernel itself, so {flag.split()[0]}"
        in shell.ok(f"%%tile {flag}\n{KERNEL}").text
    )
    assert shell.ok(f"%%tile\n{KERNEL}").bundles == []


@pytest.mark.parametrize(
    "cell",
    ["gl.inspect(call)", "gl.bench(call)", "gl.tune(call, [{}])", "gl.Graph({'a': (abs, 1.0)})",
     "gl.compare({'one': lambda size: call}, over=[1])", "%%tile\ncall()\n1 / 0"],
)  # fmt: skip
def test_running_a_cell_again_closes_its_widgets_and_no_others(shell, cell):
    shell.ok(f"%%tile --quiet\n{CELL}call = fill[1].bind(x, 4)")
    before = set(_instances)
    assert shell.run(cell, cell_id="same").widgets
    made = set(_instances) - before
    shell.ok("1", cell_id="another")
    assert made <= set(_instances)
    shell.ok("1", cell_id="same")
    assert not made & set(_instances)
