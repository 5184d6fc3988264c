"""The CPU's answer to a launch, for judging a GPU's."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

from gpulab.backends.cpu.checker import check_launch
from gpulab.errors import LaunchError
from gpulab.frontend.grids import padded
from gpulab.measure.closeness import Precision
from gpulab.measure.copies import Copy
from gpulab.measure.expecting import Expected
from gpulab.measure.mismatch import Comparer
from gpulab.results import listed
from gpulab.runtime.arrays import Argument, Array
from gpulab.runtime.devices import host
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind
from gpulab.tileir.counts import DataDependence

HARMFUL, _VARYING = {"hang", "bounds"}, {"race", "undefined"}


class Reference:
    """It runs the checker on copies of the call's arrays. `kinds` are those of its findings."""

    def __init__(
        self, call: TileCall, precision: Precision | None = None, limit_turns: bool = True
    ) -> None:
        self._call, self._copy, self._runs = call, Copy(call, to=host()), 0
        self.checked = check_launch(call.program(), padded(call.grid), self._fresh, limit_turns)
        precision = precision or Precision.of(call.program(), None, None)
        self.comparer = Comparer(call, precision, self.checked)
        self.kinds = {finding.kind for finding in self.checked.findings}

    def _fresh(self) -> Sequence[Argument]:
        if self._runs:
            self._copy.reset()
        self._runs += 1
        return self._copy.call.binding.arguments

    def arrays(self) -> dict[str, Array]:
        return {array.name: array for array in self._copy.call.arrays}

    @cached_property
    def compared(self) -> set[str]:
        """The written arrays in which a GPU must give the same answer."""
        written = {array.name for array in self._call.effects().written}
        return set() if self.kinds & _VARYING else written - self.comparer.unordered

    def compare(self, answer: Mapping[str, Array]) -> list[str]:
        """Compares a GPU's answer with the CPU's, and returns notes on what couldn't be compared.

        The mismatches go to `comparer`.
        """
        for ours in map(self.arrays().__getitem__, sorted(self.compared)):
            right, final = Expected.of(ours.bits().view(ours.dtype)), self.checked.final(ours)
            self.comparer.compare(answer[ours.name], right, from_cpu=True, only=final)
        if self.kinds & _VARYING:
            return ["The GPU's answer may vary, so it wasn't compared with the CPU's."]
        if unordered := self.comparer.unordered:
            return [
                f"The order of atomics may decide {named(unordered)}, so there the GPU wasn't "
                "compared with the CPU."
            ]
        return []

    def require_harmless(self) -> None:
        """Refuses a launch that a GPU might never finish."""
        steered = DataDependence(self._call.program(), lambda _: False).ops
        # A value that varies may be the one that ends such a loop.
        varying = _VARYING if any(op.kind in Kind.LOOP for op in steered) else set()
        for finding in self.checked.findings:
            if finding.kind in HARMFUL | varying:
                raise LaunchError(
                    f"It wasn't run, because it might hang or crash the GPU. The checker found: {finding}"
                )


def named(arrays: Iterable[str]) -> str:
    return listed([f"`{name}`" for name in sorted(arrays)])
