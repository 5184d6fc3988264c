"""What an output tells the JupyterLab extension, in its metadata.

Saved notebooks keep this, so a change of meaning needs a new version. extension/src/records.ts
reads it. Version 1 had no metadata, only attributes in the HTML.
"""

import re
import time
import zlib
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from gpulab.errors import Location
from gpulab.measure.checking import Report
from gpulab.notebook.cell_runs import cell_runs
from gpulab.runtime.call import Call
from gpulab.runtime.kernel import Kernel

VERSION = 2


@dataclass(frozen=True)
class Place:
    """A line of a cell as it was run. `checksum` is the CRC-32 of the cell's source, in UTF-8."""

    cell_id: str | None
    count: int
    checksum: int
    line: int


@dataclass(frozen=True)
class Problem:
    """An error, a finding, or a note on where a NaN starts."""

    kind: str
    message: str
    place: Place | None


@dataclass(frozen=True)
class KernelFacts:
    """`place` is None for a kernel from a file, and `findings` for one that wasn't checked.

    `name` is None for a check that doesn't say which kernel it was of.
    """

    name: str | None
    place: Place | None
    figures: Sequence[str] = ()
    findings: Sequence[str] | None = None


@dataclass(frozen=True)
class Record:
    """`time_s` orders results across restarts, which execution counts can't."""

    kernels: Sequence[KernelFacts] = ()
    problems: Sequence[Problem] = ()
    time_s: float = field(default_factory=time.time)

    def metadata(self, display_id: str) -> dict[str, Any]:
        return {"gpulab": {"version": VERSION, "display_id": display_id, **asdict(self)}}


def place_of(location: Location | None) -> Place | None:
    """None unless the cell's own text has that line there: another magic may have shifted it."""
    if location is None or (run := cell_runs().run_of(location.file)) is None:
        return None
    lines = run.source.split("\n")[location.line - 1 : location.line]
    # A magic's own line is compiled as a comment.
    compiled = re.sub(r"^(#|//) (?=%%)", "", location.text)
    if not lines or lines[0].split() != compiled.split():
        return None
    checksum = zlib.crc32(run.source.encode(errors="replace"))
    return Place(run.cell_id, run.count, checksum, location.line)


def kernel_record(
    name: str | None, origin: Location | None, report: Report | None, figures: Sequence[str] = ()
) -> Record:
    findings = () if report is None else report.findings
    kinds = None if report is None else [finding.kind for finding in findings]
    problems = [Problem(each.kind, each.message, place_of(each.location)) for each in findings]
    notes = {} if report is None else report.traced_notes
    problems += [Problem("note", text, place_of(start.location)) for text, start in notes.items()]
    return Record([KernelFacts(name, place_of(origin), figures, kinds)], problems)


def report_record(report: Report) -> Record:
    """A report doesn't name its kernel. It is taken to be the only one that its cell names."""
    kernels = (v.kernel if isinstance(v, Call) else v for v in cell_runs().named_values())
    functions = {kernel.function for kernel in kernels if isinstance(kernel, Kernel)}
    if len(functions) != 1:
        return kernel_record(None, None, report)
    [function] = functions
    origin = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
    return kernel_record(function.__name__, origin, report)
