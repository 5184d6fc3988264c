"""Reads PTX to find where each address that a kernel uses comes from.

An address may be a root plus any offset. The analysis ignores the order of instructions and merges
the callers of a function, so it can name too many roots, or `UNKNOWN`, but never too few.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, field

# A root is the number of a kernel's parameter, the symbol of a global variable, or one of these.
Root = int | str
Roots = frozenset[Root]
UNKNOWN, OWN, NULL = "<unknown>", "<own>", "<null>"  # OWN: shared, local or constant memory

_NOISE = re.compile(r'//[^\n]*|/\*.*?\*/|^\s*\.(?:loc|file)\s[^\n]*|"[^"\n]*"', re.M | re.S)
_FUNCTION = re.compile(
    r"\.(?:entry|func)\s*(?:\.attribute\(.*?\)\s*)?(?:\((?P<results>[^)]*)\))?\s*(?P<name>[\w$]+)\s*"
    r"(?:\((?P<parameters>[^)]*)\))?[^;{]*\{"
)
_VARIABLE = re.compile(
    r"^\s*(?:\.\w+\s+)*?\.(global|const|shared|local)\s[^;=\n]*?([\w$]+)(?:\[\d*\])*\s*(=[^;]*)?;",
    re.M,
)
_INSTRUCTION = re.compile(
    r"(?:[\s{}]|[\w$]+\s*:(?!:))*(?:@!?[%\w$]+\s+)?([a-z][\w.:]*)(?![\w.:$]|\s*:)\s*(.*)", re.S
)
_OPERAND = re.compile(r"\[[^\]]*\]|\{[^}]*\}|\([^)]*\)|[^,\s][^,]*")
_NAME = re.compile(r"[%\w$]+")
_SPACE = re.compile(r"\.(global|const|shared|local|param)\b")
_THROUGH_HANDLES = re.compile(r"tex|tld4|suld|sust|sured|.*\.tensor\b")


@dataclass(frozen=True)
class PtxReach:
    """The roots of the addresses that code reads, writes, and stores where they outlast it.

    `calls` are those to code that the PTX lacks: by name or through roots, with each argument's.
    """

    read: Roots
    written: Roots
    stored: Roots
    calls: tuple[tuple[str | Roots, tuple[Roots, ...]], ...]


@dataclass
class _PtxFunction:
    """One function's instructions, as facts about its values.

    A value's name begins with its function's. A rule is (target, how, sources), for `_combined`. A
    use is (what is done, value), from `_uses`. `callees` are the called functions that the PTX
    defines, and `calls` has the other calls, each as (target, whether it is indirect, arguments).
    """

    parameters: list[str]
    results: list[str]
    body: str
    rules: list[tuple[str, str, list[str]]] = field(default_factory=list)
    uses: list[tuple[str, str]] = field(default_factory=list)
    callees: set[str] = field(default_factory=set)
    calls: list[tuple[str, bool, list[str]]] = field(default_factory=list)


class Module:
    """The functions and the variables of one text of PTX."""

    def __init__(self, text: str) -> None:
        text = _NOISE.sub("", text)
        declared = _VARIABLE.findall(text)
        self._symbols = {name: name if space == "global" else OWN for space, name, _ in declared}
        self._in_initializers = {
            name for *_, value in declared for name in _NAME.findall(value) if name in self._symbols
        }
        self._functions = {
            found["name"]: _PtxFunction(
                _declared(found["parameters"]),
                _declared(found["results"]),
                _body(text, found.end()),
            )
            for found in _FUNCTION.finditer(text)
        }
        for name, function in self._functions.items():
            self._read(name, function)

    def reach(self, kernel: str, pointers: Collection[int]) -> PtxReach:
        """What a kernel and its callees reach. `pointers` number its pointer parameters."""
        if kernel not in self._functions:
            return PtxReach(frozenset(), frozenset([UNKNOWN]), frozenset(), ())
        names = [kernel]
        for name in names:
            names += self._functions[name].callees.difference(names)
        parameters = self._functions[kernel].parameters
        return self._solve(names, {f"{kernel} {parameters[i]}+0": i for i in pointers})

    def changing_variables(self) -> set[Root]:
        """The global variables that some code of the module may write."""
        whole = self._solve(self._functions, {}, spills=True)
        passed = (roots for _, arguments in whole.calls for roots in arguments)
        return set().union(whole.written, whole.stored, *passed, self._in_initializers)

    def _read(self, name: str, function: _PtxFunction) -> None:
        """Fills in the function's rules, uses and calls from its body."""
        passed: dict[str, dict[str, str]] = defaultdict(dict)  # for the next call, by offset
        returned: dict[str, str] = {}

        def value(operand: str) -> str:
            word = _NAME.search(operand)
            if operand in ("0", "0x0") or word is None:
                return NULL
            if word[0] in function.parameters:  # its address
                return OWN
            return f"&{word[0]}" if word[0] in self._symbols else f"{name} {word[0]}"

        for opcode, operands in _instructions(function.body):
            kind, plain = opcode.partition(".")[0], "{" not in "".join(operands[:2])
            if kind == "call":
                returned = self._call(function, operands, passed, value)
                passed.clear()
            elif opcode.startswith("st.param") and plain:
                slot, offset = _slot(operands[0])
                if slot in function.results:
                    function.rules.append((f"{name} {slot}+{offset}", "any", [value(operands[1])]))
                else:
                    passed[slot][offset] = value(operands[1])
            elif opcode.startswith("ld.param") and plain:
                slot, offset = _slot(operands[1])
                source = f"{returned.get(slot, f'{name} {slot}')}+{offset}"
                function.rules.append((value(operands[0]), "any", [source]))
            elif operands:
                function.uses += ((use, value(x)) for use, x in _uses(opcode, operands))
                if not operands[0].startswith("["):
                    how, sources = _rule(opcode, operands[1:]) if plain else ("any", [UNKNOWN])
                    sources = [x if x in (UNKNOWN, OWN) else value(x) for x in sources]
                    targets = _NAME.findall(operands[0])
                    function.rules += ((f"{name} {each}", how, sources) for each in targets)

    def _call(
        self,
        function: _PtxFunction,
        operands: list[str],
        passed: dict[str, dict[str, str]],
        value: Callable[[str], str],
    ) -> dict[str, str]:
        """Returns the callee's name for each of the call's results."""
        results = _NAME.findall(operands.pop(0)) if operands[0].startswith("(") else []
        target = operands[0].strip()
        slots = _NAME.findall(operands[1]) if operands[1:] and operands[1].startswith("(") else []
        arguments = [passed.get(slot, {"0": value(slot)}) for slot in slots]
        if (callee := self._functions.get(target)) is None:
            indirect = target.startswith("%")
            firsts = [argument.get("0", UNKNOWN) for argument in arguments]
            function.calls.append((value(target) if indirect else target, indirect, firsts))
            return dict.fromkeys(results, UNKNOWN)
        function.callees.add(target)
        for formal, argument in zip(callee.parameters, arguments, strict=False):
            function.rules += (
                (f"{target} {formal}+{offset}", "any", [source])
                for offset, source in argument.items()
            )
        return {a: f"{target} {b}" for a, b in zip(results, callee.results, strict=False)}

    def _solve(
        self, names: Iterable[str], given: dict[str, Root], spills: bool = False
    ) -> PtxReach:
        """Spreads the `given` roots along the rules of these functions until nothing changes.

        With `spills`, an address that is put in local or shared memory counts as stored.
        """
        functions = [self._functions[name] for name in names]
        rules = [rule for function in functions for rule in function.rules]
        known: dict[str, Roots] = {target: frozenset() for target, _, _ in rules}
        given = given | {f"&{name}": root for name, root in self._symbols.items()}
        known |= {
            name: frozenset([root]) for name, root in (given | {OWN: OWN, NULL: NULL}).items()
        }
        roots = lambda name: known.get(name, frozenset([UNKNOWN]))
        changed = True
        while changed:
            changed = False
            for target, how, sources in rules:
                if not (found := _combined(how, list(map(roots, sources)))) <= known[target]:
                    known[target], changed = known[target] | found, True
        used: dict[str, set[Root]] = defaultdict(set)
        for use, name in (each for function in functions for each in function.uses):
            used[use] |= roots(name) or {UNKNOWN}
        stored = (used["stores"] | (used["spills"] if spills else set())) - {UNKNOWN}
        calls = tuple(
            (roots(target) if indirect else target, tuple(map(roots, arguments)))
            for function in functions
            for target, indirect, arguments in function.calls
        )
        return PtxReach(
            frozenset(used["reads"]), frozenset(used["writes"]), frozenset(stored), calls
        )


