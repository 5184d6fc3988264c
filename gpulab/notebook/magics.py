"""`%load_ext gpulab` and its magics."""

import keyword
import re
from typing import Any

from gpulab import errors, events
from gpulab.errors import Error
from gpulab.notebook.cells import run_cell
from gpulab.notebook.cuda_cells import compile_cell, show_module
from gpulab.notebook.flags import Flags
from gpulab.notebook.launches import Launches
from gpulab.notebook.panel import Panel
from gpulab.notebook.views.tuning import follow_tuning
from gpulab.runtime.architectures import architecture
from gpulab.runtime.call import intercepted

_TILE = Flags("%%tile")
for _flag in ("--check", "--quiet", "--safe"):
    _TILE.add_argument(_flag, action="store_true")
_TILE.add_argument("--tune", nargs="?", const="", metavar="SPACE")
_TILE.add_argument("--arch", metavar="sm_XX")
_CUDA = Flags("%%cuda")
_CUDA.add_argument("name", metavar="NAME")
_CUDA.add_argument("--link", nargs="+", action="extend", default=[], metavar="F")


class Magics:
    def __init__(self, shell: Any) -> None:
        self.shell = shell
        self.raw_cell, self.cell_id = "", None
        self.panels: dict[str | None, list[Panel]] = {}

    def before_cell(self, info: Any) -> None:
        self.raw_cell, self.cell_id = info.raw_cell, getattr(info, "cell_id", None)

    def name_of(self, file: str) -> str | None:
        named = self.shell.compile.format_code_name(file)
        number = named and re.search(r"\d+", named[1])
        return f"Cell {number[0]}" if number else None

    def header(self, magic: str, line: str) -> str:
        """The magic's own line, after any blank ones that IPython has dropped."""
        blank = re.match(rf"\s*(?=%%{magic})", self.raw_cell)
        return "\n" * (blank[0].count("\n") if blank else 0) + f"%%{magic} {line.strip()}\n"

    def tile(self, line: str, cell: str) -> Any:
        """Runs a cell of cuTile kernels, and shows a panel for each kernel that it launches.

        --check         look for races, undefined values and accesses out of bounds
        --tune [SPACE]  search the hints, or the space that this variable holds
        --arch sm_XX    show the compiler's figures for that architecture
        --safe          launch in the worker process, so that a fault loses nothing
        --quiet         no panels
        """
        __tracebackhide__ = True
        flags = _TILE.read(line)
        if flags.arch is not None:
            architecture(flags.arch)
        launches = Launches(
            safe=flags.safe, keep=not flags.quiet or flags.check or flags.tune is not None
        )
        with intercepted(launches):
            value = run_cell(self.shell, self.header("tile", line), cell)
        if flags.tune and flags.tune not in self.shell.user_ns:
            raise Error(f"--tune takes the name of a variable, and `{flags.tune}` is not defined.")
        panels = [Panel(launch, flags.arch, flags.quiet) for launch in launches.first.values()]
        if self.cell_id:  # the cell's last run has left the page
            for old in self.panels.pop(self.cell_id, []):
                old.close()
            self.panels[self.cell_id] = panels
        for panel in panels:
            panel.show(flags.check)
            if flags.tune is not None:
                panel.tune(self.shell.user_ns[flags.tune] if flags.tune else None)
        return value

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


def register(shell: Any) -> None:
    magics = Magics(shell)
    shell.events.register("pre_run_cell", magics.before_cell)
    shell.register_magic_function(magics.tile, "cell", "tile")
    shell.register_magic_function(magics.cuda, "cell", "cuda")
    errors.source_namers[:] = [magics.name_of]
    events.subscribe(follow_tuning)
