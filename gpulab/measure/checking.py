"""`gl.check`: whether a call is right."""

import contextlib
import io
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpulab.cpu import Argument
from gpulab.cpu.checker import KINDS, Checked, Finding, check_launch
from gpulab.errors import LaunchError
from gpulab.measure.closeness import Expected, Precision, expectations
from gpulab.measure.mismatch import find_mismatch
from gpulab.measure.results import Result, require_call
from gpulab.measure.tile_map import writers_of
from gpulab.runtime import devices
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call
from gpulab.runtime.copies import Copy
from gpulab.runtime.grids import padded
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir.effects import accesses

_CURE = "Wrong edges suggest padding, and wrong whole tiles an index."
_CURE_FOR_GPU = "Look for undefined behaviour, such as an integer overflow or a false assumption."


@dataclass(frozen=True, repr=False)
class Report(Result):
    """`coverage` is the share of blocks that were checked. `notes` say what else was or wasn't."""

    findings: tuple[Finding, ...]
    coverage: float
    notes: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.findings

    @property
    def verdict(self) -> str:
        count = len(self.findings)
        blocks = "all blocks" if self.coverage == 1 else f"{100 * self.coverage:.2g}% of the blocks"
        return f"{count or 'No'} finding{'s' * (count != 1)} in {blocks}"

    def __str__(self) -> str:
        return "\n".join([self.verdict, *(f"- {each}" for each in self.findings), *self.notes])


def check(
    call: Call,
    *,
    expect: Mapping[str, Any] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    ignore: Iterable[str] = (),
) -> Report:
    """Runs the call on copies, on the CPU with shadow state and, for GPU arrays, on the GPU too."""
    require_call(call, "check")
    if not isinstance(call, TileCall):
        raise LaunchError("gl.check takes a call of a tile kernel.")
    ignored = {ignore} if isinstance(ignore, str) else set(ignore)
    if unknown := ignored - set(KINDS):
        raise LaunchError(
            f"`ignore` names {unknown.pop()!r}, but the kinds are {', '.join(KINDS)}."
        )
    call.prepare()
    expected, precision = expectations(call, expect), Precision.of(call.program(), rtol, atol)
    shadowed = _ShadowRun(call, limit_turns="hang" not in ignored)
    checked, findings, notes = shadowed.checked, list(shadowed.checked.findings), []
    kinds = {finding.kind for finding in findings}
    answer = shadowed.arrays() if checked.ended and checked.coverage == 1 else None
    if call.device is not None and kinds & {"hang", "bounds"}:
        notes.append("The GPU didn't run it, because it might hang or crash.")
    elif call.device is not None:
        answer = _answer(call)
        known = accesses(call.program()).values()
        if any(access.atomic and access.result_used for access in known):
            notes.append(
                "The GPU wasn't compared with the CPU: the order of atomics may decide the answer."
            )
        else:
            notes.append("The GPU's answer was compared with the CPU's.")
            findings += _differences(call, answer, shadowed, precision)
    elif expected and checked.ended and answer is None:
        answer = _answer(call)
    if answer:
        for name, right in expected.items():
            findings += _located(call, answer[name], right, precision, "`expect`", _CURE)
    return Report(
        tuple(f for f in findings if f.kind not in ignored), checked.coverage, tuple(notes)
    )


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


def _answer(call: TileCall) -> dict[str, Array]:
    """The arrays after a plain launch on copies."""
    copy = Copy(call).call
    with contextlib.redirect_stdout(io.StringIO()):
        copy.start()
    devices.synchronize(call.device)
    return {array.name: array for array in copy.arrays}


def _differences(
    call: TileCall, answer: dict[str, Array], shadowed: _ShadowRun, precision: Precision
) -> list[Finding]:
    findings, on_host = [], shadowed.arrays()
    for name in sorted(array.name for array in call.effects()[1]):
        ours = on_host[name]
        right, only = Expected.of(ours.bits().view(ours.dtype)), shadowed.checked.final(ours)
        findings += _located(call, answer[name], right, precision, "the CPU's", _CURE_FOR_GPU, only)
    return findings


def _located(
    call: TileCall,
    array: Array,
    right: Expected,
    precision: Precision,
    source: str,
    cure: str,
    only: np.ndarray | None = None,
) -> list[Finding]:
    """The mismatch, if there is one, at the store and the block that wrote its worst element."""
    finding = find_mismatch(array, right, precision, None, source, cure, only)
    if finding is None:
        return []
    location, blocks = writers_of(call, array.name, finding.element or ())
    written = f" Block {blocks[0]} wrote it." if blocks else ""
    message = finding.message.replace(f" {cure}", f"{written} {cure}")
    return [replace(finding, location=location, blocks=blocks, message=message)]
