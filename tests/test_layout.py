"""What docs/layout.md says of the code's shape."""

import ast
import re
from pathlib import Path

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "gpulab"
LAYERS = [
    "errors", "cpython", "dlpack", "cores", "forking", "events", "results", "cache", "tileir", "frontend",
    "runtime", "backends", "measure", "derive", "callbacks", "stats", "graphs", "linalg", "chunks",
    "examples", "pytorch", "notebook", "cli",
]  # fmt: skip
LEVELS = {name: level for level, name in enumerate(LAYERS)}
NOTEBOOK_PACKAGES = {"IPython", "ipywidgets", "anywidget", "bokeh", "traitlets"}
MAY_ASK_WHICH_BACKEND = {
    "results.py",  # a CPU time is named as one
    "measure/checking.py",  # any other backend's answer is compared with the CPU's
    "measure/search.py",  # the CPU's trials aren't timed
    "callbacks/functions.py",  # a cfunc that Python calls needs the host's memory
    "graphs/functions/choosing.py",  # it weighs the CPU against the GPU
}
ASKS = re.compile(
    r"""
    (\bis|\bis\ not|==|!=)\ (devices\.)?(host\(\)|HOST\b) | host\(\)\ (is\b|==|!=)
    | isinstance\([^)]*\b(Gpu|Host|Cpu|Cuda)\b | type\([\w.]*(device|backend)\)
    | (device|backend)(\.name|\.place|\.arch|\.xp)?\ (is\ (not\ )?(None|np)\b|[=!]=\ ["']|(not\ )?in\ [("'{])
    | \b(if|not|and|or)\ [\w.]*device\.arch\b | \bxp\ is\b
    """,
    re.VERBOSE,
)


def files_where(pattern):
    """Of those outside backends/."""
    names = {
        str(f.relative_to(PACKAGE))
        for f in PACKAGE.rglob("*.py")
        if re.search(pattern, f.read_text())
    }
    return {name for name in names if not name.startswith("backends/")}


def test_only_five_files_ask_which_backend_they_have():
    assert files_where(ASKS) == MAY_ASK_WHICH_BACKEND
    assert len(MAY_ASK_WHICH_BACKEND) <= 5


def test_only_its_backend_calls_cudas_driver_or_imports_cupy():
    assert not files_where(
        r"cuda\.bindings|driver\.(api|cupy|checked)|(import|from) cupy|\.cu[A-Z]\w+\("
    )


def test_launches_are_packed_and_contexts_switched_in_one_place_each():
    def homes(pattern):
        return {file.name for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text())}

    assert homes(r"\.cuLaunch|ct\.launch\(|RawKernel") == {"functions.py"}
    assert homes(r"cuCtx(Push|Pop|Set)Current|Device\(\w+\)\.use") == {"contexts.py"}


def test_the_core_stays_small():
    assert sum(len(file.read_text().splitlines()) for file in PACKAGE.glob("runtime/*.py")) < 1800


def imports(file):
    """Each imported module, and whether that happens only inside a function."""
    tree = ast.parse(file.read_text())
    functions = [n for n in ast.walk(tree) if isinstance(n, ast.FunctionDef)]
    lazy = {node for function in functions for node in ast.walk(function)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, node in lazy) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((f"{node.module}.{alias.name}", node in lazy) for alias in node.names)


def test_each_layer_imports_only_those_above_it():
    package = ROOT / "gpulab"
    for file in set(package.rglob("*.py")) - {package / "__init__.py"}:
        layer = file.relative_to(package).parts[0].removesuffix(".py")
        for module, lazily in imports(file):
            top, second, *_ = *module.split("."), ""
            assert top not in NOTEBOOK_PACKAGES or layer == "notebook", (file, module)
            assert top != "torch" or layer == "pytorch", (file, module)
            if top == "gpulab" and second in LEVELS and not (lazily and second == "notebook"):
                assert LEVELS[second] <= LEVELS[layer], (file, module)


def test_no_two_classes_share_a_name():
    homes = {}
    for file in (ROOT / "gpulab").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ClassDef):
                homes.setdefault(node.name.lstrip("_"), []).append(str(file.relative_to(ROOT)))
    assert not {name: files for name, files in homes.items() if len(files) > 1}
