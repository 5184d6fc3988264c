"""Reads a kernel's figures, its instructions and its PTX from its cubin."""

import io
import math
import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass

from elftools.elf.elffile import ELFFile

from gpulab.backends.cuda.architectures import Architecture

# The codes of attributes in a cubin's .nv.info sections.
_REQUIRED_THREADS, _FRAME_BYTES, _REGISTERS, _SPILL_NOTES = 0x10, 0x11, 0x2F, 0x55
_STACK_BYTES, _UNBOUNDED = 0x12, 0xFFFFFFFF
_SIZED = 4  # the format of an attribute that is followed by its data


@dataclass(frozen=True)
class Figures:
    """What a kernel uses of an SM. `threads` is None if the launch chooses it."""

    registers: int
    shared_bytes: int
    spill_bytes: int
    threads: int | None
    tensor_columns: int


def _attributes(elf: ELFFile, section: str) -> Iterator[tuple[int, tuple[int, ...]]]:
    found = elf.get_section_by_name(section)
    data, position = found.data() if found else b"", 0
    while position < len(data):
        form, name, size = struct.unpack_from("<BBH", data, position)
        position += 4
        if form == _SIZED:
            yield name, struct.unpack_from(f"<{size // 4}I", data, position)
            position += size


def symbol_number(cubin: bytes, symbol: str) -> int:
    table = ELFFile(io.BytesIO(cubin)).get_section_by_name(".symtab")
    return next(i for i, each in enumerate(table.iter_symbols()) if each.name == symbol)  # type: ignore[union-attr]


def figures(cubin: bytes, symbol: str, arch: Architecture) -> Figures:
    elf, number = ELFFile(io.BytesIO(cubin)), symbol_number(cubin, symbol)
    common = {name: words[1] for name, words in _attributes(elf, ".nv.info") if words[0] == number}
    own = dict(_attributes(elf, f".nv.info.{symbol}"))
    section = elf.get_section_by_name(f".nv.shared.{symbol}")
    shared = section["sh_size"] if section else 0
    if shared and int(arch.name[3:]) >= 90:  # there the section includes the system's share
        shared -= arch.reserved_shared_bytes
    return Figures(
        registers=common[_REGISTERS],
        shared_bytes=shared,
        # A stack frame also serves printf and calls, so it counts only if spills are noted.
        spill_bytes=common.get(_FRAME_BYTES, 0) if _SPILL_NOTES in own else 0,
        threads=math.prod(own[_REQUIRED_THREADS]) if _REQUIRED_THREADS in own else None,
        tensor_columns=_tensor_columns(cubin) if arch.tensor_columns else 0,
    )


def stack_bytes(cubin: bytes, symbol: str) -> int | None:
    """The frames of a kernel and its deepest chain of calls. None if the calls recurse."""
    number = symbol_number(cubin, symbol)
    notes = _attributes(ELFFile(io.BytesIO(cubin)), ".nv.info")
    size = next(words[1] for name, words in notes if (name, words[0]) == (_STACK_BYTES, number))
    return None if size == _UNBOUNDED else size


def instruction_words(cubin: bytes, symbol: str) -> dict[int, int]:
    """Each of a kernel's instructions by its offset, as a number of 128 bits."""
    section = ELFFile(io.BytesIO(cubin)).get_section_by_name(f".text.{symbol}")
    code = section.data() if section else b""
    return {at: int.from_bytes(code[at : at + 16], "little") for at in range(0, len(code), 16)}


def routine_offsets(cubin: bytes, symbol: str) -> dict[str, int]:
    """Where a kernel begins in its code, and each function that the compiler put after it."""
    table = ELFFile(io.BytesIO(cubin)).get_section_by_name(".symtab")
    symbols = list(table.iter_symbols())  # type: ignore[union-attr]
    section = next(each["st_shndx"] for each in symbols if each.name == symbol)
    return {each.name: each["st_value"] for each in symbols if each["st_shndx"] == section}


def _tensor_columns(cubin: bytes) -> int:
    """The columns of tensor memory that the PTX allocates, by a literal or through a register."""
    ptx = "\n".join(ptx_lines(cubin))
    asked = re.findall(r"tcgen05\.alloc\S*\s+\[.*?\], (\S+);", ptx)
    numbers = (
        re.findall(rf"mov\.\w+\s+{re.escape(name)}, (\d+);", ptx) or [name] for name in asked
    )
    return sum(int(found[0]) for found in numbers if found[0].isdecimal())


def ptx_lines(cubin: bytes) -> list[str]:
    """The PTX as the SASS numbers it. An empty line stands where the source line changes."""
    section = ELFFile(io.BytesIO(cubin)).get_section_by_name(".nv_debug_ptx_txt")
    data = section.data().partition(b".nv_intermediate_source_section")[0] if section else b""
    return data.decode(errors="replace").split("\0")
