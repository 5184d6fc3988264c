"""Drops the code that nothing needs."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from gpulab.backends.webgpu.threads.code import Assign, Body, Command, Let, Local, statements
from gpulab.backends.webgpu.threads.nodes import Expr


def uses_in(body: Body, results: Iterable[Expr] = ()) -> Counter[Expr]:
    """How often each node that is needed is an operand."""
    pending = list(results)
    assigned: dict[Local, list[Expr]] = defaultdict(list)
    for statement in statements(body):
        if isinstance(statement, Assign):
            assigned[statement.variable].append(statement.node)
        elif not isinstance(statement, Let) or statement.acts:
            pending += statement.nodes
    uses: Counter[Expr] = Counter()
    while pending:
        uses[node := pending.pop()] += 1
        if uses[node] == 1:
            pending += assigned.pop(node.value, ()) if node.op == "read" else node.args
    return uses


def prune(body: Body) -> None:
    uses = uses_in(body)
    variables = {node.value for node in uses if node.op == "read"}

    def needed(statement: Command) -> bool:
        if isinstance(statement, Let):
            return statement.node in uses
        if isinstance(statement, Assign):
            return statement.variable in variables
        for inner in statement.bodies:
            inner[:] = filter(needed, inner)
        return not statement.bodies or any(statement.bodies)

    body[:] = filter(needed, body)
