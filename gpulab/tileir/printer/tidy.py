"""Drops dead statements, and nests what is used once and has no name into its user."""

import ast
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import takewhile

from gpulab.tileir.printer.statements import (
    Block,
    Impact,
    Statement,
    Substitution,
    Variable,
    key_of,
    keys_in,
    walk,
)

# In characters: a short expression is nested even into a call that must be wrapped.
_FULL, _SHORT, _OVERFULL = 90, 32, 160


def without_dead_code(body: Block) -> Block:
    """Drops the statements that no effect needs, and raises the `problem` of any that stays."""
    live: set[str] = set()
    needed: set[Statement] = set()
    reads = {s: [keys_in([value]) for value in s.values] for s in walk(body)}

    def mark(block: Block, in_needed_loop: bool, in_needed_function: bool = True) -> None:
        for s in reversed(block):
            for inner in s.blocks:
                loop = s in needed if s.form in ("for", "while") else in_needed_loop
                mark(inner, loop, s.form != "def" or s in needed)
            if s.form == "copy":
                pairs = zip(s.targets, reads[s], strict=True)
                wanted = [keys for target, keys in pairs if target.key in live]
            elif (
                s.impact is Impact.WRITES
                or (s.form == "return" and in_needed_function)
                or (s.form in ("break", "continue") and in_needed_loop)
                or (s.form in ("let", "def") and any(target.key in live for target in s.targets))
                or any(not needed.isdisjoint(inner) for inner in s.blocks)
            ):
                wanted = [[], *reads[s]]
            else:
                wanted = []
            if wanted:
                needed.add(s)
                live.update(*wanted)

    def swept(block: Block) -> Block:
        kept = [s for s in block if s in needed]
        for s in kept:
            if s.problem:
                raise s.problem
            s.blocks = [swept(inner) for inner in s.blocks]
            if s.form == "copy":
                s.values = [v for t, v in zip(s.targets, s.values, strict=True) if t.key in live]
            if s.form == "copy" or (s.form == "let" and len(s.targets) == 1):
                s.targets = [target for target in s.targets if target.key in live]
        return [each for s in kept for each in _unwrapped(s)]

    size = -1
    while size < (size := len(live) + len(needed)):
        mark(body, False)
    return swept(body)


def _unwrapped(s: Statement) -> Block:
    """The body of a `while` whose only jump is a final `break`. Any other statement stays.

    cuTile writes a helper with an early `return` as a loop, even if no such `return` is left.
    """

    def jumps(block: Block) -> Block:
        branches = (inner for each in block if each.form == "if" for inner in each.blocks)
        own = [each for each in block if each.form in ("break", "continue")]
        return own + [each for inner in branches for each in jumps(inner)]

    once = s.form == "while" and s.blocks[0][-1].form == "break" and len(jumps(s.blocks[0])) == 1
    return s.blocks[0][:-1] if once else [s]


def nested(body: Block, variables: Mapping[str, Variable]) -> Block:
    return _Nesting(body, variables).block(body, [])


class _Nesting:
    def __init__(self, body: Block, variables: Mapping[str, Variable]) -> None:
        self.variables = variables
        self.uses = Counter(key for s in walk(body) for key in keys_in(s.values))
        self.moved: set[Statement] = set()
        self.inside: dict[Statement, Impact] = defaultdict(lambda: Impact.NOTHING)

    def block(self, block: Block, hoisted: Block) -> Block:
        """`hoisted` may move down into this loop's body, since cuTile will hoist it again."""
        pending: Block = []
        for index, s in enumerate(block):
            if s.form == "if":
                s.blocks = [self.block(inner, []) for inner in s.blocks]
            if not self._as_expression(s, pending, hoisted) and len(s.values) == 1:
                self._nest_into(s, pending, hoisted)
            if s.form in ("for", "while"):
                pure = list(takewhile(lambda each: not each.impact, reversed(pending)))
                s.blocks = [self.block(s.blocks[0], hoisted + pure)]
            elif s.form == "def":
                s.blocks = [self.block(s.blocks[0], [])]
            # A function reads variables when it is called, so its call stays beside it.
            calls = index > 0 and block[index - 1].form == "def"
            if calls:
                self._as_lambda(block[index - 1], s)
            if s.form == "let" and not calls and s.targets and not s.targets[0].name:
                pending.append(s)
            elif s.form not in ("copy", "def"):
                pending.clear()
        return [s for s in block if s not in self.moved]

    def _length(self, s: Statement) -> int:
        longer = (len(self.variables[key].name or key) - len(key) for key in keys_in(s.values))
        return sum(len(ast.unparse(value)) for value in s.values) + sum(longer)

    def _nest_into(self, s: Statement, pending: Block, hoisted: Block) -> None:
        """Nothing moves past a statement that stays: the order of ops can decide the registers."""
        while pending and self._take(s, pending[-1]):
            pending.pop()
        for source in hoisted:
            self._take(s, source)

    def _take(self, s: Statement, source: Statement) -> bool:
        """Nests the expression of `source` into `s` if it may and it fits, and says if it did."""
        [value], key = s.values, source.targets[0].key
        if self.uses[key] != 1 or key not in keys_in([value]):
            return False
        # Operands needn't be evaluated in the order in which they were made.
        if {self.inside[s], source.impact} in ({Impact.READS, Impact.WRITES}, {Impact.WRITES}):
            return False
        piece = self._length(source)
        wraps = piece <= _SHORT and isinstance(value, ast.Call)
        if self._length(s) + piece > (_OVERFULL if wraps else _FULL) and key_of(value) != key:
            return False
        s.values = [Substitution({key: source.values[0]}).visit(value)]
        self.inside[s] = max(self.inside[s], source.impact)
        s.impact = max(s.impact, source.impact)
        self.moved.add(source)
        return True

    def _as_lambda(self, function: Statement, user: Statement) -> None:
        [first, *others] = function.blocks[0]
        if not others and self._length(first) <= 2 * _SHORT:
            parameters = [ast.arg(variable.key) for variable in function.parameters]
            value = ast.Lambda(ast.arguments([], parameters, None, [], [], None, []), *first.values)
            user.values = [Substitution({function.targets[0].key: value}).visit(user.values[0])]
            user.parameters = function.parameters
            self.moved.add(function)

    def _as_expression(self, s: Statement, pending: Block, hoisted: Block) -> bool:
        """Turns the branch that cuTile makes of `a and b` or `a or b` back into that."""
        forms = [[(each.form, len(each.targets)) for each in inner] for inner in s.blocks]
        if forms != [[("copy", 1)]] * 2:
            return False
        ([yes], [no]), test = s.blocks, key_of(s.values[0])
        if test is None or test not in (key_of(yes.values[0]), key_of(no.values[0])):
            return False
        operator, rest = (ast.And(), yes) if key_of(no.values[0]) == test else (ast.Or(), no)
        self.uses[test] -= 1
        self._nest_into(s, pending, hoisted)
        operands: list[ast.expr] = []
        for each in (s.values[0], rest.values[0]):
            same = isinstance(each, ast.BoolOp) and type(each.op) is type(operator)
            operands += each.values if same else [each]  # type: ignore[attr-defined]
        s.form, s.targets, s.blocks = "let", rest.targets, []
        s.values, s.impact = [ast.BoolOp(operator, operands)], max(s.impact, rest.impact)
        s.targets[0].joins = False
        return True
