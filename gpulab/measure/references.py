"""The CPU's answer to a launch, for judging one that was computed outside this process."""

from collections.abc import Mapping, Sequence

from gpulab.backends.cpu.checker import check_launch
from gpulab.errors import LaunchError
from gpulab.frontend.grids import padded
from gpulab.measure.checking import Report
from gpulab.measure.closeness import Precision
from gpulab.measure.copies import Copy
from gpulab.measure.expecting import Expected
from gpulab.measure.mismatch import Comparer
from gpulab.results import listed
from gpulab.runtime.arrays import Argument, Array
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind
from gpulab.tileir.counts import DataDependence

_VARYING = {"race", "undefined"}


class Reference:
    """It runs the checker on copies of the call's arrays, as `gl.check` does for a GPU.

    `compared` names the written arrays that can be judged, and `notes` say why any other can't.
    """

    def __init__(self, call: TileCall) -> None:
        self._call, self._copy = call, Copy(call, to_host=True)
        self._checked = check_launch(call.program(), padded(call.grid), self._fresh, True)
        self._comparer = Comparer(call, Precision.of(call.program(), None, None), self._checked)
        self.compared = {array.name for array in call.effects().written}
        self.notes: list[str] = []
        if any(finding.kind in _VARYING for finding in self._checked.findings):
            self.compared = set()
            self.notes.append("The GPU's answer may vary, so it wasn't compared with the CPU's.")
        elif unordered := self._comparer.unordered:
            self.compared -= unordered
            self.notes.append(
                f"The order of atomics may decide {listed([f'`{n}`' for n in sorted(unordered)])}, "
                "so there the GPU wasn't compared with the CPU."
            )

    def _fresh(self) -> Sequence[Argument]:
        self._copy.reset()
        return self._copy.call.binding.arguments

    def require_harmless(self) -> None:
        """Refuses a launch that a GPU might never finish."""
        steered = DataDependence(self._call.program(), lambda _: False).ops
        # A value that varies may be the one that ends such a loop.
        varying = _VARYING if any(op.kind in Kind.LOOP for op in steered) else set()
        for finding in self._checked.findings:
            if finding.kind in {"hang", "bounds"} | varying:
                raise LaunchError(
                    f"It wasn't run, because it might hang or crash the GPU. The checker found: {finding}"
                )

    def judge(self, answer: Mapping[str, Array]) -> Report:
        """`answer` has the `compared` arrays, by name. The findings are its mismatches alone."""
        for ours in self._copy.call.arrays:
            if ours.name in self.compared:
                right, final = Expected.of(ours.bits().view(ours.dtype)), self._checked.final(ours)
                self._comparer.compare(answer[ours.name], right, from_cpu=True, only=final)
        notes = *self.notes, *self._comparer.notes
        return Report(tuple(self._comparer.findings), self._checked.coverage, notes)
