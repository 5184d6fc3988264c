"""The panel under a `%%tile` cell: a summary that is saved with the notebook, and the tabs."""

from collections.abc import Callable
from typing import Any, TypeVar

import ipywidgets
from IPython.display import display

from gpulab.errors import Error
from gpulab.measure.checking import Report, check
from gpulab.measure.resources import Resources, inspect
from gpulab.measure.timing import Timing, bench, timing_of
from gpulab.measure.tuning import tune
from gpulab.notebook import markup
from gpulab.notebook.history import Edit, note_edit
from gpulab.notebook.launches import Launch
from gpulab.notebook.views.base import close_all, note, show_static, tabs
from gpulab.notebook.views.checks import findings_html
from gpulab.notebook.views.code import CodeView
from gpulab.notebook.views.memory import MemoryView
from gpulab.notebook.views.occupancy import occupancy_view
from gpulab.notebook.views.timing import timing_view
from gpulab.runtime import devices
from gpulab.runtime.native_call import NativeCall

T = TypeVar("T")
_SLOW_S = 0.25  # a CPU launch that took longer isn't repeated


def _or_reason(work: Callable[[], T]) -> T | str:
    """The launch itself has succeeded, so a measurement that fails is only a note."""
    try:
        return work()
    except Error as error:
        return str(error)


class Panel:
    """The summary and the first tab are made at once, and each other tab when it is opened."""

    def __init__(self, launch: Launch, arch: str | None, quiet: bool) -> None:
        self.launch, self.arch, self.quiet = launch, arch, quiet
        self.resources: Resources | str = ""
        self.timing: Timing | str = ""
        self.report: Report | str | None = None
        self.edits: list[Edit] = []
        self.widget: ipywidgets.Widget | None = None

    def show(self, with_checks: bool) -> None:
        if with_checks:
            self._check()
        if self.quiet:
            if self.report is not None:
                print(f"{self.launch.call.kernel.__name__}: {self.report}")
            return
        self.resources = _or_reason(lambda: inspect(self.launch.call, arch=self.arch))
        self.timing = _or_reason(self._time)
        if isinstance(self.timing, Timing):
            self.edits = note_edit(self.launch.call, self.timing)
        show_static(*self._summary())
        pages = {
            "Timing": lambda: self._page(
                self.timing, lambda timing: timing_view(timing, self.edits)
            ),
            "Occupancy": lambda: self._page(self.resources, occupancy_view),
            "Memory": self._memory,
            "Code": lambda: self._page(self.resources, CodeView),
            "Checks": lambda: self._page(
                self._check(), lambda report: ipywidgets.HTML(findings_html(report))
            ),
        }
        self.widget = tabs(pages)
        display(self.widget)

    def tune(self, space: Any) -> None:
        if self.launch.no_data:
            raise Error(f"There is nothing to tune on. {self.launch.no_data}")
        tune(self.launch.call, space)

    def close(self) -> None:
        self.launch.drop("The cell has run again.")
        if self.widget:
            close_all(self.widget)

    @staticmethod
    def _page(result: Any, view: Callable[[Any], ipywidgets.Widget]) -> ipywidgets.Widget:
        return note(result) if isinstance(result, str) else view(result)

    def _memory(self) -> ipywidgets.Widget:
        if not isinstance(call := self.launch.call, NativeCall):
            return MemoryView(self.launch)
        written = call.effects()[1]
        rows = [
            [
                array.name,
                f"{array.dtype}{list(array.shape)}",
                f"{array.end - array.address:,}",
                "read and written" if array in written else "read",
            ]
            for array in call.arrays
        ]
        remark = "CUDA C++ shows only which pointers are const, not what each block touches."
        table = markup.table([["argument", "array", "bytes", "may be"], *rows])
        return ipywidgets.HTML(table + markup.aside(remark))

    def _time(self) -> Timing | str:
        launch, seconds = self.launch, self.launch.host_seconds
        if launch.call.prints():
            return "A kernel that prints isn't timed."
        if seconds and (launch.no_data or seconds > _SLOW_S):
            return timing_of(launch.call, [seconds * 1e6])
        return launch.no_data or bench(launch.call)

    def _check(self) -> Report | str:
        if isinstance(self.launch.call, NativeCall):
            self.report = "The checker reads Tile IR, which CUDA C++ doesn't have."
        if self.report is None:
            self.report = self.launch.no_data or _or_reason(lambda: check(self.launch.call))
        return self.report

    def _summary(self) -> tuple[str, str]:
        """As text and as HTML."""
        call, count = self.launch.call, self.launch.count
        title = f"{call.kernel.__name__}[{', '.join(map(str, call.grid))}]"
        where = devices.gpu(call.device).name if call.device is not None else "CPU"
        where += f", the first of {count:,} launches" if count > 1 else ""
        remarks = [
            each for each in (self.timing, self.resources, self.report) if isinstance(each, str)
        ]
        figures = []
        if isinstance(self.timing, Timing):
            figures += markup.timing_figures(
                self.timing, self.edits[-2].timing if self.edits[1:] else None
            )
        if isinstance(self.resources, Resources):
            figures += markup.resource_figures(self.resources)
            if call.device is None:
                reason = devices.why_cpu()
                cause = f"No GPU: {reason}" if reason else "The arrays are on the host"
                remarks.insert(
                    0,
                    f"{cause}. Times are CPU times; the rest is the compiler's, for {self.resources.arch}.",
                )
            elif self.resources.arch != devices.gpu(call.device).arch:
                remarks.insert(
                    0, f"The compiler's figures are for {self.resources.arch}, not for this GPU."
                )
        advice = self.resources.advice if isinstance(self.resources, Resources) else ()
        results = [
            each
            for each in (self.timing, self.resources, self.report)
            if each and not isinstance(each, str)
        ]
        text = "\n".join([f"{title} on the {where}", *remarks, *map(str, results)])
        html = markup.title(title, where) + markup.figures(figures) + markup.bullets(advice)
        html += findings_html(self.report, brief=True) if isinstance(self.report, Report) else ""
        return text, html + "".join(map(markup.aside, dict.fromkeys(remarks)))
