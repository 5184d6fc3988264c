"""Writes the `prepare` and `launch` of an exported call."""

import inspect
import textwrap
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import cuda.tile as ct

from gpulab.derive.exporting import guards
from gpulab.derive.exporting.bundles import Bundle, Use
from gpulab.derive.exporting.fitting import FreeLengths, Length, free_lengths
from gpulab.derive.exporting.loading import LoadedExport
from gpulab.derive.exporting.values import literal, tupled
from gpulab.errors import CompileError, LaunchError
from gpulab.frontend.cutile import Annotation
from gpulab.frontend.grids import sizes_of
from gpulab.results import listed
from gpulab.runtime.arrays import Array
from gpulab.runtime.binding import is_run_time_number, parts_of
from gpulab.runtime.describing import is_array
from gpulab.runtime.tile_call import TileCall

NAMES = "prepare", "launch"
_WIDTH = 100


def given_by_caller(name: str, annotation: Annotation, value: Any) -> bool:
    """Whether an argument has any part that is not a constant."""
    if (parts := parts_of(name, annotation, value)) is not None:
        return any(given_by_caller(*part) for part in parts)
    has_memory = isinstance(value, list | Array) or is_array(value)
    return has_memory or is_run_time_number(annotation, value)


class LaunchWriter:
    """`parameters` are the kernel's own that `launch` takes, after the stream."""

    def __init__(self, bundle: Bundle, call: TileCall, kernel: str) -> None:
        self.bundle, self.call, self.kernel = bundle, call, kernel
        self._parts = call.kernel.forms.parts(call.values)
        self.parameters = [part[0] for part in self._parts if given_by_caller(*part)]
        self._stream, self._sizes, self._args = map(self._unused, ("stream", "blocks", "args"))
        hidden = frozenset((*self.parameters, self._stream, self._sizes, self._args))
        self._use = Use(kernel, call.code().origin, hidden)

    def _visible(self, name: str) -> str:
        """A global's name, or an alias of it if a parameter has that name too."""
        alias = name
        while alias in self._use.hidden or (alias != name and alias in self.bundle.values):
            alias += "_"
        if alias != name:
            self.bundle.values[alias] = self.bundle.values[name]
            self.bundle.statements[alias] = f"{alias} = {name}"
        return alias

    def _unused(self, name: str) -> str:
        return self._unused(f"{name}_") if name in (*self.parameters, self.kernel) else name

    def _named(self, name: str) -> Use:
        return Use(name, self._use.location, self._use.hidden)

    def _spell(self, value: Any, name: str = "") -> str:
        return self.bundle.expression(value, self._named(name))

    def write(self) -> list[str]:
        """Adds `prepare` and `launch` to the bundle, and returns `parameters`."""
        numbers = self.bundle.numbers()
        grid, ending = self._grid()
        lines = [line for part in self._parts for line in self._structure(*part)]
        lines += [*self._shapes(free_lengths(self.call, grid, numbers)), *self._overlaps(), *ending]
        listing = ", ".join(self._signature())
        self.bundle.statements["prepare"] = _function(
            f"prepare({listing})",
            '"""The grid and the kernel\'s arguments. It refuses what they don\'t fit."""',
            *lines,
        )
        grid, args, kernel = self._sizes, self._args, self._visible(self.kernel)
        self.bundle.statements["launch"] = _function(
            f"launch({', '.join([self._stream, *self._signature()])})",
            f'"""Launches {self.kernel} on the stream, with the exported grid and constants."""',
            f"{grid}, {args} = {self._visible('prepare')}({', '.join(self.parameters)})",
            f"if 0 not in {grid}:",
            f"    {self._spell(ct)}.launch({self._stream}, {grid}, {kernel}, {args})",
        )
        return self.parameters

    def _signature(self) -> Iterator[str]:
        own = inspect.signature(self.call.kernel.function).parameters
        for name in self.parameters:
            default = own[name].default
            yield name if default is own[name].empty else f"{name}={self._spell(default, name)}"

    def _carried_grid(self) -> Callable[[dict[str, Any]], Any]:
        """The grid function as it will be in the export. A CompileError says why it can't be."""
        grid, use = self.call.given_grid, self._named("grid")
        if isinstance(grid, FunctionType) and grid.__code__.co_argcount:
            # An array that it closes over stands for the argument.
            pairs = self.call.args.items()
            arrays = {id(x): f"[{literal(name)}]" for name, x in pairs if is_array(x)}
            self.bundle.arguments[id(grid)] = arrays
        trial = self.bundle.apart()
        name = trial.name("grid", grid, use)
        source = trial.text()
        try:
            loaded = LoadedExport(source, trial, use.location.file)
            carried = lambda args: loaded.names[name](loaded.theirs(args))
            now = sizes_of(carried(dict(self.call.args)))
        except Exception as error:
            raise CompileError(f"it raises {type(error).__name__}: {error}") from None
        if now != self.call.grid:
            raise CompileError(f"it now gives {now}, since a variable of its has changed.")
        return carried

    def _grid(self) -> tuple[Any, list[str]]:
        """Its sizes or its function, and the lines that end `prepare`."""
        call, remark = self.call, "The grid is fixed, since the call has no grid function."
        values = {
            name: name if name in self.parameters else self._spell(value, name)
            for name, value in call.args.items()
        }
        try:
            carried = self._carried_grid() if callable(call.given_grid) else None
        except CompileError as why:
            carried, said = None, ": ".join(map(str, filter(None, (why.location, why.message))))
            remark = f"The grid is fixed. Its function was left behind: {said}"
        if carried is None:
            remark = "".join(each if each.isprintable() else " " for each in remark)
            comments = [f"# {line}" for line in textwrap.wrap(remark, _WIDTH - 6)]
            return call.grid, [*comments, f"return {call.grid}, {tupled(list(values.values()))}"]
        own = getattr(call.given_grid, "__name__", "")
        function = self.bundle.name(
            own if own.isidentifier() else "grid", call.given_grid, self._named("grid")
        )
        entries = [f"{literal(name)}: {value}" for name, value in values.items()]
        blocks = f"{self._spell(guards._blocks)}({function}({self._args}))"
        return carried, [
            _wrapped(f"{self._args} = {{", entries, "}"),
            f"return {blocks}, {self._spell(tuple)}({self._args}.values())",
        ]

    def _need(self, condition: str) -> str:
        given = [condition, literal(condition) or ""]
        return _wrapped(f"{self._spell(guards._require)}(", given, ")")

    def _structure(self, name: str, annotation: Annotation, value: Any) -> Iterator[str]:
        """The lines that test the length and the constants of a tuple, a list or a dataclass."""
        if name in self.call.args and name not in self.parameters:
            return
        if isinstance(value, list | tuple):
            yield self._need(f"{self._spell(len)}({name}) == {len(value)}")
        if (parts := parts_of(name, annotation, value)) is not None:
            self._spell(type(value), name)  # the caller makes such an argument
            for part in parts:
                yield from self._structure(*part)
        elif not given_by_caller(name, annotation, value):
            yield self._need(f"{name} == {self._spell(value, name)}")

    def _shapes(self, free: list[FreeLengths]) -> Iterator[str]:
        """The lines that test each array's dtype and shape, and how the free lengths relate."""
        groups = {length: group for group in free for length in group.lengths}
        order = [Length(a.name, axis) for a in self.call.arrays for axis in range(len(a.shape))]
        leader = lambda group: min(filter(order.__contains__, group.lengths), key=order.index)

        def follows(length: Length) -> str:
            group = groups[length]
            gap = group.lengths[length] - group.lengths[first := leader(group)]
            return f"{first} {'+' if gap > 0 else '-'} {abs(gap)}" if gap else str(first)

        for array in self.call.arrays:
            shape, later = [], []
            for axis, n in enumerate(array.shape):
                length = Length(array.name, axis)
                first = leader(groups[length]) if length in groups else None
                if first and first.name == array.name and first != length:
                    later.append(f"{length} == {follows(length)}")
                own = first and first.name == array.name
                shape.append("None" if own else follows(length) if first else str(n))
            given = [literal(array.name), array.name, literal(array.dtype.name), tupled(shape)]
            yield _wrapped(f"{self._spell(guards._require_array)}(", given, ")")
            yield from map(self._need, later)
        for group in free:
            numbers = (length for length in group.lengths if length.axis is None)
            yield from (self._need(f"{length} == {follows(length)}") for length in numbers)
            if group.step > 1:
                rest = group.lengths[leader(group)] % group.step
                yield self._need(f"{leader(group)} % {group.step} == {rest}")

    def _overlaps(self) -> Iterator[str]:
        arrays = self.call.arrays
        try:
            written = [array for array in arrays if array in self.call.effects().written]
        except CompileError:  # our reader can't follow the kernel
            written = arrays
        for array in written:
            meet = (a for a in arrays if max(a.address, array.address) < min(a.end, array.end))
            if others := [f"`{each.name}`" for each in meet if each is not array]:
                raise LaunchError(
                    f"`{array.name}` is written, and overlaps {listed(others)}. Plain cuTile takes "
                    "it that arrays don't, so an exported launch refuses that. Export a call on "
                    "separate arrays."
                )
        if written and len(arrays) > 1:
            sides = written, [array for array in arrays if array not in written]
            given = [
                "{" + ", ".join(f"{literal(a.name)}: {a.name}" for a in x) + "}" for x in sides
            ]
            yield _wrapped(f"{self._spell(guards._require_apart)}(", given, ")")


def _wrapped(opening: str, items: list[Any], closing: str) -> str:
    line = f"{opening}{', '.join(items)}{closing}"
    if len(line) + 4 <= _WIDTH:
        return line
    return "\n".join([opening, *(f"    {item}," for item in items), closing])


def _function(head: str, *lines: str) -> str:
    return f"def {head}:\n" + "\n".join(
        f"    {part}" for line in lines for part in line.split("\n")
    )
