"""NVIDIA's compilers and tools: finding them, and assembling bytecode into a cubin."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache as memoize
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path
from typing import Any

import psutil
from cuda import pathfinder

from gpulab import cache, cores, forking
from gpulab.backends.cuda.diagnostics import TOO_MUCH_SHARED
from gpulab.errors import CompileError, DeviceError, Location
from gpulab.tileir.identity import identity_of

TOOLS = ("tileiras", "tileirdisasm", "nvdisasm", "ptxas", "nvlink")
LIBRARIES = ("nvrtc", "nvvm")
CURE = "In gpulab's folder, run: pip install ."  # it knows which versions go together
_TIMEOUT_S = 300.0
_ERROR = re.compile(r'(?:"(?P<file>[^"]+)":(?P<line>\d+):\d+.*?)?error\s*:\s*(?P<message>.*)')
# tileiras drops what its ptxas has said.
_CAUSES = {
    "failed to compile Tile IR program": ". It gives no reason. A known cause is tiles that need "
    "more shared memory than a block may have, so try smaller ones."
}


@dataclass(frozen=True)
class Binary:
    """An assembled kernel. `remarks` is the assembler's report, in YAML.

    The report and the cubin may be cached from the same kernel in another place, such as an earlier
    run of its cell. `moved` maps each line that they name to the kernel's present line.
    """

    bytecode: bytes
    cubin: bytes
    remarks: str
    moved: dict[Location, Location] = field(default_factory=dict)

    def line(self, file: str, number: int) -> Location:
        return self.moved.get(compiled := Location(file, number), compiled)


@memoize
def find(tool: str) -> str | None:
    """NVIDIA's wheels come first, then PATH, then CUDA_HOME."""
    wheels = find_spec("nvidia")
    folders = [
        os.path.join(root, "cu13", "bin")
        for root in (wheels and wheels.submodule_search_locations) or ()
    ]
    folders += [
        os.environ.get("PATH", ""),
        os.path.join(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin"),
    ]
    return shutil.which(tool, path=os.pathsep.join(folders))


def require(tool: str) -> str:
    if (path := find(tool)) is None:
        raise DeviceError(f"{tool} is missing. {CURE}")
    return path


@memoize
@forking.unforked()
def library(name: str) -> str:
    """The file that cuda-bindings and Numba load for one of `LIBRARIES`."""
    try:
        return pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except pathfinder.DynamicLibNotFoundError:
        raise DeviceError(f"lib{name} is missing. {CURE}") from None


@forking.unforked()
def run(
    tool: str,
    *arguments: str | Path,
    timeout_s: float = _TIMEOUT_S,
    explain: Callable[[str], CompileError] | None = None,
) -> str:
    """Runs a tool and returns its output. On failure, `explain` makes the error from its stderr."""
    path = require(tool)
    # With these set, a tool would take its parts from another version of the toolkit.
    environment = {k: v for k, v in os.environ.items() if k not in ("CUDA_HOME", "CUDA_PATH")}
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "errors": "replace"}
    with subprocess.Popen(
        [path, *arguments], env=environment, encoding="utf-8", **pipes
    ) as process:
        try:
            output, said = process.communicate(timeout=timeout_s)
        except subprocess.TimeoutExpired:
            cure = " Use smaller tiles." * (tool == "tileiras")
            raise CompileError(f"{tool} took more than {timeout_s:g} s.{cure}") from None
        finally:
            if process.returncode is None:
                _end(process.pid)
    if process.returncode and explain and said:
        raise explain(said)
    if process.returncode:
        raise _failure(tool, said, process.returncode)
    return output


def _end(pid: int) -> None:
    """Kills a process and its children: tileiras's ptxas could hold a core for many minutes."""
    with suppress(psutil.NoSuchProcess):
        for each in [root := psutil.Process(pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                each.kill()


def run_on(tool: str, data: bytes, *flags: str) -> str:
    """A tool's output for `data`, cached on disk: nvdisasm takes half a second just to start."""
    key = cache.key("listing", cache.stamp(require(tool)), flags, data)
    if (stored := cache.load(key)) is None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "input").write_bytes(data)
            stored = run(tool, *flags, Path(folder, "input")).encode()
        cache.store(key, stored)
    return stored.decode()


def _failure(tool: str, output: str, status: int) -> CompileError:
    if sizes := TOO_MUCH_SHARED.search(output):
        needed, limit = (int(size, 16) for size in sizes.groups())
        return CompileError(
            f"The kernel needs {needed:,} B of shared memory, and a block may have {limit:,}. "
            "Use smaller tiles."
        )
    if error := _ERROR.search(output):
        location = Location(error["file"], int(error["line"])) if error["file"] else None
        message = error["message"].strip()
        return CompileError(f"{tool}: {message}{_CAUSES.get(message, '')}", location)
    return CompileError(f"{tool} failed with status {status}. {output.strip()[-300:]}")


@memoize
def compiler_version() -> str:
    found = re.search(r"V(\d+\.\d+\.\d+)", report := run("tileiras", "--version"))
    return found[1] if found else report.strip()


@memoize
def _companions() -> list[tuple]:
    """Stamps of the ptxas and NVVM beside tileiras, which it runs. pip may update each alone."""
    root = Path(require("tileiras")).resolve().parent.parent
    files = (root / name for name in ("bin/ptxas", "lib/libnvvm.so.4", "nvvm/lib64/libnvvm.so"))
    return [cache.stamp(file) for file in files if file.exists()]


def compiler_pool() -> ThreadPoolExecutor:
    """A thread for each core, each to wait for a compiler process."""
    return ThreadPoolExecutor(cores.count())


def assemble(bytecode: bytes, arch: str, level: int, timeout_s: float = _TIMEOUT_S) -> Binary:
    """Threads may call this at once: the work is done in a process of its own."""
    identity = identity_of(bytecode)
    key = cache.key("cubin", compiler_version(), _companions(), arch, level, identity.digest)
    if (stored := cache.load(key)) is None:
        with tempfile.TemporaryDirectory() as folder:
            source, output, report = (Path(folder, name) for name in ("input", "cubin", "remarks"))
            source.write_bytes(bytecode)
            flags = [f"--gpu-name={arch}", f"-O{level}", "--lineinfo", "--remarks=all"]
            flags += ["--remark-format=yaml", f"--remarks-output-file={report}"]
            run("tileiras", source, "-o", output, *flags, timeout_s=timeout_s)
            lines = json.dumps([(each.file, each.line) for each in identity.lines]).encode()
            remarks = report.read_bytes() if report.exists() else b""
            stored = b"\0".join([lines, remarks, output.read_bytes()])
        cache.store(key, stored)
    lines, remarks, cubin = stored.split(b"\0", 2)
    moved = dict(zip(starmap(Location, json.loads(lines)), identity.lines, strict=True))
    return Binary(bytecode, cubin, remarks.decode(errors="replace"), moved)
