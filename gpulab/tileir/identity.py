"""What decides a kernel's machine code, apart from where its source stands."""

import hashlib
from contextlib import suppress
from dataclasses import dataclass

from gpulab.errors import CompileError, Location
from gpulab.tileir.container import Container
from gpulab.tileir.kinds import Kind
from gpulab.tileir.reader import read_container


@dataclass(frozen=True)
class Identity:
    """Kernels with equal `digest` compile alike, and their `lines` correspond one to one."""

    digest: str
    lines: tuple[Location, ...]


def identity_of(bytecode: bytes) -> Identity:
    """Ignores files and line numbers, unless the bytecode can't be read or has an assertion."""
    container, whole = Container(bytecode), Identity(hashlib.sha256(bytecode).hexdigest(), ())
    try:
        program = read_container(container)
    except CompileError:
        return whole
    if program.body.find(Kind.ASSERT):
        return whole  # the machine code prints the file and the line
    numbers: dict[Location, int] = {}
    pattern = [
        [numbers.setdefault(line, len(numbers)) for line in chain]
        for chain in container.call_chains
    ]
    parts = container.code_sections(), container.strings_in_code, pattern
    return Identity(hashlib.sha256(repr(parts).encode()).hexdigest(), tuple(numbers))


def same_code(first: bytes, second: bytes) -> bool:
    """Whether two modules hold one program. Files and lines don't count, even an assertion's."""

    def code(bytecode: bytes) -> tuple:
        container = Container(bytecode)
        with suppress(CompileError):
            read_container(container)  # which finds the strings that the code uses
        return container.code_between_strings(), container.strings_in_code

    return code(first) == code(second)
