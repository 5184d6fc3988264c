"""The times of a kernel's earlier edits, and what each edit changed."""

import difflib
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import FunctionType

import numpy as np

from gpulab.frontend.freezing import own_lines
from gpulab.measure.pasting import literal
from gpulab.measure.timing import Timing
from gpulab.results import clock_of
from gpulab.runtime.call import Call

_MAX_EDITS = 8
_MAX_CHANGE = 32  # characters


@dataclass(frozen=True)
class Edit:
    """`settings` has hints, numbers and the grid as text, and `words` is the code without comments."""

    cell: str
    change: str
    timing: Timing
    identity: tuple
    settings: dict[str, str]
    words: list[str]

    @property
    def label(self) -> str:
        return f"{self.cell}: {self.change}" if self.change else self.cell


_edits: dict[tuple, list[Edit]] = defaultdict(list)


def note_edit(call: Call, timing: Timing, noted: Edit | None = None) -> list[Edit]:
    """The edits of a kernel of this name on such arrays, oldest first and ending with this one.

    Each device has its own. `noted` is this edit as it was timed on another, when its globals were
    still those of the launch.
    """
    arrays = tuple((array.shape, array.dtype) for array in call.arrays)
    edits = _edits[call.kernel.__name__, timing.device, arrays]
    edit = noted or _edit_of(call, timing)
    if edits and (edits[-1].identity, edits[-1].settings) == (edit.identity, edit.settings):
        edits.pop()
    change = _change(edits[-1], edit.settings, edit.words) if edits else ""
    edits.append(replace(edit, change=change, timing=timing))
    del edits[:-_MAX_EDITS]
    return list(edits)


def _edit_of(call: Call, timing: Timing) -> Edit:
    code, values = call.code(), dict(call.args)
    for function in code.functions:
        names = (name for name in function.__code__.co_names if name in function.__globals__)
        values = {name: function.__globals__[name] for name in names} | values
    values |= code.settings
    values["grid"] = "×".join(map(str, call.grid))
    settings = {name: text.strip("'") for name, x in values.items() if (text := literal(x, "ct"))}
    return Edit(code.origin.source, "", timing, code.identity(), settings, _words(code.functions))


def comparison(before: Edit, after: Edit) -> tuple[str, str]:
    """A figure for the summary, and what it is."""
    old, new = before.timing, after.timing
    low, high = sorted((old.median_us, new.median_us))
    spread = sum(np.ptp(np.quantile(each.samples_us, (0.25, 0.75))) for each in (old, new))
    clock, edit = clock_of(new.device), f"after this edit ({after.change})"
    if high - low <= max(spread, clock.noise * high, clock.noise_us):
        return "within noise", edit
    way = "faster" if new.median_us < old.median_us else "slower"
    return f"{high / low:.2f}× {way}", edit


def _words(functions: Sequence[FunctionType]) -> list[str]:
    """The words of the functions, without comments or decorators, whose hints are settings."""
    words: list[str] = []
    for function in functions:
        text = re.sub(r"(?s)^\s*@.*?\bdef |#[^\n]*", "", "".join(own_lines(function)))
        words += re.findall(r"[\w.]+|\S", text)
    return words


def _change(before: Edit, settings: dict[str, str], words: list[str]) -> str:
    names = dict.fromkeys([*settings, *before.settings])
    changed = [name for name in names if settings.get(name) != before.settings.get(name)]
    parts = []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, before.words, words, False).get_opcodes():
        old, new = "".join(before.words[a:b]), "".join(words[c:d])
        said = {"replace": f"{old} → {new}", "insert": f"added {new}", "delete": f"cut {old}"}
        parts += [said[kind]] if kind in said else []
    # The grid mostly just follows the tiles.
    shown = [name for name in changed if name != "grid" or not (parts or changed[1:])]
    parts[:0] = [f"{name}={settings.get(name)}" for name in shown]
    text = ", ".join(dict.fromkeys(parts)) or "code or layout"
    return text if len(text) <= _MAX_CHANGE else f"{text[: _MAX_CHANGE - 1]}…"
