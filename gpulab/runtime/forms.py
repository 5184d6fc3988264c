"""Reads a launch's arguments quickly, with code that is written for their types.

A form is the arguments' types, dtypes, devices, ranks, unit strides and nesting. Each has a reader,
a generated function, which puts all else that `Binding` checks or assumes into a key. So only a
key's first launch needs a `Binding`. tests/test_forms.py checks that the two agree.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, pairwise
from typing import Any

import cuda.tile as ct
import numpy as np

from gpulab.frontend import pytorch
from gpulab.frontend.constraints import ALIGNMENT, may_overlap_itself
from gpulab.frontend.cutile import Annotation
from gpulab.runtime import binding
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import describe, is_array, library_of
from gpulab.runtime.devices import default_device
from gpulab.runtime.tensors import is_tensor

_MAX_FORMS = 64
_MAX_PAIRED = 6  # more arrays than this are sorted to find their overlaps
_FLOAT_LIMIT = float(np.finfo(np.float32).max)
_compiled = lru_cache(maxsize=256)(compile)


@dataclass(eq=False, slots=True)
class Variant:
    """What all arguments with one key share. `ready` is the last build, with its executable."""

    assumptions: binding.Assumptions
    device: Device
    ready: tuple[Any, Any] = (None, None)


class Forms:
    """The forms of arguments that one kernel has been given, with their readers, latest first."""

    def __init__(self, names: Sequence[str], annotations: Sequence[Annotation]) -> None:
        self.names, self._annotations = names, annotations
        # A reader takes a call and values. If they have its form, it fills the call and gives True.
        self.readers: list[Callable[[Any, tuple], bool | None]] = []

    def add(self, call: Any, values: tuple) -> None:
        """Sets the call's `variant` and `device`, its plain `values`, its `owners` and its `words`.

        An array's words are its address, lengths and strides, and a list has a row for each array.
        """
        self._checked(tuple(map(_plain, self.names, values)))
        reader = _Writer().reader(self.parts(values), self._checked)
        self.readers = [reader, *self.readers[: _MAX_FORMS - 1]]
        reader(call, values)

    def parts(self, values: tuple) -> list[binding.Part]:
        return list(zip(self.names, self._annotations, values, strict=True))

    def _checked(self, values: tuple) -> Variant:
        bound = binding.Binding(self.parts(values))
        return Variant(bound.assumptions, bound.device)


class _Writer:
    """Writes a reader. Names and types go in as objects, so no user's text enters the code."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.reads: list[str] = []  # the lines that read arrays, whose types are then known
        self.tensors: dict[str, Any] = {}
        self.key: list[str] = []
        self.words: list[str] = []
        self.ends: dict[str, str] = {}  # for each array's variable, the code for its end address
        self.narrow: list[str] = []  # the lengths and strides that must fit in 32 bits
        self.objects: dict[str, Any] = {}

    def reader(self, parts: Sequence[binding.Part], check: Callable[[tuple], Variant]) -> Any:
        plain = self.items("v", "values", parts)
        arrays, variants = list(self.ends), self.given({})
        if self.tensors:
            test, tests = pytorch.tests_for_kinds([*self.tensors.values()])
            together = self.given(test) + _tuple([*self.tensors])
            alone = " and ".join(map("{}({})".format, map(self.given, tests), self.tensors))
            self.lines.append(f"if not ({together} or {alone}): return")
        self.lines += self.reads
        self.lines += [f"{v}e = {end}" for v, end in self.ends.items() if len(arrays) > 1]
        if not arrays:
            self.key.append(f"{self.given(default_device)}()")
        if len(arrays) > _MAX_PAIRED:
            pairs = [f"{self.given(_sharing)}({_tuple([f'({v}p, {v}e)' for v in arrays])})"]
        else:
            pairs = [f"{v}p < {w}e and {w}p < {v}e" for v, w in combinations(arrays, 2)]
        # The key has these details only if an array is huge, overlaps, is unaligned or is null.
        starts = [f"{v}p" for v in arrays] or ["0"]
        rare = [f"({' | '.join(self.narrow) or 0}) >= {2**31}", *pairs]
        odd = [f"({' | '.join(starts)}) & {ALIGNMENT - 1}", *(f"not {p}" for p in starts)]
        each = [f"{p} & {ALIGNMENT - 1} if {p} else None" for p in starts]
        self.key.append(f"{_tuple(rare + each)} if {' or '.join(rare + odd)} else 0")
        lines = [
            "try:",
            *(f"    {line}" for line in self.lines),
            f"    key = {_tuple(self.key)}",
            "except (TypeError, ValueError, RuntimeError): return",  # e.g. a different rank
            f"call.values = plain = {plain}",
            f"found = {variants}.get(key) or {variants}.setdefault(key, {self.given(check)}(plain))",
            "call.variant = found; call.device = found.device",
            f"call.owners = {_tuple(arrays)}; call.words = {_tuple(self.words)}; return True",
        ]
        source = "\n    ".join(["def read(call, values):", *lines])
        exec(_compiled(source, "<form>", "exec"), self.objects)
        return self.objects.pop("read")

    def given(self, value: Any) -> str:
        self.objects[name := f"c{len(self.objects)}"] = value
        return name

    def value(self, v: str, name: str, annotation: Annotation, value: Any) -> str:
        """Writes the lines for variable `v`, and returns an expression for its plain value."""
        if not is_tensor(value):  # `reader` adds a test for tensors, which covers their type
            self.lines.append(f"if type({v}) is not {self.given(type(value))}: return")
        if isinstance(value, list):
            outer, self.words = self.words, []
            items = self.items(v, v, [(f"{name}[{i}]", annotation, x) for i, x in enumerate(value)])
            self.words = [*outer, _tuple([f"({row},)" for row in self.words])]
            return f"[*{items}]"
        if (parts := binding.parts_of(name, annotation, value)) is not None:
            if isinstance(value, tuple):
                return self.items(v, v, parts)
            self.items(v, f"{self.given(binding.fields_of)}({v}).values()", parts)
            return f"{self.given(_plain)}('', {v})"
        if is_array(value) or isinstance(value, Array):
            self.words.append(self.array(v, name, annotation, value))
            return v
        if isinstance(value, type) or binding.plain_scalar(name, value) is not value:
            self.lines.append(f"{v} = {self.given(binding.plain_scalar)}('', {v})")
            value = binding.plain_scalar(name, value)
        if not binding.is_run_time_number(annotation, value):
            self.key.append(f"{v}.hex()" if isinstance(value, float) else v)  # 0.0 equals -0.0
        elif isinstance(value, float):
            self.words.append(
                f"{v} if abs({v}) <= {_FLOAT_LIMIT} else {self.given(as_float32)}({v})"
            )
        else:
            limit = 2**63 if annotation.wide else 2**31
            self.key.append(f"-{limit} <= {v} < {limit}")
            self.words.append(v)
        return v

    def items(self, v: str, source: str, parts: Sequence[binding.Part]) -> str:
        variables = [f"{v}_{i}" for i in range(len(parts))]
        self.lines.append(f"{_tuple(variables)} = {source}")
        return _tuple([self.value(w, *part) for w, part in zip(variables, parts, strict=True)])

    def array(self, v: str, name: str, annotation: Annotation, value: Any) -> str:
        """Returns its words. Variables end in p for the address, e for the end, n and s for axes."""
        sample = describe(name, value)
        described = f"{self.given(describe)}({self.given(name)}, {v})"
        size, dtype = sample.dtype.itemsize, self.given(sample.dtype)
        vector = sample.strides == (1,)  # its size is quicker to read than its shape
        shape, strides = ([f"{v}{x}{i}" for i in range(len(sample.shape))] for x in "ns")
        library, add = getattr(value, "laid_out_as", None) or library_of(value), self.reads.append
        lengths, steps = _tuple(shape), _tuple(strides)
        if library == "torch":
            self.tensors[v] = value
            axes = f"{lengths} = {v}.shape; {steps} = {v}.stride()"
            add(f"{v}p = {v}.data_ptr(); " + (f"{v}n0 = {v}.numel()" if vector else axes))
        elif library == "cupy":
            add(f"if {v}.dtype is not {dtype} and {v}.dtype != {dtype}: return")
            add(f"{v}p = ({v}d := {v}.data).ptr; {steps} = {v}.strides")
            add(f"{v}n0 = {v}.size" if vector else f"{lengths} = {v}.shape")
            for i, s in enumerate(strides):  # in bytes; an odd one is left to `describe`
                odd = f"{described}.strides[{i}] if {s} < 0 or {s} & {size - 1}"
                add(f"{s} = 1 if {s} == {size} else {odd} else {s} // {size}")
            self.key.append(f"{v}d.device_id")
        else:
            add(f"if ({v}d := {described}).dtype != {dtype}: return")
            add(f"{v}p = {v}d.address; {lengths} = {v}d.shape; {steps} = {v}d.strides")
            self.key += [f"{v}d.device", f"{v}d.read_only"]
        # The key says of each length and stride whether it is 0, 1, aligned, or none of these.
        for n, s, stride in zip(shape, strides, sample.strides, strict=True):
            self.key.append(f"not {n} & {ALIGNMENT - 1} if {n} > 1 else {n} + 2")
            if (library, stride) != ("torch", 1):
                add(f"if {s} {'!=' if stride == 1 else '=='} 1: return")
            if stride != 1:
                self.key.append(f"not {s} & {ALIGNMENT // size - 1} if {s} else 2")
            if annotation.array.index_dtype != ct.int64:
                self.narrow += [n] if stride == 1 else [n, s]
        strides = ["1" if unit == 1 else s for s, unit in zip(strides, sample.strides, strict=True)]
        pairs = list(zip(shape, strides, strict=True))
        terms = [n if s == "1" else f"({n} - 1) * {s}" for n, s in pairs]
        span = " + ".join([*terms, str(1 - strides.count("1"))]).removesuffix(" + 0")
        self.ends[v] = " and ".join([*shape, f"{v}p + ({span}) * {size}"])
        self.key += [shape[i] for i in annotation.array.static_shape_dims]
        self.key += [strides[i] for i in annotation.array.static_stride_dims]
        if len(pairs) > 1:
            nested = (
                " and ".join(
                    f"{outer} >= {n} * {s}".removesuffix(" * 1")
                    for (_, outer), (n, s) in pairwise(order)
                )
                for order in (pairs, pairs[::-1])
            )
            exact = f"{self.given(may_overlap_itself)}({_tuple(shape)}, {_tuple(strides)})"
            self.key.append(f"not ({' or '.join(nested)}) and {exact}")
        return ", ".join([f"{v}p", *shape, *strides])


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _plain(name: str, value: Any) -> Any:
    return binding.map_leaves(binding.plain_scalar, name, value)


def as_float32(number: float) -> float:
    """Beyond float32's range it is infinite."""
    return ctypes.c_float(number).value


def _sharing(spans: Sequence[tuple[int, int]]) -> frozenset[tuple[int, int]]:
    """Pairs of indices: each span that overlaps a lower one, and the first span of their group."""
    found, first, reach = [], 0, 0
    for place in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[place]
        if end and start < reach:
            found.append((place, first))
        elif end:
            first = place
        reach = max(reach, end)
    return frozenset(found)
