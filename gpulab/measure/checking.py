"""`gl.check`: whether a call is right."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from gpulab.backends.cpu.checker import KINDS, Finding
from gpulab.errors import LaunchError
from gpulab.measure.auto.reach import unread_part
from gpulab.measure.closeness import Precision
from gpulab.measure.debugger import Debugger, Origin
from gpulab.measure.expecting import Expect, expectations
from gpulab.measure.origins import answer_of
from gpulab.measure.references import HARMFUL, Reference, named
from gpulab.results import Result, percent
from gpulab.runtime import devices
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call
from gpulab.runtime.tile_call import require_tiled


@dataclass(frozen=True, repr=False)
class Report(Result):
    """What `gl.check` found. It is true if it has no findings, so `assert gl.check(...)` works.

    Attributes:
        ok: Whether it has no findings.
        findings: A `Finding` for each mistake.
        coverage: The share of the blocks that were checked, from 0 to 1.
        notes: Sentences on what else was or wasn't checked.
        origins: Where each NaN or infinity starts, as an `Origin` under the note or the message
            that tells of it.
        verdict: One line, with the number of findings and the coverage.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> report = gl.check(softmax.bind(x, gl.xp.empty_like(x)))
        >>> report.ok, report.verdict
        (True, 'No findings in all blocks')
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
    """Looks for races, undefined values, stray accesses, unwritten elements, hangs and wrong answers.

    It runs the call on copies: on the CPU with shadow state and, for GPU arrays, on the GPU too.

    Args:
        call: A Call of a tile kernel, from `kernel[grid].bind(...)`.
        expect: The right arrays by argument name, or a function that returns such a dict. It gets
            the arguments by name, with NumPy copies of the arrays and floats widened to float64.
            Without it, a clean report doesn't mean that the answer is right.
        rtol, atol: The relative and the absolute tolerance. They replace those that are derived
            from the kernel's dtypes and rounding.
        ignore: Kinds of finding to leave out: "undefined", "race", "bounds", "unwritten",
            "mismatch" or "hang".

    Returns:
        A `Report`, which is true if it has no `findings`.

    Example:
        >>> from gpulab.examples import softmax
        >>> def reference(args):
        ...     e = np.exp(args["x"])
        ...     return {"out": e / e.sum(1, keepdims=True)}
        >>> x = gl.xp.random.randn(4, 100).astype("float32")
        >>> assert gl.check(softmax.bind(x, gl.xp.empty_like(x)), expect=reference)
    """
    call = require_tiled(call, "check")
    ignored = {ignore} if isinstance(ignore, str) else set(() if ignore is None else ignore)
    if unknown := ignored - set(KINDS):
        raise LaunchError(
            f"`ignore` names {unknown.pop()!r}, but the kinds are {', '.join(KINDS)}."
        )
    call.prepare()
    expected, precision = expectations(call, expect), Precision.of(call.program(), rtol, atol)
    reference = Reference(call, precision, limit_turns="hang" not in ignored)
    checked, comparer = reference.checked, reference.comparer
    notes, written = list(checked.notes), {array.name for array in call.effects().written}
    answer = reference.arrays() if checked.ended and checked.coverage == 1 else None
    elsewhere = call.device is not devices.host()
    if elsewhere and reference.kinds & HARMFUL:
        notes.append("The GPU didn't run it, because it might hang or crash.")
    elif elsewhere:
        notes += reference.compare(answer := answer_of(call))
        if compared := reference.compared:
            notes.append(f"The GPU's answer was compared with the CPU's in {named(compared)}.")
    elif expected and checked.ended and answer is None:
        answer = answer_of(call)
    if answer:
        for name, right in expected.items():
            comparer.compare(answer[name], right, from_cpu=False)
    if not expected:
        notes += filter(None, [unread_part(call)])
        notes.append(
            "The answer was not compared with a right one: gl.check takes that as `expect`."
        )
    elif not answer:
        notes.append(
            "The answer was not compared with `expect`, since the launch didn't run whole."
        )
    elif left := written - set(expected):
        notes.append(f"`expect` leaves out {named(left)}, which the kernel also writes.")
    findings = tuple(f for f in checked.findings + comparer.findings if f.kind not in ignored)
    tracing = comparer.origins
    origins = dict(tracing.of_unjudged(written - set(expected if answer else ()), answer))
    notes = [*origins, *tracing.problems, *notes, *comparer.notes]
    report = Report(findings, checked.coverage, tuple(notes), origins | comparer.traced)
    if findings or origins:
        vars(report)["debugger"] = tracing.to_keep()
    return report


def judged(reference: Reference, answer: Mapping[str, Array]) -> Report:
    """Judges an answer from outside this process. The findings are its mismatches alone."""
    notes, comparer = reference.compare(answer), reference.comparer
    return Report(tuple(comparer.findings), reference.checked.coverage, (*notes, *comparer.notes))
