"""The CUDA backend."""

import sys
from contextlib import suppress

from gpulab.backends.cuda import driver, gpus
from gpulab.runtime.backend import Backend


class Cuda(Backend):
    name = "cuda"

    def device(self, index: int | None = None) -> gpus.Gpu:
        return gpus.gpu(driver.cupy().cuda.Device().id if index is None else index)

    def device_at(self, address: int) -> gpus.Gpu:
        """An empty array may have no address, and counts as on GPU 0."""
        first, cuda = gpus.gpu(0), driver.api()
        ordinal = cuda.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        if not address:
            return first
        return gpus.gpu(int(driver.checked(cuda.cuPointerGetAttribute(ordinal, address))))

    def why_unusable(self) -> str | None:
        return gpus.why_no_gpu()

    def fatal_error(self) -> str | None:
        return driver.fatal_error()

    def give_memory_back(self) -> None:
        if (cupy := sys.modules.get("cupy")) and not gpus.why_no_gpu():
            with suppress(RuntimeError):  # the context may be gone
                cupy.get_default_memory_pool().free_all_blocks()


BACKEND = Cuda()
