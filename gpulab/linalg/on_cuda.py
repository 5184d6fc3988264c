"""The choice of a CUDA kernel for a batch, and its launch."""

import threading
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from gpulab.backends.cuda import contexts, images, lifetimes, linking, results, streams
from gpulab.backends.cuda.functions import Function, Node
from gpulab.backends.cuda.launching import GpuCode
from gpulab.backends.cuda.native_call import MachineCode
from gpulab.backends.cuda.sharing import pinned_words
from gpulab.errors import Location
from gpulab.runtime.call import written_tensors

if TYPE_CHECKING:
    from gpulab.linalg.calls import BatchCall

MAX_LANES = 32  # up to this n, a matrix takes part of one warp
_SMALL_THREADS = 128  # as in small.cu
_TILE, _TILE_THREADS = 64, 256  # as in large.cu
_own = threading.local()


@cache
def _text(file: str) -> str:
    return "".join(linking.packaged(__package__, name) for name in ("common.cu", file))


@cache
def image(file: str, dtype: np.dtype, lanes: int, arch: str) -> images.Image:
    options = [f"-DREAL={'float' if dtype == np.float32 else 'double'}", f"-DLANES={lanes}"]
    return linking.build(_text(file), arch=arch, file=file, options=options)


class Source(NamedTuple):
    """One of the kernels, for one dtype."""

    file: str
    name: str
    dtype: np.dtype
    lanes: int = 0

    def origin(self) -> Location:
        return Location(
            self.file, _text(self.file).partition(f" {self.name}(Matrices")[0].count("\n") + 1
        )

    def machine_code(self, arch: str) -> MachineCode:
        lines = enumerate(_text(self.file).splitlines(), 1)
        source = {Location(self.file, number): text for number, text in lines}
        return MachineCode(image(self.file, self.dtype, self.lanes, arch).cubin, self.name, source)


class Choice(NamedTuple):
    """A kernel with its launch. Its blocks wait for each other through `counters` zeroed ints."""

    source: Source
    grid: tuple[int, ...]
    threads: int
    counters: int = 0


def _lanes(n: int) -> int:
    return max(1 << (n - 1).bit_length(), 2)


def for_factors(count: int, n: int, dtype: np.dtype) -> Choice:
    if n <= MAX_LANES:
        blocks = -(-count * _lanes(n) // _SMALL_THREADS)
        return Choice(Source("small.cu", "factor", dtype, _lanes(n)), (blocks,), _SMALL_THREADS)
    if n <= _TILE:
        return Choice(Source("large.cu", "factor_one", dtype), (count,), _TILE_THREADS)
    side = -(-n // _TILE)
    tiles = count * side * (side + 1) // 2
    return Choice(Source("large.cu", "factor", dtype), (tiles,), _TILE_THREADS, 1 + count * side)


def for_solves(count: int, n: int, sides: int, dtype: np.dtype) -> Choice:
    if n <= MAX_LANES:
        blocks = -(-count * _lanes(n) // _SMALL_THREADS)
        grid = blocks, min(sides, -(-4096 // blocks))  # few matrices share out their many sides
        return Choice(Source("small.cu", "solve", dtype, _lanes(n)), grid, _SMALL_THREADS)
    return Choice(Source("large.cu", "solve", dtype), (count * sides,), min(-(-n // 64) * 32, 512))


class _Kernels(GpuCode):
    def __init__(self, call: "BatchCall") -> None:
        super().__init__(call.owners, call.device.index)
        self.queue = self._queue
        self.written = written_tensors(call)
        choice, (file, name, dtype, lanes) = call.choice, call.choice.source
        code = image(file, dtype, lanes, call.device.arch)
        formats = ["4q"] * (len(call.arrays) - 1) + ["q"] * 5
        with call.device.current(), contexts.relaxed():
            self._work = Function(code.function(name, self.device), formats, (choice.threads,))
            if choice.counters:
                self._clear = Function(code.function("clear", self.device), "qq", (_TILE_THREADS,))

    def nodes(self, call: "BatchCall", flag: int = 0) -> list[Node]:
        arrays = call.arrays
        words: list[int] = []
        for array, steps in zip(arrays, call.steps, strict=False):
            words += array.address, *steps
        words += arrays[-1].address, call.count, call.n, call.sides if len(arrays) > 2 else flag
        if not (count := call.choice.counters):
            return [Node(self._work, call.grid, (*words, 0), call)]
        counters = call.device.xp.empty(count, "i4")
        return [
            Node(self._clear, (-(-count // _TILE_THREADS),), (counters.data.ptr, count), counters),
            Node(self._work, call.grid, (*words, counters.data.ptr), call),
        ]

    def _queue(self, call: "BatchCall", stream: int, early: bool = False) -> None:
        flag, address = _flag() if call.check else (None, 0)
        if not call.choice.counters:
            nodes = self.nodes(call, address)
        else:
            with call.device.current(), results.cupy_stream(stream):
                nodes = self.nodes(call, address)
                if streams.is_capturing(stream):
                    lifetimes.keep(stream, nodes[0].owner)
        for node in nodes:
            node.function.launch(node, stream)
        if flag is not None:
            streams.finish(stream)
            call.failed = bool(flag[0])


_loaded: dict[tuple, _Kernels] = {}


def loaded(call: "BatchCall") -> _Kernels:
    key = call.choice.source, call.block, call.device, *map(type, call.owners)
    return _loaded.get(key) or _loaded.setdefault(key, _Kernels(call))


def _flag() -> tuple[Any, int]:
    """This thread's zeroed word of pinned memory, which a failed matrix sets, and its address."""
    if not hasattr(_own, "flag"):
        _own.flag = (word := pinned_words(1)), word.ctypes.data
    _own.flag[0][0] = 0
    return _own.flag