def _declared(parameters: str | None) -> list[str]:
    return re.findall(r"([%\w$]+)(?:\[\d*\])?\s*(?:,|$)", (parameters or "").strip())


def _body(text: str, start: int) -> str:
    depth = 1
    for brace in re.compile("[{}]").finditer(text, start):
        if not (depth := depth + (1 if brace[0] == "{" else -1)):
            return text[start : brace.start()]
    return text[start:]


def _instructions(body: str) -> Iterator[tuple[str, list[str]]]:
    for statement in body.split(";"):
        if found := _INSTRUCTION.fullmatch(statement):
            yield found[1], [operand.strip() for operand in _OPERAND.findall(found[2])]


def _slot(address: str) -> tuple[str, str]:
    name, _, offset = address.strip("[] ").partition("+")
    return name.strip(), offset.strip() or "0"


def _uses(opcode: str, operands: list[str]) -> Iterator[tuple[str, str]]:
    """What the instruction reads and writes through, and the wide values that it puts in memory."""
    kind, spaces = opcode.partition(".")[0], _SPACE.findall(opcode)
    addresses = [operand for operand in operands if operand.startswith("[")]
    if not addresses or kind in ("prefetch", "prefetchu"):
        return
    if _THROUGH_HANDLES.match(opcode):
        yield "writes", "no_root"
        return
    # A copy names a space for each end. Any further address is a barrier's, in shared memory.
    spaces = [*spaces, *["shared"] * len(addresses)] if spaces else ["global"] * len(addresses)
    for address, space in zip(addresses, spaces, strict=False):
        if space == "global":
            yield "writes" if kind == "atom" or address is operands[0] else "reads", address
    if kind in ("st", "atom", "red") and re.search(r"\.[bus](64|128)\b", opcode):
        for operand in operands[operands.index(addresses[0]) + 1 :]:
            for word in _NAME.findall(operand):
                yield "stores" if spaces[0] == "global" else "spills", word


