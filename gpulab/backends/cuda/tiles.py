"""Assembles a tile kernel, and launches it with cuTile's calling convention."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from gpulab.backends.cuda import contexts, driver, loading, streams, toolchain
from gpulab.backends.cuda.driver import checked
from gpulab.backends.cuda.functions import Function, Node, format_of
from gpulab.backends.cuda.images import Image
from gpulab.backends.cuda.launching import GpuCode
from gpulab.errors import CompileError, LaunchError
from gpulab.frontend import cutile
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir.container import in_cutile
from gpulab.tileir.reader import Impossible

# A plan holds its code for as long as its work lasts. A plain launch has no time for that, and its
# work, or a graph that captured it, may outlast the kernel. So such code stays loaded.
_launched: set[Image] = set()


def binary_of(call: TileCall, arch: str, **limits: float) -> toolchain.Binary:
    build = call.kernel.build()

    def assemble() -> toolchain.Binary:
        level = cutile.for_target(build.hints.get("opt_level"), arch)
        bytecode = build.bytecode(call.binding, arch)
        try:
            return toolchain.assemble(bytecode, arch, 3 if level is None else level, **limits)
        except CompileError as error:
            _explain(call)
            known = error.location and not in_cutile(error.location.file)
            raise CompileError(
                error.message, error.location if known else build.definition
            ) from None

    return build.once(("binary", call.binding.key, arch), assemble)


def adopt(call: TileCall, arch: str, binary: toolchain.Binary) -> None:
    """Takes what another process compiled."""
    call.kernel.build().once(("binary", call.binding.key, arch), lambda: binary)


def _explain(call: TileCall) -> None:
    """Raises the IR reader's error, if any: it knows the line of mistakes that tileiras doesn't."""
    try:
        call.program()
    except Impossible as error:
        raise CompileError(error.message, error.location) from None
    except CompileError:
        return  # our reader lacks an op, which is no mistake of the kernel's


class TileCode(GpuCode):
    """A tile kernel that is loaded on a GPU.

    A list is passed as a table in GPU memory, with a row for each array, and the count of rows.
    """

    def __init__(self, call: TileCall) -> None:
        super().__init__(call.owners, call.device.index)
        arch, words = call.device.arch, call.words
        image = loading.loaded(binary_of(call, arch).cubin, self.device, may_wait=False)
        with contexts.current(self.device), contexts.relaxed():
            handle = image.function(call.kernel.build().symbol, self.device)
        self.may_start_early = int(arch.removeprefix("sm_")) >= 90
        # The driver takes a tile kernel's threads from its code.
        formats = [*map(format_of, _with_tables(words, lambda _: 0))]
        self._function, self.queue = Function(handle, formats, owner=image), self._queue_first

    def _queue_first(self, call: TileCall, stream: int, early: bool = False) -> None:
        _launched.add(self._function.owner)
        takes_list = any(isinstance(word, tuple) for word in call.words)
        self.queue = self._queue_with_lists if takes_list else self._function.launch
        self.queue(call, stream, early)

    def _queue_with_lists(self, call: TileCall, stream: int, early: bool = False) -> None:
        if streams.is_capturing(stream):
            raise LaunchError(
                "A CUDA graph can't capture a launch that takes a list of arrays. Pass a tuple, which "
                "takes only constant indices, or record the launch with gl.Graph.record and capture its plan."
            )
        cuda, tables = driver.api(), []

        def send(rows: np.ndarray) -> int:
            tables.append(
                checked(cuda.cuMemAllocFromPoolAsync(rows.nbytes, _pool(self.device), stream))
            )
            checked(cuda.cuMemcpyHtoDAsync(tables[-1], rows.ctypes.data, rows.nbytes, stream))
            return int(tables[-1])

        with contexts.current(self.device):
            self._function.launch(
                Node(self._function, call.grid, _with_tables(call.words, send)), stream, early
            )
            for table in tables:
                checked(cuda.cuMemFreeAsync(table, stream))

    def nodes(self, call: TileCall) -> list[Node]:
        tables = []

        def send(rows: np.ndarray) -> int:
            tables.append(driver.cupy().asarray(rows))
            return tables[-1].data.ptr

        return [Node(self._function, call.grid, _with_tables(call.words, send), (call, tables))]


def _with_tables(words: Sequence[Any], send: Callable[[np.ndarray], int]) -> list[Any]:
    flat = []
    for word in words:
        flat += [send(np.array(word, "i8")), len(word)] if isinstance(word, tuple) else [word]
    return flat


@cache
def _pool(device: int) -> Any:
    """A memory pool for lists' tables. The default pool would give its memory back at each wait."""
    cuda = driver.api()
    properties = cuda.CUmemPoolProps()
    properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device
    pool = checked(cuda.cuMemPoolCreate(properties))
    kept = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
    checked(cuda.cuMemPoolSetAttribute(pool, kept, cuda.cuuint64_t(2**26)))
    return pool
