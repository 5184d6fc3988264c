"""The bytecode's outer format: its sections, and the tables of strings, types and source lines."""

import math
import os
import struct
from dataclasses import replace
from functools import cached_property
from typing import Any

from gpulab.errors import CompileError, Location
from gpulab.tileir.ir import BITS, TileType, ViewType

VERSION = "13.5"

_MAGIC = b"\x7fTileIR\x00"
_STRINGS, _FUNCTIONS, _DEBUG, _CONSTANTS, _TYPES = 1, 2, 3, 4, 5
_SIMPLE_TYPES = {
    0: "i1", 1: "i8", 2: "i16", 3: "i32", 4: "i64", 5: "f16", 6: "bf16", 7: "f32", 8: "tf32",
    9: "f64", 10: "f8e4m3fn", 11: "f8e5m2", 17: "token", 18: "f8e8m0fnu", 19: "f4e2m1fn",
    22: "i4", 130: "f8e5m3fnu",
}  # fmt: skip
_PADDINGS = (0.0, -0.0, math.nan, math.inf, -math.inf)
_CUTILE_FOLDER = os.path.join("", "cuda", "tile", "")


class Cursor:
    """Reads the format's primitives from a run of bytes."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.position = 0

    def take(self, count: int) -> bytes:
        start, self.position = self.position, self.position + count
        if self.position > len(self.data):
            raise CompileError("The Tile IR bytecode ends too early.")
        return self.data[start : self.position]

    def byte(self) -> int:
        return self.take(1)[0]

    def varint(self) -> int:
        value = shift = 0
        while True:
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
            shift += 7

    def signed_varint(self) -> int:
        zigzag = self.varint()
        return (zigzag >> 1) ^ -(zigzag & 1)

    def varints(self) -> list[int]:
        return [self.varint() for _ in range(self.varint())]

    def optional(self, *names: str) -> dict[str, int]:
        """A byte of flags, and a number for each that is set."""
        flags = self.byte()
        return {name: self.signed_varint() for bit, name in enumerate(names) if flags >> bit & 1}

    def integers(self, code: str, aligned: bool = False) -> tuple[int, ...]:
        """A counted list of fixed-width integers; `code` is one of `struct`'s."""
        count, width = self.varint(), struct.calcsize(code)
        if aligned:
            self.align(width)
        return struct.unpack(f"<{count}{code}", self.take(count * width))

    def align(self, width: int) -> None:
        self.take(-self.position % width)

    def table(self, offset_code: str) -> list[bytes]:
        """The entries of a table that runs to the end of the data."""
        starts = self.integers(offset_code, aligned=True)
        rest = self.data[self.position :]
        return [rest[a:b] for a, b in zip(starts, (*starts[1:], len(rest)), strict=False)]


