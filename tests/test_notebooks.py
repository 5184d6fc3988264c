"""The tutorials, the puzzles and their solutions."""

import json
import re
import sys

import pytest

from gpulab.notebook.tutorials import tutorials

NOTEBOOKS = {path.stem: path for path in tutorials()}


def code_cells(name):
    cells = json.loads(NOTEBOOKS[name].read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]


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


def test_each_solution_passes_the_grading_that_its_puzzle_fails(xp, shell):
    (setup, *puzzles), (same_setup, *solutions) = map(code_cells, ("09-puzzles", "10-solutions"))
    assert setup == same_setup
    assert len(puzzles) >= 10
    shell.ok(setup)
    for puzzle, solution in zip(puzzles, solutions, strict=True):
        assert re.sub(r"(?m)(^    .*\n)+", "    pass\n", solution) == puzzle
        assert not shell.ok(puzzle).value.ok
        assert shell.ok(solution).value.findings == ()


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
