"""Compiles the C++ of a `%%cuda` cell, and lists its kernels."""

from contextlib import suppress
from typing import TYPE_CHECKING, Any

import gpulab as gl
from gpulab.backends.cuda.architectures import architecture
from gpulab.backends.cuda.cubin import figures
from gpulab.errors import Location
from gpulab.notebook import markup
from gpulab.notebook.cells import current_number
from gpulab.notebook.outputs import show_static
from gpulab.notebook.records import KernelFacts, Record, place_of
from gpulab.results import table

if TYPE_CHECKING:
    from gpulab.callbacks.modules import CudaModule


def compile_cell(shell: Any, header: str, cell: str, link: dict[str, Any]) -> "CudaModule":
    """The magic's line stays as a comment, so that the lines keep their numbers."""
    lead = "".join(f"// {line}\n" if line else "\n" for line in header.splitlines())
    source = lead + cell.replace("\u00a0", " ").replace("\ufeff", "")
    file = shell.compile.cache(source, current_number(shell), raw_code=source)
    return gl.CudaModule(source, link=link, file=file)


def show_module(name: str, module: "CudaModule") -> None:
    rows = [["kernel", "registers", "shared bytes", "spilled bytes"]]
    kernels, place = [], place_of(Location(module.file, 1))
    for each in module.names:
        rows.append([each, "", "", ""])
        headlines = []
        with suppress(gl.LaunchError):  # a template has no code until it gets its arguments
            code = module.machine_code(kernel := module[each], module.arch)
            found = figures(code.cubin, code.symbol, architecture(module.arch))
            amounts = found.registers, found.shared_bytes, found.spill_bytes
            rows[-1] = [str(kernel), *(f"{amount:,}" for amount in amounts)]
            headlines = [f"{found.registers} registers, {module.arch}"]
        kernels.append(KernelFacts(each, place, headlines))
    about = f"compiled for {module.arch}"
    about += f", with {', '.join(module.link)} inlined" if module.link else ""
    warnings = module.warnings.replace(module.file, "line ")
    html = markup.title(name, about) + markup.table(rows)
    show_static(
        f"{name}: {about}\n{table(rows)}\n{warnings}".strip(),
        html + (markup.code(warnings) if warnings else ""),
        Record(kernels),
    )
