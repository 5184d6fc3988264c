"""Puts a module's statements in an order that runs, and that reads well."""

import ast
import itertools
import sys
from collections.abc import Iterable, Mapping

from gpulab.derive.exporting.scopes import same_scope


def module_text(imports: Iterable[str], statements: Mapping[str, str]) -> str:
    """Imports, plain values, and then the rest as given. Each comes after those that it runs."""
    trees = {name: ast.parse(text).body[0] for name, text in statements.items()}
    order: dict[str, bool] = {}  # whether each is a plain value

    def place(name: str, path: tuple[str, ...]) -> None:
        if name not in order and name not in path:
            nodes = list(same_scope([trees[name]]))
            loads = (n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load))
            needs = list(filter(trees.__contains__, loads))
            for each in needs:
                place(each, (*path, name))
            has_code = any(
                isinstance(n, ast.Lambda | ast.FunctionDef | ast.ClassDef) for n in nodes
            )
            order[name] = not has_code and all(map(order.get, needs))

    for name in trees:
        place(name, ())
    values = "\n".join(statements[name] for name, is_plain in order.items() if is_plain)
    lines = sorted(imports, key=lambda line: (line.startswith("from"), line))
    groups = filter(_is_pythons, lines), itertools.filterfalse(_is_pythons, lines)
    head = "\n\n".join(filter(None, [*map("\n".join, groups), values]))
    rest = (statements[name] for name, is_plain in order.items() if not is_plain)
    return "\n\n\n".join([head, *rest]) + "\n"


def _is_pythons(line: str) -> bool:
    return line.split()[1].partition(".")[0] in sys.stdlib_module_names
