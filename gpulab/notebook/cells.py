"""Runs the Python of a `%%tile` cell, with `ct.kernel` and `ct.launch` meaning gpulab's."""

import ast
import inspect
import io
import re
import traceback
import warnings
from types import CodeType
from typing import Any

import cuda.tile as ct

import gpulab as gl
from gpulab import cpython
from gpulab.errors import CompileError, DeviceError, Location
from gpulab.runtime import devices
from gpulab.runtime.backend import lost_context

_SWAP = "__gpulab_swap__"
_NAMES = ("kernel", "launch")
_GPU_PACKAGES = re.compile(r"(cupy\w*|numba\.cuda|numba_cuda)(\.|$)")


def swap(value: Any) -> Any:
    return gl.kernel if value is ct.kernel else gl.launch if value is ct.launch else value


class _Swapper(ast.NodeTransformer):
    """Wraps whatever may be one of the two names. `swap` decides at run time whether it is."""

    def __init__(self, tree: ast.AST, namespace: dict[str, Any]) -> None:
        self.names = {
            *_NAMES,
            *(name for name, value in namespace.items() if swap(value) is not value),
        }
        aliases = (node for node in ast.walk(tree) if isinstance(node, ast.alias))
        self.names.update(
            alias.asname for alias in aliases if alias.asname and alias.name in _NAMES
        )

    def _wrapped(self, node: ast.Name | ast.Attribute, candidate: bool) -> ast.AST:
        self.generic_visit(node)
        if not candidate or not isinstance(node.ctx, ast.Load):
            return node
        return ast.copy_location(ast.Call(ast.Name(_SWAP, ast.Load()), [node], []), node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._wrapped(node, node.id in self.names)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        return self._wrapped(node, node.attr in _NAMES)

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        return node  # a pattern can't hold a call

    def visit_Call(self, node: ast.Call) -> ast.AST:
        # A plain cuTile kernel is still an instance of `ct.kernel`.
        is_test = isinstance(node.func, ast.Name) and node.func.id == "isinstance"
        return node if is_test else self.generic_visit(node)


def as_typed(text: str) -> str:
    """Undoes what pasting does to code: other line ends, odd spaces, and an indented whole."""
    lines = re.split(r"\r\n?|\n", text.lstrip("\ufeff"))
    lines = [
        re.sub(r"^[ \t\u00a0]+", lambda m: m[0].replace("\u00a0", " "), line) for line in lines
    ]
    code = next((line for line in lines if line.strip() and not line.lstrip().startswith("#")), "")
    indent = code[: len(code) - len(code.lstrip(" \t"))]
    return "\n".join(line.removeprefix(indent) for line in lines)


def register_source(shell: Any, header: str, body: str) -> tuple[str, str]:
    """The source and its file name. `header` holds the lines before the body, so numbers match."""
    stripped = body.lstrip()
    lead = header + "\n" * body[: len(body) - len(stripped)].count("\n")
    source = (
        "".join(f"# {line}\n" if line.strip() else "\n" for line in lead.splitlines()) + stripped
    )
    file = shell.compile.cache(source, current_number(shell), raw_code=source)
    # IPython also ends a line at a form feed or U+2028, where Python doesn't.
    cpython.remember_source(file, io.StringIO(source).readlines())
    return source, file


def current_number(shell: Any) -> int:
    """The number that the running cell shows."""
    return max(len(shell.user_ns.get("In", ())) - 1, 0) or shell.execution_count


def _as_python(shell: Any, body: str) -> str:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "`make_tokens_by_line`")  # of a U+2028 in a comment
        return shell.transform_cell(body)


def awaits(shell: Any, cell: str) -> bool:
    """Whether a cell's body has `await` or `async` outside a function."""
    if not re.search(r"\b(await|async)\b", cell):
        return False
    return shell.should_run_async(cell, transformed_cell=_as_python(shell, as_typed(cell)))


