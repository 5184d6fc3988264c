"""A kernel's machine instructions, the ways between them, and the scoreboards that they wait on."""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from gpulab.backends.cuda.cubin import instruction_words
from gpulab.measure.listings import Listings, Origins

_LINE = re.compile(r"([0-9a-f]+)  (@!?\w+ )?(.*)")
_TARGET = re.compile(r"`\((.*?)\)")
_ENDS_A_PATH = re.compile(r"(BRA `|BRX|JMP|JMX|EXIT|RET)")
_COUNTED_WAIT = re.compile(r"DEPBAR\.LE SB(\d)")
# From sm_70 on, an instruction has three bits for the scoreboard that it holds until its result is
# written, three for that which it holds until its operands are read, and a mask of those it awaits.
_RESULT_BIT, _OPERANDS_BIT, _MASK_BIT, _SCOREBOARDS = 110, 113, 116, 6


@dataclass(eq=False)
class Instruction:
    """One machine instruction. `row` is its line in the listing, and `text` lacks its predicate.

    `origins` are the user's own lines, innermost first. `result` and `operands` number the
    scoreboards that it holds, and `awaits` those that it waits on. `before` and `after` are its
    neighbours in the flow of control.
    """

    row: int
    text: str
    origins: Origins
    result: int
    operands: int
    awaits: set[int]
    before: list["Instruction"] = field(default_factory=list, repr=False)
    after: list["Instruction"] = field(default_factory=list, repr=False)

    def matches(self, pattern: str) -> bool:
        return bool(re.match(pattern, self.text))


def instructions_of(listings: Listings) -> dict[int, Instruction]:
    """The instructions by offset. One with no line of the user's takes the previous one's."""
    words, source = instruction_words(listings.cubin, listings.symbol), listings.source
    pairs = zip(listings.sass.lines, listings.sass.origins, strict=True)
    rows = [(line, tuple(o for o in origins if o in source)) for line, origins in pairs]
    origins = next((own for _, own in rows if own), ())
    found: dict[int, Instruction] = {}
    labels: dict[str, Instruction] = {}
    pending: list[str] = []
    last = None
    for row, (line, own) in enumerate(rows):
        if not (parts := _LINE.match(line)):
            pending.append(line.removesuffix(":"))
            continue
        if (offset := int(parts[1], 16)) in found:  # another section begins
            break
        word, text, origins = words[offset], parts[3], own or origins
        awaits = {n for n in range(_SCOREBOARDS) if word >> _MASK_BIT + n & 1}
        awaits.update(map(int, _COUNTED_WAIT.findall(text)))
        held = word >> _RESULT_BIT & 7, word >> _OPERANDS_BIT & 7
        new = found[offset] = Instruction(row, text, origins, *held, awaits)
        labels, pending = labels | dict.fromkeys(pending, new) if pending else labels, []
        if last:
            _join(last, new)
        last = new if parts[2] or not _ENDS_A_PATH.match(text) else None
    for each in found.values():
        if each.matches("BRA|BRX|JMP|CALL"):
            for label in filter(labels.__contains__, _TARGET.findall(each.text)):
                _join(each, labels[label])
    return found


def _join(first: Instruction, second: Instruction) -> None:
    first.after.append(second)
    second.before.append(first)


def reach(
    starts: Iterable[Instruction], ends: Callable[[Instruction], bool], *, forwards: bool = False
) -> Iterator[Instruction]:
    """Walks back or forwards from `starts`, nearest first. A path stops after one that `ends`."""
    queue = deque(starts)
    seen = set(queue)
    while queue:
        yield (each := queue.popleft())
        if not ends(each):
            fresh = [n for n in (each.after if forwards else each.before) if n not in seen]
            seen.update(fresh)
            queue.extend(fresh)


def nearest(starts: Iterable[Instruction], pattern: str, **way: bool) -> Instruction | None:
    return next(
        (each for each in reach(starts, lambda _: False, **way) if each.matches(pattern)), None
    )


def awaited(waiter: Instruction) -> list[tuple[Instruction, bool]]:
    """The instructions that `waiter` may wait for, each with True if it is for their result.

    A scoreboard is a counter, so these are all that took it since the last wait for it. False means
    that the wait is only for the instruction to read its operands.
    """
    found = []
    for board in sorted(waiter.awaits):
        for each in reach(waiter.before, lambda other, board=board: board in other.awaits):  # type: ignore[misc]
            if board in (each.result, each.operands):
                found.append((each, board == each.result))
    return found
