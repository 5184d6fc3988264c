"""The machine code of plans, which stays on a GPU for as long as its `Image` lives.

Whatever launches a kernel from it must hold the image until that work is done.
"""

import weakref
from typing import Any

from gpulab.backends.cuda import contexts, driver, images, streams

_images: weakref.WeakValueDictionary[tuple, images.Image] = weakref.WeakValueDictionary()
_dropped: list[tuple[int, Any]] = []  # modules, each with its GPU


def loaded(cubin: bytes, device: int) -> images.Image:
    """Plans with equal code share one image."""
    if (image := _images.get((cubin, device))) is None:
        # An unload waits for the GPU, so the garbage collector, which runs anywhere, mustn't do it.
        while _dropped and not streams.captures(device):
            place, module = _dropped.pop()
            with contexts.current(place), contexts.relaxed():
                driver.api().cuModuleUnload(module)
        image = images.Image(cubin)
        with contexts.relaxed():
            weakref.finalize(image, _dropped.append, (device, image.module(device)))
        _images[cubin, device] = image
    return image
