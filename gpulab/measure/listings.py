"""Tile IR, PTX and SASS, with the source lines that each of their lines comes from."""

import itertools
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from types import FunctionType

from gpulab.backends.cuda import toolchain
from gpulab.backends.cuda.cubin import ptx_lines, symbol_number
from gpulab.backends.cuda.native_call import MachineCode
from gpulab.errors import Location
from gpulab.frontend.freezing import own_lines

Origins = tuple[Location, ...]

_DEFINITION = re.compile(r"(#loc\d*) = (.*)")
_FILE_AND_LINE = re.compile(r'loc\("(.*)":(\d+):\d+\)')
_REFERENCE = re.compile(r" loc\((#loc\d*|unknown)\)")
_ESCAPE = re.compile(rb"\\([0-9A-F]{2}|\\)")
_SASS_ORIGIN = re.compile(r'\s*//## File "(.*?)", line (\d+)')
_TENSOR_CORE = re.compile(r"(?<![.\w])([A-Z]*MMA|wgmma\.mma_async|mma\.sync|tcgen05\.mma)\.")
_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(.*)")


@dataclass(frozen=True)
class Listing:
    """`origins` has, for each line, its source line and the calls that led there."""

    lines: tuple[str, ...]
    origins: tuple[Origins, ...]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)


def _listing(rows: list[tuple[str, Origins]]) -> Listing:
    return Listing(tuple(row[0] for row in rows), tuple(row[1] for row in rows))


def _unescaped(name: str) -> str:
    def byte(found: re.Match[bytes]) -> bytes:
        return b"\\" if found[1] == b"\\" else bytes.fromhex(found[1].decode())

    return _ESCAPE.sub(byte, name.encode()).decode(errors="replace")


