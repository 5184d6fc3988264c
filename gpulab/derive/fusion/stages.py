"""A launch as fusion sees it: a program with one parameter for each distinct array."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from gpulab.derive.fusion.extents import Extent
from gpulab.derive.inputs import identifier, inputs_of
from gpulab.derive.ownership import LaunchNumbers
from gpulab.derive.source import general_program
from gpulab.errors import CompileError
from gpulab.runtime.arrays import Array
from gpulab.runtime.call import Call
from gpulab.tileir.builder import ArrayParameter
from gpulab.tileir.effects import accesses
from gpulab.tileir.ir import Op, Program, Value
from gpulab.tileir.kinds import Kind
from gpulab.tileir.printer.literals import element_of
from gpulab.tileir.printer.specs import ArraySpec, ListSpec, ScalarSpec
from gpulab.tileir.rewriting import Rewriter, without_dead_code


class Unfusable(Exception):
    """Its text is a clause that says why, such as "their grids differ"."""


@dataclass(frozen=True, eq=False)
class StageArgument:
    """An array or a run-time number, with the name that its kernel gives it."""

    name: str
    spec: ArraySpec | ScalarSpec
    value: Any

    @cached_property
    def extent(self) -> Extent:
        return Extent.of(self.value)

    @property
    def is_array(self) -> bool:
        return isinstance(self.spec, ArraySpec)

    @property
    def numbers(self) -> tuple:
        """What a launch passes for it. A pointer counts as 0."""
        return (0, *self.value.shape, *self.value.strides) if self.is_array else (self.value,)

    @property
    def elements(self) -> list[str]:
        if isinstance(self.spec, ScalarSpec):
            return [element_of(self.spec.dtype)]
        return ["ptr"] + [element_of(self.spec.index_dtype)] * 2 * self.spec.rank


@dataclass(frozen=True, eq=False)
class LaunchStage:
    """One launch, or several merged into one, as a program with its arguments and grid.

    `kernels` has the name of each launch that went into it. `grid` has three lengths.
    """

    program: Program
    arguments: Sequence[StageArgument]
    grid: tuple[int, ...]
    hints: Mapping[str, Any]
    kernels: tuple[str, ...]

    @property
    def name(self) -> str:
        names = self.kernels
        return "_".join(names if len(names) < 5 else (names[0], "to", names[-1]))

    @cached_property
    def parameters(self) -> dict[StageArgument, tuple[Value, ...]]:
        values = iter(self.program.body.parameters)
        return {each: tuple(next(values) for _ in each.numbers) for each in self.arguments}

    @cached_property
    def owners(self) -> dict[Value, StageArgument]:
        return {value: each for each, values in self.parameters.items() for value in values}

    @cached_property
    def numbers(self) -> LaunchNumbers:
        return LaunchNumbers(self.grid, [n for each in self.arguments for n in each.numbers])

    @cached_property
    def arrays(self) -> dict[Extent, StageArgument]:
        return {each.extent: each for each in self.arguments if each.is_array}

    @cached_property
    def targets(self) -> dict[Op, Extent]:
        """The array of each memory op, in program order."""
        given, known = self.program.body.parameters, accesses(self.program)
        if any(len(access.parameters) != 1 for access in known.values()):
            raise Unfusable(f"{self.name} chooses among arrays as it runs")
        return {op: self.owners[given[access.parameters[0]]].extent for op, access in known.items()}

    @cached_property
    def read(self) -> set[Extent]:
        return {extent for op, extent in self.targets.items() if op.kind is not Kind.STORE}

    @cached_property
    def written(self) -> set[Extent]:
        return {extent for op, extent in self.targets.items() if op.kind is not Kind.LOAD}

    @property
    def touched(self) -> set[Extent]:
        return self.read | self.written

    def ops_on(self, extent: Extent) -> list[Op]:
        return [op for op, target in self.targets.items() if target == extent]

    def called(self, extent: Extent) -> str:
        return f"`{self.arrays[extent].name}` of {self.name}"

    def with_program(self, program: Program) -> "LaunchStage":
        return replace(self, program=without_dead_code(program))


class StageBuilder(Rewriter):
    """Builds a program for these arguments. The first of several equal arrays gives the name."""

    def __init__(self, arguments: Iterable[StageArgument], written: Iterable[StageArgument] = ()):
        super().__init__()
        chosen: dict[Any, StageArgument] = {}
        for each in arguments:
            key = _identity(each)
            chosen[key] = _joined(chosen[key], each) if key in chosen else each
        # The object that a launch writes through is not read-only, and autograd watches it.
        for each in written:
            chosen[each.extent] = replace(chosen[each.extent], value=each.value)
        self.arguments = list(chosen.values())
        self._given = {key: [*map(self.parameter, each.elements)] for key, each in chosen.items()}

    def given(self, argument: StageArgument) -> list[Value]:
        return self._given[_identity(argument)]

    def array_for(self, argument: StageArgument, element: str) -> ArrayParameter:
        (pointer, *numbers), rank = self.given(argument), len(argument.extent.shape)
        return ArrayParameter(element, pointer, tuple(numbers[:rank]), tuple(numbers[rank:]))

    def adopt(self, program: Program, arguments: Sequence[StageArgument]) -> None:
        """Adds all of a program but its last `return`."""
        values = [value for each in arguments for value in self.given(each)]
        self.substitute(program.body.parameters, values)
        self.run(program.body.ops[:-1])

    def stage(self, like: LaunchStage, kernels: tuple[str, ...]) -> LaunchStage:
        return LaunchStage(self.program(), self.arguments, like.grid, like.hints, kernels)


def _identity(argument: StageArgument) -> Any:
    return argument.extent if argument.is_array else argument


def _joined(first: StageArgument, second: StageArgument) -> StageArgument:
    assert isinstance(first.spec, ArraySpec) and isinstance(second.spec, ArraySpec)
    if first.spec.index_dtype != second.spec.index_dtype:
        raise Unfusable(f"`{first.name}` is indexed with both 32 and 64 bits")
    return first if None in second.spec.strides else replace(first, spec=second.spec)


def array_argument(name: str, spec: ArraySpec, array: Array) -> StageArgument:
    """The proofs hold for one shape, so it is static. Strides are, if the kernel has fixed any."""
    fixed = any(stride is not None for stride in spec.strides)
    strides = tuple(array.strides) if fixed else (None,) * len(array.shape)
    return StageArgument(name, replace(spec, shape=tuple(array.shape), strides=strides), array)


def stage_of(call: Call) -> LaunchStage:
    name = call.kernel.__name__
    if call.tiled is None:
        raise Unfusable(f"{name} is not a tile kernel")
    if 0 in call.grid or not all(array.size for array in call.arrays):
        raise Unfusable(f"{name} has an empty grid or an empty array")
    try:
        program, spec = general_program(call)
    except CompileError as error:
        raise Unfusable(f"{name} can't be read: {error.message.rstrip('.')}") from None
    arguments, written = [], call.effects().written
    for given, value in zip(inputs_of(spec), call.tiled.binding.arguments, strict=True):
        if isinstance(given.spec, ListSpec):
            raise Unfusable(f"{name} takes a list of arrays")
        if isinstance(given.spec, ArraySpec) and isinstance(value, Array):
            arguments.append(array_argument(identifier(given.name), given.spec, value))
        else:
            arguments.append(StageArgument(identifier(given.name), given.spec, value))
    b = StageBuilder(arguments, (each for each in arguments if each.value in written))
    b.adopt(program, arguments)
    grid = (*call.grid, 1, 1)[:3]
    return LaunchStage(without_dead_code(b.program()), b.arguments, grid, spec.hints, (spec.name,))
