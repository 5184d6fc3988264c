"""CUDA C++ and LTO-IR into a cubin, with no GPU."""

import json
import re
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from cuda.bindings import nvrtc

from gpulab import cache, forking
from gpulab.backends.cuda import architectures, headers, toolchain
from gpulab.backends.cuda.diagnostics import Unresolved as Unresolved
from gpulab.backends.cuda.diagnostics import failure
from gpulab.backends.cuda.images import Image


@dataclass(frozen=True)
class Unit:
    """NVRTC's output. `symbols` maps each of the name expressions to its linker symbol."""

    code: bytes
    symbols: dict[str, str]
    log: str


def packaged(package: str, name: str) -> str:
    """The text of a .cu file that ships with gpulab."""
    return (files(package) / name).read_text()


def build(
    source: str,
    *,
    arch: str = architectures.DEFAULT,
    ltoir: Sequence[bytes] = (),
    ptx: Sequence[str] = (),
    file: str = "source.cu",
    names: Sequence[str] = (),
    options: Sequence[str] = (),
) -> Image:
    """Compiles `source`, and inlines the functions that `ltoir` defines. Cached on disk.

    `file` is what errors call the source. `names` are C++ names of kernels, as "scale<float>",
    which `Image.function` then knows. `options` go to NVRTC. With -rdc=true among them and no
    `ltoir`, the code can call through pointers from other modules, and `ptx` is linked in.
    """
    unit = translate(source, arch, file, names, [*options, *(["-dlto", "-rdc=true"] * bool(ltoir))])
    late = _for_the_link(options)
    cubin = link([unit.code, *ltoir], arch, lto=True, options=late) if ltoir else unit.code
    if not ltoir and "-rdc=true" in options:
        cubin = link([cubin, *(text.encode() + b"\0" for text in ptx)], arch, lto=False)
    return Image(cubin, arch, unit.symbols, unit.log)


def _for_the_link(options: Sequence[str]) -> list[str]:
    """With LTO the link makes the machine code, so it needs the flags that NVRTC would use for that."""
    found = re.findall(
        r"(?<!\S)--?(fmad|ftz|prec-div|prec-sqrt|maxrregcount)[= ]+(\w+)", " ".join(options)
    )
    return [
        f"-{name}={value}"
        if name == "maxrregcount"
        else f"-Xnvvm=-{name.replace('fmad', 'fma')}={int(value == 'true')}"
        for name, value in dict(found).items()
    ]


@forking.unforked()
def translate(
    source: str, arch: str, file: str, names: Sequence[str], flags: Sequence[str], ptx: bool = False
) -> Unit:
    """Runs NVRTC. It gives PTX with `ptx`, LTO-IR if `flags` has -dlto, and otherwise a cubin."""
    target = architectures.architecture(arch).name.replace("sm", "compute" if ptx else "sm")
    flags = [f"-arch={target}", "-std=c++20", "-lineinfo", *flags]
    included = headers.stamps(source, flags)
    key = cache.key(
        "nvrtc", cache.stamp(toolchain.library("nvrtc")), source, file, [*names], flags, included
    )
    if included is not None and (stored := cache.load(key)):
        notes, _, code = stored.partition(b"\n")
        return Unit(code, *json.loads(notes))
    program = nvrtc.nvrtcCreateProgram(source.encode(), file.encode(), 0, [], [])[1]

    def output(kind: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{kind}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{kind}")(program, data)
        return bytes(data)

    try:
        for name in names:
            nvrtc.nvrtcAddNameExpression(program, name.encode())
        encoded = [flag.encode() for flag in (*flags, *(f"-I{f}" for f in headers.folders()))]
        [status] = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise failure(log or status.name, file)
        symbols = {n: nvrtc.nvrtcGetLoweredName(program, n.encode())[1].decode() for n in names}
        code = output("PTX" if ptx else "LTOIR" if "-dlto" in flags else "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if included is not None:
        cache.store(key, json.dumps([symbols, log]).encode() + b"\n" + code)
    return Unit(code, symbols, log)


def link(objects: Sequence[bytes], arch: str, *, lto: bool, options: Sequence[str] = ()) -> bytes:
    """A cubin from LTO-IR, or without `lto` from PTX and relocatable cubins.

    `options` go to nvlink with `lto`, and else to ptxas. Those two are as new as the NVVM that
    Numba's code comes from. nvJitLink, which PyTorch pins, may be too old to read that code.
    """
    generator = toolchain.library("nvvm") if lto else toolchain.require("ptxas")
    tools = cache.stamp(generator), cache.stamp(toolchain.require("nvlink"))
    key = cache.key("nvlink", tools, arch, lto, list(objects), list(options))
    if stored := cache.load(key):
        return stored
    run = lambda tool, *words: toolchain.run(tool, f"-arch={arch}", *words, explain=failure)
    with tempfile.TemporaryDirectory() as name:
        folder, inputs, flags = Path(name), [], []
        for number, data in enumerate(objects):
            inputs.append(path := folder / f"object{number}.{'ltoir' if lto else 'cubin'}")
            if lto or data.startswith(b"\x7fELF"):
                path.write_bytes(data)
            else:
                (text := path.with_suffix(".ptx")).write_bytes(data.rstrip(b"\0"))
                run("ptxas", "-c", "-lineinfo", *options, text, "-o", path)
        if lto:
            # nvlink looks for the library by this name, which the wheel doesn't have.
            (folder / "lib64").mkdir()
            (folder / "lib64" / "libnvvm.so").symlink_to(generator)
            flags = ["-lto", f"-nvvmpath={folder}", "-Xptxas=-lineinfo", *options]
        run("nvlink", *flags, *inputs, "-o", folder / "linked")
        cubin = (folder / "linked").read_bytes()
    cache.store(key, cubin)
    return cubin
