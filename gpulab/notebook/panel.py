"""The panel under a `%%tile` cell: a summary that is saved with the notebook, and the tabs."""

from collections.abc import Callable
from typing import Any

import ipywidgets
from IPython import get_ipython

from gpulab.errors import Error
from gpulab.measure.checking import Report, check
from gpulab.measure.resources import Resources, inspect
from gpulab.measure.timing import Timing, bench, timing_of
from gpulab.measure.tuning import Tuning, tune_as
from gpulab.measure.wgsl_listing import own_shader
from gpulab.notebook import markup
from gpulab.notebook.attempts import Attempt, attempt
from gpulab.notebook.history import Edit, comparison, note_edit
from gpulab.notebook.launches import Launch
from gpulab.notebook.outputs import Static
from gpulab.notebook.records import Record, kernel_record
from gpulab.notebook.views.base import PlainHTML
from gpulab.notebook.views.checks import findings_html
from gpulab.notebook.views.code import code_view
from gpulab.notebook.views.leads import ValuesTab, show_with_values
from gpulab.notebook.views.memory import MemoryView
from gpulab.notebook.views.occupancy import occupancy_view
from gpulab.notebook.views.page_button import PageBox
from gpulab.notebook.views.tabs import Pages, show_tabs
from gpulab.notebook.views.timing import timing_view
from gpulab.notebook.views.tune_button import TuneButton
from gpulab.results import clock_of
from gpulab.runtime.tile_call import TileCall

_SLOW_S = 0.25  # a CPU launch that took longer isn't repeated


