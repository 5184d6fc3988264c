"""Names an operator's arguments, has the user's function make its outputs, and binds the launch."""

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import combinations, islice
from typing import Any, NamedTuple

import torch

from gpulab.errors import CompileError, LaunchError
from gpulab.frontend.build import Build
from gpulab.measure.autotuned.launching import AutotunedLauncher
from gpulab.pytorch.packing import Operands, unpack
from gpulab.results import quoted
from gpulab.runtime.binding import map_leaves
from gpulab.runtime.kernel import Launcher
from gpulab.runtime.tile_call import TileCall

_MAX_GUESSES = 1000


class NotGiven(LaunchError, KeyError):
    """`outputs` has asked for an argument that it doesn't have."""


class Inputs(dict):
    """What `outputs` gets."""

    def __missing__(self, name: str) -> Any:
        raise NotGiven(
            f"`outputs` reads args[{name!r}], which is none of the arguments that the operator was "
            "given. They have the names of the kernel's parameters."
        )


class _Naming(NamedTuple):
    """What a first call has found out about the arguments of one form."""

    outputs: Sequence[str]
    positional: Sequence[str]
    defaults: Mapping[str, Any]


class OpKernel:
    """A kernel with its grid and its `outputs`."""

    def __init__(self, launcher: Launcher | AutotunedLauncher, outputs: Callable[..., Any]) -> None:
        self.launcher, self.make_outputs = launcher, outputs
        self.kernel = launcher.kernel if isinstance(launcher, Launcher) else launcher.owner.kernel
        parameters = inspect.signature(self.kernel.function).parameters.values()
        self.defaults = {p.name: p.default for p in parameters if p.default is not p.empty}
        self._namings: dict[str, _Naming] = {}  # for each form
        self._tensor_names: dict[str, Sequence[str]] = {}
        self._last: list[weakref.ref] = []  # the outputs of the last call

    def inputs(self, packed: Operands) -> Inputs:
        """The arguments that aren't outputs, by name, with the kernel's defaults."""
        args, kwargs = unpack(packed)
        if (naming := self._namings.get(packed.form)) is not None:
            inputs = Inputs(naming.defaults)
            inputs.update(zip(naming.positional, args, strict=False), **kwargs)
            return inputs
        inputs = self._named(args, kwargs, names := self._learn_names(args, kwargs))
        if repeated := [name for name in names if name in kwargs]:
            raise self._misfit(f"`{repeated[0]}` is made by `outputs`, so don't pass it", names)
        if len(args) > len(free := self._free(kwargs, names)):
            raise self._misfit(
                f"it was given {len(args)} positional arguments, with {len(free)} left to fill",
                names,
            )
        if missing := [p for p in self.kernel.parameters if p not in inputs and p not in names]:
            cause = f"`{missing[0]}` is neither given nor made by `outputs`"
            if not isinstance(self.launcher, Launcher):
                cause += ". A tuned constant needs a value too, from which the search starts"
            raise self._misfit(cause, names)
        self._namings[packed.form] = _Naming(names, free, self._defaults(names))
        return inputs

    def output_names(self, packed: Operands) -> Sequence[str]:
        if packed.form not in self._namings:
            self.inputs(packed)
        return self._namings[packed.form].outputs

    def tensor_names(self, packed: Operands) -> Sequence[str]:
        """In the order of `packed.tensors`, as a Call names its arrays: `x`, `xs[0]`, `pair.left`."""
        if packed.form not in self._tensor_names:
            self.output_names(packed)  # so that `outputs` is never shown the marks
            marks = [object() for _ in packed.tensors]  # one tensor may be given twice
            found = leaves(self.inputs(packed._replace(tensors=marks)))
            names = {id(leaf): name for name, leaf in found.items()}
            self._tensor_names[packed.form] = tuple(names[id(mark)] for mark in marks)
        return self._tensor_names[packed.form]

    def outputs(self, inputs: Inputs, packed: Operands) -> dict[str, Any]:
        made = self._checked(self.make_outputs(Inputs(inputs)))
        if list(made) != (names := self.output_names(packed)):
            raise LaunchError(
                f"`outputs` gave {quoted(names)} before, and now {quoted(made)}. It must always "
                "give the same names, in one order."
            )
        return made

    def call(self, args: Mapping[str, Any]) -> TileCall:
        """The call for all the kernel's arguments. Launch it at once: no addresses are noted."""
        launcher, values = self.launcher, tuple(map(args.__getitem__, self.kernel.parameters))
        if isinstance(launcher, Launcher):
            return TileCall(self.kernel, launcher.grid, values, False)
        return launcher.owner.call_for(launcher.grid, values)

    def run(self, packed: Operands) -> list[Any]:
        outputs = self.outputs(inputs := self.inputs(packed), packed)
        call = self.call(inputs | outputs)
        earlier = [tensor for each in self._last if (tensor := each()) is not None]
        _refuse_shared_memory([*packed.tensors, *earlier], outputs)
        self._last = [weakref.ref(tensor) for tensor in outputs.values()]
        allowed = set(map(id, outputs.values()))
        if any(id(call.owners[place]) not in allowed for place in call.prepare().written):
            _refuse_written_inputs(call, outputs)
        call.submit()
        return list(outputs.values())

    def require_unchanged(self, then: Build) -> None:
        now = self.kernel.build()
        if now is not then and now.frozen.fingerprint() != then.frozen.fingerprint():
            raise LaunchError(
                f"A global or a helper of {self.kernel.__name__} has changed since the forward pass, "
                "so the gradient would be another function's. Pass such a value as an argument."
            )

    def fake(self, packed: Operands) -> list[Any]:
        return list(self.outputs(self.inputs(packed), packed).values())

    def _free(self, kwargs: Mapping[str, Any], names: Sequence[str]) -> list[str]:
        return [p for p in self.kernel.parameters if p not in kwargs and p not in names]

    def _named(self, args: list[Any], kwargs: dict[str, Any], names: Sequence[str]) -> Inputs:
        positional = dict(zip(self._free(kwargs, names), args, strict=False))
        return Inputs(self._defaults(names) | positional | kwargs)

    def _defaults(self, names: Sequence[str]) -> dict[str, Any]:
        return {name: x for name, x in self.defaults.items() if name not in names}

    def _learn_names(self, args: list[Any], kwargs: dict[str, Any]) -> list[str]:
        """Finds the outputs' names, which the positional arguments skip.

        Only a call of `outputs` tells them, and that call needs the arguments' names in turn. So it
        is tried with guesses, until one lets it finish.
        """
        if unknown := [name for name in kwargs if name not in self.kernel.parameters]:
            raise self._misfit(f"it has no parameter `{unknown[0]}`", ())
        errors: list[Exception] = []
        for guess in islice(self._guesses(len(args), kwargs), _MAX_GUESSES):
            try:
                made = self.make_outputs(self._named(args, kwargs, guess))
            except Exception as error:
                errors.append(error)
            else:
                return list(self._checked(made))
        # A wrong guess most often lacks a name, so another error is more likely the user's own.
        raise next((error for error in errors if not isinstance(error, NotGiven)), errors[0])

    def _guesses(self, count: int, kwargs: Mapping[str, Any]) -> Iterator[Sequence[str]]:
        """The parameters that `count` positional arguments may skip. At first they skip none."""
        yield ()
        pairs = zip(self.kernel.parameters, self.kernel.annotations, strict=True)
        free = self._free(kwargs, ())
        arrays = [name for name, kind in pairs if name in free and not kind.constant]
        for skipped in range(1, len(free) - count + 1):
            yield from combinations(arrays, skipped)

    def _checked(self, made: Any) -> dict[str, Any]:
        if not isinstance(made, Mapping) or not made:
            found = "an empty one" if isinstance(made, Mapping) else f"a {type(made).__name__}"
            raise LaunchError(
                '`outputs` must return a dict of tensors by name, as in {"out": '
                f'torch.empty_like(args["x"])}}, not {found}.'
            )
        for name, tensor in made.items():
            if name not in self.kernel.parameters:
                raise self._misfit(f"`outputs` gives `{name}`, which is no parameter of it", ())
            if not isinstance(tensor, torch.Tensor):
                raise LaunchError(
                    f"`outputs` gives a {type(tensor).__name__} for `{name}`. It must be a tensor."
                )
        return dict(made)

    def _misfit(self, cause: str, names: Sequence[str]) -> LaunchError:
        taken = ", ".join(p for p in self.kernel.parameters if p not in names)
        return LaunchError(f"{self.kernel.__name__}({taken}): {cause}.")


def leaves(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values by name, with lists, tuples and dataclasses taken apart, as in `xs[0]`."""
    found: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, torch.Tensor):
            found[name] = value
        else:
            map_leaves(found.__setitem__, name, value)
    return found


def _refuse_shared_memory(tensors: Sequence[Any], outputs: Mapping[str, Any]) -> None:
    taken = [tensor.untyped_storage() for tensor in tensors]
    for name, tensor in outputs.items():
        if (storage := tensor.untyped_storage()) in taken:
            raise LaunchError(
                f"The output `{name}` shares its memory with an argument, another output or an "
                "earlier result. An operator returns new tensors: make each by itself and at each "
                "call, as with torch.empty_like."
            )
        taken.append(storage)


def _refuse_written_inputs(call: TileCall, outputs: Mapping[str, Any]) -> None:
    with suppress(CompileError):  # a kernel that our reader can't follow still runs on a GPU
        if names := sorted({array.name for array in call.effects().written} - outputs.keys()):
            raise LaunchError(
                f"{call.kernel.__name__} writes `{names[0]}`, and an operator must leave its inputs "
                f"alone. Have `outputs` make `{names[0]}`, or store to another array."
            )
