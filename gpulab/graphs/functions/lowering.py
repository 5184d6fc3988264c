"""From Dask's spec to a `TaskProgram`: each value gets a type and slots, and each call an op."""

import math
import operator
import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gpulab.errors import CompileError, GraphError
from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.functions import arrays, ops, spec
from gpulab.graphs.functions.arrays import ArrayKind, ArraySlots
from gpulab.graphs.functions.program import ArrayMemory, TaskProgram
from gpulab.graphs.functions.spec import MAX_TASKS, Apply, InnerKey, Ref, function_name
from gpulab.graphs.functions.values import (
    BOOL,
    DTYPES,
    FLOAT,
    INT,
    as_tuples,
    converted,
    dask_collection,
    is_nested,
    kind_of,
    leaves,
    mapped,
    require_plain,
)
from gpulab.runtime.describing import is_array

MAX_FUNCTIONS = 256
MAX_OPS = 1024
_FAN_IN = 6  # with its op and its result, such a task fills a record of the persistent engine
_PACKED = _FAN_IN - 2  # the items that one task writes into a long list
_FOR_ARRAYS = "For arrays, use plan.map or gl.map_chunks"
_CONSTANT, _INPUT = -2, -1  # in place of the task that writes a slot

# By id, since a user's callable needn't be hashable: the operator, and the result for no items.
_REDUCTIONS = {
    id(sum): ("+", 0),
    id(math.prod): ("*", 1),
    id(min): ("min", None),
    id(max): ("max", None),
    id(any): ("any", False),
    id(all): ("all", True),
}
_STRUCTURAL = {id(function) for function in (operator.getitem, tuple, list, len)}


def lower(
    tasks: Mapping[Hashable, Any],
    wanted: Sequence[Hashable],
    inputs: Sequence[Hashable],
    timeout_s: float,
    frozen: dict[int, Any],
) -> TaskProgram:
    """`frozen` holds, by id, the functions and arrays that are frozen already, and gains others."""
    with spec.uncollected():
        reader = spec.SpecReader(tasks)
        expressions = reader.ordered([*inputs, *wanted])
        _freeze(reader.functions, frozen)
        lowering, given = _SlotFiller(frozen), set(inputs)
        for key, expression in expressions.items():
            lowering.define(key, expression, key in given)
        del expressions
        for key in wanted if lowering.arrays else ():
            if any(type(each) is ArraySlots for each in leaves(lowering.values[key])):
                raise GraphError(
                    f"Key {brief(key)} holds an array. A task may take one, but a plan gives "
                    "only numbers and tuples."
                )
        return lowering.program(timeout_s)


def _freeze(found: Mapping[int, Any], functions: dict[int, Any]) -> None:
    distinct = set()
    for number, function in found.items():
        if number not in functions:
            _require_function(function)
            try:
                functions[number] = ops.resolved(function)
            except CompileError as error:
                raise GraphError(error.message, error.location) from None
        distinct.add(id(functions[number]))
        if len(distinct) > MAX_FUNCTIONS:
            raise GraphError(
                f"The graph has more than {MAX_FUNCTIONS} different functions, and each would be "
                "compiled. Pass what varies as an argument, and not in a closure."
            )


def _require_function(function: Any) -> None:
    if dask_collection(function):
        raise GraphError(
            "A task's function is a Delayed. Give the plain function, or call the Delayed and "
            "make the graph from its result."
        )
    if found := re.match(
        r"dask\.(array|bag|dataframe)\b", getattr(function, "__module__", None) or ""
    ):
        raise GraphError(
            f"The graph holds tasks of {found[0]}, which work on whole chunks, and a task here takes "
            f"and returns numbers. {_FOR_ARRAYS}, or compute it with one of Dask's schedulers."
        )


