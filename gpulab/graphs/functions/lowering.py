"""From Dask's spec to a `TaskProgram`: each value gets a type and slots, and each call an op."""

import math
import operator
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from gpulab.errors import CompileError, GraphError
from gpulab.graphs.dag import Dag, brief
from gpulab.graphs.functions import ops, spec
from gpulab.graphs.functions.program import TaskProgram
from gpulab.graphs.functions.spec import MAX_TASKS, Apply, InnerKey, Ref, function_name
from gpulab.graphs.functions.values import (
    FLOAT,
    INT,
    converted,
    dask_collection,
    is_nested,
    kind_of,
    leaves,
    mapped,
    require_plain,
)

MAX_FUNCTIONS = 256
MAX_OPS = 1024
_FAN_IN = 6  # with its op and its result, such a task fills a record of the persistent engine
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
    functions: dict[int, Any],
) -> TaskProgram:
    """`functions` holds, by id, those that are frozen already, and gains the others."""
    with spec.uncollected():
        reader = spec.SpecReader(tasks)
        expressions = reader.ordered([*inputs, *wanted])
        _freeze(reader.functions, functions)
        lowering, given = _SlotFiller(functions), set(inputs)
        for key, expression in expressions.items():
            lowering.define(key, expression, key in given)
        del expressions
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
    """Here a value is a slot's number, or a tuple or list of values."""

    def __init__(self, functions: Mapping[int, Any]) -> None:
        self.functions = functions
        self.values: dict[Hashable, Any] = {}
        self.ops: dict[tuple, tuple[int, ops.TaskOp]] = {}
        self.constants: dict[tuple, int] = {}
        self.data: dict[int, Any] = {0: 0}  # the constants and the inputs, by slot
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
        kind = self._kind(expression)
        identity = kind, float(expression).hex() if kind == FLOAT else int(expression)
        if identity not in self.constants:
            self.constants[identity] = self._datum(expression, kind, _CONSTANT)
        return self.constants[identity]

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
        return self._task(self.functions[number], args, call.names)

    def _item(self, items: Any, index: Any) -> Any:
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
        if any(map(is_nested, items)):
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

    def _task(self, function: Any, args: list[Any], names: tuple[str, ...]) -> Any:
        kinds, depths = self.kinds, self.depths
        try:
            reads, arguments = args, tuple([kinds[slot] for slot in args])
        except TypeError:
            reads, arguments = leaves(args), _tuples(kinds.__getitem__, args)
        signature = id(function), self.name, arguments, names
        if signature not in self.ops:
            if len(self.ops) >= MAX_OPS:
                raise GraphError(f"the graph needs over {MAX_OPS:,} pairs of a function and types")
            if not isinstance(function, Hashable):
                raise CompileError("it is no plain Python function.")
            self.ops[signature] = len(self.ops), ops.op_of(function, arguments, names)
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
            timeout_s,
            self.values,
            self.kinds,
            renumbered,
        )


def _tuples(change: Callable[[int], str], value: Any) -> Any:
    """A function gets a list as a tuple."""
    return tuple(_tuples(change, each) for each in value) if is_nested(value) else change(value)


def _inverse(order: np.ndarray) -> np.ndarray:
    inverse = np.empty(len(order), "i4")
    inverse[order] = np.arange(len(order))
    return inverse
