"""The kernels of CUDA C++: those in its machine code, and what only its text can tell of them."""

import ctypes
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise

from elftools.elf.elffile import ELFFile

_COMMENT_OR_STRING = re.compile(
    r"""//(?:\\\n|[^\n])*|/\*.*?\*/|\bR"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])'""",
    re.S,
)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(\w*)(?:\\\n|[^\n])*", re.M)
_BRANCHES = {"if", "ifdef", "ifndef", "elif", "elifdef", "elifndef", "else", "endif"}
_ATTRIBUTE = re.compile(r"\b(?:__launch_bounds__|__maxnreg__|__cluster_dims__|__attribute__)\s*\(")
_LANDMARK = re.compile(
    r"\bnamespace\b\s*(?P<space>[\w:]*)\s*\{|[{};]|\btemplate\s*<(?!\s*>)"
    r"|\b__global__\b[^(;{]*?(?P<kernel>\w+(?:::\w+)*)\s*\("
)
_TYPE_WORDS = {"int", "long", "short", "char", "float", "double", "bool", "unsigned", "const"}
_ENTRY_BIT = 0x10  # of a symbol's st_other


@dataclass(frozen=True)
class Declaration:
    """`name` has its namespaces. A parameter's name is empty where the text shows none."""

    name: str
    parameters: list[str]
    template: bool


def compiled_kernels(cubin: bytes) -> list[str]:
    """The linker's symbol of each kernel in the cubin."""
    table = ELFFile(io.BytesIO(cubin)).get_section_by_name(".symtab")
    data, size = table.data(), table["sh_entsize"]  # type: ignore[union-attr,index]
    symbols = enumerate(table.iter_symbols())  # type: ignore[union-attr]
    # pyelftools doesn't decode NVIDIA's bits of st_other, an entry's sixth byte.
    return [symbol.name for i, symbol in symbols if data[i * size + 5] & _ENTRY_BIT]


def demangled(symbol: str) -> str:
    """A function's name as C++ spells it, with namespaces and template arguments."""
    if not symbol.startswith("_Z"):
        return symbol
    runtime = ctypes.CDLL("libstdc++.so.6")
    runtime.__cxa_demangle.restype = ctypes.c_void_p
    if not (address := runtime.__cxa_demangle(symbol.encode(), None, None, None)):
        return symbol
    text = ctypes.string_at(address).decode().replace("(anonymous namespace)::", "")
    runtime.free(ctypes.c_void_p(address))
    depth = 0
    for position, letter in enumerate(text):
        depth += (letter == "<") - (letter == ">")
        if letter == "(" and not depth:
            return text[:position].removeprefix("void ")
    return text


def without_comments(source: str) -> str:
    """Comments and strings are blanked, and lines keep their numbers."""
    return _COMMENT_OR_STRING.sub(lambda found: " " + "\n" * found[0].count("\n"), source)


def live_text(source: str, log_of: Callable[[str], str]) -> str:
    """The source without its comments, and with the branches that `#if` skips blanked.

    Only the compiler knows which those are. `log_of` gives its log for a text, in which each
    branch announces itself.
    """
    text = without_comments(source)
    starts = [found.start() for found in _DIRECTIVE.finditer(text) if found[1] in _BRANCHES]
    if not starts:
        return text
    ends = [text.count("\n", 0, start) for start in starts]
    marked, lines = source.split("\n"), text.split("\n")
    for end in ends:
        marked[end] = f'#pragma message("gpulab branch {end}.")\n#line {end + 1}\n{marked[end]}'
    taken = set(map(int, re.findall(r"gpulab branch (\d+)\.", log_of("\n".join(marked)))))
    for start, end in pairwise(ends):
        if end not in taken:
            lines[start:end] = [""] * (end - start)
    return "\n".join(lines)


def declared_kernels(text: str) -> list[Declaration]:
    """The kernels that a `live_text` spells out, in order, and then those in its macros' bodies."""
    in_macros = (each for found in _DIRECTIVE.finditer(text) for each in _declarations(found[0]))
    return [
        *_declarations(_DIRECTIVE.sub("", text)),
        *(Declaration(each.name, each.parameters, False) for each in in_macros),
    ]


def _declarations(text: str) -> Iterator[Declaration]:
    text = text.replace("\\\n", "")
    while attribute := _ATTRIBUTE.search(text):
        text = text[: attribute.start()] + text[_items(text, attribute.end())[1] :]
    scopes, template = list[str](), False
    for found in _LANDMARK.finditer(text):
        if found["kernel"]:
            items = [item for item in _items(text, found.end())[0] if item.strip()]
            name = "::".join(filter(None, [*scopes, found["kernel"]]))
            generic = template or any(re.search(r"\bauto\b", item) for item in items)
            yield Declaration(name, [*map(_declared_name, items)], generic)
        elif found[0].endswith("{"):
            scopes.append(found["space"] or "")
        elif found[0] == "}":
            del scopes[-1:]
        template = found[0].startswith("template")


def _items(text: str, start: int) -> tuple[list[str], int]:
    """What commas separate in the parentheses that open before `start`, and where they end."""
    items, depth, angles = [""], 0, 0
    for position in range(start, len(text)):
        letter = text[position]
        depth += (letter in "([{") - (letter in ")]}")
        angles += (letter == "<") - (letter == ">") if depth == 0 else 0
        if depth < 0:
            return items, position + 1
        if letter == "," and depth == 0 and angles <= 0:
            items.append("")
        else:
            items[-1] += letter
    return items, len(text)


def _declared_name(item: str) -> str:
    if pointer := re.search(r"\(\s*\*\s*(\w+)\s*\)", item):
        return pointer[1]
    found = re.search(r"[\w>*&]\s*[\s*&>](\w+)\s*(?:\[.*)?$", item.partition("=")[0].strip(), re.S)
    return found[1] if found and found[1] not in _TYPE_WORDS else ""