class Container:
    """One module of bytecode, with its tables decoded. The reader decodes its ops."""

    def __init__(self, bytecode: bytes) -> None:
        cursor = Cursor(bytecode)
        if cursor.take(len(_MAGIC)) != _MAGIC:
            raise CompileError("This is not Tile IR bytecode.")
        major, minor, _ = struct.unpack("<BBH", cursor.take(4))
        if f"{major}.{minor}" != VERSION:
            raise CompileError(
                f"Tile IR bytecode version {major}.{minor} is unknown: gpulab reads {VERSION}."
            )
        self._sections: dict[int, bytes] = {}
        while header := cursor.byte():
            length = cursor.varint()
            if header & 0x80:
                cursor.align(cursor.varint())
            self._sections[header & 0x7F] = cursor.take(length)
        self.strings = [entry.decode() for entry in self._section(_STRINGS).table("I")]
        self.strings_in_code: list[str] = []  # as opposed to the names of files and scopes
        self._string_places: dict[bytes, list[int]] = {}  # where their numbers start and end
        self.constants = self._section(_CONSTANTS).table("Q")
        self.types: list[Any] = []
        for entry in self._section(_TYPES).table("I"):
            self.types.append(self._type(Cursor(entry)))

    def _section(self, number: int) -> Cursor:
        return Cursor(self._sections[number])

    def functions(self) -> Cursor:
        return self._section(_FUNCTIONS)

    def code_sections(self) -> list[bytes]:
        return [self._sections[number] for number in (_FUNCTIONS, _CONSTANTS, _TYPES)]

    def code_between_strings(self) -> list[bytes]:
        """The code sections, cut into pieces that leave out the number of each string read so far.

        File names are in the same table of strings, so another file can shift those numbers.
        """
        functions, *tables = self.code_sections()
        pieces = []
        for data, places in (self._string_places or {functions: []}).items():
            # The body is read apart from the head, where its length stands before it.
            bodies = (len(body) for body in self._string_places if len(body) < len(data))
            end = len(data) - sum(n + -(-n.bit_length() // 7) for n in bodies)
            cuts = [0, *places, end]
            pieces += [data[a:b] for a, b in zip(cuts[::2], cuts[1::2], strict=True)]
        return pieces + tables

    def string(self, cursor: Cursor) -> str:
        start = cursor.position
        self.strings_in_code.append(self.strings[cursor.varint()])
        self._string_places.setdefault(cursor.data, []).extend((start, cursor.position))
        return self.strings_in_code[-1]

    def _type(self, cursor: Cursor) -> TileType | ViewType | list[TileType]:
        """One entry of the table of types.

        Tag 12 is a pointer, 13 a tile and 14 a whole array. The views that cut an array into tiles
        are 15 (a partition), 20 (for gathers and scatters) and 21 (strided).
        """
        tag = cursor.varint()
        if tag in _SIMPLE_TYPES:
            return TileType(_SIMPLE_TYPES[tag])
        if tag == 12:
            return TileType("ptr")
        if tag == 13:
            return TileType(self.types[cursor.varint()].element, cursor.integers("q"))
        if tag == 16:  # a function: its parameters
            return [self.types[number] for number in cursor.varints()]
        if tag not in (14, 15, 20, 21):
            raise CompileError(f"Tile IR type number {tag} is unknown to gpulab.")
        flags = cursor.varint()
        if tag == 14:
            element = self.types[cursor.varint()].element
            shape, strides = ([n if n >= 0 else None for n in cursor.integers("q")] for _ in "ab")
            return ViewType(element, tuple(shape), tuple(strides))
        tile = cursor.integers("i")
        steps = cursor.integers("i") if tag == 21 else tile
        view = replace(self.types[cursor.varint()], tile=tile, steps=steps)
        if tag == 20:
            axes = tuple(range(len(tile)))
            view = replace(view, steps=(1,) * len(tile), order=axes, sparse_axis=cursor.varint())
        else:
            view = replace(view, order=cursor.integers("i"))
        return replace(view, padding=_PADDINGS[cursor.byte()] if flags & 1 else None)

    def attribute(self, cursor: Cursor) -> Any:
        """A tagged attribute. A number comes back as its bits.

        Tag 1 is an integer, 2 a float, 10 a dictionary and 11 hints. 8 and 12 are assumptions.
        """
        match cursor.byte():
            case 1:
                cursor.varint()
                return cursor.varint()
            case 2:
                bits = BITS[self.types[cursor.varint()].element]
                return cursor.byte() if bits <= 8 else cursor.signed_varint() % 2**bits
            case 3:
                return bool(cursor.byte())
            case 5:
                return self.string(cursor)
            case 6:
                return [self.attribute(cursor) for _ in range(cursor.varint())]
            case 10 | 11:
                return self.dictionary(cursor)
            case 8:
                return {"divisor": cursor.varint()} | cursor.optional("every", "along")
            case 12:
                return cursor.optional("lower", "upper")
            case tag:
                raise CompileError(f"Tile IR attribute number {tag} is unknown to gpulab.")

    def dictionary(self, cursor: Cursor) -> dict[str, Any]:
        count = cursor.varint()
        return {self.string(cursor): self.attribute(cursor) for _ in range(count)}

    @cached_property
    def _debug(self) -> tuple[tuple[int, ...], list[bytes]]:
        """The `places`, and the table that they index."""
        cursor = self._section(_DEBUG)
        cursor.integers("I", aligned=True)
        return cursor.integers("Q", aligned=True), cursor.table("I")

    @property
    def places(self) -> tuple[int, ...]:
        """For the function and then each op, a number for the expression that it comes from."""
        return self._debug[0]

    @cached_property
    def call_chains(self) -> list[tuple[Location, ...]]:
        """For the function and then each op, the user's lines that led to it, innermost first."""
        numbers, table = self._debug
        chains: list[tuple[Location, ...]] = [()]
        for entry in map(Cursor, table):
            tag, chain = entry.byte(), tuple[Location, ...]()
            if tag == 4:  # a line
                _, file, line = entry.varint(), self.strings[entry.varint()], entry.varint()
                chain = () if in_cutile(file) else (Location(file, line, entry.varint()),)
            elif tag == 6:  # a call: the callee's lines, and then the caller's
                chain = chains[entry.varint()] + chains[entry.varint()]
            chains.append(chain)
        return [chains[number] for number in numbers]


def in_cutile(file: str) -> bool:
    """Some of cuTile's functions are written in cuTile. Their lines mean nothing to the user."""
    return _CUTILE_FOLDER in file
