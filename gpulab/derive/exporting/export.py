"""Puts an export together, and confirms that it compiles to the same program."""

import keyword
import textwrap
from typing import Any

import cuda.tile as ct

from gpulab.derive.exporting import launching
from gpulab.derive.exporting.bundles import Bundle, Use
from gpulab.derive.exporting.functions import FunctionText
from gpulab.derive.exporting.loading import LoadedExport
from gpulab.errors import CompileError, LaunchError
from gpulab.frontend import cutile, exporting
from gpulab.frontend.build import Arguments
from gpulab.measure.auto.grids import DerivedGrid
from gpulab.runtime.call import Call, intercepted
from gpulab.runtime.kernel import Kernel, as_kernel
from gpulab.runtime.tile_call import TileCall, require_tiled
from gpulab.tileir.identity import same_code

_TRIED = "It was compiled, and gave the same Tile IR as the original."
_UNTRIED = "It was not compiled, since the original as it stood had not been, for any arguments."


def export(what: ct.kernel | Call, /) -> str:
    """The text of a module of plain cuTile, which needs no gpulab.

    Args:
        what: A kernel, or a Call such as `tuning.best`.

    Returns:
        The text, to be saved as UTF-8. It has the kernel under its name, with its hints, helpers and
        globals. For a Call it also has `launch(stream, ...)`, which takes the arguments that are not
        constants, and refuses those that the grid or the constants don't fit.

    Raises:
        CompileError: Something that the kernel uses can't be exported.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> text = gl.export(softmax.bind(x, gl.xp.empty_like(x)))
        >>> "def launch(stream, x, out)" in text
        True
    """
    if not isinstance(what, Call | ct.kernel):
        raise LaunchError(
            f"gl.export takes a kernel, or a Call such as kernel[grid].bind(...) or tuning.best, not "
            f"{'None' if what is None else f'a {type(what).__name__}'}."
        )
    call = require_tiled(what, "export") if isinstance(what, Call) else None
    if call and isinstance(call.given_grid, DerivedGrid):
        call = TileCall(call.kernel, call.given_grid.as_function(), call.values)
    kernel = call.kernel if call else as_kernel(what)
    if call:
        kernel.build().bytecode(call.binding)  # so that the kernel's own errors come first
    tried = call.binding if call else kernel.build().last_compiled()
    bundle, name = Bundle(), _name_of(kernel)
    use = Use(name, kernel.build().definition)
    own = [name, *(launching.NAMES if call else ())]
    if name in own[1:]:
        raise use.refusal("is the name of both the kernel and a function that launches it")
    bundle.values.update(dict.fromkeys(own, kernel))
    bundle.statements[name] = _kernel_text(bundle, kernel, name, use)
    bundle.complete()
    for each in own:  # they stand after the kernel's helpers, and before the launch's
        bundle.values[each] = bundle.values.pop(each)
    with intercepted(None):
        parameters = launching.LaunchWriter(bundle, call, name).write() if call else []
        header = f"The kernel {name} in plain cuTile, exported by gpulab."
        source = f'"""{header}\n\n{_TRIED if tried else _UNTRIED}\n"""\n\n{bundle.text()}'
        proof = _Proof(source, bundle, kernel, use)
        if call:
            proof.require_same_launch(call, parameters)
        elif tried:
            proof.require_same_code(tried, proof.loaded.theirs(tried.constraints))
    return source


def _name_of(kernel: Kernel) -> str:
    names = kernel.__name__, kernel.function.__code__.co_name, "kernel"
    return next(name for name in names if name.isidentifier() and not keyword.iskeyword(name))


def _kernel_text(bundle: Bundle, kernel: Kernel, name: str, use: Use) -> str:
    text = FunctionText(bundle, kernel.function, use)
    if kernel.function.__code__.co_name == "<lambda>":
        raise use.refusal("is a lambda, which cuTile can't compile")
    hints = ", ".join(f"{key}={bundle.expression(x, use)}" for key, x in kernel.hints.items())
    decorator = bundle.expression(ct.kernel, use) + (hints and f"({hints})")
    return text.under(name, [decorator], is_kernel=True)


class _Proof:
    """Loads the exported text, and checks it against the kernel that it came from."""

    def __init__(self, source: str, bundle: Bundle, original: Kernel, use: Use) -> None:
        self._original, self._use = original, use
        try:
            self.loaded = LoadedExport(source, bundle, use.location.file)
        except Exception as error:
            raise self._differs(f"fails to load ({type(error).__name__}: {error})") from error
        self._kernel = self.loaded.names[use.called]
        if cutile.annotations_of(self._kernel) != original.annotations:
            raise self._differs("has other annotations")

    def _differs(self, how: str) -> CompileError:
        return CompileError(
            f"The export of `{self._use.called}` {textwrap.shorten(how, 400)}. The kernel may "
            "depend on something that its source doesn't name, or its file may have changed.",
            self._use.location,
        )

    def require_same_code(self, ours: Arguments, constraints: list[Any]) -> None:
        build = self._original.build()
        try:
            code = exporting.export(self._kernel, constraints, build.symbol, None)
        except CompileError as error:
            raise self._differs(f"doesn't compile ({error.message})") from error
        if not same_code(code, build.bytecode(ours)):
            raise self._differs("compiles to other Tile IR")

    def require_same_launch(self, call: TileCall, parameters: list[str]) -> None:
        given = [self.loaded.theirs(call.args[name]) for name in parameters]
        try:
            grid, args = self.loaded.names["prepare"](*given)
            again = Kernel(self._kernel)[grid].bind(*args)
        except Exception as error:
            raise self._differs(f"refuses the call's own arguments ({error})") from error
        if again.grid != call.grid:
            raise self._differs(f"has the grid {grid}, and not {call.grid}")
        self.require_same_code(call.binding, again.binding.constraints)
