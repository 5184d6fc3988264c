"""The compiler to WGSL. It knows what fits an adapter, and nothing of what is fast there."""

from itertools import compress

import numpy as np

from gpulab import __version__
from gpulab.backends.webgpu.adapters import wgpu
from gpulab.backends.webgpu.backend import WebGpuDevice
from gpulab.backends.webgpu.launching import submission_for
from gpulab.errors import CompileError
from gpulab.measure.auto.pool import Pool, scaled_work, shapes_of
from gpulab.measure.auto.sizes import TileSizes
from gpulab.measure.auto.work import work_of
from gpulab.measure.compilers import TunedCompiler
from gpulab.measure.occupancy import WARP
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind

_WARPS = "num_worker_warps"  # the only hint that changes a shader
_USUAL_WARPS = 8
_MAX_WORDS = 256  # of one tile, for each thread
_LEAST_IN_A_PRODUCT = 8  # with a shorter side, little of what is loaded is used twice
# The search starts near the call's own sizes, and near these words for each thread, without and
# with a product.
_LIKELY_WORDS = (8, 32)
_DOUBT = 1.05  # the factor in a guess, for each doubling from there


class WgslCompiler(TunedCompiler):
    def __init__(self, device: WebGpuDevice) -> None:
        self._capabilities = device.capabilities

    def version(self) -> str:
        return f"gpulab {__version__}, wgpu {wgpu().__version__}"

    def hints(self, multiplies: bool) -> dict[str, tuple[int | None, ...]]:
        most = self._capabilities.threads // WARP
        return {_WARPS: (None, *(n for n in (2, 4, 8, 16) if n <= most))}

    def pool(self, sizes: TileSizes) -> Pool:
        call = sizes.call
        multiplies = bool(work_of(call).of_kind(Kind.MATMUL))
        own = call.kernel.hints.get(_WARPS)
        own = own if isinstance(own, int) else None
        others = () if _WARPS in call.args else self.hints(multiplies)[_WARPS]
        choices = list(dict.fromkeys([own, *others]))
        shapes, blocks = shapes_of(sizes, _LEAST_IN_A_PRODUCT if multiplies else 1)
        doublings, many = scaled_work(sizes, shapes, blocks, len(choices))
        warps = np.tile([each or _USUAL_WARPS for each in choices], len(shapes))
        tiles = [size / 4 for size, _, _ in many.of_kind(Kind.MEMORY)]
        tiles += [held for _, _, held in many.of_kind(Kind.MATMUL)]
        words = np.max([np.ones(len(warps)), *tiles], axis=0) / (WARP * warps)
        distance = abs(np.log2(words / _LIKELY_WORDS[multiplies])) + abs(doublings).sum(1) / 2
        guesses = _DOUBT**distance
        wanted = words <= _MAX_WORDS
        wanted[: len(choices)] = True
        configs = [
            dict(zip(sizes.probes, shape, strict=True)) | ({_WARPS: each} if each or own else {})
            for shape in shapes
            for each in choices
        ]
        places = np.column_stack([doublings, np.log2(warps)])
        return Pool(list(compress(configs, wanted)), places[wanted], guesses[wanted])

    def too_large(self, call: TileCall) -> str | None:
        call.program()  # what cuTile refuses is a failure, as on any device
        try:
            self.compile(call)
        except CompileError as error:
            return error.message
        return None

    def compile(self, call: TileCall, **limits: float) -> None:
        """Only as far as WGSL: the driver compiles that in the worker, which may crash."""
        submission_for(call, self._capabilities)


compiler = WgslCompiler
