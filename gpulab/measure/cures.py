"""Compiles a kernel with other hints, and says what the best of them does."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from gpulab.backends.cuda.architectures import architecture
from gpulab.backends.cuda.tiles import binary_of
from gpulab.backends.cuda.toolchain import compiler_pool
from gpulab.errors import CompileError
from gpulab.measure.occupancy import accumulator_problem
from gpulab.measure.pasting import keywords
from gpulab.runtime.tile_call import TileCall

if TYPE_CHECKING:
    from gpulab.measure.resources import Resources

Hints = dict[str, int]

_TIMEOUT_S = 20.0


@dataclass(frozen=True)
class Cures:
    """Finds hints that cure spills or low occupancy. `look` gives a compiled call's figures."""

    call: TileCall
    look: Callable[[TileCall], "Resources"]

    def for_spills(self, found: "Resources") -> str:
        now = self.call.kernel.hints_for(found.arch)
        freed = {"occupancy": 1} if (now.get("occupancy") or 1) > 1 else {}
        wider = [{"num_worker_warps": n} for n in (8, 16) if n > (now.get("num_worker_warps") or 4)]
        split = {"num_ctas": 2 * (now.get("num_ctas") or 1), "num_worker_warps": 8}
        clusters = int(found.arch[3:]) >= 90 and split["num_ctas"] <= 4
        # The smallest changes come first, and the rest are compiled only if those leave spills.
        rounds = [freed, *wider[:1]], [*(freed | each for each in wider), freed | split]
        tried: list[tuple[Hints, Resources]] = []
        for changes in rounds:
            fresh = [
                each
                for each in changes
                if (clusters or "num_ctas" not in each) and each not in (h for h, _ in tried)
            ]
            tried += self._compiled(fresh, found.arch)
            if any(not after.spill_bytes for _, after in tried):
                break
        better = [pair for pair in tried if pair[1].spill_bytes < 0.9 * found.spill_bytes]
        if not better:
            return "No hint cures that, so the tiles must be smaller."
        hints, after = min(better, key=lambda pair: pair[1].spill_bytes)
        left = f"{after.spill_bytes:,} B" if after.spill_bytes else "0"
        return f"{keywords(hints)}: spills go from {found.spill_bytes:,} B to {left}."

    def for_occupancy(self, found: "Resources") -> str:
        if {"blocks", "threads"}.isdisjoint(found.limiters):
            changes = [{"occupancy": found.blocks_per_sm + 1}]
        else:
            changes = [{"num_worker_warps": n} for n in (4, 8)]
        for hints, after in self._compiled(changes, found.arch):
            if after.occupancy > found.occupancy and not after.spill_bytes:
                return (
                    f"{keywords(hints)}: occupancy goes from {found.occupancy:.0%} to "
                    f"{after.occupancy:.0%}, with no spills. Time both."
                )
        return ""

    def _compiled(self, changes: Sequence[Hints], arch: str) -> list[tuple[Hints, "Resources"]]:
        """Compiles each change of hints, and gives its figures if it is new and compiles."""
        call, now = self.call, self.call.kernel.hints_for(arch)

        def attempt(hints: Hints) -> "Resources | None":
            other = TileCall(call.kernel.replace_hints(**hints), call.grid, call.values)
            if accumulator_problem(other, architecture(arch)):
                return None  # it would spill, and take long to say so
            try:
                binary_of(other, arch, timeout_s=_TIMEOUT_S)
            except CompileError:
                return None
            return self.look(other)

        news = ({k: v for k, v in each.items() if now.get(k) != v} for each in changes)
        wanted = list(filter(None, news))
        with compiler_pool() as pool:
            outcomes = zip(wanted, pool.map(attempt, wanted), strict=True)
            return [(hints, after) for hints, after in outcomes if after]
