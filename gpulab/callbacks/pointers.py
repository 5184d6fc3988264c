"""Builds a device function that a kernel of any other module can call through a pointer.

Such a function runs on what the calling kernel was launched with: its registers, its constant
banks and its stack. None of them was sized or filled for the function.
"""

import io
import re
from typing import Any
from weakref import WeakValueDictionary

from elftools.elf.elffile import ELFFile

from gpulab.backends.cuda import contexts, cubin, gpus, images, linking, streams
from gpulab.backends.cuda.functions import stack_bytes
from gpulab.callbacks.python_code import PythonCode, declaration
from gpulab.errors import CompileError, DeviceError

_TAKER = "take_address"
_OPTIONS = (
    "-maxrregcount=24",  # every kernel that makes a call has this many
    "--disable-optimizer-constants",  # literals stay in the code, and out of a bank
)
_DEFAULT_STACK_BYTES = 1024  # CUDA's, which a foreign kernel may use for itself
_LINK_IT = "Link it instead: gl.CudaModule(source, link={...})."

# The gl.cfunc at each address that has been given out. Its effects are known, unlike an address's.
at_address: "WeakValueDictionary[int, Any]" = WeakValueDictionary()
_deepest: dict[int, int] = {}  # the most stack that a loaded function needs, on each GPU


def addressable(code: PythonCode, signature: Any, arch: str) -> images.Image:
    """Linked without LTO, which would make the pointer an index into its own module."""
    source = f"#define DECLARATION {declaration(signature, 'callback')}\n"
    source += linking.packaged(__package__, "address.cu")
    taker = linking.translate(source, arch, "address.cu", (), ["-rdc=true"]).code
    # Numba keeps global arrays in constant memory, where the calling kernel has its own data.
    ptx = re.sub(r"\.const\b", ".global", code.ptx(signature, "callback", arch))
    linked = linking.link([taker, ptx.encode() + b"\0"], arch, lto=False, options=_OPTIONS)
    if cubin.stack_bytes(linked, _TAKER) is None:
        raise CompileError(
            f"{code.name} is recursive, so the stack that a call through a pointer needs can't be "
            "known. Write it as a loop.",
            code.definition,
        )
    if _has_constant_bank(linked):
        raise CompileError(
            f"{code.name} needs constant memory on {arch}, which a call through a pointer "
            f"can't reach. {_LINK_IT}",
            code.definition,
        )
    return images.Image(linked, arch)


def _has_constant_bank(linked: bytes) -> bool:
    """Bank 0 holds a kernel's arguments, and what the driver gives to every kernel alike."""
    sections = ELFFile(io.BytesIO(linked)).iter_sections()
    return any(re.match(r"\.nv\.constant[1-9]", each.name) and each["sh_size"] for each in sections)


def load(image: images.Image, device: int) -> int:
    """The function's address on that GPU."""
    with contexts.current(device):
        _reserve(own := cubin.stack_bytes(image.cubin, _TAKER) or 0, device)
        _deepest[device] = max(_deepest.get(device, 0), own)
        image.run(_TAKER, (1,), 1, found := gpus.gpu(device).xp.empty(1, "u8"), 0)
        return int(found.get()[0])


def make_room(device: int, caller_bytes: int = _DEFAULT_STACK_BYTES) -> None:
    """Lets a kernel with that much stack of its own call any function that has been loaded."""
    if deepest := _deepest.get(device):
        with contexts.current(device):
            _reserve(caller_bytes + deepest, device)


def _reserve(size: int, device: int) -> None:
    if size <= stack_bytes():
        return
    streams.refuse_capture(
        "Growing the stack for a cfunc", device, "Make one call before the capture."
    )
    if size > stack_bytes(size):
        raise DeviceError(
            f"A call through a pointer needs {size:,} B of stack for each thread, which the GPU "
            f"refused. {_LINK_IT}"
        )
