"""`%load_ext gpulab` and its magics."""

import keyword
import re
import threading
from argparse import Namespace
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from gpulab import events
from gpulab.backends.cuda.architectures import architecture
from gpulab.errors import Error
from gpulab.measure.tuning import TuningDone, TuningStarted
from gpulab.notebook import markup
from gpulab.notebook.cell_runs import cell_runs
from gpulab.notebook.cells import awaits, run_cell, with_await
from gpulab.notebook.cuda_cells import compile_cell, show_module
from gpulab.notebook.flags import Flags
from gpulab.notebook.launches import Launches
from gpulab.notebook.outputs import show_static
from gpulab.notebook.panel import Panel
from gpulab.notebook.records import Problem, Record, place_of
from gpulab.notebook.tune_flag import refuse_early, space_of
from gpulab.notebook.views.tuning import follow_tuning
from gpulab.results import listed
from gpulab.runtime.backend import lost_context
from gpulab.runtime.call import intercepted
from gpulab.runtime.devices import device_called

_TILE = Flags("%%tile")
for _flag in ("--check", "--quiet", "--safe"):
    _TILE.add_argument(_flag, action="store_true")
_SEARCH = _TILE.add_mutually_exclusive_group()
_SEARCH.add_argument("--tune", nargs="?", const="", metavar="SPACE")
_SEARCH.add_argument("--auto", action="store_true")
_TILE.add_argument("--arch", metavar="sm_XX")
_TILE.add_argument("--device", choices=["webgpu"])
_CUDA = Flags("%%cuda")
_CUDA.add_argument("name", metavar="NAME")
_CUDA.add_argument("--link", nargs="+", action="extend", default=[], metavar="F")


