"""Another library's private names are used in one module for each, whose library has a ceiling."""

import ast
import re
import tomllib
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

ROOT = Path(__file__).parent.parent
PACKAGE = ROOT / "gpulab"
# Each fence, and the distributions whose internals it uses.
FENCES = {
    "cpython.py": [],
    "frontend/cutile.py": ["cuda-tile"],
    "frontend/pytorch.py": [],  # no requirement of ours
    "backends/webgpu/wgpu_internals.py": ["wgpu"],
    "callbacks/numba_internals.py": ["numba", "llvmlite"],
    "callbacks/device_code.py": ["numba-cuda"],
    "graphs/dask_internals.py": ["dask", "distributed"],
    "chunks/zarr_internals.py": ["zarr"],
    "chunks/xarray_internals.py": ["xarray"],
    "chunks/cubed_internals.py": ["cubed"],
}
# Of each library: its fence, and the modules that its manual offers. Any other is internal.
MODULES = {
    "numba.cuda": ("callbacks/device_code.py", ""),
    "numba": ("callbacks/numba_internals.py", "config extending types"),
    "llvmlite": ("callbacks/numba_internals.py", "binding ir"),
    "dask": ("graphs/dask_internals.py", "array array.overlap config delayed highlevelgraph utils"),
    "distributed": ("graphs/dask_internals.py", ""),
    "zarr": ("chunks/zarr_internals.py", "abc abc.store buffer config storage"),
    "xarray": ("chunks/xarray_internals.py", ""),
    "cubed": ("chunks/cubed_internals.py", ""),
    "wgpu": ("backends/webgpu/wgpu_internals.py", "backends.wgpu_native.extras"),
    "IPython": (None, "display"),
    "ipywidgets": (None, ""),
}
# Internals that have no underscore, and that are reached through an object.
ATTRIBUTES = {
    "cpython.py": r"linecache\.cache",
    "callbacks/numba_internals.py callbacks/device_code.py": (
        r"\.(func_id|overloads|get_call_template|type_annotation|typing_key|is_compiling|targetctx"
        r"|fndesc|call_conv|llvm_strs)\b|\bcontext\.(make_array|make_helper|nrt|codegen|error_model)"
    ),
    "graphs/dask_internals.py": r"\bdask_(worker|scheduler)\b|Callback\.active",
    "chunks/cubed_internals.py": r"primitive_op|\[.pipeline.\]",
}
# These have an underscore, and are in their libraries' manuals.
DOCUMENTED = {"_exit", "_asdict", "_replace", "_fields", "_make", "_repr_mimebundle_"}


def files():
    return {
        file.relative_to(PACKAGE).as_posix(): file.read_text() for file in PACKAGE.rglob("*.py")
    }


def spelled(node):
    if isinstance(node, ast.Attribute):
        return f"{spelled(node.value)}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else "?"


def dotted_names(nodes):
    """Those that it imports, and those that it spells from there, as `dask.array.utils.f`."""
    known = {}
    for node in nodes:
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                name = ".".join(filter(None, (getattr(node, "module", None), alias.name)))
                plain = isinstance(node, ast.Import) and not alias.asname
                local = alias.asname or alias.name.partition(".")[0]
                known[local] = local if plain else name
                yield name + ".*" * isinstance(node, ast.Import)
        elif isinstance(node, ast.Call) and spelled(node.func).endswith("import_module"):
            yield f"{getattr(node.args[0], 'value', '')}.*"
    for node in nodes:
        first, _, rest = spelled(node).partition(".")
        if rest and first in known:
            yield f"{known[first]}.{rest}"


def is_private(name):
    return bool(re.fullmatch(r"_(?!_)\w+", name)) and name not in DOCUMENTED


def defined_names(nodes):
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif isinstance(node, ast.Attribute) and spelled(node.value) in ("self", "cls"):
            yield node.attr


def attribute_names(nodes):
    for node in nodes:
        if isinstance(node, ast.Attribute):
            yield node.attr
        elif isinstance(node, ast.keyword) and node.arg:
            yield node.arg
        elif isinstance(node, ast.Call) and re.fullmatch("(get|set|has)attr", spelled(node.func)):
            yield str(getattr(node.args[1], "value", ""))


def trespasses(sources):
    trees = {file: list(ast.walk(ast.parse(source))) for file, source in sources.items()}
    ours = {name for file in trees.keys() - FENCES for name in defined_names(trees[file])}
    for file, nodes in trees.items():
        for name in dotted_names(nodes):
            library = next((each for each in MODULES if f"{name}.".startswith(f"{each}.")), None)
            # What follows a class is no module.
            path = re.sub(r"\.[A-Z].*", ".*", name).split(".")
            if library and file != MODULES[library][0]:
                module = ".".join(path[library.count(".") + 1 : -1])
                if "." in library or module not in ("", *MODULES[library][1].split()):
                    yield file, name
            if path[0] != "gpulab" and file not in FENCES and any(map(is_private, name.split("."))):
                yield file, name
        if file not in FENCES:
            yield from (
                (file, n) for n in attribute_names(nodes) if is_private(n) and n not in ours
            )
        for fences, pattern in ATTRIBUTES.items():
            if file not in fences.split() and (found := re.search(pattern, sources[file])):
                yield file, found[0]


def test_no_private_name_is_used_outside_its_fence():
    assert sorted(set(trespasses(files()))) == []


@pytest.mark.parametrize(
    "source",
    [
        "from numba.core import cgutils",
        "from numba import cuda",
        "import numba.np.ufunc_db",
        "import_module('zarr.core.sync')",
        "import dask.array as da; da.utils.meta_from_array",
        "import xarray as xr; xr.conventions.encode_cf_variable",
        "from dask import _task_spec",
        "import _thread",
        "import sys; sys._getframe()",
        "linecache.cache[file] = entry",
        "dispatcher._cache = ours",
        "dispatcher.overloads",
        "getattr(x, '_meta', None)",
        "njit(_nrt=False)",
    ],
)
def test_each_kind_of_use_is_noticed(source):
    assert list(trespasses({"new.py": source}))


def test_no_class_overrides_a_private_method_of_a_widgets():
    ipywidgets = pytest.importorskip("ipywidgets")
    theirs = {name for kind in ipywidgets.Tab.__mro__ for name in vars(kind)}
    for file, source in files().items():
        if file.startswith("notebook/"):
            assert (
                not set(filter(is_private, re.findall(r"    def (\w+)\(self", source))) & theirs
            ), file


def test_each_fenced_library_has_a_ceiling_above_the_version_in_use():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    listed = [*project["dependencies"], *extras["chunks"], *extras["webgpu"]]
    bounds = {each.name: each.specifier for each in map(Requirement, listed)}
    assert any(each.operator == "<" for each in SpecifierSet(project["requires-python"]))
    for name in (name for names in FENCES.values() for name in names):
        assert any(each.operator == "<" for each in bounds[name]), name
        with suppress(PackageNotFoundError):
            assert version(name) in bounds[name]
