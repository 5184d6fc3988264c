"""`gl.grad`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from numbers import Real
from typing import Any, NamedTuple

from gpulab.derive.gradients import kernels
from gpulab.derive.gradients.forward import Forward
from gpulab.derive.gradients.passes import Layout, Pass, each_of
from gpulab.derive.gradients.planning import Planner
from gpulab.derive.gradients.recipes import result_type
from gpulab.derive.inputs import Input, inputs_of
from gpulab.derive.source import general_program
from gpulab.errors import CompileError, LaunchError
from gpulab.frontend.constraints import may_overlap_itself
from gpulab.frontend.hinting import HINTS, require_valid
from gpulab.frontend.pytorch import uncompiled
from gpulab.results import quoted
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call
from gpulab.runtime.describing import describe, is_array
from gpulab.runtime.devices import common_device
from gpulab.runtime.tile_call import TileCall, require_tiled
from gpulab.tileir.effects import accesses
from gpulab.tileir.printer.literals import element_of
from gpulab.tileir.printer.specs import ScalarSpec

Names = str | Iterable[str] | None


class _Prepared(NamedTuple):
    """What holds for all calls that compile alike. `read` and `written` have places."""

    planner: Planner
    of: Sequence[Input]
    read: set[int]
    written: set[int]


class Backward:
    """The backward pass of a call. Calling it with seeds returns the gradients, by name.

    `wrt` and `of` name the inputs and the outputs. `saved_bytes` is the memory that it takes while it
    runs for its loops' saved values, and for what the derived kernel hands to products.
    """

    HOW_TO_GET_CALLS = "`back.calls(seeds)` lists its launches."

    def __init__(self, call: TileCall, prepared: _Prepared) -> None:
        self.call, self._planner, self._of = call, prepared.planner, prepared.of
        self._forward = forward = prepared.planner.forward
        self._arguments = dict(zip(forward.inputs, call.binding.arguments, strict=True))
        self.wrt = tuple(forward.inputs[place].name for place in forward.wrt)
        self.of = tuple(each.name for each in prepared.of)
        self._seeded = sorted({forward.places[op] for op in forward.writes})
        self._require_apart(prepared.read, prepared.written)
        self._hints: tuple[tuple[str, Any], ...] = ()
        self._usual = self._usual_layout()
        self.saved_bytes = self._usual.saved_bytes

    def _usual_layout(self) -> Layout:
        return self._layout({place: self._usual_type(place) for place in self._seeded})

    def _usual_type(self, place: int) -> str:
        return result_type(self._forward.inputs[place].element)

    def _arrays(self, places: Iterable[int]) -> list[Array]:
        given = (self._arguments[place] for place in places)
        items = (x for each in given for x in (each if isinstance(each, list) else [each]))
        return [x for x in items if isinstance(x, Array) and x.size]

    def _require_apart(self, read: set[int], written: set[int]) -> None:
        for out in self._arrays(written):
            for x in self._arrays(read - written):
                if x.address < out.end and out.address < x.end:
                    raise LaunchError(
                        f"The call has no gradient: `{out.name}` shares memory with `{x.name}`, "
                        "which it may overwrite. Give it an array of its own."
                    )
        twinned = (*self._forward.wrt, *self._seeded) if self._forward.by_offsets else ()
        for x in self._arrays(twinned):
            if may_overlap_itself(x.shape, x.strides):
                raise LaunchError(
                    f"The kernel reckons with strides, so a gradient needs those of `{x.name}`, "
                    "whose elements share memory. Pass a contiguous copy."
                )

    def _layout(self, seeds: Mapping[int, str]) -> Layout:
        call = self.call
        return self._planner.layout(call.device, call.grid, self._arguments, seeds, self._hints)

    @property
    def source(self) -> str:
        """The kernels as a module of plain cuTile, for seeds of the outputs' own dtypes."""
        derived, products = self._usual.derived, self._usual.decision.recipe.products
        head = derived.source if derived else "import cuda.tile as ct\n"
        return f"{head}\n\n{kernels.product_source()}" if products else head

    def __repr__(self) -> str:
        saved = f", saving {self.saved_bytes:,} bytes" if self.saved_bytes else ""
        ends = f"from {', '.join(self.of)} to {', '.join(self.wrt)}"
        return f"<Backward of {self.call.kernel.__name__}, {ends}{saved}>"

    @uncompiled
    def __call__(self, seeds: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """New arrays. The inputs must still hold what the forward pass read."""
        made = self._pass(seeds)
        try:
            for launcher, values in made.launches:
                launcher(*values)
        except CompileError as error:
            raise CompileError(
                f"The backward pass of {self.call.kernel.__name__} can't be compiled. "
                f"{error.message} It holds more tiles at once than the forward, and has their sizes: "
                "give gl.grad `call.replace(...)` with others. For gl.torch_op, do that in a `backward`.",
                self.call.kernel.build().definition,
            ) from None
        return dict(zip(self.wrt, made.gradients.values(), strict=True))

    @uncompiled
    def calls(self, seeds: Mapping[str, Any]) -> list[Call]:
        """Those that calling it would make, in order, bound to new arrays."""
        return [launcher.bind(*values) for launcher, values in self._pass(seeds).launches]

    def replace(self, **hints: Any) -> "Backward":
        """With these hints on the derived kernel, as `gl.tune` has found them for its call."""
        if unknown := [name for name in hints if name not in HINTS]:
            raise LaunchError(
                f"`{unknown[0]}` is no hint ({', '.join(HINTS)}). To change an argument, replace "
                "it in the forward's call, and give that to gl.grad."
            )
        require_valid(hints)
        other = copy(self)
        other._hints = tuple((dict(self._hints) | hints).items())
        other._usual = other._usual_layout()
        return other

    def _pass(self, seeds: Mapping[str, Any] | None) -> Pass:
        if not isinstance(seeds, Mapping):
            raise LaunchError(
                f"The seeds go in a dict by name, as in back({{{self.of[0]!r}: dy}}). To time that, "
                "give gl.bench a lambda."
            )
        for name in seeds:
            if name not in self.of:
                raise LaunchError(f"`{name}` can't have a seed. The outputs are {quoted(self.of)}.")
        checked = {place: self._checked(place, seeds) for place in self._seeded}
        layout = self._layout({place: element for place, (_, element) in checked.items()})
        given = {place: seed for place, (seed, _) in checked.items()}
        with self.call.device.working_on(self.call.owners):
            return Pass(self._forward, layout, self._arguments, given, self.call.arrays[0])

    def _checked(self, place: int, seeds: Mapping[str, Any]) -> tuple[Any, str]:
        """A seed, and its type."""
        name, out = self._forward.inputs[place].name, self._arguments[place]
        if (seed := seeds.get(name)) is None:
            raise LaunchError(
                f"`{name}` needs a seed: an array of its shape, or a number. To leave it out, name "
                "the other outputs in gl.grad's `of`."
            )
        if isinstance(seed, Real):
            return each_of(out, lambda _: float(seed)), self._usual_type(place)
        if isinstance(out, list) and not (isinstance(seed, list | tuple) and len(seed) == len(out)):
            raise LaunchError(f"The seed for `{name}` must be a list of {len(out)} arrays.")
        found = each_of(out, _seed_type, seed)
        if len(types := set(found) if isinstance(out, list) else {found}) > 1:
            raise LaunchError(f"The seeds for `{name}` must have one dtype.")
        return seed, types.pop()


def _seed_type(out: Array, seed: Any) -> str:
    if not is_array(seed):
        raise LaunchError(
            f"The seed for `{out.name}` must be an array or a number, not a {type(seed).__name__}."
        )
    array = describe(f"seeds[{out.name!r}]", seed)
    common_device([out, array])
    if array.shape != out.shape:
        raise LaunchError(f"`{out.name}` has shape {out.shape}, but its seed has {array.shape}.")
    if "float" not in array.dtype.name:
        raise LaunchError(f"The seed for `{out.name}` must hold floats, not {array.dtype.name}.")
    return element_of(array.dtype.name)


@uncompiled
def grad(call: Call, wrt: Names = None, of: Names = None) -> Backward:
    """Derives the backward pass of a call, and doesn't make the call itself.

    `wrt` names the inputs: by default every float array that it reads, and every run-time float.
    `of` names the outputs: by default every float array that it writes.
    """
    tiled = require_tiled(call, "grad")
    inputs, outputs = _names("wrt", wrt), _names("of", of)
    made, key = tiled.kernel.build().made, ("gradient", tiled.binding.key, inputs, outputs)
    if key not in made:
        made[key] = _prepared(tiled, inputs, outputs)
    return Backward(tiled, made[key])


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
    return _Prepared(Planner(forward), outputs, read, written)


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
