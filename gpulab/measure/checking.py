"""`gl.check`: whether a call is right."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gpulab.backends.cpu.checker import KINDS, Checked, Finding, check_launch
from gpulab.errors import LaunchError
from gpulab.frontend.grids import padded
from gpulab.measure.closeness import Precision
from gpulab.measure.copies import Copy
from gpulab.measure.debugger import Debugger, Origin
from gpulab.measure.expecting import Expect, Expected, expectations
from gpulab.measure.mismatch import Comparer
from gpulab.measure.origins import answer_of
from gpulab.results import Result, listed, percent
from gpulab.runtime import devices
from gpulab.runtime.arrays import Argument, Array
from gpulab.runtime.call import Call
from gpulab.runtime.tile_call import TileCall, require_tiled


@dataclass(frozen=True, repr=False)
class Report(Result):
    """True if it has no findings, so `assert gl.check(...)` works.

    `coverage` is the share of blocks that were checked. `notes` say what else was or wasn't.
    `origins` has where each NaN or infinity starts, under the note or the message that tells of it.
    """

    findings: tuple[Finding, ...]
    coverage: float
    notes: tuple[str, ...] = ()
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False)
    # Holds the arrays from before the launch, if there is something to look into.
    debugger: ClassVar[Debugger | None] = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"debugger": None}

    @property
    def ok(self) -> bool:
        return not self.findings

    def __bool__(self) -> bool:
        return self.ok

    @property
    def traced_notes(self) -> dict[str, Origin]:
        return {text: self.origins[text] for text in self.notes if text in self.origins}

    @property
    def verdict(self) -> str:
        count = len(self.findings)
        blocks = "all blocks" if self.coverage == 1 else f"{percent(self.coverage)} of the blocks"
        return f"{count or 'No'} finding{'s' * (count != 1)} in {blocks}"

    def __str__(self) -> str:
        return "\n".join([self.verdict, *(f"- {each}" for each in self.findings), *self.notes])


def check(
    call: Call,
    *,
    expect: Expect | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Runs the call on copies, on the CPU with shadow state and, for GPU arrays, on the GPU too.

    `expect` maps argument names to the right arrays, or is a function that returns such a dict.
    It gets the arguments by name, with NumPy copies of the arrays and floats widened to float64.
    `rtol` and `atol` replace the derived tolerance, and `ignore` lists kinds of finding.

        assert gl.check(call, expect=lambda args: {"out": args["a"] @ args["b"]})
    """
    call = require_tiled(call, "check")
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored - set(KINDS):
        raise LaunchError(
            f"`ignore` names {unknown.pop()!r}, but the kinds are {', '.join(KINDS)}."
        )
    call.prepare()
    expected, precision = expectations(call, expect), Precision.of(call.program(), rtol, atol)
    shadowed = _ShadowRun(call, limit_turns="hang" not in ignored)
    checked = shadowed.checked
    comparer, notes = Comparer(call, precision, checked), list(checked.notes)
    kinds = {finding.kind for finding in checked.findings}
    written = {array.name for array in call.effects().written}
    answer = shadowed.arrays() if checked.ended and checked.coverage == 1 else None
    elsewhere = call.device is not devices.host()  # the shadow run is the reference for any other
    if elsewhere and kinds & {"hang", "bounds"}:
        notes.append("The GPU didn't run it, because it might hang or crash.")
    elif elsewhere:
        answer, on_host = answer_of(call), shadowed.arrays()
        unordered = comparer.unordered
        if kinds & {"race", "undefined"}:
            unordered = set(on_host)
            notes.append("The GPU's answer may vary, so it wasn't compared with the CPU's.")
        elif unordered:
            notes.append(
                f"The order of atomics may decide {_listed(unordered)}, so there the GPU wasn't "
                "compared with the CPU."
            )
        if compared := written - unordered:
            notes.append(f"The GPU's answer was compared with the CPU's in {_listed(compared)}.")
        for ours in map(on_host.__getitem__, sorted(compared)):
            right = Expected.of(ours.bits().view(ours.dtype))
            comparer.compare(answer[ours.name], right, from_cpu=True, only=checked.final(ours))
    elif expected and checked.ended and answer is None:
        answer = answer_of(call)
    if answer:
        for name, right in expected.items():
            comparer.compare(answer[name], right, from_cpu=False)
    if not expected:
        notes.append(
            "The answer was not compared with a right one: gl.check takes that as `expect`."
        )
    elif not answer:
        notes.append(
            "The answer was not compared with `expect`, since the launch didn't run whole."
        )
    elif left := written - set(expected):
        notes.append(f"`expect` leaves out {_listed(left)}, which the kernel also writes.")
    findings = tuple(f for f in checked.findings + comparer.findings if f.kind not in ignored)
    tracing = comparer.origins
    origins = dict(tracing.of_unjudged(written - set(expected if answer else ()), answer))
    notes = [*origins, *tracing.problems, *notes, *comparer.notes]
    report = Report(findings, checked.coverage, tuple(notes), origins | comparer.traced)
    if findings or origins:
        vars(report)["debugger"] = tracing.to_keep()
    return report


def _listed(names: Iterable[str]) -> str:
    return listed([f"`{name}`" for name in sorted(names)])


class _ShadowRun:
    def __init__(self, call: TileCall, limit_turns: bool) -> None:
        self._copy = Copy(call, to_host=True)
        self._runs = 0
        self.checked: Checked = check_launch(
            call.program(), padded(call.grid), self._fresh, limit_turns
        )

    def _fresh(self) -> Sequence[Argument]:
        if self._runs:
            self._copy.reset()
        self._runs += 1
        return self._copy.call.binding.arguments

    def arrays(self) -> dict[str, Array]:
        return {array.name: array for array in self._copy.call.arrays}
