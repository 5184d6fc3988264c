"""What NVRTC and the linker say, as an error at the user's line."""

import linecache
import re

from gpulab.errors import CompileError, Location

_ERROR = re.compile(
    r"^(?:(.+?)\((\d+)\): |(At end of source): )?(?:catastrophic )?error(?: #[\w-]+)?\s*: (.*)",
    re.M,
)
_UNCLOSED = re.compile(r'^At end of source: error.*"}"\n(.+?)\((\d+)\): note.*"{"', re.M)
TOO_MUCH_SHARED = re.compile(r"too much shared data \((0x\w+) bytes, (0x\w+) max")
_CONSTANT = re.compile(r"too much global constant data \((0x\w+) bytes, (0x\w+) max")
_UNDEFINED = re.compile(r"(?:Undefined reference to|Unresolved extern function) '([^']+)'")


class Unresolved(CompileError):
    """The code calls a function that nothing defines. `message` is its linker symbol."""


def failure(log: str, file: str = "") -> CompileError:
    if found := _UNDEFINED.search(log):
        return Unresolved(found[1])
    if found := TOO_MUCH_SHARED.search(log):
        return CompileError(
            f"A kernel declares {int(found[1], 16):,} B of shared memory, and the limit is "
            f"{int(found[2], 16):,}. For more, use `extern __shared__` and give the size at the launch."
        )
    if found := _CONSTANT.search(log):
        return CompileError(
            f"Global arrays and `__constant__` data take {int(found[1], 16):,} B, and the GPU's "
            f"limit is {int(found[2], 16):,}. Pass the large ones as arguments."
        )
    if not (found := _ERROR.search(log)):
        return CompileError(log.strip()[:300])
    place = Location(found[1], int(found[2])) if found[1] else None
    # What follows a missing brace is misread, so the errors there are only its symptoms.
    if brace := _UNCLOSED.search(log):
        opened = Location(brace[1], int(brace[2]))
        if place is None or (place.file == opened.file and place.line >= opened.line):
            also = f" The first error is on line {place.line}: {found[4]}." if place else ""
            return CompileError(
                f'A "}}" is missing: this line\'s "{{" is never closed.{also}', opened
            )
    if found[3]:
        last = "".join(linecache.getlines(file)).rstrip().count("\n") + 1
        return CompileError(f"{found[4]} at the end of the source", Location(file, last))
    return CompileError(found[4], place)