class _SlotFiller:
    """Takes the keys' expressions in order, and gives each number a slot and each call a task.

    Here a value is a slot's number, an `ArraySlots`, or a tuple or list of values.
    """

    def __init__(self, frozen: dict[int, Any]) -> None:
        self.frozen = frozen
        self.values: dict[Hashable, Any] = {}
        self.ops: dict[tuple, tuple[int, ops.TaskOp]] = {}
        self.constants: dict[tuple, int] = {}
        self.data: dict[int, Any] = {0: 0}  # the constants and the inputs, by slot
        self.arrays: dict[Hashable, ArraySlots] = {}  # by a constant's id, or a long list's slots
        self.pool, self.pool_slots = bytearray(), list[int]()  # the constant arrays, and addresses
        self.list_slot = self.list_bytes = 0
        # For each slot.
        self.kinds, self.writers, self.depths = [INT], [_CONSTANT], [0]
        # For each task.
        self.keys: list[Hashable] = []
        self.op_numbers: list[int] = []
        self.reads: list[list[int]] = []

    def define(self, key: Hashable, expression: Any, is_input: bool) -> None:
        self.key, first = key, len(self.keys)
        try:
            value = mapped(self._input, expression) if is_input else self._value(expression)
        except GraphError as error:
            raise GraphError(f"Key {brief(key)}: {error.message}.") from None
        except CompileError as error:
            raise GraphError(
                f"Task {brief(key)} ({self.name}) can't be compiled: {error.message}",
                error.location,
            ) from None
        self.values[key] = value
        for task in range(first, len(self.keys) - (not is_nested(expression))):
            self.keys[task] = InnerKey(key, task - first + 1)

    def _value(self, expression: Any) -> Any:
        form = type(expression)
        if form is Ref:
            return self.values[expression.key]
        if form is Apply:
            return self._apply(expression)
        if is_nested(expression):
            return mapped(self._value, expression)
        if form not in (float, int) and is_array(expression) and getattr(expression, "ndim", 1) > 0:
            return self._constant_array(expression)
        kind = self._kind(expression)
        identity = kind, float(expression).hex() if kind == FLOAT else int(expression)
        if identity not in self.constants:
            self.constants[identity] = self._datum(expression, kind, _CONSTANT)
        return self.constants[identity]

    def _constant_array(self, array: Any) -> ArraySlots:
        if (number := id(array)) not in self.arrays:
            if number not in self.frozen:
                require_plain(array)
                self.frozen[number] = arrays.frozen(array)
            self.arrays[number] = self._pooled(self.frozen[number], listed=False)
        return self.arrays[number]

    def _pooled(self, array: np.ndarray, *, listed: bool) -> ArraySlots:
        self.pool_slots.append(address := self._datum(len(self.pool), INT, _CONSTANT))
        self.pool += array.tobytes().ljust(arrays.whole_words(array.nbytes), b"\0")
        kind = ArrayKind(array.dtype.name, array.ndim, listed)
        return ArraySlots(kind, (address, *self._value(array.shape)))

    def _input(self, expression: Any) -> int:
        if isinstance(expression, Ref | Apply):
            raise GraphError("an input must hold a number or a tuple of numbers, and not a task")
        return self._datum(expression, self._kind(expression), _INPUT)

    def _kind(self, datum: Any) -> str:
        require_plain(datum)
        kind = kind_of(datum)
        if kind is None or getattr(datum, "ndim", 0) > 0:
            what = "no key of the graph" if isinstance(datum, str) else f"a {type(datum).__name__}"
            cure = f". {_FOR_ARRAYS}" * bool(getattr(datum, "ndim", 0))
            raise GraphError(
                f"{brief(datum)} is {what}. Values are floats, ints, bools and tuples{cure}"
            )
        return kind

    def _datum(self, datum: Any, kind: str, writer: int) -> int:
        self.data[len(self.kinds)] = converted(datum, kind)
        self.kinds.append(kind)
        self.writers.append(writer)
        self.depths.append(0)
        return len(self.kinds) - 1

    def _apply(self, call: Apply) -> Any:
        function, number = call.function, id(call.function)
        if function is operator.getitem and len(call.args) == 2 and type(call.args[1]) is slice:
            return self._item(self._value(call.args[0]), call.args[1])
        args = [self._value(each) for each in call.args]
        self.name = function_name(function)
        if number in _REDUCTIONS and (value := self._reduce(call, args)) is not None:
            return value
        if number in _STRUCTURAL and not call.names and args and is_nested(args[0]):
            if function is not operator.getitem and len(args) == 1:
                return self._value(len(args[0])) if function is len else function(args[0])
            index = args[-1]
            constant = type(index) is int and self.writers[index] == _CONSTANT
            if function is operator.getitem and len(args) == 2 and constant:
                return self._item(args[0], self.data[index])
        return self._task(self.frozen[number], args, call.names)

    def _item(self, items: Any, index: Any) -> Any:
        if type(items) is ArraySlots:
            raise GraphError("an array can't be sliced in the graph. Slice it inside the task")
        if not is_nested(items):
            raise GraphError("a number has no items")
        try:
            return items[index]
        except (IndexError, TypeError, ValueError):
            raise GraphError(f"{brief(index)} is no index into {len(items)} items") from None

    def _reduce(self, call: Apply, args: list[Any]) -> Any:
        """A tree of small tasks. None if the call has another form."""
        symbol, empty = _REDUCTIONS[id(call.function)]
        has_start = symbol in "+*" and len(args) == 2 and call.names in ((), ("start",))
        if call.names and not has_start:
            return None
        if empty is None and len(args) > 1:
            items = args
        elif len(args) == 1 + has_start and is_nested(args[0]):
            items = [*args[1:], *args[0]]
        else:
            return None
        if any(type(each) is not int for each in items):
            return None
        if len(items) < 2 and empty is not None:
            items = [self._value(empty), *items]
        if not items:
            raise GraphError(f"{self.name} needs at least one item")
        while len(items) > 1:
            items = [
                self._group(symbol, items[at : at + _FAN_IN], leading=at == 0 or empty is not None)
                for at in range(0, len(items), _FAN_IN)
            ]
        return items[0]

    def _group(self, symbol: str, items: list[Any], *, leading: bool) -> Any:
        if len(items) == 1:
            return items[0]
        return self._task(ops.reduction(symbol, len(items), leading=leading), items, ())

    def _spread(self, args: list[Any]) -> tuple[list[int], tuple]:
        """The slots that a task reads, and its arguments' kinds. The longest lists become arrays,
        until it can take them all.
        """
        excess, made = len(_slots(args)) - ops.MAX_ARGUMENT_WORDS, {}
        lists = (
            [found for each in args for found in arrays.regular_lists(each)] if excess > 0 else []
        )
        for items, shape in sorted(lists, key=lambda found: -math.prod(found[1])):
            if excess > 0 and (saved := math.prod(shape) - 1 - len(shape)) > 0:
                made[id(items)], excess = self._long_list(leaves(items), shape), excess - saved

        def replaced(value: Any) -> Any:
            return made.get(id(value)) or (
                list(map(replaced, value)) if is_nested(value) else value
            )

        args = replaced(args) if made else args
        kind = lambda each: each.kind if type(each) is ArraySlots else self.kinds[each]
        return _slots(args), as_tuples(mapped(kind, args))

    def _long_list(self, items: list[int], shape: tuple[int, ...]) -> ArraySlots:
        if (identity := (shape, *items)) not in self.arrays:
            kinds = {self.kinds[slot] for slot in items}
            dtype = np.dtype(DTYPES[next(kind for kind in (FLOAT, INT, BOOL) if kind in kinds)])
            if all(self.writers[slot] == _CONSTANT for slot in items):
                array = np.array([self.data[slot] for slot in items], dtype).reshape(shape)
                self.arrays[identity] = self._pooled(array, listed=True)
            else:
                slots = self._packed(items, dtype), *self._value(shape)
                self.arrays[identity] = ArraySlots(ArrayKind(dtype.name, len(shape), True), slots)
        return self.arrays[identity]

    def _packed(self, items: list[int], dtype: np.dtype) -> int:
        """Small tasks write the items side by side. Gives the slot that then has their address."""
        self.list_slot = self.list_slot or self._datum(0, INT, _CONSTANT)
        name, self.name, parts = self.name, "list", []
        for at in range(0, len(items), _PACKED):
            own, offset = items[at : at + _PACKED], self.list_bytes + at * dtype.itemsize
            given = [self.list_slot, self._value(offset), *own]
            parts.append(self._task(ops.packing(dtype.name, len(own)), given, ()))
        while len(parts) > 1:
            groups = (parts[at : at + _FAN_IN] for at in range(0, len(parts), _FAN_IN))
            # The first part stands in for missing ones, so that one op serves all groups.
            filled = ((group + group[:1] * _FAN_IN)[:_FAN_IN] for group in groups)
            parts = [self._task(ops.joining(_FAN_IN), group, ()) for group in filled]
        self.name = name
        self.list_bytes += arrays.whole_words(len(items) * dtype.itemsize)
        return parts[0]

    def _task(self, function: Any, args: list[Any], names: tuple[str, ...]) -> Any:
        """Adds a call of `function`, compiling its op if that is new. Gives the result's slots."""
        kinds, depths = self.kinds, self.depths
        try:
            reads, arguments = args, tuple([kinds[slot] for slot in args])
        except TypeError:  # an argument is a list, a tuple or an array
            reads, arguments = self._spread(args)
        signature = id(function), self.name, arguments, names
        if signature not in self.ops:
            if len(self.ops) >= MAX_OPS:
                raise GraphError(f"the graph needs over {MAX_OPS:,} pairs of a function and types")
            if not isinstance(function, Hashable):
                raise CompileError("it is no plain Python function.")
            try:
                self.ops[signature] = len(self.ops), ops.op_of(function, arguments, names)
            except CompileError as error:
                raise _with_note_on_lists(error, args, arguments) from None
        number, op = self.ops[signature]
        task, first, count = len(self.keys), len(kinds), len(op.writes)
        if task >= MAX_TASKS:
            raise GraphError(f"a plan may have {MAX_TASKS:,} tasks")
        self.keys.append(self.key)
        self.op_numbers.append(number)
        self.reads.append(reads)
        depths += [1 + max([depths[slot] for slot in reads], default=0)] * count
        kinds += op.writes
        self.writers += [task] * count
        if not is_nested(op.result):
            return first
        slots = iter(range(first, first + count))
        return mapped(lambda _: next(slots), op.result)

    def program(self, timeout_s: float) -> TaskProgram:
        """Sorts the tasks by level and op, and renumbers the slots in their writers' order."""
        count, writers = len(self.keys), np.array(self.writers)
        results = writers >= 0
        levels, op_numbers = np.zeros(count, "i4"), np.array(self.op_numbers, "i4")
        levels[writers[results]] = np.array(self.depths)[results] - 1
        order = np.lexsort((op_numbers, levels))
        writers[results] = _inverse(order)[writers[results]]
        slot_order = np.argsort(writers, kind="stable")
        renumbered, writers = _inverse(slot_order), writers[slot_order]

        lengths = np.fromiter(map(len, self.reads), int, count)
        reads = np.zeros((count, lengths.max(initial=1)), "i4")
        reads[np.arange(reads.shape[1]) < lengths[:, None]] = np.fromiter(
            chain.from_iterable(self.reads), "i4"
        )
        reads = renumbered[reads[order]]

        sources = np.sort(writers.astype("i4")[reads], axis=1)
        counted = sources >= 0
        counted[:, 1:] &= sources[:, 1:] != sources[:, :-1]
        labels = [signature[1] for signature in self.ops]
        names = list(dict.fromkeys(labels))
        dag = Dag(
            [self.keys[task] for task in order.tolist()],
            names,
            np.array([names.index(label) for label in labels], "i4")[op_numbers[order]],
            np.concatenate([[0], np.cumsum(counted.sum(axis=1))]),
            sources[counted],
            levels[order],
        )

        first_input = np.searchsorted(writers, _INPUT)
        writes = np.searchsorted(writers, np.arange(count + 1))
        data = [self.data[slot] for slot in slot_order[: writes[0]].tolist()]
        words = np.array([0 if type(each) is float else each for each in data], "i8")
        floats = np.array([type(each) is float for each in data])
        words.view("f8")[floats] = [each for each in data if type(each) is float]
        return TaskProgram(
            dag,
            [op for _, op in self.ops.values()],
            op_numbers[order],
            reads,
            writes.astype("i4"),
            words[:first_input],
            words[first_input:],
            ArrayMemory(
                np.frombuffer(self.pool, "i8"),
                renumbered[np.array(self.pool_slots, int)],
                self.list_bytes // 8,
                int(renumbered[self.list_slot]),
            ),
            timeout_s,
            self.values,
            self.kinds,
            renumbered,
        )


def _slots(value: Any) -> list[int]:
    return [
        n for each in leaves(value) for n in (each.slots if type(each) is ArraySlots else [each])
    ]


def _with_note_on_lists(error: CompileError, args: list[Any], kinds: tuple) -> CompileError:
    """Numba speaks of a tuple, where the user wrote a list."""

    def short_lists(value: Any, kind: Any) -> Iterator[tuple]:
        if is_nested(kind):
            yield from [kind] * isinstance(value, list)
            for pair in zip(value, kind, strict=True):
                yield from short_lists(*pair)

    lists = [found for pair in zip(args, kinds, strict=True) for found in short_lists(*pair)]
    if not (lists and re.search(r"Tuple\(|tuple index|a list of \d", error.message)):
        return error
    mixed = any(len(set(each)) > 1 for each in lists)
    note = "The task gets its list as a tuple, which can't be changed and is no array."
    note += " A loop needs its items to have one type." * mixed
    return CompileError(f"{error.message.removesuffix('.')}. {note}", error.location)


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty(len(order), "i4")
    inverse[order] = np.arange(len(order))
    return inverse
