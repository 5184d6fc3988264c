"""A search as it runs: progress, a plot and a table of the trials, and the winner."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from html import escape

import ipywidgets
import traitlets
from IPython import get_ipython

from gpulab import events
from gpulab.measure.search import Trial, TrialDone
from gpulab.measure.tuning import Tuning, TuningDone, TuningStarted, label_of
from gpulab.notebook import markup
from gpulab.notebook.cell_edits import CellEdit, edit_for
from gpulab.notebook.cell_runs import CellRun, cell_runs
from gpulab.notebook.outputs import show_static, show_view
from gpulab.notebook.views.base import Box, Charts, View, asset, note
from gpulab.notebook.views.timing import time_axis

_SECONDS_BETWEEN_UPDATES = 0.25
_SECONDS_BETWEEN_SAVES = 3.0
_MAX_ROWS = 200


def _ranked(trials: list[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: (trial.status != "ok", trial.score or 0))


def _table(trials: list[Trial], limit: int) -> str:
    rows = [[label_of(t), t.status, t.figure, t.message] for t in _ranked(trials)[:limit]]
    return markup.table([["configuration", "status", "time", ""], *rows])


class ApplyButton(View):
    _esm = asset("apply.js")
    _css = asset("views.css")
    cell_id, before, after, launch = (traitlets.Unicode().tag(sync=True) for _ in range(4))


class TuningView(ipywidgets.VBox):
    children: Sequence[ipywidgets.Widget]

    def __init__(self, count: int, device: str, kernel: str = "") -> None:
        self._device, self._updated = device, 0.0
        self.trials: dict[int, Trial] = {}
        self.edit: CellEdit | None = None
        self.progress = ipywidgets.IntProgress(max=count, description=f"0 of {count}")
        self.plot, self.table = (
            Charts([]),
            ipywidgets.HTML(layout={"max_height": "220px", "overflow": "auto"}),
        )
        self.heading = note(f"Tuning {kernel}".strip())
        super().__init__([self.heading, self.progress, self.plot, self.table])

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def saved_form(self) -> str:
        table = f'<div style="max-height:220px;overflow:auto">{self.table.value}</div>'
        count = markup.aside(f"{self.progress.description} trials")
        return self.heading.value + count + self.plot.saved_form() + table

    def add(self, index: int, trial: Trial) -> None:
        self.trials[index] = trial
        if time.monotonic() - self._updated > _SECONDS_BETWEEN_UPDATES:
            self.draw()

    def finish(self, tuning: Tuning | None, run: CellRun) -> None:
        """`run` is that of the cell in which the winner may be put."""
        if tuning and not tuning.interrupted:
            self.trials |= enumerate(tuning.trials)
            self.progress.max = len(tuning.trials)
        if edit := tuning and edit_for(tuning, run.source, get_ipython().user_ns):
            button = ApplyButton(cell_id=run.cell_id or "", **edit._asdict())
            self.edit, self.children = edit, [*self.children, button]
        self.progress.bar_style = (
            "success" if tuning and tuning.best and not tuning.interrupted else "warning"
        )
        self.draw()

    def draw(self) -> None:
        self._updated, trials = time.monotonic(), list(self.trials.values())
        self.progress.value, self.progress.description = (
            len(trials),
            f"{len(trials)} of {self.progress.max}",
        )
        self.table.value = _table(trials, _MAX_ROWS)
        timed = [(place, t.score, t) for place, t in enumerate(trials, 1) if t.score]
        if timed:
            best = min(timed, key=lambda entry: entry[1])
            label, scale = time_axis(self._device, best[1])
            if best[2].estimate:
                label, scale = "estimate; untuned is 1", 1

            def dots(entries: list, color: int) -> dict:
                data = {
                    "x": [place for place, _, _ in entries],
                    "y": [us / scale for _, us, _ in entries],
                    "tip": [f"{label_of(t)}: {t.figure}" for _, _, t in entries],
                }
                return {"kind": "scatter", "data": data, "color": color}

            axes = {
                "x": {"label": "trial", "range": [0, self.progress.max + 1]},
                "y": {"label": label, "log": True},
            }
            self.plot.charts = [
                {"title": "Trials", **axes, "marks": [dots(timed, 0), dots([best], 1)]}
            ]


_shown: set[tuple[int, int]] = set()  # each result's id, and the cell that saw its search
_place: ContextVar[tuple[Box, CellRun] | None] = ContextVar("place", default=None)


@contextmanager
def shown_in(box: Box, run: CellRun) -> Iterator[None]:
    """A search's view is added to that box, which belongs to that run of a cell."""
    token = _place.set((box, run))
    try:
        yield
    finally:
        _place.reset(token)


def follow_tuning(started: events.Event) -> None:
    """A listener that gives each search in a notebook a view of its own."""
    if not (isinstance(started, TuningStarted) and get_ipython()):
        return
    view = TuningView(started.count, started.device, started.kernel)
    box, run = _place.get() or (None, cell_runs().current)
    frame, saved = None if box else show_view(view), 0.0
    if box:
        box.children = [*box.children, view]

    def listen(event: events.Event) -> None:
        nonlocal saved
        if event.job != started.job:
            return
        if isinstance(event, TrialDone):
            view.add(event.index, event.trial)
            # If the kernel dies in the search, the trials so far are left.
            if frame and time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                frame.save()
                saved = time.monotonic()
        elif isinstance(event, TuningDone):
            unsubscribe()
            view.finish(event.tuning, run)
            if frame:
                frame.save()
            if frame and event.tuning:
                _show_winner(event.tuning)
                _shown.add((id(event.tuning), get_ipython().execution_count))

    unsubscribe = events.subscribe(listen)


def winner_html(tuning: Tuning, code: str | None = None) -> str:
    code, remarks = code or tuning.code, [*tuning.notes, *["From the cache."] * tuning.cached]
    if tuning.interrupted and tuning.config is not None:
        remarks.append("Interrupted: this is the best so far.")
    html = f"<div><b>{escape(tuning.verdict)}</b></div>{markup.code(code) if code else ''}"
    return html + "".join(map(markup.aside, remarks))


def _show_winner(tuning: Tuning) -> None:
    show_static(str(tuning), winner_html(tuning))


def show_tuning(tuning: Tuning) -> None:
    if (id(tuning), get_ipython().execution_count) not in _shown:
        view = TuningView(len(tuning.trials), tuning.device)
        view.trials |= enumerate(tuning.trials)
        view.finish(tuning, cell_runs().current)
        show_view(view)
        _show_winner(tuning)