class Listings:
    """The listings of one compiled kernel. Each is made when it is first asked for."""

    languages = {"Tile IR": "tile_ir", "PTX": "ptx", "SASS": "sass"}
    _selection: tuple[str, ...] = ()  # nvdisasm's flags for one kernel of many

    def __init__(
        self, binary: toolchain.Binary, symbol: str, functions: Sequence[FunctionType]
    ) -> None:
        self._binary, self._functions = binary, functions
        self.cubin, self.symbol = binary.cubin, symbol

    @cached_property
    def source(self) -> dict[Location, str]:
        """The lines of the kernel and of its helpers."""
        lines: dict[Location, str] = {}
        for function in self._functions:
            code = function.__code__
            for number, text in enumerate(own_lines(function), code.co_firstlineno):
                lines[Location(code.co_filename, number)] = text.rstrip()
        return lines

    @cached_property
    def tile_ir(self) -> Listing:
        lines = toolchain.run_on("tileirdisasm", self._binary.bytecode, "-g").splitlines()
        known: dict[str, Origins] = {}
        for definition in filter(None, map(_DEFINITION.fullmatch, lines)):
            name, value = definition.groups()
            if place := _FILE_AND_LINE.fullmatch(value):
                known[name] = (Location(_unescaped(place[1]), int(place[2])),)
            else:
                known[name] = sum((known.get(n, ()) for n in re.findall(r"#loc\d*", value)), ())
        rows: list[tuple[str, Origins]] = []
        opened: list[int] = []  # an op with a region has its location after the closing brace
        for line in (line for line in lines if line.strip() and not line.startswith("#")):
            names, text = _REFERENCE.findall(line), _REFERENCE.sub("", line).rstrip()
            origins = known.get(names[-1], ()) if names and not text.endswith("{") else ()
            if text.strip() == "}" and opened:
                start = opened.pop()
                for row in range(start - rows[start][0].lstrip().startswith("("), start + 1):
                    rows[row] = (rows[row][0], origins if opened else ())
            elif text.endswith("{") and not text.lstrip().startswith("}"):
                opened.append(len(rows))
            rows.append((text, origins))
        return _listing(rows)

    @cached_property
    def _disassembly(self) -> list[tuple[str, Origins, int]]:
        """Each line of SASS, with its origins and its line of PTX."""
        rows: list[tuple[str, Origins, int]] = []
        origins: Origins = ()
        pending: list[Location] = []
        ptx_line = 0
        for line in toolchain.run_on(
            "nvdisasm", self._binary.cubin, "-c", "-gi", "-gp", *self._selection
        ).splitlines():
            if place := _SASS_ORIGIN.match(line):
                if place[1].startswith(".nv_debug_ptx_txt"):
                    ptx_line = int(place[2])
                else:
                    pending.append(self._location(place[1], int(place[2])))
            elif instruction := _INSTRUCTION.match(line):
                origins, pending = tuple(pending) or origins, []
                rows.append((f"{instruction[1]}  {instruction[2]}", origins, ptx_line))
            elif line.endswith(":") and not line.startswith(".text"):
                rows.append((line, (), 0))
        targets = {name for row in rows for name in re.findall(r"`\((.*?)\)", row[0])}
        return [row for row in rows if row[0][:-1] in targets or not row[0].startswith(".L")]

    def _location(self, file: str, line: int) -> Location:
        return self._binary.line(file, line)

    @cached_property
    def sass(self) -> Listing:
        return self._with_products([(text, origins) for text, origins, _ in self._disassembly])

    @property
    def registers_named(self) -> int:
        """The count of registers up to the highest in the SASS. A wide operand uses a few more."""
        names = (re.findall(r"\bR(\d+)", row[0]) for row in self._disassembly)
        return max((int(number) + 1 for each in names for number in each), default=0)

    @property
    def ptx_text(self) -> str:
        return "\n".join(filter(None, ptx_lines(self._binary.cubin)))

    @cached_property
    def ptx(self) -> Listing:
        """The cubin keeps no source lines for its PTX, so they come from the SASS made of it."""
        found = {number: origins for _, origins, number in reversed(self._disassembly)}
        numbered = enumerate(ptx_lines(self._binary.cubin), 1)
        rows: list[tuple[str, Origins]] = []
        usual: Origins = ()
        for _, run in itertools.groupby(numbered, key=lambda pair: bool(pair[1])):
            lines = [pair for pair in run if pair[1]]
            votes = Counter(found[number] for number, _ in lines if found.get(number))
            usual = votes.most_common(1)[0][0] if votes else usual
            rows += [
                (text, () if text.startswith(".") else found.get(n) or usual) for n, text in lines
            ]
        return self._with_products(rows)

    def _with_products(self, rows: list[tuple[str, Origins]]) -> Listing:
        """Gives each tensor-core instruction the source line of the nearest mma.

        The assembler often gives a wrong line to such an instruction, or to the wait for one.
        """
        if not self._binary.bytecode:
            return _listing(rows)
        pairs = zip(self.tile_ir.lines, self.tile_ir.origins, strict=True)
        products = {origins[0]: origins for text, origins in pairs if " = mma" in text and origins}
        near = [i for i, (_, origins) in enumerate(rows) if origins and origins[0] in products]
        real = {origins[0] for origins in self.tile_ir.origins if origins}
        for i, (text, origins) in enumerate(rows):
            stray_wait = "WARPGROUP.DEPBAR" in text and real.isdisjoint(origins[:1])
            if products and (stray_wait or _TENSOR_CORE.search(text)):
                nearest = min(near, key=lambda other: abs(other - i), default=None)
                rows[i] = (
                    text,
                    next(iter(products.values())) if nearest is None else rows[nearest][1],
                )
        return _listing(rows)


class NativeListings(Listings):
    """The listings of one kernel of CUDA C++. The PTX is that of its whole module."""

    languages = {"PTX": "ptx", "SASS": "sass"}

    def __init__(self, code: MachineCode) -> None:
        super().__init__(toolchain.Binary(b"", code.cubin, ""), code.symbol, ())
        self.source, self.tile_ir = dict(code.source), Listing((), ())
        self._selection = ("-fun", str(symbol_number(code.cubin, code.symbol)))
        self._files = {location.file for location in self.source}

    def _location(self, file: str, line: int) -> Location:
        """NVRTC puts the folder that it ran in before a bare name."""
        return Location(next((own for own in self._files if file.endswith(f"/{own}")), file), line)
