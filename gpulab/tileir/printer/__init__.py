"""Prints a Program as cuTile source.

A rule for each op (`rules`) writes one statement. Then `tidy` drops the dead ones and nests
expressions, `naming` gives the variables their names, and `text` lays the module out.
"""

from collections.abc import Mapping

from gpulab.tileir.ir import Program
from gpulab.tileir.printer import header, naming, text, tidy, views
from gpulab.tileir.printer.rules import RULES
from gpulab.tileir.printer.sinking import with_loads_in_their_loops
from gpulab.tileir.printer.specs import ArraySpec, ConstantSpec, KernelSpec, ListSpec, ScalarSpec
from gpulab.tileir.printer.writer import Rule, SourceWriter

__all__ = ["ArraySpec", "ConstantSpec", "KernelSpec", "ListSpec", "ScalarSpec", "print_kernel"]
PRINTED = "printed"  # the name of the module in which such source is run


def print_kernel(
    program: Program,
    spec: KernelSpec,
    rules: Mapping[str, Rule] = RULES,
    helpers: Mapping[str, str] | None = None,
    complaint: str | None = None,
) -> str:
    """A module that defines the kernel, with the parameters of `spec` and cuTile's public API.

    What `spec` fixes is asserted in the source, so other arguments fail to compile. An op that
    cuTile can't spell raises a CompileError with its line. `helpers` has the source of each function
    that `rules` may call, by name. `complaint` names one that words a failed assertion: it gets the
    parameters in question as keywords.
    """
    program = with_loads_in_their_loops(program)
    writer = SourceWriter(program, rules)
    head = header.write(writer, spec, complaint)
    views.note_list_items(writer)
    body = tidy.nested(tidy.without_dead_code(writer.block(program.body)), writer.variables)
    return text.module(
        head, body, naming.Names(writer.variables, head, body), helpers or {}, complaint
    )
