"""`gl.grad`: checks the names of inputs and outputs, and gives the backward pass as a callable."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any, NamedTuple

from gpulab.derive.gradients import kernels
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.overlaps import require_apart
from gpulab.derive.gradients.planning import Hints, Planner
from gpulab.derive.gradients.schedules import Launch
from gpulab.derive.gradients.seeds import checked_seed
from gpulab.derive.gradients.slots import ArgumentSlots
from gpulab.derive.inputs import Input, inputs_of
from gpulab.derive.source import general_program
from gpulab.errors import CompileError, LaunchError
from gpulab.frontend.hinting import HINTS, checked
from gpulab.frontend.pytorch import uncompiled
from gpulab.results import quoted
from gpulab.runtime.call import Call
from gpulab.runtime.describing import is_array
from gpulab.runtime.tile_call import TileCall, require_tiled
from gpulab.tileir.effects import accesses
from gpulab.tileir.printer.specs import ScalarSpec

Names = str | Iterable[str] | None
_SMALLER_TILES = (
    " It holds more tiles at once than the forward, and has their sizes: give gl.grad "
    "`call.replace(...)` with others. For gl.torch_op, do that in a `backward`."
)


class _Prepared(NamedTuple):
    """What holds for all calls that compile alike. The two sets have arrays' places."""

    planner: Planner
    wrt: tuple[str, ...]
    of: tuple[str, ...]
    only_read: set[int]
    written: set[int]


