"""Lays the module out."""

import ast
import copy
from collections.abc import Iterator, Mapping

from gpulab.tileir.printer.header import Header
from gpulab.tileir.printer.naming import Names
from gpulab.tileir.printer.statements import (
    Block,
    Statement,
    Substitution,
    Variable,
    key_of,
    keys_in,
    walk,
)

_WIDTH, _INDENT = 100, "    "
_MODULES = {"math": "math", "typing": "typing", "ct": "cuda.tile"}


def module(
    header: Header, body: Block, names: Names, helpers: Mapping[str, str], last: str | None
) -> str:
    """The helper `last` comes after the kernel, and the others before it."""
    imports = {name: _import(name, names.of[name]) for name in names.globals if name not in helpers}
    called = (name for name in names.globals if name in helpers)
    functions = {
        name: helpers[name].replace(name, names.of[name], 1).replace("ct.", f"{names.of['ct']}.")
        for name in called
    }
    own = imports.pop("ct")
    layout = _Typesetter(names, body)
    parameters = [
        names.of[variable.key] + (f": {layout.text(annotation)}" if annotation else "")
        for variable, annotation in header.annotations.items()
    ]
    guards = list(layout.block(header.guards, _INDENT))
    code = list(layout.block(body, _INDENT, "return"))
    paragraphs = [
        list(filter(None, imports.values())),
        [own, ""],
        *([function] for name, function in functions.items() if name != last),
        [
            f"@{layout.text(header.decorator)}",
            *_bracketed("", f"def {header.name}", parameters, ":"),
            *([f"{_INDENT}# The code below holds only for such arguments."] if guards else []),
            *guards,
            *([""] if guards and code else []),
            *(code or ([] if guards else [f"{_INDENT}pass"])),
        ],
        [f"\n{functions[last].rstrip()}"] if last in functions else [],
    ]
    return "\n\n".join("\n".join(lines) for lines in paragraphs if lines) + "\n"


def _import(name: str, alias: str) -> str:
    """A global has an alias only if a parameter or the kernel has taken its name."""
    if name in _MODULES:
        return f"import {_MODULES[name]}" + (f" as {alias}" if alias != _MODULES[name] else "")
    return f"from builtins import {name} as {alias}" if alias != name else ""


def _bracketed(indent: str, head: str, items: list[str], tail: str = "") -> list[str]:
    row, inner = ", ".join(items), indent + _INDENT
    if len(line := f"{indent}{head}({row}){tail}") <= _WIDTH:
        return [line]
    rows = [inner + row] if len(inner + row) <= _WIDTH else [f"{inner}{item}," for item in items]
    return [f"{indent}{head}(", *rows, f"{indent}){tail}"]


