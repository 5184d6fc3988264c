"""One kernel with today's globals, and all that has been compiled from it."""

import io
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import cuda.tile as ct

from gpulab import forking, tileir
from gpulab.backends.cuda import devices, dispatchers, toolchain
from gpulab.errors import CompileError, Location
from gpulab.frontend import cutile
from gpulab.frontend.freezing import Frozen
from gpulab.runtime.binding import Binding
from gpulab.tileir.container import in_cutile
from gpulab.tileir.identity import Identity, identity_of
from gpulab.tileir.reader import Impossible

_NOT_A_POWER_OF_TWO = re.compile(
    r"(?:of \w+ \(([-\d, ]+)\) is not a power of two)|(?:must be power of 2, got:? \(?([-\d, ]+))"
)
_ON_ARRAYS = re.compile(r"(cholesky(?:_solve|_graph)?)\(\) is not supported in tile code")


class Build:
    def __init__(self, function: FunctionType, hints: dict[str, Any]) -> None:
        self.frozen, self.hints = Frozen(function), hints
        self.stale = self.frozen.stale
        self.symbol = re.sub(r"\W|^\d", "_", function.__name__, flags=re.ASCII) + "_kernel"
        self.definition = Location(function.__code__.co_filename, function.__code__.co_firstlineno)
        # Launches that were checked before, by the layout of their arguments.
        self.routes: dict[tuple | None, Any] = {}
        self._kernel = ct.kernel(self.frozen.function, **hints)
        self._making = forking.Lock()
        self._made: dict[tuple, Any] = {}

    def share(self, equal: "Build") -> None:
        self._made = equal._made

    def _once(self, key: tuple, make: Callable[[], Any]) -> Any:
        if key not in self._made:
            with self._making:  # threads that want the same thing wait for the first
                if key not in self._made:
                    self._made[key] = make()
        return self._made[key]

    def bytecode(self, binding: Binding, arch: str | None = None) -> bytes:
        """With `arch`, what that architecture lacks is refused."""

        def export() -> bytes:
            output = io.BytesIO()
            try:
                ct.compilation.export_kernel(
                    self._kernel,
                    [cutile.signature(binding.constraints, self.symbol)],
                    output,
                    gpu_code=arch,
                    output_format="tileir_bytecode",
                    bytecode_version=tileir.VERSION,
                )
            except ct.TileError as error:
                raise CompileError(_reworded(error.message), self._location(error.loc)) from None
            except (OSError, AssertionError, SyntaxError) as error:
                # Under `python -c`, Python 3.13 gives the command as the source of any `exec`.
                if not isinstance(error, OSError) and self.definition.file != "<string>":
                    raise
                raise CompileError(
                    f"cuTile needs the source of `{self.frozen.function.__name__}` and its "
                    "helpers. Define them in a file or a notebook cell."
                ) from None
            except (TypeError, ValueError, OverflowError, NotImplementedError) as error:
                raise CompileError(str(error), self.definition) from None
            return output.getvalue()

        return self._once(("bytecode", binding.key, arch), export)

    def identity(self, binding: Binding, arch: str) -> Identity:
        return self._once(
            ("identity", binding.key, arch), lambda: identity_of(self.bytecode(binding, arch))
        )

    def program(self, binding: Binding) -> tileir.Program:
        arch = None if binding.device is None else devices.gpu(binding.device).arch
        return self._once(
            ("program", binding.key), lambda: tileir.read_program(self.bytecode(binding, arch))
        )

    def binary(self, binding: Binding, arch: str, **limits: float) -> toolchain.Binary:
        def assemble() -> toolchain.Binary:
            level = cutile.for_target(self.hints.get("opt_level"), arch)
            bytecode = self.bytecode(binding, arch)
            try:
                return toolchain.assemble(bytecode, arch, 3 if level is None else level, **limits)
            except CompileError as error:
                self._explain(binding)
                known = error.location and not in_cutile(error.location.file)
                raise CompileError(
                    error.message, error.location if known else self.definition
                ) from None

        return self._once(("binary", binding.key, arch), assemble)

    def _explain(self, binding: Binding) -> None:
        """The reader knows the line of some mistakes for which the assembler gives none."""
        try:
            self.program(binding)
        except Impossible as error:
            raise CompileError(error.message, error.location) from None
        except CompileError:
            return  # it only can't run on a CPU

    def adopt(self, binding: Binding, arch: str, binary: toolchain.Binary) -> None:
        """Takes what another process compiled."""
        self._made["binary", binding.key, arch] = binary

    def dispatcher(self, binding: Binding, arch: str) -> ct.kernel:
        """What `ct.launch` takes, for arguments with this binding's key and no others."""
        return self._once(
            ("dispatcher", binding.key, arch),
            lambda: dispatchers.dispatcher(
                self._kernel, self.binary(binding, arch).cubin, self.symbol
            ),
        )

    def _location(self, loc: Any) -> Location:
        while loc is not None and (loc.filename is None or in_cutile(loc.filename)):
            loc = loc.call_site
        return self.definition if loc is None else Location(loc.filename, loc.line)


def _reworded(message: str) -> str:
    if found := _NOT_A_POWER_OF_TWO.search(message):
        sizes = map(int, re.findall(r"-?\d+", found[1] or found[2]))
        size = next(n for n in sizes if n < 1 or n & (n - 1))
        better = 1 << max(size - 1, 0).bit_length()
        return f"tile size {size} is not a power of two. Use {better}; the edge is padded for you."
    if message.startswith("Internal error"):
        return (
            f"cuTile's compiler has failed here, which is its own fault ({message}). Write this "
            "another way. One known cause is a `for` loop that always returns in its first turn."
        )
    if found := _ON_ARRAYS.fullmatch(message):
        return (
            f"linalg.{found[1]} works on whole arrays, from the host. "
            f"Inside a kernel, use linalg.tile_{found[1].removesuffix('_graph')} on a tile."
        )
    return message
