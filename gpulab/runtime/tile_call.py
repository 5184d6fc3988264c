"""A call of a tile kernel, on either backend."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import cuda.tile as ct

from gpulab.backends import cpu
from gpulab.backends.cpu.parameters import Parameters
from gpulab.backends.cuda import contexts, devices, streams
from gpulab.errors import DeviceError, Error, LaunchError
from gpulab.runtime import tensors
from gpulab.runtime.arrays import Array, Described
from gpulab.runtime.binding import Binding, map_leaves, plain_scalar
from gpulab.runtime.build import Build
from gpulab.runtime.call import Call
from gpulab.runtime.grids import GridLike, padded, sizes_of
from gpulab.tileir import Kind, Program

if TYPE_CHECKING:
    from gpulab.runtime.kernel import Kernel

HINTS = ("num_ctas", "occupancy", "opt_level", "num_worker_warps")


class Route(NamedTuple):
    """All that a checked GPU launch needs. It holds no array.

    `shortcut` is `streams.Order`'s. `scalars` are the places in `values` of run-time numbers, and
    `written` those of the tensors that the kernel may write.
    """

    dispatcher: ct.kernel
    shortcut: Callable[[], int | None]
    values: tuple
    scalars: list[int]
    written: list[int]
    device: int


def launch_failure(error: Exception) -> Error:
    """What to raise in place of an exception from `ct.launch`."""
    if isinstance(error, Error):
        return error
    return devices.lost_context() or LaunchError(f"cuTile can't make this launch: {error}")


class TileCall(Call):
    kernel: "Kernel"

    def __init__(self, kernel: "Kernel", grid: GridLike, values: Sequence[Any]) -> None:
        self.kernel, self.given_grid = kernel, grid
        pairs = zip(kernel.parameters, values, strict=True)
        self.values = tuple(map_leaves(plain_scalar, *pair) for pair in pairs)
        self.binding = Binding(kernel.parameters, kernel.annotations, self.values)
        self.grid = sizes_of(grid(dict(self.args)) if callable(grid) else grid)
        self._build: Build | None = None
        self.route: Route | None = None
        self._written: list[Any] = []
        self._places = tensors.places_of(self.arrays)

    @property
    def args(self) -> Mapping[str, Any]:
        return MappingProxyType(dict(zip(self.kernel.parameters, self.values, strict=True)))

    @property
    def device(self) -> int | None:
        return self.binding.device

    @property
    def arrays(self) -> list[Array]:
        return self.binding.arrays

    def replace(self, **changes: Any) -> Self:
        kernel, args = self.kernel, self.args
        hints = {name: value for name, value in changes.items() if name not in args}
        if unknown := [name for name in hints if name not in HINTS]:
            raise LaunchError(
                f"`{unknown[0]}` is neither an argument of {kernel.__name__} "
                f"({', '.join(args)}) nor a hint ({', '.join(HINTS)})."
            )
        values = [changes.get(name, value) for name, value in args.items()]
        return type(self)(
            kernel.replace_hints(**hints) if hints else kernel, self.given_grid, values
        )

    def blueprint(self) -> Callable[[Mapping[str, Any]], Any]:
        blanks = dict.fromkeys(array.name for array in self.arrays)
        values = tuple(map_leaves(blanks.get, *pair) for pair in self.args.items())
        return partial(_assembled, self.kernel, self.grid, values)

    def pinned(self) -> Self:
        return type(self)(self.kernel.pinned(), self.given_grid, self.values)

    def moved(self, arrays: Mapping[str, Any]) -> Self:
        """Like `on`, but a callable grid stays one, and still sees arrays of the same shapes."""
        moved = self.on(arrays)
        moved.given_grid = self.given_grid
        return moved

    def hollow(self) -> Self:
        """The call with only the layout of its arrays. It can be compiled and traced, not made."""
        return self.on(
            {array.name: dataclasses.replace(array, owner=None) for array in self.arrays}
        )

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return type(self), (self.kernel, self.grid, self.values)

    def program(self) -> Program:
        return self.kernel.build().program(self.binding)

    def prints(self) -> bool:
        return bool(self.program().body.find(Kind.PRINT))

    def parameters(self) -> Parameters:
        return Parameters(self.program(), self.binding.arguments)

    def effects(self) -> tuple[set[Array], set[Array]]:
        parameters = self.parameters()
        read, written = (
            {a for a in self.arrays if a in s} for s in (parameters.read, parameters.written)
        )
        return read, written

    def prepare(self) -> None:
        tensors.require_unmoved(self._places)
        build, device = self.kernel.build(), self.device
        if build is self._build:
            return
        if device is not None and (reason := devices.why_unsupported(devices.gpu(device))):
            raise DeviceError(f"This can't run here: {reason}. NumPy arrays run on the CPU.")
        if device is None:
            self.program()
        if any(array.read_only for array in self.arrays):
            written = self.effects()[1]
            if locked := [a.name for a in self.arrays if a.read_only and a in written]:
                raise LaunchError(
                    f"The kernel writes `{locked[0]}`, which is read-only. Pass a copy."
                )
        self._written = self.written_tensors()
        if device is not None:
            self.route = self._route(build, device)
        self._build = build

    def _route(self, build: Build, device: int) -> Route:
        stand_ins = {array.name: Described(array) for array in self.arrays}
        values = tuple(map_leaves(stand_ins.get, *pair) for pair in self.args.items())
        pairs = enumerate(zip(values, self.kernel.annotations, strict=True))
        scalars = [i for i, (x, kind) in pairs if isinstance(x, int | float) and not kind.constant]
        written = self._written_arrays() if self._written else []
        names = {array.name for array in written if tensors.is_tensor(array.owner)}
        places = [i for i, name in enumerate(self.kernel.parameters) if name in names]
        dispatcher = build.dispatcher(self.binding, devices.gpu(device).arch)
        return Route(dispatcher, self.order().shortcut(), values, scalars, places, device)

    def start(self, stream: Any = None, **options: Any) -> None:
        if self._build is None or self._build.stale():
            self.prepare()
        if 0 in self.grid:
            return
        if self._places:
            tensors.require_unmoved(self._places)
            tensors.note_writes(self._written)  # first, since a launch on the CPU may fail half way
        if (route := self.route) is None:
            cpu.run(self.program(), padded(self.grid), self.binding.arguments)
            return
        try:
            if stream is not None:
                with contexts.current(route.device):
                    ct.launch(stream, self.grid, route.dispatcher, route.values, **options)
            elif (stream := route.shortcut()) is not None:
                ct.launch(stream, self.grid, route.dispatcher, route.values, **options)
            else:
                with self.order().entered() as stream:
                    self._refuse_captured_lists(stream)
                    ct.launch(stream, self.grid, route.dispatcher, route.values, **options)
        except Exception as error:
            raise launch_failure(error) from None

    def launch(self, stream: Any, **options: Any) -> None:
        """Like `start`, but a stream is the user's, so the rule for streams still applies."""
        if stream is None or self.device is None:
            self.start(**options)
            return
        self.prepare()
        with self.order().entered(stream) as handle:
            self._refuse_captured_lists(handle)
            self.start(handle, **options)

    def _refuse_captured_lists(self, stream: int) -> None:
        """cuTile refuses them too, but only once it has spoilt the capture."""
        if streams.is_capturing(stream) and any(type(x) is list for x in self.binding.arguments):
            raise LaunchError(
                "cuTile can't capture a launch that takes a list of arrays. Pass a tuple, or "
                "record the launch with gl.Graph.record and capture its plan."
            )


def _assembled(
    kernel: "Kernel", grid: GridLike, values: tuple, arrays: Mapping[str, Any]
) -> TileCall:
    pairs = zip(kernel.parameters, values, strict=True)
    return TileCall(kernel, grid, [map_leaves(arrays.get, *pair) for pair in pairs])
