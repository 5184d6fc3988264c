"""What a run in the page has found: whether its answer is right, and its time among the edits'."""

import statistics
from collections.abc import Collection, Sequence

import ipywidgets

from gpulab.measure.checking import Report
from gpulab.measure.references import named
from gpulab.notebook import markup
from gpulab.notebook.history import Edit, comparison
from gpulab.notebook.page_jobs import PageJob
from gpulab.notebook.page_reports import PageTimes
from gpulab.notebook.views.base import Box, Charts, PlainHTML
from gpulab.notebook.views.checks import finding_html
from gpulab.notebook.views.timing import edits_chart
from gpulab.results import clock_of, duration, percent


def result_view(
    job: PageJob, compared: Collection[str], report: Report, times: PageTimes, edits: Sequence[Edit]
) -> ipywidgets.Widget:
    """`edits` ends with this run, or is empty if its time wasn't kept."""
    where = "in this browser" + ": a software adapter, which runs on the CPU" * job.adapter.software
    html = markup.title(job.adapter.name, where)
    notes = list(report.notes)
    if edits:
        timing = edits[-1].timing
        figures = [(duration(timing.median_us), f"{clock_of(timing.device).kind} time")]
        figures += [comparison(*edits[-2:])] if edits[1:] else []
        rates = (rate.partition(" ") for rate in timing.rates)
        html += markup.figures(figures + [(value, unit) for value, _, unit in rates])
        notes.append(_method(times, job.updated))
    elif times.resolved:
        median = duration(statistics.median(times.samples_us))
        html += markup.figures(
            [(median, f"{clock_of(job.adapter.device).kind} time, for that answer")]
        )
    elif report.ok:
        notes.append("The launch is too short for this browser to time. Give it more work.")
    html += _verdict(report, compared) + "".join(map(finding_html, report.findings))
    summary = PlainHTML(html + "".join(map(markup.aside, notes)))
    if not edits:
        return summary
    chart = edits_chart(edits, "Edits on this adapter")
    return Box([summary, Charts([chart | {"height": 70 + 20 * max(len(edits), 4)}])])


def _verdict(report: Report, compared: Collection[str]) -> str:
    if not report.ok:
        return markup.verdict(False, "Its answer differs from the CPU's, so its time wasn't kept.")
    if not compared:
        return markup.verdict(None, "Its answer wasn't checked. See the Checks tab.")
    share = f", for {percent(report.coverage)} of the blocks" * (report.coverage < 1)
    return markup.verdict(True, f"Its answer agrees with the CPU's in {named(compared)}{share}.")


def _method(times: PageTimes, updated: Collection[str]) -> str:
    clock = "timestamp queries"
    if not times.timestamps:
        clock = "the page's clock, since the adapter has no timestamp queries"
    count = len(times.samples_us)
    runs = f"the median of {count} runs" if count > 1 else "one run"
    runs += f" of {times.repeats:,} launches in a row" * (times.repeats > 1)
    restored = f" Restoring {named(updated)} before each launch isn't counted." if updated else ""
    return f"Timed by {clock}: {runs}, with the caches warm.{restored}"