class Backward:
    """The backward pass of a call. `gl.grad` returns it.

    `back(seeds)` returns the inputs' gradients as new arrays, by name. `seeds` has the loss's gradient
    with respect to each output, by name: an array of its shape, or one number for all its elements.
    `back.calls(seeds)` lists the launches, and `back.replace(**hints)` changes their hints.

    Attributes:
        call: The forward Call.
        wrt, of: The names of the inputs, and of the outputs.
        source: The kernels, as a module of plain cuTile.
        saved_bytes: The memory that it takes while it runs for its loops' saved values, and for what
            the derived kernel hands to products.

    Example:
        >>> from gpulab.examples import softmax
        >>> x = gl.xp.ones((4, 100), "float32")
        >>> back = gl.grad(softmax.bind(x, gl.xp.empty_like(x)))
        >>> back.wrt, back.of, back({"out": gl.xp.ones_like(x)})["x"].shape
        (('x',), ('out',), (4, 100))
    """

    HOW_TO_GET_CALLS = "`back.calls(seeds)` lists its launches."

    def __init__(self, call: TileCall, prepared: _Prepared, slots: ArgumentSlots) -> None:
        self.call, self.wrt, self.of = call, prepared.wrt, prepared.of
        self._planner, self._slots = prepared.planner, slots
        if slots.overlap:
            require_apart(prepared.planner.forward, call, prepared.only_read, prepared.written)
        self._hints: Hints = ()
        self._plan = prepared.planner.plan(slots, call)
        self.saved_bytes = self._plan.usual.saved_bytes

    @property
    def source(self) -> str:
        """The kernels as a module of plain cuTile, for seeds of the outputs' own dtypes."""
        recipe = self._plan.usual.decision.recipe
        derived = self._planner.derived(recipe, self._hints)
        head = derived.source if derived else "import cuda.tile as ct\n"
        return f"{head}\n\n{kernels.product_source()}" if recipe.products else head

    def __repr__(self) -> str:
        saved = f", saving {self.saved_bytes:,} bytes" if self.saved_bytes else ""
        ends = f"from {', '.join(self.of)} to {', '.join(self.wrt)}"
        return f"<Backward of {self.call.kernel.__name__}, {ends}{saved}>"

    @uncompiled
    def __call__(self, seeds: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The gradients for `seeds`, as new arrays. The inputs must still hold what the forward pass read."""
        launches, gradients = self._step(seeds)
        try:
            for launcher, values in launches:
                launcher(*values)
        except CompileError as error:
            cure = _SMALLER_TILES if "shared memory" in error.message else ""
            raise CompileError(
                f"The backward pass of {self.call.kernel.__name__} can't be compiled. "
                f"{error.message}{cure}",
                (None if cure else error.location) or self.call.kernel.build().definition,
            ) from None
        return dict(zip(self.wrt, gradients, strict=True))

    @uncompiled
    def calls(self, seeds: Mapping[str, Any]) -> list[Call]:
        """The Calls that `back(seeds)` would make, in order, bound to new arrays and not yet made.

        Example:
            >>> from gpulab.examples import softmax
            >>> x = gl.xp.ones((4, 100), "float32")
            >>> back = gl.grad(softmax.bind(x, gl.xp.empty_like(x)))
            >>> [call.kernel.__name__ for call in back.calls({"out": gl.xp.ones_like(x)})]
            ['softmax_backward']
        """
        return [launcher.bind(*values) for launcher, values in self._step(seeds)[0]]

    def replace(self, **hints: Any) -> "Backward":
        """A copy with these `hints` on the derived kernel, as `gl.tune` has found them for its call.

        Example:
            >>> from gpulab.examples import softmax
            >>> x = gl.xp.ones((4, 100), "float32")
            >>> back = gl.grad(softmax.bind(x, gl.xp.empty_like(x))).replace(num_worker_warps=8)
        """
        if unknown := [name for name in hints if name not in HINTS]:
            raise LaunchError(
                f"`{unknown[0]}` is no hint ({', '.join(HINTS)}). To change an argument, replace "
                "it in the forward's call, and give that to gl.grad."
            )
        other = copy(self)
        other._hints = tuple((dict(self._hints) | checked(hints)).items())
        return other

    def _step(self, seeds: Mapping[str, Any] | None) -> tuple[list[Launch], list[Any]]:
        if not isinstance(seeds, Mapping):
            raise LaunchError(
                f"The seeds go in a dict by name, as in back({{{self.of[0]!r}: dy}}). To time that, "
                "give gl.bench a lambda."
            )
        for name in seeds:
            if name not in self.of:
                raise LaunchError(f"`{name}` can't have a seed. The outputs are {quoted(self.of)}.")
        call, kinds = self.call, []
        given = [*call.owners, *call.words]
        for place in self._planner.seeded:
            output = self._planner.forward.inputs[place]
            seed, kind = checked_seed(output, self._plan.arguments[place], seeds.get(output.name))
            given.append(seed)
            kinds.append(kind)
        schedule = self._plan.schedule(tuple(kinds), self._hints)
        if self._slots.all_tensors:
            return schedule.filled(given)
        with call.device.working_on(call.owners):
            return schedule.filled(given)


@uncompiled
def grad(call: Call, wrt: Names = None, of: Names = None) -> Backward:
    """Derives the backward pass of a call, and doesn't make the call itself.

    Args:
        call: A Call of a tile kernel, from `kernel[grid].bind(...)`.
        wrt: The inputs' names, or one name. By default they are every float array that it reads, and
            every run-time float.
        of: The outputs' names, or one name. By default they are every float array that it writes.

    Returns:
        A `Backward`. Call it with the loss's gradient for each output, in a dict by name, and it
        returns those of the inputs in the same form.

    Example:
        >>> @gl.kernel
        ... def square(x, out):
        ...     tile = ct.load(x, (0,), (4,))
        ...     ct.store(out, (0,), tile * tile)
        >>> x = gl.xp.arange(4, dtype="float32")
        >>> back = gl.grad(square[1].bind(x, gl.xp.empty_like(x)))
        >>> back({"out": gl.xp.ones_like(x)})["x"].tolist()
        [0.0, 2.0, 4.0, 6.0]
    """
    tiled = require_tiled(call, "grad")
    inputs, outputs = _names("wrt", wrt), _names("of", of)
    build = tiled.kernel.build()
    if (known := build.made.get(key := ("gradient", tiled.variant, inputs, outputs))) is None:
        # Several variants may compile alike, as on two devices, and then share the derivation.
        if (alike := ("gradient", tiled.binding.key, inputs, outputs)) not in build.made:
            build.made[alike] = _prepared(tiled, inputs, outputs)
        prepared = build.made[alike]
        known = build.made[key] = prepared, ArgumentSlots(prepared.planner.forward, tiled)
    return Backward(tiled, *known)


def _names(what: str, given: Names) -> tuple[str, ...] | None:
    if given is None or isinstance(given, str):
        return None if given is None else (given,)
    names = tuple(given) if isinstance(given, Iterable) and not is_array(given) else ()
    if not names or not all(isinstance(name, str) for name in names):
        raise LaunchError(f"`{what}` takes the names of one or more parameters, as strings.")
    return names


def _prepared(call: TileCall, wrt: Sequence[str] | None, of: Sequence[str] | None) -> _Prepared:
    program, spec = general_program(call)
    known, floats = accesses(program).values(), [x for x in inputs_of(spec) if x.is_float]
    lists = {place for access in known if access.in_list for place in access.parameters}
    data = [access for access in known if access.in_list or lists.isdisjoint(access.parameters)]
    written = {place for access in data if access.writes for place in access.parameters}
    read = {place for access in data if not access.writes for place in access.parameters}
    outputs = _chosen(
        "of", of, [x for x in floats if x.place in written], "a float array that it writes"
    )
    if not outputs:
        raise LaunchError(f"{spec.name} writes no float array, so it has no gradient.")
    # Refusals that name a line come before those of `wrt`.
    free = [x for x in floats if x.place not in written]
    usual = [x for x in free if x.place in read or isinstance(x.spec, ScalarSpec)]
    overwritten = [x for x in floats if x.place in written & read]
    for each in inputs_of(spec):
        if each.name in (wrt or ()) and not each.is_float:
            cure = " Pass a float, as in 2.0." if isinstance(each.spec, ScalarSpec) else ""
            raise LaunchError(f"`wrt` names `{each.name}`, which is {each.dtype}.{cure}")
    kind = "a float input (an array that it only reads, or a run-time number)"
    inputs = usual if wrt is None else _chosen("wrt", wrt, free + overwritten, kind)
    forward = Forward(program, spec, [x.place for x in inputs], [x.place for x in outputs])
    _chosen("wrt", wrt, free, kind)
    if not inputs:
        raise LaunchError(f"{spec.name} reads no floats, so it has no gradient.")
    names = lambda chosen: tuple(x.name for x in chosen)
    return _Prepared(Planner(forward), names(inputs), names(outputs), read - written, written)


def _chosen(what: str, names: Sequence[str] | None, among: list[Input], kind: str) -> list[Input]:
    """A tuple's or a dataclass's name stands for its parts."""
    found: list[Input] = []
    for name in names or ():
        parts = [x for x in among if re.match(rf"{re.escape(name)}($|[.\[])", x.name)]
        if not parts:
            choices = quoted([x.name for x in among]) or "none"
            raise LaunchError(f"`{what}` names `{name}`, which isn't {kind}. It has {choices}.")
        found += (x for x in parts if x not in found)
    return among if names is None else found
