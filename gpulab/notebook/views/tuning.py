"""A search as it runs: progress, a plot and a table of the trials, and the winner."""

import time
from html import escape

import ipywidgets
from IPython import get_ipython

from gpulab import events
from gpulab.measure.pasting import keywords
from gpulab.measure.search import Trial, TrialDone
from gpulab.measure.tuning import Tuning, TuningDone, TuningStarted
from gpulab.notebook import markup
from gpulab.notebook.outputs import show_static, show_view
from gpulab.notebook.views.base import Charts, note
from gpulab.notebook.views.timing import time_axis
from gpulab.results import duration

_SECONDS_BETWEEN_UPDATES = 0.25
_SECONDS_BETWEEN_SAVES = 3.0
_MAX_ROWS = 200


def _ranked(trials: list[Trial]) -> list[Trial]:
    return sorted(trials, key=lambda trial: (trial.status != "ok", trial.median_us or 0))


def _table(trials: list[Trial], limit: int) -> str:
    rows = [
        [keywords(t.config), t.status, duration(t.median_us) if t.median_us else "", t.message]
        for t in _ranked(trials)[:limit]
    ]
    return markup.table([["configuration", "status", "time", ""], *rows])


class TuningView(ipywidgets.VBox):
    def __init__(self, count: int, device: str, kernel: str = "") -> None:
        self._device, self._updated = device, 0.0
        self.trials: dict[int, Trial] = {}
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

    def finish(self, tuning: Tuning | None) -> None:
        if tuning and not tuning.interrupted:
            self.trials |= enumerate(tuning.trials)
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
        timed = [(place, t.median_us, t) for place, t in enumerate(trials, 1) if t.median_us]
        if timed:
            best = min(timed, key=lambda entry: entry[1])
            label, scale = time_axis(self._device, best[1])

            def dots(entries: list, color: int) -> dict:
                data = {
                    "x": [place for place, _, _ in entries],
                    "y": [us / scale for _, us, _ in entries],
                    "tip": [f"{keywords(t.config)}: {duration(us)}" for _, us, t in entries],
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


def follow_tuning(started: events.Event) -> None:
    """A listener that gives each search in a notebook a view of its own."""
    if not (isinstance(started, TuningStarted) and get_ipython()):
        return
    view = TuningView(len(started.configs), started.device, started.kernel)
    frame, saved = show_view(view), 0.0

    def listen(event: events.Event) -> None:
        nonlocal saved
        if event.job != started.job:
            return
        if isinstance(event, TrialDone):
            view.add(event.index, event.trial)
            # If the kernel dies in the search, the trials so far are left.
            if time.monotonic() - saved > _SECONDS_BETWEEN_SAVES:
                frame.save()
                saved = time.monotonic()
        elif isinstance(event, TuningDone):
            unsubscribe()
            view.finish(event.tuning)
            frame.save()
            if event.tuning:
                _show_winner(event.tuning)
                _shown.add((id(event.tuning), get_ipython().execution_count))

    unsubscribe = events.subscribe(listen)


def _show_winner(tuning: Tuning) -> None:
    remarks = ["From the cache."] * tuning.cached
    if tuning.interrupted and tuning.config is not None:
        remarks.append("Interrupted: this is the best so far.")
    html = f"<div><b>{escape(tuning.verdict)}</b></div>{markup.code(tuning.code) if tuning.code else ''}"
    show_static(str(tuning), html + "".join(map(markup.aside, remarks)))


def show_tuning(tuning: Tuning) -> None:
    if (id(tuning), get_ipython().execution_count) not in _shown:
        view = TuningView(len(tuning.trials), tuning.device)
        view.trials |= enumerate(tuning.trials)
        view.finish(tuning)
        show_view(view)
        _show_winner(tuning)
