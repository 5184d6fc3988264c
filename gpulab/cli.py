"""`gpulab lab` and `gpulab doctor`."""

import argparse
import os
import platform
import subprocess
import sys
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from gpulab import __version__
from gpulab.errors import Error
from gpulab.notebook.tutorials import DEFAULT_FOLDER, copy_tutorials

_PACKAGES = ("cuda-tile", "numpy", "ml-dtypes", "jupyterlab", "ipywidgets", "anywidget", "bokeh")
_GET_PYTORCH = 'Only gl.torch_op needs it. In gpulab\'s folder, run: pip install . "torch>=2.11"'


def lab(folder: Path, jupyter_options: list[str]) -> int:
    first = copy_tutorials(folder)
    command = [sys.executable, "-m", "jupyterlab", f"--ServerApp.root_dir={folder.resolve()}"]
    command.append(f"--LabApp.default_url=/lab/tree/{first.name}")
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--allow-root")
    if os.name == "posix":
        os.execv(sys.executable, command + jupyter_options)
    return subprocess.call(command + jupyter_options)


def _with_values(words: list[str]) -> list[str]:
    """Writes JupyterLab's `--name value` as `--name=value`, so that the value isn't taken for DIR."""
    joined: list[str] = []
    for word in words:
        last = joined[-1] if joined else ""
        if not word.startswith("-") and last.startswith("-") and _takes_a_value(last):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def _takes_a_value(option: str) -> bool:
    if "=" in option:
        return False
    from jupyterlab.labapp import LabApp

    return option.lstrip("-") not in {*LabApp.flags, "", "h", "help", "help-all", "version"}


def _extras() -> Iterator[tuple[str, str, str]]:
    """A row for each extra in the package's own metadata."""
    try:
        package = metadata.distribution("gpulab")
    except metadata.PackageNotFoundError:
        return
    requirements = [Requirement(line) for line in package.requires or ()]
    for extra in package.metadata.get_all("Provides-Extra", []):
        found, lacking = [], []
        for each in requirements:
            if (
                not each.marker
                or each.marker.evaluate()
                or not each.marker.evaluate({"extra": extra})
            ):
                continue
            try:
                version = metadata.version(each.name)
            except metadata.PackageNotFoundError:
                lacking.append(each.name)
                continue
            found.append(f"{each.name} {version}")
            if not each.specifier.contains(version, prereleases=True):
                lacking.append(f"{each.name}{each.specifier} ({version} is installed)")
        cure = f'Lacks {", ".join(lacking)}. In gpulab\'s folder, run: pip install ".[{extra}]"'
        yield ("absent", f"[{extra}]", cure) if lacking else ("ok", f"[{extra}]", ", ".join(found))


def _adapters() -> Iterator[tuple[str, str, str]]:
    from gpulab.backends.webgpu import adapters

    try:
        found, chosen = adapters.adapters(), adapters.chosen()
    except Error as error:
        yield "absent", "WebGPU", error.message
        return
    for place, each in enumerate(found):
        in_use = ', which device="webgpu" takes' * (place == chosen and len(found) > 1)
        yield "ok", "WebGPU", f"{each.name} ({each.kind}, through {each.api}){in_use}"


def _examine() -> Iterator[tuple[str, str, str]]:
    """Rows of (status, name, detail). The status "missing" means that gpulab can't work."""
    yield "ok", "Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    for package in _PACKAGES:
        try:
            yield "ok", package, metadata.version(package)
        except metadata.PackageNotFoundError:
            yield "missing", package, f"Run: pip install {package}"
    yield from _extras()
    try:
        yield "ok", "PyTorch", metadata.version("torch")
    except metadata.PackageNotFoundError:
        yield "absent", "PyTorch", _GET_PYTORCH
    try:
        from gpulab.backends.cuda import driver, gpus, headers, toolchain
        from gpulab.runtime import devices
    except ImportError as error:
        yield "missing", error.name or "a package", "In gpulab's folder, run: pip install ."
        return
    for names, find in (
        (toolchain.TOOLS, toolchain.require),
        (toolchain.LIBRARIES, toolchain.library),
    ):
        for name in names:
            try:
                yield "ok", name, find(name)
            except Error:
                yield "missing", name, toolchain.CURE
    if len(folders := headers.folders()) == len(headers.PACKAGES):
        yield "ok", "C++ headers", ", ".join(dict.fromkeys(folders))
    else:
        yield "absent", "C++ headers", toolchain.CURE
    if reason := devices.why_no_gpu():
        cure = "" if reason.endswith('"') else ". For a GPU, install NVIDIA's driver 580 or later"
        yield "absent", "GPU", f"{reason}{cure if driver.why_no_driver() else ''}"
    else:
        yield "ok", "GPU", f"{gpus.gpu(0).name} ({gpus.gpu(0).arch})"
    yield from _adapters()
    try:
        yield "ok", "gl.xp", devices.default_device().xp.__name__
    except Error as error:
        yield "missing", "gl.xp", str(error)


def doctor() -> int:
    rows = list(_examine())
    for status, name, detail in rows:
        print(f"{status:8} {name:13} {detail}")
    return int(any(status == "missing" for status, _, _ in rows))


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("gpulab", description="A Jupyter lab for GPU kernels.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    about = "copy the tutorials to DIR and open JupyterLab there; other --options go to JupyterLab"
    commands.add_parser("lab", help=about, description=about).add_argument(
        "folder", metavar="DIR", nargs="?", default=DEFAULT_FOLDER, type=Path
    )
    commands.add_parser("doctor", help="say what was found, what is missing and how to get it")
    options, rest = parser.parse_known_args(
        _with_values(sys.argv[1:] if arguments is None else arguments)
    )
    if rest and options.command != "lab":
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    try:
        return lab(options.folder, rest) if options.command == "lab" else doctor()
    except Error as error:
        print(f"gpulab: {error}", file=sys.stderr)
        return 1
