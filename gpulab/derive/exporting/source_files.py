"""The text of a file or a cell, from which definitions are cut with their comments."""

import ast
import copy
import io
import linecache
import tokenize
from collections.abc import Mapping
from contextlib import suppress
from types import CodeType
from typing import Any

from gpulab.derive.exporting.scopes import Function, body_of

Edits = Mapping[Any, str]  # the text that takes each node's place


class SourceFile:
    """One file's or cell's source, which is empty if there is none. Lines count from 1."""

    def __init__(self, file: str) -> None:
        text = "".join(linecache.getlines(file))
        self.file, self.lines = file, ["", *text.split("\n")]
        self.tree, self._comments = ast.Module([], []), {}
        with suppress(SyntaxError, tokenize.TokenError):
            tokens = tokenize.generate_tokens(io.StringIO(text).readline)
            self._comments = {t.start[0]: t.string for t in tokens if t.type == tokenize.COMMENT}
            self.tree = ast.parse(text)
        self.parents = {c: node for node in ast.walk(self.tree) for c in ast.iter_child_nodes(node)}

    def function(self, code: CodeType) -> Function | None:
        found = [
            node
            for node in self.parents
            if isinstance(node, Function)
            and (getattr(node, "name", "<lambda>"), _first_line(node))
            == (code.co_name, code.co_firstlineno)
        ]
        if len(found) > 1:  # lambdas on one line: it is the innermost that holds all of the code
            spans = [((a, c), (b, d)) for a, b, c, d in code.co_positions() if a and (c or d)]
            found = [n for n in found if all(_holds(body_of(n)[0], *span) for span in spans)]
        return found[-1] if found else None

    def binding(self, name: str, among: list[ast.stmt]) -> ast.stmt | None:
        """The only one of these statements that assigns the name."""
        targets = lambda node: getattr(node, "targets", [getattr(node, "target", None)])
        found = [n for n in among if any(getattr(t, "id", None) == name for t in targets(n))]
        return found[0] if len(found) == 1 else None

    def above(self, node: ast.stmt) -> str:
        """The lines of comment just before it, and any beside its decorators."""
        start = first = _first_line(node)
        while self._is_comment(start - 1) and not self._comments[start - 1].startswith(
            ("# %", "#!")
        ):
            start -= 1
        numbers = [*range(start, first), *range(first, node.lineno)]
        return "".join(f"{self._comments[n]}\n" for n in numbers if n in self._comments)

    def commented(self, node: ast.stmt | None, text: str) -> str:
        """The text, with the comments that the node has."""
        if node is None:
            return text
        beside = self._comments.get(node.lineno)
        return self.above(node) + text + (f"  {beside}" if beside else "")

    def _is_comment(self, number: int) -> bool:
        return number in self._comments and self.lines[number].lstrip().startswith("#")

    def cut(self, node: Function, edits: Edits) -> str:
        """The function's text with these edits and no decorators, moved to the left margin."""
        last, end = node.end_lineno or 0, node.end_col_offset
        margin = self.lines[node.lineno][: node.col_offset]
        if isinstance(node, ast.FunctionDef):
            while self._is_comment(last + 1) and self.lines[last + 1].startswith(margin + " "):
                last += 1
            end = None
        # Columns count bytes.
        lines = {n: self.lines[n].encode() for n in range(node.lineno, last + 1)}
        lines[last] = lines[last][:end]
        places = (
            (n.lineno, n.col_offset, n.end_lineno, n.end_col_offset, text)
            for n, text in self._whole_strings(edits).items()
        )
        for top, left, bottom, right, text in sorted(places, reverse=True):
            lines[top] = lines[top][:left] + text.encode() + lines[bottom][right:]
            for number in range(top + 1, bottom + 1):
                lines.pop(number, None)
        lines[node.lineno] = lines[node.lineno][node.col_offset :]
        kept = {node.lineno} | strings_in(node)
        return "\n".join(
            line.decode() if n in kept or margin.strip() else line.decode().removeprefix(margin)
            for n, line in lines.items()
        )

    def _whole_strings(self, edits: Edits) -> Edits:
        """An f-string is written anew: before Python 3.12 its parts don't know their places."""
        whole = {}
        for node, text in edits.items():
            outermost, above = None, node
            while above := self.parents.get(above):
                outermost = above if isinstance(above, ast.JoinedStr) else outermost
            if outermost is None:
                whole[node] = text
            else:
                standing_in = {id(each): ast.Name(new) for each, new in edits.items()}
                whole[outermost] = ast.unparse(copy.deepcopy(outermost, standing_in))
        return whole


def strings_in(node: ast.AST) -> set[int]:
    """The lines that go on with a string, whose indentation is data. A docstring's isn't."""
    docstrings = {each.value for each in ast.walk(node) if isinstance(each, ast.Expr)}
    strings = (n for n in ast.walk(node) if isinstance(n, ast.Constant | ast.JoinedStr))
    return {
        number
        for each in strings
        if each not in docstrings
        for number in range(each.lineno + 1, (each.end_lineno or 0) + 1)
    }


def _first_line(node: Any) -> int:
    return min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))


def _holds(node: Any, start: tuple, end: tuple) -> bool:
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return first <= start and end <= last
