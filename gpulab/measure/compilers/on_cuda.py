"""tileiras, whose figures rule out some candidates and rank the rest."""

from functools import cached_property

from gpulab.backends.cuda import toolchain
from gpulab.backends.cuda.architectures import Architecture, architecture
from gpulab.backends.cuda.cubin import figures
from gpulab.backends.cuda.gpus import arch_for, gpu_for
from gpulab.backends.cuda.tiles import binary_of
from gpulab.measure.auto.estimates import Needs, clocks, needs_of
from gpulab.measure.auto.pool import Pool, pool_of
from gpulab.measure.auto.sizes import TileSizes
from gpulab.measure.auto.work import work_of
from gpulab.measure.compilers import TunedCompiler
from gpulab.measure.occupancy import accumulator_problem
from gpulab.runtime.backend import Device
from gpulab.runtime.tile_call import TileCall

_HEAVY_SPILL_BYTES = 512


class Tileiras(TunedCompiler):
    """The GPU is looked for only when it matters, since that loads CuPy."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @cached_property
    def arch(self) -> str:
        return arch_for(self._device)

    @property
    def _target(self) -> Architecture:
        return architecture(self.arch)

    @cached_property
    def _sms(self) -> int:
        return (gpu_for(self._device) or self._target).sms

    def version(self) -> str:
        return f"tileiras {toolchain.compiler_version()}"

    def hints(self, multiplies: bool) -> dict[str, tuple[int | None, ...]]:
        return {
            "occupancy": (None, 2) if multiplies else (None, 2, 4, 8),
            "num_worker_warps": (None, 8) if multiplies else (None, 4, 8),
            "num_ctas": (None, 2) if multiplies else (None,),
        }

    def pool(self, sizes: TileSizes) -> Pool:
        return pool_of(sizes, self._target, self._sms, self._needs(sizes.call).tma)

    def too_large(self, call: TileCall) -> str | None:
        return accumulator_problem(call, self._target)

    def compile(self, call: TileCall, **limits: float) -> toolchain.Binary:
        return binary_of(call, self.arch, **limits)

    def wasteful(self, call: TileCall) -> str | None:
        cubin, symbol = self.compile(call).cubin, call.kernel.build().symbol
        spilled = figures(cubin, symbol, self._target).spill_bytes
        return f"It spills {spilled:,} B for each thread." if spilled > _HEAVY_SPILL_BYTES else None

    def estimate(self, call: TileCall) -> float:
        return clocks(work_of(call), self._needs(call), self._target, self._sms)

    def _needs(self, call: TileCall) -> Needs:
        ctas = call.kernel.hints_for(self.arch).get("num_ctas") or 1
        return needs_of(self.compile(call), call.kernel.build().symbol, self._target, ctas)


compiler = Tileiras