class _Typesetter:
    def __init__(self, names: Names, body: Block) -> None:
        self.names = names.of
        self.read = {key for s in walk(body) for key in keys_in(s.values)}
        self.renaming = Substitution({key: ast.Name(name) for key, name in names.of.items()})

    def text(self, node: ast.AST) -> str:
        return ast.unparse(self.renaming.visit(copy.deepcopy(node)))

    def target(self, variable: Variable) -> str:
        return self.names[variable.key]

    def line(self, indent: str, head: str, value: ast.expr, tail: str = "") -> list[str]:
        line = f"{indent}{head}{self.text(value)}{tail}"
        if len(line) <= _WIDTH:
            return [line]
        if isinstance(value, ast.Call):
            items = [self.text(each) for each in (*value.args, *value.keywords)]
            function = self.text(ast.Call(value.func, [], [])).removesuffix("()")
            return _bracketed(indent, head + function, items, tail)
        return [f"{indent}{head}(", indent + _INDENT + self.text(value), f"{indent}){tail}"]

    def copies(self, s: Statement) -> list[tuple[str, ast.expr]]:
        """The pairs that do something, in an order in which each reads the old values."""
        pairs = zip(map(self.target, s.targets), s.values, strict=True)
        pending = {name: v for name, v in pairs if self.names.get(key_of(v) or "") != name}
        ordered: list[tuple[str, ast.expr]] = []
        while pending:
            reads = {name: {self.names[key] for key in keys_in([v])} for name, v in pending.items()}
            free = (
                n for n in pending if not any(n in reads[other] for other in pending.keys() - {n})
            )
            if (name := next(free, None)) is None:
                return [*ordered, (", ".join(pending), ast.Tuple(list(pending.values())))]
            ordered.append((name, pending.pop(name)))
        return ordered

    def _shown(self, block: Block) -> Block:
        return [s for s in block if s.form != "copy" or self.copies(s)]

    def suite(self, block: Block, indent: str, implied: str | None = None) -> list[str]:
        return list(self.block(block, indent + _INDENT, implied)) or [f"{indent}{_INDENT}pass"]

    def block(self, block: Block, indent: str, implied: str | None = None) -> Iterator[str]:
        """`implied` is the jump that the block's end makes by itself."""
        block = self._shown(block)
        for s in block[:-1] if block and block[-1].form == implied else block:
            match s.form:
                case "let":
                    head = ", ".join(map(self.target, s.targets))
                    yield from self.line(indent, head and f"{head} = ", s.values[0])
                case "copy":
                    for head, value in self.copies(s):
                        yield from self.line(indent, f"{head} = ", value)
                case "if":
                    yield from self.branch(s, indent, "if")
                case "for":
                    used = s.targets[0].key in self.read or s.targets[0].name
                    counter = (
                        self.target(s.targets[0]) if used or "_" in self.names.values() else "_"
                    )
                    yield from self.line(indent, f"for {counter} in ", s.values[0], ":")
                    yield from self.loop_body(s, s.blocks[0], indent)
                case "while":
                    yield from self.open_loop(s, indent)
                case "def":
                    parameters = list(map(self.target, s.parameters))
                    yield from _bracketed(
                        indent, f"def {self.target(s.targets[0])}", parameters, ":"
                    )
                    yield from self.suite(s.blocks[0], indent)
                case "return" if s.values:
                    yield from self.line(indent, "return ", s.values[0])
                case _:
                    yield indent + s.form

    def branch(self, s: Statement, indent: str, word: str) -> Iterator[str]:
        yield from self.line(indent, f"{word} ", s.values[0], ":")
        yield from self.suite(s.blocks[0], indent)
        otherwise = self._shown(s.blocks[1])
        if [each.form for each in otherwise] == ["if"]:
            yield from self.branch(otherwise[0], indent, "elif")
        elif otherwise:
            yield f"{indent}else:"
            yield from self.suite(otherwise, indent)

    def open_loop(self, s: Statement, indent: str) -> Iterator[str]:
        body = self._shown(s.blocks[0])
        forms = [[each.form for each in self._shown(inner)] for inner in body[0].blocks]
        if body[0].form == "if" and forms == [[], ["break"]]:
            yield from self.line(indent, "while ", body.pop(0).values[0], ":")
        else:
            yield f"{indent}while True:"
        yield from self.loop_body(s, body, indent)

    def loop_body(self, loop: Statement, body: Block, indent: str) -> Iterator[str]:
        """cuTile carries only the variables that a loop assigns.

        It would hoist the users of any other out of the loop, even above the tests that guard them.
        """
        assigned = {name for s in walk(body) for name in self._assigned_by(s)}
        for name in dict.fromkeys(self.target(v) for v in loop.carried if v.key in self.read):
            if name not in assigned:
                yield f"{indent}{_INDENT}{name} = {name}  # so that what uses it stays in the loop"
        yield from self.suite(body, indent, "continue")

    def _assigned_by(self, s: Statement) -> list[str]:
        if s.form == "copy":
            return [name for names, _ in self.copies(s) for name in names.split(", ")]
        return [self.target(variable) for variable in s.targets if not variable.local]
