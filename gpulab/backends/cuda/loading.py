"""Machine code that leaves the GPU some time after its `Image` is dropped.

An unload waits for the GPU. So the garbage collector, which runs anywhere, only notes the module.
"""

import gc
import io
import weakref
from typing import Any

from elftools.elf.elffile import ELFFile

from gpulab.backends.cuda import contexts, driver, streams
from gpulab.backends.cuda.images import Image

_LARGE_BYTES = 2**16

_shared: weakref.WeakValueDictionary[tuple, Image] = weakref.WeakValueDictionary()
_seen: weakref.WeakKeyDictionary[Image, set[int]] = weakref.WeakKeyDictionary()
_dropped: list[tuple[int, Any, bool]] = []  # a GPU, a module, and whether work may still use it


def loaded(cubin: bytes, device: int, *, may_wait: bool = True) -> Image:
    """The image of `cubin` on that GPU, which equal code shares.

    Whatever launches from it must hold it until that work is done. With `may_wait`, a new load
    first unloads the modules that were dropped.
    """
    if (image := _shared.get((cubin, device))) is None:
        if may_wait:
            unload_dropped(device)
        image = Image(cubin)
        with contexts.relaxed():
            weakref.finalize(image, _dropped.append, (device, image.module(device), False))
        _shared[cubin, device] = image
    return image


def unload_when_dropped(image: Image, device: int) -> None:
    """Marks the image to be unloaded once dropped, if its `__device__` variables are large.

    Other modules aren't worth the wait. Work in flight needn't hold the image, but a graph that
    captures one of its kernels must.
    """
    if device in _seen.setdefault(image, set()):
        return
    if _variable_bytes(image.cubin) >= _LARGE_BYTES:
        gc.collect()  # a module and its kernels refer to each other
        unload_dropped(device)
        weakref.finalize(image, _dropped.append, (device, image.module(device), True))
    _seen[image].add(device)


def unload_dropped(device: int) -> None:
    """Unloads the modules of dropped images, unless that would spoil a capture on this GPU."""
    while _dropped and not streams.captures(device):
        place, module, in_use = _dropped.pop()
        with contexts.current(place), contexts.relaxed():
            if in_use:
                contexts.synchronize(place)
            driver.api().cuModuleUnload(module)


def _variable_bytes(cubin: bytes) -> int:
    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    return sum(section["sh_size"] for section in sections if section.name.startswith(".nv.global"))