def _rule(opcode: str, sources: list[str]) -> tuple[str, list[str]]:
    """How the result's roots follow from those of the operands."""
    kind = opcode.partition(".")[0]
    if re.match(r"cvta\.(shared|local|const|param)", opcode):
        return "any", [OWN]
    if re.search(r"\.b?f(16|32|64)|\.pred", opcode):
        return "any", [UNKNOWN]
    if kind in ("mov", "cvta", "mapa"):
        return "any", sources[:1]
    if kind in ("selp", "min", "max"):
        return "any", sources[:2]
    if kind in ("add", "or"):
        return "sum", sources
    if kind == "sub":
        return "difference", sources
    if kind == "mad":
        return "sum", [UNKNOWN, sources[2]]
    if kind == "and" and sources[1].startswith("-"):  # rounds an address down
        return "any", sources[:1]
    return "any", [UNKNOWN]


def _combined(how: str, sources: list[Roots]) -> Roots:
    """A result's roots: "any" may be any of its sources, and a "sum" keeps an address's root."""
    if how == "any":
        return frozenset().union(*sources)
    numbers = {UNKNOWN, NULL}
    if how == "difference":  # that of two addresses is a number
        is_number = bool(sources[0] & numbers or sources[1] - numbers)
        return sources[0] - numbers | ({UNKNOWN} if is_number else set())
    is_number = all(source & numbers for source in sources)
    return frozenset().union(*sources) - numbers | ({UNKNOWN} if is_number else set())