def with_await(shell: Any, lines: list[str]) -> list[str]:
    """An input transformer: a magic can't await, so the shell must await what it returns."""
    if len(lines) == 1 and lines[0].startswith("get_ipython().run_cell_magic('tile', "):
        match ast.parse(lines[0]).body:
            case [ast.Expr(ast.Call(args=[_, _, ast.Constant(str(cell))]))] if awaits(shell, cell):
                return [f"await {lines[0]}"]
    return lines


async def run_cell(shell: Any, header: str, cell: str) -> Any:
    """Returns the value of a last expression."""
    __tracebackhide__ = True
    body, namespace = as_typed(cell), shell.user_ns
    blank = body[: len(body) - len(body.lstrip())]
    source, file = register_source(shell, header, blank + _as_python(shell, body.lstrip()))
    namespace.setdefault("ct", ct)
    namespace.setdefault("gl", gl)
    namespace[_SWAP] = shell.user_ns_hidden[_SWAP] = swap
    try:
        tree = ast.parse(source, file)
        ast.fix_missing_locations(_Swapper(tree, namespace).visit(tree))
        last = None
        if tree.body and isinstance(end := tree.body[-1], ast.Expr) and not _silenced(source, end):
            last = ast.Expression(tree.body.pop().value)  # type: ignore[attr-defined]
        with shell.compile.extra_flags(ast.PyCF_ALLOW_TOP_LEVEL_AWAIT * shell.autoawait):
            statements = shell.compile(tree, file, "exec")
            expression = last and shell.compile(last, file, "eval")
    except SyntaxError as error:
        raise CompileError(error.msg, Location(file, error.lineno or 1)) from None
    try:
        await _evaluate(shell, statements)
        return expression and await _evaluate(shell, expression)
    except gl.Error as error:
        error.location = error.location or _last_line_in(file, error)
        raise
    except Exception as error:
        if better := lost_context() or _needs_a_gpu(error, file):
            raise better from None
        raise


async def _evaluate(shell: Any, code: CodeType) -> Any:
    __tracebackhide__ = True
    value = eval(code, shell.user_global_ns, shell.user_ns)
    return await value if code.co_flags & inspect.CO_COROUTINE else value


def _silenced(source: str, last: ast.stmt) -> bool:
    line = source.split("\n")[(last.end_lineno or 1) - 1].encode()
    return line[last.end_col_offset :].lstrip().startswith(b";")


def _last_line_in(file: str, error: Exception) -> Location | None:
    frames = traceback.walk_tb(error.__traceback__)
    lines = [line for frame, line in frames if frame.f_code.co_filename == file]
    return Location(file, lines[-1]) if lines else None


def _needs_a_gpu(error: Exception, file: str) -> DeviceError | None:
    """The error for host code that was written for a GPU, where there is none."""
    reason = devices.why_no_gpu()
    modules = [
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)
    ]
    missing = getattr(error, "name", None) if isinstance(error, ImportError | NameError) else None
    location = _last_line_in(file, error)
    if reason is None or location is None:
        return None
    line = location.text
    if any(each.startswith("cuda.tile.tune") for each in modules):
        cure = "Use gl.tune(kernel[grid].bind(...), space), which works with or without one."
    elif missing == "torch" and isinstance(error, ImportError):
        return DeviceError(
            f'PyTorch is not installed, and {reason}. Its CPU build works, with device="cpu"; so '
            "do arrays from gl.xp.",
            location,
        )
    elif any(each.startswith("torch.cuda") for each in modules) or (
        "torch" in line and "cuda" in line.lower()
    ):
        cure = 'Make the tensors with device="cpu", and launch with stream=None.'
    elif (
        missing in ("cupy", "cupyx", "cp")
        or any(map(_GPU_PACKAGES.match, modules))
        or (isinstance(error, RuntimeError) and "cuda" in line.lower())
    ):
        cure = (
            "Make the arrays with gl.xp, which is CuPy on a GPU and NumPy without one, and launch "
            "with stream=None."
        )
    else:
        return None
    return DeviceError(f"This is written for a GPU, and {reason}. {cure}", location)