class Panel:
    """The summary and the first tab are made at once, and each other tab when it is opened."""

    def __init__(self, launch: Launch, arch: str | None, quiet: bool) -> None:
        self.launch, self.arch, self.quiet = launch, arch, quiet
        self.name: str = launch.call.kernel.__name__
        self.resources: Attempt[Resources] = Attempt()
        self.advice: Attempt[tuple[str, ...]] = Attempt()
        self.timing: Attempt[Timing] = Attempt()
        self.edits: Attempt[list[Edit]] = Attempt()
        self.report: Attempt[Report] = Attempt()
        self._output, self._with_checks = Static(), False
        self._values = ValuesTab()
        # Where a shader is what runs, the summary has its figures, and not those of NVIDIA's code.
        self._shader = attempt("Compiling", lambda: own_shader(launch.call)).value
        self._save: Callable[[], None] = lambda: None

    def show(self, with_checks: bool) -> None:
        self._with_checks = with_checks
        if with_checks:
            self.report = attempt("Checking", self._check)
        if self.quiet:
            if with_checks:
                show_with_values(self.report.value, self._show_quietly)
            return
        self.resources = attempt("Inspecting", lambda: inspect(self.launch.call, arch=self.arch))
        self.timing = attempt("Timing", self._time)
        if timing := self.timing.value:
            self.edits = attempt("Comparing edits", lambda: note_edit(self.launch.call, timing))
        self._values.listen(self.report.value)
        self.show_summary()
        buttons = [TuneButton(self._tune_snapshot)] if self.launch.call.tiled else []
        frame = show_tabs(self.pages(), *buttons)
        self._save = frame.save
        for button in buttons:
            button.when_done = frame.save
        self._values.join(frame)

    def pages(self) -> Pages:
        return {
            "Timing": self._timing,
            "Occupancy": lambda: occupancy_view(self.resources.require()),
            "Memory": self._memory,
            "Code": lambda: code_view(self.launch, self.resources.require()),
            "Checks": self._checks,
            "Values": lambda: self._values.page(self._tiled_call("Values are read from")),
        }

    def _show_quietly(self, token: str) -> None:
        self._values.token = token
        self.show_summary()

    def show_summary(self) -> None:
        """Called again, it replaces the summary where it stands."""
        self._output.show(*self._summary())

    def add_cures(self) -> None:
        """Finding cures takes compiles, so the summary is first shown with only the causes."""
        if not self._shader and (found := self.resources.value):
            self.advice = attempt("Trying cures", lambda: found.advice)
            if self.advice.value != found.causes:
                self.show_summary()

    def tune(self, original: Any, space: Any, namespace: dict[str, Any]) -> Tuning:
        if self.launch.no_data:
            raise Error(f"There is nothing to tune on. {self.launch.no_data}")
        if not (tiled := self.launch.call.tiled):
            raise Error(f"Only a tile kernel can be tuned, and {self.name} is in CUDA C++.")
        return tune_as(tiled, original, namespace, space)

    def _tune_snapshot(self) -> Tuning:
        launch = self.launch
        original = TileCall(launch.kernel, launch.call.given_grid, launch.call.values)
        return self.tune(original, "auto", get_ipython().user_ns)

    def close(self) -> None:
        self.launch.drop("The cell has run again.")

    def _timing(self) -> ipywidgets.Widget:
        timing, edits = self.timing.require(), self.edits.value or []
        view = timing_view(timing, edits)
        if self.launch.call.tiled:
            edit = edits[-1] if edits else None
            view.children += (PageBox(self.launch, timing, edit, lambda: self._save()),)
        return view

    def _memory(self) -> ipywidgets.Widget:
        if (call := self.launch.call).tiled:
            return MemoryView(self.launch)
        written = call.effects().written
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
        return PlainHTML(table + markup.aside(remark))

    def _checks(self) -> ipywidgets.Widget:
        if not self._with_checks:
            self.report = attempt("Checking", self._check)
            self._values.listen(self.report.value)
            self.show_summary()  # its record now has the findings
        return PlainHTML(findings_html(self.report.require(), token=self._values.token))

    def _time(self) -> Timing:
        launch, seconds = self.launch, self.launch.host_seconds
        if launch.call.prints():
            raise Error("A kernel that prints isn't timed.")
        if seconds and (launch.no_data or seconds > _SLOW_S):
            return timing_of(launch.call, [seconds * 1e6])
        if launch.no_data:
            raise Error(launch.no_data)
        return bench(launch.call)

    def _check(self) -> Report:
        return check(self._tiled_call("The checker reads"))

    def _tiled_call(self, reader: str) -> TileCall:
        if not self.launch.call.tiled:
            raise Error(f"{reader} Tile IR, which CUDA C++ doesn't have.")
        if self.launch.no_data:
            raise Error(self.launch.no_data)
        return self.launch.call

    def _summary(self) -> tuple[str, str, Record]:
        """As text, as HTML and for the extension. A part that fails becomes a remark."""
        call, count = self.launch.call, self.launch.count
        checked = self.report if self._with_checks else Attempt[Report]()
        timing, report = self.timing.value, checked.value
        resources = None if self._shader else self.resources.value
        tried = self.timing, self.edits, self.resources, self.advice, checked
        remarks = [each.problem for each in tried]

        def part(what: str, make: Callable[[Any], Any], result: Any) -> Any:
            made = Attempt() if result is None else attempt(what, lambda: make(result))
            remarks.append(made.problem)
            return made.value

        edits = self.edits.value or []
        times = part("Showing the time", markup.timing_figures, timing) or []
        times[1:1] = change = [comparison(*edits[-2:])] if edits[1:] else []
        needs = part("Showing the resources", markup.resource_figures, resources) or []
        needs += markup.shader_figures(self._shader) if self._shader else []
        lines = self.advice.value or (resources.causes if resources else ())
        advice = part("Advising", markup.bullets, lines) or ""
        findings = part(
            "Showing the findings", lambda r: findings_html(r, True, self._values.token), report
        )
        results = timing, resources and resources.text_with(lines), report
        texts = [part("Describing a result", str, each) for each in results]
        remarks.insert(
            0,
            part(
                "Naming the architecture",
                lambda r: call.device.caveat(r.arch),
                self.resources.value,
            ),
        )
        origin = part("Finding the kernel's source", lambda c: c.code().origin, call)

        title = f"{self.name}[{', '.join(map(str, call.grid))}]"
        where = clock_of(call.device.name).name
        where += f", the first of {count:,} launches" if count > 1 else ""
        remarks = list(dict.fromkeys(filter(None, remarks)))
        text = "\n".join(
            [f"{title} on the {where}", *remarks, *map(" ".join, change), *filter(None, texts)]
        )
        html = markup.title(title, where) + markup.figures(times + needs) + advice
        asides = filter(None, [*remarks, timing.counting if timing else ""])
        html += (findings or "") + "".join(map(markup.aside, asides))
        headlines = [" ".join(figure) for figure in times[:1] + needs[:1]]
        return text, html, kernel_record(self.name, origin, self.report.value, headlines)
