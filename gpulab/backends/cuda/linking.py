"""CUDA C++ and LTO-IR into a cubin, with no GPU."""

import json
import linecache
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache as memoize
from importlib.resources import files
from pathlib import Path

from cuda import pathfinder
from cuda.bindings import nvjitlink, nvrtc

from gpulab import cache, forking
from gpulab.backends.cuda import architectures
from gpulab.backends.cuda.images import Image
from gpulab.errors import CompileError, DeviceError, Location

_ERROR = re.compile(
    r"^(?:(.+?)\((\d+)\): |(At end of source): )?(?:catastrophic )?error(?: #[\w-]+)?\s*: (.*)",
    re.M,
)
_UNCLOSED = re.compile(r'^At end of source: error.*"}"\n(.+?)\((\d+)\): note.*"{"', re.M)
_ANGLED = re.compile(r"^[ \t]*#[ \t]*include[ \t]*<(\w[\w/-]*(?:\.\w+)?)>", re.M)
_OUTSIDE_TEXT = re.compile(r"include|import|embed|__DATE__|__TIME")
_OUTSIDE_FLAG = re.compile(r"(^|\s)(-I|@)|include|header|pch|options-file|optf|__DATE__|__TIME")
_SHARED = re.compile(r"too much shared data \((0x\w+) bytes, (0x\w+) max")
_CONSTANT = re.compile(r"too much global constant data \((0x\w+) bytes, (0x\w+) max")
_UNDEFINED = re.compile(r"(?:Undefined reference to|Unresolved extern function) '([^']+)'")


class Unresolved(CompileError):
    """The code calls a function that nothing defines. `message` is its linker symbol."""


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
    cubin = link([unit.code, *ltoir], arch, lto=True) if ltoir else unit.code
    if not ltoir and "-rdc=true" in options:
        cubin = link([cubin, *(text.encode() + b"\0" for text in ptx)], arch, lto=False)
    return Image(cubin, arch, unit.symbols, unit.log)


@forking.unforked()
def translate(
    source: str, arch: str, file: str, names: Sequence[str], flags: Sequence[str], ptx: bool = False
) -> Unit:
    """NVRTC alone. The code is PTX with `ptx`, LTO-IR if `flags` has -dlto, and else a cubin."""
    target = architectures.architecture(arch).name.replace("sm", "compute" if ptx else "sm")
    flags = [f"-arch={target}", "-std=c++20", "-lineinfo", *flags]
    headers = _headers(source, flags)
    key = cache.key("nvrtc", _versions(), source, file, list(names), flags, headers)
    if headers is not None and (stored := cache.load(key)):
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
        encoded = [flag.encode() for flag in (*flags, *_include_flags())]
        [status] = nvrtc.nvrtcCompileProgram(program, len(encoded), encoded)
        log = output("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise _failure(log or status.name, file)
        symbols = {n: nvrtc.nvrtcGetLoweredName(program, n.encode())[1].decode() for n in names}
        code = output("PTX" if ptx else "LTOIR" if "-dlto" in flags else "CUBIN")
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    if headers is not None:
        cache.store(key, json.dumps([symbols, log]).encode() + b"\n" + code)
    return Unit(code, symbols, log)


def _headers(source: str, flags: Sequence[str]) -> list[tuple] | None:
    """The path, size and date of each header, if all are the toolkit's and nothing else is read.

    NVRTC doesn't say which files it read, so any other source can't be cached.
    """
    text = re.sub(r"\\\s*\n", "", source)
    if _OUTSIDE_TEXT.search(_ANGLED.sub("", text)) or any(map(_OUTSIDE_FLAG.search, flags)):
        return None
    found = []
    for name in _ANGLED.findall(text):
        paths = [path for flag in _include_flags() if (path := Path(flag[2:], name)).is_file()]
        if not paths:
            return None
        found += [(str(path), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return found


@forking.unforked()
def link(objects: Sequence[bytes], arch: str, *, lto: bool, options: Sequence[str] = ()) -> bytes:
    """nvJitLink alone: a cubin from LTO-IR, or without `lto` from PTX and relocatable cubins."""
    key = cache.key("nvjitlink", _versions(), arch, lto, list(objects), list(options))
    if stored := cache.load(key):
        return stored
    flags = [f"-arch={arch}", "-lineinfo", *(["-lto"] * lto), *options]
    handle = nvjitlink.create(len(flags), flags)
    try:
        for number, data in enumerate(objects):
            kind = nvjitlink.InputType.LTOIR if lto else nvjitlink.InputType.ANY
            nvjitlink.add_data(handle, kind, data, len(data), f"object{number}")
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
    except nvjitlink.nvJitLinkError as error:
        log = bytearray(nvjitlink.get_error_log_size(handle))
        nvjitlink.get_error_log(handle, log)
        raise _failure(log.rstrip(b"\0").decode(errors="replace") or str(error)) from None
    finally:
        nvjitlink.destroy(handle)
    cache.store(key, bytes(cubin))
    return bytes(cubin)


def _failure(log: str, file: str = "") -> CompileError:
    if found := _UNDEFINED.search(log):
        return Unresolved(found[1])
    if found := _SHARED.search(log):
        return CompileError(
            f"A kernel declares {int(found[1], 16):,} B of shared memory, and the limit is "
            f"{int(found[2], 16):,}. For more, use `extern __shared__` and give the size at the launch."
        )
    if found := _CONSTANT.search(log):
        return CompileError(
            f"Global arrays and `__constant__` data take {int(found[1], 16):,} B, and the GPU's "
            f"limit is {int(found[2], 16):,}. Pass the large ones as arguments."
        )
    if not (found := _ERROR.search(log)):
        return CompileError(log.strip()[:300])
    place = Location(found[1], int(found[2])) if found[1] else None
    # What follows a missing brace is misread, so the errors there are only its symptoms.
    if brace := _UNCLOSED.search(log):
        opened = Location(brace[1], int(brace[2]))
        if place is None or (place.file == opened.file and place.line >= opened.line):
            also = f" The first error is on line {place.line}: {found[4]}." if place else ""
            return CompileError(
                f'A "}}" is missing: this line\'s "{{" is never closed.{also}', opened
            )
    if found[3]:
        last = "".join(linecache.getlines(file)).rstrip().count("\n") + 1
        return CompileError(f"{found[4]} at the end of the source", Location(file, last))
    return CompileError(found[4], place)


@memoize
def _versions() -> tuple:
    try:
        return tuple(nvrtc.nvrtcVersion()[1:]), tuple(nvjitlink.version())
    except RuntimeError as error:
        raise DeviceError(
            f"NVRTC or nvJitLink is missing ({str(error).splitlines()[0]}). "
            "Run: pip install nvidia-cuda-nvrtc nvidia-nvjitlink"
        ) from None


@memoize
def _include_flags() -> list[str]:
    folders = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return [f"-I{folder}" for folder in folders if folder]
