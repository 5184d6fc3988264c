"""Writes a search's winner into the cell's own launch, and leaves the rest of its text alone."""

import ast
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import cuda.tile as ct

from gpulab.frontend import cutile
from gpulab.measure.auto.grids import DerivedGrid
from gpulab.measure.pasting import CallWriter, literal
from gpulab.measure.tuning import Tuning
from gpulab.runtime.tile_call import TileCall

_TUNING_FLAGS = re.compile(r"[ \t]+(--auto|--tune([ =]+\w+)?)(?!\S)")


class CellEdit(NamedTuple):
    """The cell's text before and after, and its launch after."""

    before: str
    after: str
    launch: str


class _LaunchSite(NamedTuple):
    call: ast.Call
    kernel: ast.expr
    grid: ast.expr
    arguments: list[ast.expr]


def edit_for(tuning: Tuning, source: str, namespace: Mapping[str, Any]) -> CellEdit | None:
    """None unless the cell launches that kernel in just one place, and spells out its arguments."""
    best, writer = tuning.best, CallWriter(namespace)
    if not isinstance(best, TileCall) or tuning.config is None:
        return None
    try:
        tree = ast.parse(re.sub(r"(?m)^([ \t]*)[%!](?=%?\w)", r"\1pass #", source))
    except (SyntaxError, ValueError):
        return None
    sites = [site for site in _sites(tree, source) if _names(site.kernel, best, namespace)]
    if len(sites) != 1:
        return None
    [site], text = sites, source.encode()  # a node's columns count bytes
    given = dict(zip(best.args, site.arguments, strict=False))
    given |= {each.arg or "": each.value for each in site.call.keywords}
    if "" in given or any(isinstance(each, ast.Starred) for each in site.arguments):
        return None
    starts = [0, *(found.end() for found in re.finditer(rb"\r\n?|\n", text))]

    def span(node: ast.expr) -> tuple[int, int]:
        end = starts[(node.end_lineno or 1) - 1] + (node.end_col_offset or 0)
        return starts[node.lineno - 1] + node.col_offset, end

    changes = [(*span(site.kernel), writer.kernel(best.kernel))]
    if isinstance(grid := best.given_grid, DerivedGrid):
        changes.append((*span(site.grid), grid.source(writer.module(ct, "ct"), _axes(site.grid))))
    for name in (name for name in tuning.config if name in best.args):
        value = literal(best.args[name], "ct")
        if value is None or (name not in given and site.arguments is not site.call.args):
            return None
        last = max(span(node)[1] for node in given.values()) if given else span(site.call)[1] - 1
        added = last, last, f"{', ' * bool(given)}{name}={value}"
        changes.append((*span(given[name]), value) if name in given else added)
    if writer.unknown or writer.imports:
        return None
    (start, end), size = span(site.call), len(text)
    for first, last, new in sorted(changes, reverse=True):
        text = text[:first] + new.encode() + text[last:]
    # Without its flag the cell won't search again.
    after = re.sub(r"\A\s*%%tile.*", lambda line: _TUNING_FLAGS.sub("", line[0]), text.decode())
    try:
        ast.parse(launch := text[start : end + len(text) - size].decode())
    except SyntaxError:
        return None
    return CellEdit(source, after, launch)


def _sites(tree: ast.AST, source: str) -> Iterator[_LaunchSite]:
    swapped = source.lstrip().startswith("%%tile")  # only then does ct.launch take a function
    for node in ast.walk(tree):
        match node:
            case ast.Call(
                ast.Subscript(kernel, grid) | ast.Attribute(ast.Subscript(kernel, grid), "bind")
            ):
                yield _LaunchSite(node, kernel, grid, node.args)
            case ast.Call(
                ast.Attribute(attr="launch") as function,
                [_, grid, kernel, ast.Tuple(arguments) | ast.List(arguments)],
            ) if swapped or ast.unparse(function) == "gl.launch":
                yield _LaunchSite(node, kernel, grid, arguments)


def _names(node: ast.expr, call: TileCall, namespace: Mapping[str, Any]) -> bool:
    """Whether the expression is the call's kernel, with any hints."""

    def value(node: ast.expr) -> Any:
        match node:
            case ast.Name(name):
                return namespace.get(name)
            case ast.Call(ast.Attribute(inner, "replace_hints")):
                return value(inner)
            case ast.Attribute(owner, name):
                return getattr(value(owner), "__dict__", {}).get(name)
        return None

    found = value(node)
    return isinstance(found, ct.kernel) and cutile.function_of(found) is call.kernel.function


def _axes(grid: ast.expr) -> list[str]:
    """The user's own words for each size, for those that no tile size changes."""
    if isinstance(grid, ast.Tuple | ast.List):
        sizes = [ast.unparse(each) for each in grid.elts]
    else:
        sizes = [f"{grid.id}[{axis}]" for axis in range(3)] if isinstance(grid, ast.Name) else []
    return [] if any(re.search(r"\*\w|\bargs\b", each) for each in sizes) else sizes
