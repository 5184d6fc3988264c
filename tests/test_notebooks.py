"""The tutorials, the puzzles and their solutions."""

import json
import re
import sys

import pytest
from ipython_shell import open_tab

import gpulab as gl
from gpulab.notebook.tutorials import tutorials

NOTEBOOKS = {path.stem: path for path in tutorials()}


def cells_of(name, kind):
    cells = json.loads(NOTEBOOKS[name].read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == kind]


def code_cells(name):
    return cells_of(name, "code")


def links(text):
    return re.findall(r"\]\(([^)]*)\.ipynb\)", text)


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_in_a_real_kernel_with_no_gpu(name, tmp_path):
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    notebook = nbformat.read(NOTEBOOKS[name], 4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    executed = nbclient.execute(notebook, cwd=str(tmp_path))
    outputs = [output for cell in executed.cells for output in cell.get("outputs", ())]
    assert outputs
    assert [
        out for out in outputs if out.get("name") == "stderr" and "to_zarr" not in out.text
    ] == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_it_runs_on_a_gpu(name, shell):
    if "zarr" in name:
        pytest.importorskip("zarr")
        pytest.importorskip("pyproj")
    if "fit" in name:
        pytest.importorskip("iminuit")
    outcomes = [shell.ok(cell) for cell in code_cells(name)]
    assert any(outcome.bundles or outcome.value is not None for outcome in outcomes)


def test_each_solution_passes_the_grading_that_its_puzzle_fails(xp, shell, capsys):
    setup, grading, *puzzles = code_cells("09-puzzles")
    same_setup, *solutions = code_cells("10-solutions")
    assert same_setup.startswith(setup)
    assert len(puzzles) >= 10
    shell.ok(setup)
    shell.ok(grading)
    for puzzle, solution in zip(puzzles, solutions, strict=True):
        assert re.sub(r"(?m)(^    .*\n)+", "    pass\n", solution) == puzzle
        assert not shell.ok(puzzle).value.ok
        assert "Hint: Nothing is stored" in capsys.readouterr().out
        assert shell.ok(solution).value.findings == ()
        assert "Hint" not in capsys.readouterr().out


# A puzzle's number, a piece of its solution, what a student writes there, and a piece of the hint.
MISTAKES = [
    (1, "(ct.bid(0),)", "(0,)", "store the same tile"),
    (1, "(ct.bid(0),)", "(32 * ct.bid(0),)", "counts tiles, not elements"),
    (1, "load(a, index", "load(a, (0,)", "works on the first tile"),
    (1, "(32,)", "(16,)", "the puzzle's tile size"),
    (2, "32 * ct.bid(0) + ", "", "starts at element 32 * i"),
    (3, "(b, (j,)", "(b, (i,)", "which axis of `b`"),
    (4, "(j, i)", "(i, j)", "which axis of `out`"),
    (4, "ct.transpose(", "(", "rows and columns are swapped"),
    (5, "- 1 - i", "- i", "off by one"),
    (5, "x.shape[0] - 1", "127", "not of the last tile"),
    (5, "x.shape[0] - 1", "-1", "doesn't count from the end"),
    (6, ", padding_mode=ZERO", "", "a padding_mode"),
    (6, "x.shape[1]", "x.shape[0]", "ends early"),
    (6, "total +=", "total =", "last turn counts"),
    (7, "ct.atomic_add(out, 0,", "ct.store(out, (0,),", "ct.atomic_add"),
    (7, "x * y", "x + y", "Open in Values"),
    (8, "carry + ", "", "starts from 0 again"),
    (8, "out, (k,)", "out, (ct.bid(0),)", "Only one tile is stored"),
    (9, " - ct.max(row)", "", "Subtract the maximum"),
    (9, "ct.PaddingMode.NEG_INF", "ZERO", "Pad with NEG_INF"),
    (9, "ct.sum(e)", "ct.sum(e, 0)", "along axis 1"),
    (10, "ct.cdiv(a.shape[1], 16)", "a.shape[1] // 16", "last tile is left out"),
    (10, "acc = ct.mma", "ct.mma", "returns the new sum"),
    (10, "acc = ct.mma", "acc += ct.mma", "has added `acc` already"),
    (10, "= ct.mma(x,", "+= (lambda y, _: x * y)(", "element by element"),
    (11, "acc * decay", "acc", "scale the weighted values"),
    (11, "peak = new_peak", "pass", "Only the last keys"),
]


def test_a_wrong_answer_gets_the_hint_that_fits_it(xp, shell, capsys):
    solutions = code_cells("10-solutions")
    for cell in code_cells("09-puzzles")[:2]:
        shell.ok(cell)
    for number, right, wrong, advice in MISTAKES:
        assert not shell.ok(solutions[number].replace(right, wrong)).value.ok
        [hint] = re.findall(r"(?m)^Hint: .*", capsys.readouterr().out)
        assert advice in hint, (number, wrong)


def test_the_links_make_one_path_with_side_trips():
    texts = {name: cells_of(name, "markdown") for name in NOTEBOOKS}
    path = [name for name in NOTEBOOKS if name[:2] in ("01", "02", "03", "04", "11")]
    onward = {name: links(text[-1].partition("## Next")[2]) for name, text in texts.items()}
    assert [onward[name][0] for name in path[:-1]] == path[1:]
    assert {*links(texts[path[0]][0]), path[0], "10-solutions"} == set(NOTEBOOKS)
    for name, text in texts.items():
        assert "assumes" in text[0] and onward[name], name
        assert set(links("".join(text))) <= set(NOTEBOOKS), name


def test_the_first_kernel_shows_what_the_text_describes(shell):
    _, add, _, bind, _, tune = code_cells("01-first-kernel")
    memory = open_tab(shell.ok(add).panels[0], "Memory")
    memory.block = [19]
    [[(start, stop)]] = memory.touched["arrays"]["out"]["writes"]
    assert stop - start == 272
    shell.ok(bind)
    assert {(each.status, each.median_us) for each in shell.ok(tune).value.trials} == {("ok", None)}


def test_the_softmax_spills_only_at_the_highest_occupancy(shell):
    setup, softmax, hints, *_ = code_cells("03-occupancy-and-tuning")
    for cell in (setup, softmax.replace("%%tile", "%%tile --quiet"), hints):
        shell.ok(cell)
    spills = [gl.inspect(shell.ns["call"].replace(occupancy=n)).spill_bytes for n in (None, 4, 8)]
    assert [each > 0 for each in spills] == [False, False, True]


def test_the_gemm_spills_then_spills_more_and_then_not_at_all(shell):
    setup, plain, larger, cured, *_ = code_cells("04-gemm-with-a-twist")
    shell.ok(setup)
    shell.ok(plain.replace("--check", "--quiet"))
    first = shell.ok("gl.inspect(gemm[grid].bind(a, b, a.copy(), TM=32, TN=32))").value
    second = shell.ok(larger).value
    assert "GMMA" not in first.sass and "GMMA" in second.sass
    assert round(second.spill_bytes / first.spill_bytes) == 3
    assert shell.ok(cured).value == 0


def test_the_mistakes_are_the_ones_that_the_text_describes(shell):
    setup, *cells = code_cells("02-finding-mistakes")
    attention, script = cells.pop(3), cells.pop(3)
    shell.ok(setup)
    assert shell.ok(attention).value > 256 * 16 / 2
    assert shell.ok(script).value[0] == ((0,), -float("inf"))
    assert shell.ns["run"].first_nan.location.text == "p = ct.exp(s - new)"
    assert shell.ok(attention.replace("(T, 1), -np.inf", "(T, 1), -1e30")).value == 0
    texts = [shell.ok(cell).text for cell in cells]
    assert [re.findall(r"(?m)^- (\w+) \(", text) for text in texts] == [
        ["race"],
        ["unwritten"],
        ["mismatch"],
        ["hang"],
    ]


def test_the_gradients_train_and_fit_without_pytorch(shell, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "torch", None)
    _, _, distance, _, checks, _, _, length, _ = map(shell.ok, code_cells("11-gradients"))
    printed = capsys.readouterr().out
    assert distance.value < 1e-4
    assert "atomic_add" in printed and set(checks.value) == {True}
    assert shell.ns["loss"] < 0.01
    assert length.value == pytest.approx(1.5, abs=0.1)
    assert "needs PyTorch" in printed
