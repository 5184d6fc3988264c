"""What the Code tab shows beside each line: a profile's heat, or else counts.

extension/src/widgets/code/figures.ts describes the form.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

from gpulab.errors import Location
from gpulab.measure.line_work import LineWork
from gpulab.measure.profiling import Profile, Stall
from gpulab.measure.stalls import Reason
from gpulab.notebook import markup
from gpulab.results import percent, significant

Figures = dict[str, Any]

_LEAST_SHARE = 0.002  # of a reason that is shown. An instruction with none shows no share.
_SAVED_LINES, _SAVED_CHARACTERS = 8, 60


def heat(profile: Profile) -> Figures:
    rows = {location: row for row, location in enumerate(profile.listings.source)}
    by_line, by_instruction = defaultdict(list), defaultdict(list)
    for stall in profile.by_instruction:
        by_line[stall.location].append(stall)
        by_instruction[stall.row].append(stall)

    def hot(stalls: list[Stall], most: int) -> Figures:
        reasons = [
            [reason.words, percent(share), round(share, 3), [rows[at] for at in reason.culprits]]
            for reason, share in _by_reason(stalls)[:most]
            if share >= _LEAST_SHARE
        ]
        share = sum(stall.share for stall in stalls)
        cell = percent(share) if share >= 0.001 else "<0.1%"
        return {"cells": [cell], "share": round(share, 3), "reasons": reasons}

    instructions = {row: hot(stalls, 1) for row, stalls in by_instruction.items()}
    return {
        "title": "Measured",
        "note": ", ".join([profile.method, *map(" ".join, profile.figures)]) + ".",
        "columns": ["samples"],
        "lines": {rows[at]: hot(stalls, 6) for at, stalls in by_line.items() if at in rows},
        "sass": {row: each for row, each in instructions.items() if each["reasons"]},
    }


def _by_reason(stalls: Iterable[Stall]) -> list[tuple[Reason, float]]:
    shares: defaultdict[Reason, float] = defaultdict(float)
    for stall in stalls:
        shares[stall.reason] += stall.share
    return sorted(shares.items(), key=lambda pair: -pair[1])


def counts(
    source: Iterable[Location],
    instructions: Counter[Location] | None,
    work: Mapping[Location, LineWork] | None,
    why: str,
) -> Figures:
    """`instructions` is None for a launch that runs no SASS, and `work` for one with no Tile IR."""
    lines = {}
    for row, location in enumerate(source):
        cells = []
        if instructions is not None:
            cells.append(f"{instructions[location]:,}" if instructions[location] else "")
        if work is not None:
            done = work.get(location, LineWork())
            cells += [_amount(done.bytes_moved), _amount(done.flops)]
        if any(cells):
            lines[row] = {"cells": cells}
    note = "Instructions are those in the SASS." * (instructions is not None)
    if work is not None:
        note += " Bytes and FLOPs are the whole launch's, padding included."
    if any("?" in line["cells"] for line in lines.values()):
        note += " ? depends on the data, or took too long to count."
    return {
        "title": "Counts, not times",
        "note": f"{note} {why}".strip(),
        "columns": ["instr."] * (instructions is not None)
        + ["bytes", "FLOPs"] * (work is not None),
        "lines": lines,
        "sass": {},
    }


def _amount(count: int | None) -> str:
    if not count:
        return "?" * (count is None)
    power = min((len(str(int(float(f"{count:.3g}")))) - 1) // 3, 5)
    return f"{significant(count / 1000**power)}{' kMGTP'[power].strip()}"


def saved_table(figures: Figures, source: list[list]) -> str:
    """The hottest lines, or the first that have counts."""
    ranked = sorted(figures["lines"].items(), key=lambda pair: -pair[1].get("share", 0))
    shown = [pair for pair in ranked[:_SAVED_LINES] if pair[1].get("reasons", True)]
    used = [i for i, _ in enumerate(figures["columns"]) if any(x["cells"][i] for _, x in shown)]
    rows = [["line", *(figures["columns"][i] for i in used), "source"]]
    for row, line in shown:
        number, text = source[row][0], source[row][1].strip()
        text = text if len(text) <= _SAVED_CHARACTERS else f"{text[:_SAVED_CHARACTERS]}…"
        reasons = [f"{share} {words}" for words, share, *_ in line.get("reasons", ())[:1]]
        rows.append([str(number), *(line["cells"][i] for i in used), text, *reasons])
    if not shown:
        return ""
    # Style in each cell would take more room than the text.
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows)
    table = f'<table class="gpulab-lines"><tr>{"</tr><tr>".join(cells)}</tr></table>'
    return markup.aside(f"{figures['title']}. {figures['note']}") + table
