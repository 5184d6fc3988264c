"""Each public name's docstring gives its arguments or fields, and an example that runs."""

import ast
import doctest
import inspect
import re
import textwrap
from functools import cached_property
from pkgutil import resolve_name

import cuda.tile as ct
import numpy as np
import pytest

import gpulab as gl
from gpulab import cpython, linalg

# What the public functions return, and the parts of that.
RESULTS = [
    "backends.cpu.checker.findings:Finding",
    "callbacks.functions:CFunction",
    "chunks.reading:Coding",
    "derive.gradients.backward:Backward",
    "errors:Location",
    "measure.autotuned.launching:Autotuned",
    "measure.checking:Report",
    "measure.comparing:Comparison",
    "measure.debugger:Origin",
    "measure.debugging:BlockRun",
    "measure.profiling:Profile",
    "measure.resources:Resources",
    "measure.search:Trial",
    "measure.size_trials:SizeTrial",
    "measure.size_trials:Sweep",
    "measure.steps:Step",
    "measure.timing:Timing",
    "measure.tuning:Tuning",
    "stats.costs:Objective",
    "stats.fitting:Fit",
    "stats.integration:Integral",
]
# All their methods and properties are public, except those in INTERNAL.
WITH_METHODS = ["Graph", "Plan", "Trace", "CudaModule", "Backward"]
INTERNAL = {"image_of", "machine_code", "effects_of"}
# The fields that go unnamed: runtime/ has no lines to spare for those of its two classes, and a
# report's debugger is for its view.
UNNAMED = {
    "Call": {"device", "values", "owners", "given_stream"},
    "Kernel": {"annotations", "parameters", "forms", "order"},
    "Report": {"debugger"},
}
# gl.export copies these docstrings into the user's module, so their examples are a kernel's lines.
IN_A_KERNEL = ["tile_cholesky", "tile_cholesky_solve", "tile_solve_triangular"]


def public_names():
    found = {name: getattr(gl, name) for name in gl.__all__ if name != "kernel"}  # it is Kernel
    found |= {name: getattr(linalg, name) for name in linalg.__all__}
    found |= {path.partition(":")[2]: resolve_name(f"gpulab.{path}") for path in RESULTS}
    for owner in WITH_METHODS:
        for name in vars(found[owner]).keys() - INTERNAL:
            member = getattr(found[owner], name)
            if inspect.isfunction(member) and (name[0] != "_" or name == "__getitem__"):
                found[f"{owner}.{name}"] = member
    return dict(sorted(found.items()))


PUBLIC = public_names()
EXAMPLES = {name: PUBLIC[name] for name in PUBLIC if name not in IN_A_KERNEL} | {"linalg": linalg}


def named_in(docstring):
    """The names that head an entry, as in "rtol, atol: ...", and those in backticks."""
    prose = docstring.partition(">>>")[0]
    heads = re.findall(r"^    (\w+(?:, \w+)*): ", prose, re.M)
    return set(re.findall(r"\w+", " ".join(heads + re.findall(r"`([^`]+)`", prose))))


def fields_of(kind):
    """Those that it declares, and those that its `__init__` sets."""
    fields = set(inspect.get_annotations(kind))
    for node in ast.walk(ast.parse(inspect.getsource(kind))):
        stored = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if stored and ast.unparse(node.value) == "self":
            fields.add(node.attr)
    if kind.__name__ in WITH_METHODS:
        fields |= {n for n, x in vars(kind).items() if isinstance(x, property | cached_property)}
    return fields


def to_be_named(name):
    thing = PUBLIC[name]
    names = fields_of(thing) if inspect.isclass(thing) else set()
    if not inspect.isclass(thing) or name in gl.__all__:  # users don't make results
        names |= set(
            inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
        )
        names -= {"args", "kwargs"} if inspect.isabstract(thing) else set()
    return {each for each in names if each[0] != "_"} - {"self"} - UNNAMED.get(name, set())


@pytest.mark.parametrize("name", PUBLIC)
def test_it_names_each_argument_and_field(name):
    assert PUBLIC[name].__doc__
    assert to_be_named(name) <= named_in(inspect.cleandoc(PUBLIC[name].__doc__))


def test_each_result_is_listed():
    returned = {
        inspect.signature(each).return_annotation
        for each in PUBLIC.values()
        if inspect.isfunction(each)
    }
    ours = {kind for kind in returned if getattr(kind, "__module__", "").startswith("gpulab")}
    # One is a dict of Coding, and CudaModule.__getitem__ tells of the other.
    assert {kind.__name__ for kind in ours} - set(PUBLIC) == {"Codings", "CudaKernel"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = EXAMPLES[name].__doc__, {"np": np, "ct": ct, "gl": gl, "__name__": "__main__"}
    test = doctest.DocTestParser().get_doctest(text, names, name, None, 0)
    assert any(doctest.SKIP not in example.options for example in test.examples)
    for module in re.findall(r">>> import (torch|xarray|zarr)", text):
        pytest.importorskip(module)
    if "zarr" in name:
        pytest.importorskip("zarr")
    report = []
    failed = doctest.DocTestRunner(verbose=False).run(test, out=report.append).failed
    assert not failed, "".join(report)


@pytest.mark.parametrize("name", IN_A_KERNEL)
def test_a_tile_functions_example_runs_in_a_kernel(name):
    example = inspect.cleandoc(PUBLIC[name].__doc__).rpartition("\n\n")[2]
    assert example.startswith("    ") and f"linalg.{name}(" in example
    source = textwrap.dedent("""\
        def example(a, out):
            t = l = ct.load(a, (0, 0), (8, 8))
            b = x = ct.ones((8,), a.dtype)
        {}
            ct.store(out, (0,), x + ct.sum(l, 0))
        """).format(example)
    cpython.remember_source(file := f"<{name}>", source.splitlines(True))
    exec(compile(source, file, "exec"), names := {"ct": ct, "linalg": linalg})
    gl.kernel(names["example"])[1](4 * np.eye(8), out := np.zeros(8))
    assert (out > 0).all()
