"""Which names a piece of code takes from outside itself."""

import ast
from collections.abc import Iterable, Iterator

Function = ast.FunctionDef | ast.Lambda
Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def parameters_of(node: Function) -> list[ast.arg]:
    given = node.args
    every = *given.posonlyargs, *given.args, given.vararg, *given.kwonlyargs, given.kwarg
    return [each for each in every if each]


def body_of(node: Function) -> list[ast.AST]:
    return [node.body] if isinstance(node, ast.Lambda) else list(node.body)


def _outer_parts(node: ast.AST) -> list[ast.AST]:
    """The children that run in the scope where the node stands."""
    if isinstance(node, Comprehension):
        return [node.generators[0].iter]
    inner = body_of(node) if isinstance(node, Function) else []
    return [child for child in ast.iter_child_nodes(node) if child not in inner]


def same_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """The nodes and what they hold, but not the insides of functions and comprehensions."""
    for node in nodes:
        yield node
        yield from same_scope(_outer_parts(node))


def _bound_by(node: ast.AST) -> list[str | None]:
    match node:
        case ast.Name(name, ast.Store() | ast.Del()) | ast.arg(name):
            return [name]
        case ast.alias(name, asname):
            return [asname or name.partition(".")[0]]
        case ast.FunctionDef() | ast.ClassDef() | ast.ExceptHandler() | ast.MatchAs():
            return [node.name]
    return []


def _inside(node: ast.AST) -> list[ast.AST]:
    if isinstance(node, Function):
        return body_of(node)
    first = node.generators[0]  # type: ignore[attr-defined]
    rest = [child for child in ast.iter_child_nodes(node) if child is not first]
    return [first.target, *first.ifs, *rest]


def free_names(node: ast.AST, bound: frozenset[str | None] = frozenset()) -> Iterator[ast.Name]:
    """The names that a function's body or a comprehension takes from outside, at any depth."""
    nodes = list(same_scope(_inside(node)))
    own = parameters_of(node) if isinstance(node, Function) else []
    binders = [*own, *(each for each in nodes if not isinstance(each, ast.arg))]
    bound = bound.union(*map(_bound_by, binders))
    for each in nodes:
        if isinstance(each, ast.Name) and each.id not in bound:
            yield each
        elif isinstance(each, Function | Comprehension):
            yield from free_names(each, bound)


def names_in(expression: ast.expr) -> list[ast.Name]:
    """The names that an expression takes from the scope in which it stands."""
    nothing = ast.arguments([], [], None, [], [], None, [])
    return list(free_names(ast.Lambda(nothing, expression)))


def bound_names(node: ast.AST) -> frozenset[str]:
    """Each name that is bound anywhere inside."""
    inner = (each for each in ast.walk(node) if each is not node)
    return frozenset(name for each in inner for name in _bound_by(each) if name)
