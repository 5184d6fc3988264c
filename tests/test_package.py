"""The package as a user meets it: importing, installing, the commands, the README, the tutorials."""

import os
import re
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

import gpulab as gl
from gpulab import cli
from gpulab.backends.cuda import toolchain
from gpulab.notebook.tutorials import tutorials

ROOT = Path(__file__).parent.parent


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def code_blocks(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.S)


def test_importing_loads_nothing_heavy():
    loaded = python("-c", "import sys, gpulab; print(*sys.modules)").split()
    assert not {"cuda", "numba", "dask", "IPython", "numpy"} & set(loaded)


@pytest.mark.skipif(not os.environ.get("CI"), reason="PyTorch is optional outside CI.")
def test_ci_has_pytorch():
    """Without it, each test that imports it would be skipped, and CI would pass."""
    import torch

    assert torch.ones(3).sum() == 3


def test_each_public_name_exists():
    assert set(gl.__all__) == {
        *gl._HOMES,
        "Error",
        "CompileError",
        "LaunchError",
        "DeviceError",
        "GraphError",
    }
    for name in gl.__all__:
        assert callable(getattr(gl, name))


def test_lab_copies_the_tutorials_and_keeps_a_users_edits(tmp_path):
    folder = tmp_path / "my lab"
    command = ["-c", "from gpulab.cli import main; main()", "lab", folder, "--version"]
    assert python(*command).startswith("4.")
    first = folder / tutorials()[0].name
    assert first.read_bytes() == tutorials()[0].read_bytes()
    first.write_text("mine")
    python(*command)
    assert first.read_text() == "mine"


@pytest.mark.parametrize(
    ("words", "folder", "options"),
    [("--port 8888", "gpulab-tutorials", "--port=8888"),
     ("--port 8888 here", "here", "--port=8888"),
     ("here --ip 127.0.0.1 -y", "here", "--ip=127.0.0.1 -y"),
     ("--no-browser here --ServerApp.base_url /x", "here", "--no-browser --ServerApp.base_url=/x"),
     ("--port=8888 8889", "8889", "--port=8888")],
)  # fmt: skip
def test_an_options_value_is_not_the_folder(monkeypatch, tmp_path, words, folder, options):
    commands = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "execv", lambda _, command: commands.append(command) or sys.exit())
    with pytest.raises(SystemExit):
        cli.main(["lab", *words.split()])
    assert " ".join(commands[0]).endswith(options)
    assert os.listdir() == [folder]


def test_doctor_knows_each_extra(capsys, monkeypatch):
    version = cli.metadata.version
    monkeypatch.setattr(cli.metadata, "version", lambda p: "2.18" if p == "zarr" else version(p))
    assert cli.main(["doctor"]) == 0
    said = capsys.readouterr().out
    for extra in cli.metadata.metadata("gpulab").get_all("Provides-Extra"):
        assert re.search(rf"(?m)^(ok|absent) +\[{extra}\]", said)
    assert re.search(r'absent .*zarr[<>]\S+ \(2.18 is installed\).*pip install ".\[chunks\]"', said)


@pytest.mark.parametrize("row", ["ok +PyTorch +2.12.0", 'absent +PyTorch .*"torch>=2.11"'])
def test_doctor_takes_pytorch_for_optional(row, capsys, monkeypatch):
    version = cli.metadata.version
    torch = lambda: "2.12.0" if row.startswith("ok") else version("no such package")
    monkeypatch.setattr(cli.metadata, "version", lambda p: torch() if p == "torch" else version(p))
    assert cli.main(["doctor"]) == 0
    assert re.search(f"(?m)^{row}$", capsys.readouterr().out)


def test_lab_in_a_folder_that_cant_be_made(tmp_path, capsys):
    (tmp_path / "file").touch()
    assert cli.main(["lab", str(tmp_path / "file" / "lab")]) == 1
    assert "Can't copy the tutorials" in capsys.readouterr().err


@pytest.mark.smoke
def test_doctor_says_what_is_there_and_how_to_get_the_rest(capsys, monkeypatch):
    assert cli.main(["doctor"]) == 0
    assert re.search(
        r"(?s)ok +tileiras +\S+tileiras.*ok +nvrtc +\S+libnvrtc", capsys.readouterr().out
    )
    monkeypatch.setattr(toolchain, "find", lambda tool: None)
    assert cli.main(["doctor"]) == 1
    assert re.search(r"missing +nvdisasm +.*run: pip install \.", capsys.readouterr().out)


@pytest.mark.smoke
@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/concepts.md",
        "docs/kernels.md",
        "docs/notebooks.md",
        "docs/measuring.md",
        "docs/profiling.md",
        "docs/checking.md",
        "docs/values.md",
        "docs/tuning.md",
        "docs/shipping.md",
        "docs/chunks.md",
        "docs/zarr.md",
        "docs/callbacks.md",
        "docs/graphs.md",
        "docs/fusion.md",
        "docs/linalg.md",
    ],
)
def test_the_examples_in_the_docs_run(xp, shell, page, monkeypatch):
    monkeypatch.setattr("gpulab.measure.auto.searching._rounds", lambda timed: (1, 0))
    assert code_blocks(page)
    for block in code_blocks(page):
        if "iminuit" not in block or find_spec("iminuit"):  # a GPU's host may lack it
            shell.ok(block)


@pytest.mark.smoke
def test_each_link_between_the_pages_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"(?m)^#+ (.*)", re.sub(r"(?s)```.*?```", "", page.read_text()))
        return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}

    pages = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *(ROOT / "docs").glob("*.md")]
    broken = []
    for page in pages:
        text = re.sub(r"(?s)```.*?```|`[^`\n]*`", "", page.read_text())
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_a_saved_notebook_with_widget_state_grows_little_for_each_panel():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    load, cell, *_ = code_blocks("README.md")
    open_all = (
        "from ipywidgets.widgets.widget import _instances\nfor w in list(_instances.values()):\n"
    )
    open_all += "    for i in range(len(getattr(w, 'titles', ()))): w.selected_index = i"
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, (load, cell, open_all)))
    )
    saved = nbformat.writes(nbclient.execute(notebook))
    assert "gpulab-listing" in saved
    assert len(saved) < 100_000


@pytest.mark.install
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs_the_readmes_example_outside_the_checkout(source, tmp_path):
    if source == "wheel":
        python("-m", "build", "--outdir", tmp_path, ROOT)
        [target] = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        target = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("This is not a git checkout.")
    site = tmp_path / "site"
    python("-m", "pip", "install", "--no-deps", "--target", site, target)
    script = (
        "import gpulab.notebook.tutorials, IPython; shell = IPython.InteractiveShell.instance()\n"
        f"for cell in {code_blocks('README.md')!r}: shell.run_cell(cell).raise_error()\n"
        "print(gpulab.__file__, gpulab.notebook.tutorials.tutorials()[0])"
    )
    environment = os.environ | {"PYTHONPATH": str(site), "IPYTHONDIR": str(tmp_path)}
    output = python("-c", script, cwd=tmp_path, env=environment)
    assert "CPU time" in output
    assert (site / "share/jupyter/labextensions/gpulab/package.json").exists()
    assert output.count(str(site)) == 2
