"""A sweep: its smallest failure, and the values that it tried of each size."""

from html import escape

from gpulab.measure.size_trials import Sweep
from gpulab.notebook import markup
from gpulab.notebook.views.checks import findings_html


def sweep_html(sweep: Sweep, token: str) -> str:
    html = markup.verdict(sweep.ok, sweep.verdict)
    html += "".join(_tried(sweep, name) for name in sweep.tiles)
    if sweep.failure and sweep.failure.report is not None:
        html += findings_html(sweep.failure.report, token=token)
    elif sweep.failure:
        html += "".join(map(markup.code, sweep.failure.problems))
    return html + "".join(map(markup.aside, sweep.notes))


def _tried(sweep: Sweep, name: str) -> str:
    """A value that passed in any trial is not to blame by itself, so only the others are red."""
    passed = {trial.sizes[name] for trial in sweep.trials if trial.ok}
    values = " ".join(
        str(n) if n in passed else f'<b style="color:{markup.BAD}" title="Never passed">✗{n}</b>'
        for n in sorted({trial.sizes[name] for trial in sweep.trials})
    )
    tiles = f", in tiles of {', '.join(map(str, sweep.tiles[name]))}" if sweep.tiles[name] else ""
    return (
        f'<div style="font-size:12px;line-height:1.6"><b>{escape(name)}</b>'
        f'<span style="opacity:.75">{tiles}:</span> <span style="word-spacing:4px">{values}</span></div>'
    )
