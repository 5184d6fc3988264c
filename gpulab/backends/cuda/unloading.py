"""Gives back the memory of modules with large `__device__` variables, once nothing can use them.

Other modules stay loaded: they are small, and an unload has to wait for the GPU.
"""

import gc
import io
import weakref
from typing import Any

from elftools.elf.elffile import ELFFile

from gpulab.backends.cuda import contexts, driver, images, streams

_LARGE_BYTES = 2**16

_loaded: weakref.WeakKeyDictionary[images.Image, set[int]] = weakref.WeakKeyDictionary()
_dropped: list[tuple[int, Any]] = []  # each with its GPU


def load(image: images.Image, device: int) -> None:
    """Loads the image, after unloading the large ones that were dropped.

    A graph that captures one of its kernels must hold the image.
    """
    if device in _loaded.setdefault(image, set()):
        return
    if _variable_bytes(image.cubin) >= _LARGE_BYTES:
        if not streams.captures(device):
            _unload_dropped()
        weakref.finalize(image, _dropped.append, (device, image.module(device)))
    _loaded[image].add(device)


def _variable_bytes(cubin: bytes) -> int:
    sections = ELFFile(io.BytesIO(cubin)).iter_sections()
    return sum(section["sh_size"] for section in sections if section.name.startswith(".nv.global"))


def _unload_dropped() -> None:
    gc.collect()  # a module and its kernels refer to each other
    while _dropped:
        device, module = _dropped.pop()
        contexts.synchronize(device)
        with contexts.current(device):
            driver.checked(driver.api().cuModuleUnload(module))
