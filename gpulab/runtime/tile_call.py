"""A call of a tile kernel, on any backend."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING, Any, Self

from gpulab.errors import LaunchError
from gpulab.frontend.grids import MAX_BLOCKS, sizes_of
from gpulab.frontend.hinting import HINTS
from gpulab.frontend.pytorch import uncompiled
from gpulab.runtime.arrays import Argument, Array
from gpulab.runtime.backend import Executable
from gpulab.runtime.binding import Binding, map_leaves
from gpulab.runtime.call import Call, Code, Effects, require_call, written_tensors
from gpulab.runtime.forms import Variant
from gpulab.tileir import Kind, Op, Program
from gpulab.tileir.effects import accesses, read_and_written

if TYPE_CHECKING:
    from gpulab.runtime.kernel import Kernel


class TileCall(Call):
    """A `gl.Call`. `words` are the raw parameters. Give `kept=False` if it is launched at once."""

    kernel: "Kernel"
    variant: Variant
    words: tuple
    _binding: Binding | None = None

    def __init__(self, kernel: "Kernel", grid: Any, values: tuple, kept: bool = True) -> None:
        self.kernel, self.given_grid = kernel, grid
        for reader in kernel.forms.readers:
            if reader(self, values):
                break
        else:
            kernel.forms.add(self, values)
        if callable(grid):
            grid = grid(dict(zip(kernel.parameters, self.values)))  # noqa: B905
        self.grid = (grid,) if type(grid) is int and 0 <= grid <= MAX_BLOCKS else sizes_of(grid)
        if kept:
            self.keep()

    @property
    def binding(self) -> Binding:
        if self._binding is None:
            self._binding = Binding(self.kernel.forms.parts(self.values), self.variant.assumptions)
        return self._binding

    @property
    def arrays(self) -> list[Array]:
        return self.binding.arrays

    @property
    def tiled(self) -> Self:
        return self

    @uncompiled
    def replace(self, **changes: Any) -> Self:
        kernel, args = self.kernel, self.args
        hints = {name: value for name, value in changes.items() if name not in args}
        if unknown := [name for name in hints if name not in HINTS]:
            raise LaunchError(
                f"`{unknown[0]}` is neither an argument of {kernel.__name__} "
                f"({', '.join(args)}) nor a hint ({', '.join(HINTS)})."
            )
        values = tuple(changes.get(name, value) for name, value in args.items())
        hinted = kernel.replace_hints(**hints) if hints else kernel
        return type(self)(hinted, self.given_grid, values)

    def on(self, arrays: Mapping[str, Any]) -> Self:
        values = tuple(map_leaves(arrays.get, *pair) for pair in self.args.items())
        call = type(self)(self.kernel.pinned(), self.grid, values)
        if not any(isinstance(owner, Array) for owner in call.owners):
            call.given_grid = self.given_grid  # for `replace`
        return call

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return type(self), (self.kernel, self.grid, self.values)

    def program(self) -> Program:
        return self.kernel.build().program(self.binding)

    def code(self) -> Code:
        kernel, build = self.kernel, self.kernel.build()
        which = kernel.function, repr(kernel.hints)
        identity = lambda: (build.frozen.fingerprint(), self.binding.key)
        return Code(build.definition, which, identity, kernel.hints, build.frozen.functions)

    def prints(self) -> bool:
        return bool(self.program().body.find(Kind.PRINT))

    def effects(self) -> Effects:
        program = self.program()
        return Effects(*read_and_written(program, arrays_touched(program, self.binding.arguments)))

    def prepare(self) -> Executable:
        if self._places:  # tested here too, which spares most launches a function call
            self.require_unmoved()
        build, executable = self.variant.ready
        if build is None or build.stale():
            build, executable = self.kernel.build(), self.device.compile(self)
            locked = [array for array in self.arrays if array.read_only]
            if locked := locked and [*filter(self.effects().written.__contains__, locked)]:
                raise LaunchError(
                    f"The kernel writes `{locked[0].name}`, which is read-only. Pass a copy."
                )
            executable.written = written_tensors(self)
            self.variant.ready = build, executable
        return executable


def arrays_touched(
    program: Program, arguments: Sequence[Argument], tables: Iterable[Array] = ()
) -> dict[Op, list[Array]]:
    """The arrays that each memory op may touch, including the `tables` that describe lists."""
    at: list[Any] = []  # for each parameter: what it points at, and the arrays in that
    tables = iter(tables)
    for each in arguments:
        if isinstance(each, Array):
            at += [([each], [each])] * (1 + 2 * len(each.shape))
        else:
            at += [([*islice(tables, 1)], each)] * 2 if isinstance(each, Sequence) else [([], [])]
    return {
        op: [array for place in access.parameters for array in at[place][access.in_list]]
        for op, access in accesses(program).items()
    }


def require_tiled(call: Any, function: str) -> TileCall:
    require_call(call, function)
    if call.tiled is None:
        raise LaunchError(f"gl.{function} takes a call of a tile kernel.")
    return call.tiled