class Magics:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.raw_cell, self.interrupted = "", False
        self.runs = cell_runs(shell)
        self.uncured: list[Panel] = []
        self.listening = ExitStack()

    def before_cell(self, info: Any) -> None:
        self.listening.close()  # a magic such as %%capture runs a cell inside a cell
        self.raw_cell, self.interrupted = info.raw_cell, False
        self.listening.callback(events.subscribe(self.on_event))

    def on_event(self, event: events.Event) -> None:
        """An interrupted search returns what it has, so the next one must end the cell."""
        if threading.current_thread() is not threading.main_thread():  # no interrupt reaches it
            return
        if isinstance(event, TuningStarted) and self.interrupted:
            raise KeyboardInterrupt
        if isinstance(event, TuningDone) and event.tuning:
            self.interrupted = event.tuning.interrupted

    def after_cell(self, result: Any) -> None:
        self.listening.close()
        error = result and result.error_in_exec
        stopped = self.interrupted or isinstance(error, KeyboardInterrupt)
        panels, self.uncured = self.uncured, []
        with suppress(KeyboardInterrupt):
            for panel in () if stopped else panels:
                panel.add_cures()
        if isinstance(error, Error) and error.location:
            # An error's output has no metadata, so an empty one beside it tells where to mark.
            problem = Problem(type(error).__name__, error.message, place_of(error.location))
            show_static("", "", Record(problems=[problem]))

    def header(self, magic: str, line: str) -> str:
        """The magic's own line, after any blank ones that IPython has dropped."""
        blank = re.match(rf"\s*(?=%%{magic})", self.raw_cell)
        return "\n" * (blank[0].count("\n") if blank else 0) + f"%%{magic} {line.strip()}\n"

    def tile(self, line: str, cell: str) -> Any:
        """Runs a cell of cuTile kernels, and shows a panel for each kernel that it launches.

        --check         look for races, undefined values and accesses out of bounds
        --tune [SPACE]  search the hints, or the space that this variable holds
        --auto          find the tile sizes among the constants, and search them and the hints
        --arch sm_XX    show the compiler's figures for that architecture
        --device webgpu run each tile kernel through WebGPU, on copies of its arrays
        --safe          launch in the worker process, so that a fault loses nothing
        --quiet         no panels
        """
        __tracebackhide__ = True
        running = self.run_tile(line, cell)
        if awaits(self.shell, cell) and self.raw_cell.lstrip().startswith("%%tile"):
            return running  # `with_await` has seen to it that the shell awaits this
        try:
            running.send(None)
        except StopIteration as done:
            return done.value
        running.close()
        raise Error("A cell can `await` only if %%tile is its first line.")

    async def run_tile(self, line: str, cell: str) -> Any:
        __tracebackhide__ = True
        flags = _TILE.read(line)
        if flags.arch is not None:
            architecture(flags.arch)
        if flags.tune:
            refuse_early(flags.tune, self.shell.user_ns, cell)
        tunes = flags.tune is not None or flags.auto
        device = device_called(flags.device) if flags.device else None
        launches = Launches(flags.safe, not flags.quiet or flags.check or tunes, device)
        try:
            with intercepted(launches):
                value = await run_cell(self.shell, self.header("tile", line), cell)
        except Exception:
            # The findings may be why a later line failed. After a fault nothing can be measured.
            if not lost_context():
                self.show_panels(launches, flags)
            raise
        panels = self.show_panels(launches, flags)
        if launches.unmoved:
            _remark(
                f"--device {flags.device} moves only tile kernels that have arrays, so "
                f"{listed(sorted(launches.unmoved))} ran as without it."
            )
        if not panels:
            asked = [("check", "check")] * flags.check
            for flag, verb in asked + [("auto" if flags.auto else "tune", "tune")] * tunes:
                _remark(
                    f"This cell launched no kernel itself, so --{flag} had nothing to {verb}. "
                    f"Launch one here, or drop the flag and use gl.{verb}(kernel[grid].bind(...))."
                )
        if tunes:
            namespace = self.shell.user_ns
            space = (
                space_of(flags.tune, namespace) if flags.tune else "auto" if flags.auto else None
            )
            _tune(panels, launches, space, namespace)
        return value

    def show_panels(self, launches: Launches, flags: Namespace) -> list[Panel]:
        """A launch that failed has a count of 0, and gets no panel: measuring would repeat it."""
        made = (launch for launch in launches.first.values() if launch.count)
        panels = [Panel(launch, flags.arch, flags.quiet) for launch in made]
        for panel in panels:
            self.runs.when_replaced(panel.close)
            panel.show(flags.check)
        self.uncured += panels
        return panels

    def cuda(self, line: str, cell: str) -> None:
        """Compiles a cell of CUDA C++, and binds NAME to its `gl.CudaModule`.

        --link F ...    inline these gl.cfunc functions; write NAME=F to call one by another name
        """
        __tracebackhide__ = True
        flags, namespace = _CUDA.read(line), self.shell.user_ns
        if not flags.name.isidentifier() or keyword.iskeyword(flags.name):
            raise Error(f"%%cuda takes the name of a variable, not {flags.name!r}.")
        link = {}
        for entry in flags.link:
            name, _, variable = entry.rpartition("=")
            if variable not in namespace:
                raise Error(f"--link takes names of functions, and `{variable}` is not defined.")
            link[name or variable] = namespace[variable]
        module = compile_cell(self.shell, self.header("cuda", line), cell, link)
        namespace[flags.name] = module
        show_module(flags.name, module)


def _tune(panels: list[Panel], launches: Launches, space: Any, namespace: dict[str, Any]) -> None:
    panels = [panel for panel in panels if panel.launch.call.tiled] or panels
    for done, panel in enumerate(panels, 1):
        if panel.tune(launches.originals[panel.launch], space, namespace).interrupted:
            if rest := [each.name for each in panels[done:]]:
                _remark(f"Interrupted before tuning {', '.join(rest)}.")
            return


def _remark(text: str) -> None:
    show_static(text, markup.aside(text))


def register(shell: Any) -> None:
    magics = Magics(shell)
    shell.events.register("pre_run_cell", magics.before_cell)
    shell.events.register("post_run_cell", magics.after_cell)
    shell.register_magic_function(magics.tile, "cell", "tile")
    shell.register_magic_function(magics.cuda, "cell", "cuda")
    shell.input_transformers_post.append(partial(with_await, shell))
    events.subscribe(follow_tuning)
