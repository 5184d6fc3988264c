"""The button in the Timing tab that runs the launch on the viewer's own GPU, and what it has found."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ipywidgets

from gpulab.errors import Error
from gpulab.measure.checking import judged
from gpulab.measure.references import Reference
from gpulab.measure.timing import Timing
from gpulab.notebook.attempts import Attempt, answer
from gpulab.notebook.history import Edit, note_edit
from gpulab.notebook.launches import Launch
from gpulab.notebook.page_jobs import PageJob, for_the_page
from gpulab.notebook.page_reports import PageAdapter, PageTimes
from gpulab.notebook.views.base import Box, View, asset, close_all, note
from gpulab.notebook.views.page_result import result_view

_OVERTAKEN = "Another page has pressed this button since. Press it again."


class _PageButton(View):
    """All of its work is by messages, so that none of it is saved."""

    _esm = asset("webgpu.js")


@dataclass
class _PageRun:
    """A job that a page has been given, and has not yet answered."""

    ticket: str
    job: PageJob
    reference: Reference
    parts: list[memoryview] = field(default_factory=list)


class PageBox(Box):
    """extension/src/widgets/webgpu.ts is the other end. `timing` and `edit` are the lab's own.

    A page asks, and gets bytes and then a job. It sends bytes, and then says that it ran or failed.
    Whatever a page waits for, an `end` may come in its place.
    """

    children: Sequence[ipywidgets.Widget]

    def __init__(
        self, launch: Launch, timing: Timing, edit: Edit | None, when_done: Callable[[], None]
    ) -> None:
        self._launch, self._timing, self._edit, self._when_done = launch, timing, edit, when_done
        self._run: _PageRun | None = None
        self.button = _PageButton()
        self.button.on_msg(self._hear)
        super().__init__([self.button])

    def close(self) -> None:
        self._run = None
        super().close()

    def _hear(self, _: Any, message: Any, buffers: Sequence[memoryview]) -> None:
        if not isinstance(message, dict) or not isinstance(ticket := message.get("ticket"), str):
            return
        kind, run = message.get("kind"), self._run
        if kind == "ask":
            self._run = None
            self._tell(ticket, "heard")
            self._step(ticket, lambda: self._begin(ticket, message.get("adapter")))
        elif run is None or run.ticket != ticket:
            if kind == "ran":
                self._tell(ticket, "end", text=_OVERTAKEN)
        elif kind == "bytes":
            # One too many is enough to tell that the answer is not the one that was asked for.
            run.parts += buffers[: run.job.parts + 1 - len(run.parts)]
        else:
            self._run = None
            if kind == "ran":
                self._step(ticket, lambda: self._finish(run, message.get("times")))

    def _tell(self, ticket: str, kind: str, *buffers: Any, **fields: Any) -> None:
        self.button.send({"ticket": ticket, "kind": kind, **fields}, list(buffers))

    def _step(self, ticket: str, work: Callable[[], ipywidgets.Widget | None]) -> None:
        """Work that gives a widget, or fails, ends the run."""

        def give(outcome: Attempt[ipywidgets.Widget | None]) -> None:
            if outcome.value or outcome.problem:
                old = self.children[1:]
                self.children = [self.button, outcome.value or note(outcome.problem)]
                for each in old:
                    close_all(each)
                self._tell(ticket, "end", text="")
                self._when_done()

        answer("The run in the page", work, give)

    def _begin(self, ticket: str, facts: Any) -> None:
        adapter = PageAdapter.of(facts)
        if self._launch.no_data:
            raise Error(f"There is nothing to send to the page. {self._launch.no_data}")
        job = PageJob(for_the_page(self._launch.call), adapter)
        reference = Reference(job.call)
        reference.require_harmless()
        for stretch, part in job.uploads():
            self._tell(ticket, "bytes", part.data, stretch=stretch)
        self._tell(
            ticket, "job", asset("webgpu_runner.js").encode(), job=job.plan(reference.compared)
        )
        self._run = _PageRun(ticket, job, reference)

    def _finish(self, run: _PageRun, given: Any) -> ipywidgets.Widget:
        job, times = run.job, PageTimes.of(given)
        report = judged(run.reference, job.answer(run.parts))
        edits: list[Edit] = []
        if report.ok and times.resolved:
            timing = replace(
                self._timing, device=job.adapter.device, samples_us=times.samples_us, find_roof=None
            )
            edits = note_edit(job.call, timing, self._edit)
        return result_view(job, run.reference.compared, report, times, edits)
