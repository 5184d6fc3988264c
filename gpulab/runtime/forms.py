"""Reads a launch's arguments quickly, with code that is written for their types.

A form is the types, dtypes, devices, ranks, unit strides and nesting of the arguments. Its reader
makes a key that tells apart the rest of what `Binding` checks or assumes, with no address or length
in it. So a `Binding` is needed only for a key's first launch. tests/test_forms.py holds the two together.
"""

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
    """The arguments that have one key. `ready` is the kernel's last build, and its executable."""

    assumptions: binding.Assumptions
    device: Device
    ready: tuple[Any, Any] = (None, None)


class Forms:
    """Those that one kernel has been given, the latest first."""

    def __init__(self, names: Sequence[str], annotations: Sequence[Annotation]) -> None:
        self.names, self._annotations = names, annotations
        # Each takes a call and its values. If they have its form, it fills the call and says so.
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
    """No text of the user's enters the code: names and types are handed to it as objects."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.key: list[str] = []
        self.words: list[str] = []
        self.ends: dict[str, str] = {}  # of each array
        self.narrow: list[str] = []  # the lengths and strides that must fit in 32 bits
        self.objects: dict[str, Any] = {}

    def reader(self, parts: Sequence[binding.Part], check: Callable[[tuple], Variant]) -> Any:
        plain = self.items("v", "values", parts)
        arrays, variants = list(self.ends), self.given({})
        self.lines += [f"{v}e = {end}" for v, end in self.ends.items() if len(arrays) > 1]
        self.key.append(f"({' | '.join(self.narrow) or 0}) < {2**31}")
        if not arrays:
            self.key.append(f"{self.given(default_device)}()")
        elif len(arrays) > _MAX_PAIRED:
            self.key.append(f"{self.given(_sharing)}({_tuple([f'({v}p, {v}e)' for v in arrays])})")
        else:
            self.key += [f"{v}p < {w}e and {w}p < {v}e" for v, w in combinations(arrays, 2)]
        lines = [
            "try:",
            *(f"    {line}" for line in self.lines),
            "except (TypeError, ValueError, RuntimeError): return",  # as for another rank
            f"key = {_tuple(self.key)}; call.values = plain = {plain}",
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
        if not is_tensor(value):  # whose own test covers that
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
                f"{v} if abs({v}) <= {_FLOAT_LIMIT} else {self.given(_narrowed)}({v})"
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
        sample, described = (
            describe(name, value),
            f"{self.given(describe)}({self.given(name)}, {v})",
        )
        size, axes = sample.dtype.itemsize, range(len(sample.shape))
        shape, strides = [f"{v}n{i}" for i in axes], [f"{v}s{i}" for i in axes]
        layout = f"{v}p = {{}}; {_tuple(shape)} = {{}}; {_tuple(strides)} = {{}}".format
        library = getattr(value, "laid_out_as", None) or library_of(value)
        if library == "torch":
            self.lines.append(f"if not {self.given(pytorch.test_for_kind(value))}({v}): return")
            quick = f"({v}.numel(),)", "(1,)"
            lengths, steps = quick if sample.strides == (1,) else (f"{v}.shape", f"{v}.stride()")
            self.lines.append(layout(f"{v}.data_ptr()", lengths, steps))
        elif library == "cupy":
            self.lines.append(f"if {v}.dtype != {self.given(sample.dtype)}: return")
            self.lines.append(layout(f"({v}d := {v}.data).ptr", f"{v}.shape", f"{v}.strides"))
            for s in strides:  # in bytes; one that is negative or not whole is left to `describe`
                odd = f"{described}.strides[{strides.index(s)}]"
                self.lines.append(f"{s} = {odd} if {s} < 0 or {s} & {size - 1} else {s} // {size}")
            self.key.append(f"{v}d.device_id")
        else:
            self.lines.append(
                f"if ({v}d := {described}).dtype != {self.given(sample.dtype)}: return"
            )
            self.lines.append(layout(f"{v}d.address", f"{v}d.shape", f"{v}d.strides"))
            self.key += [f"{v}d.device", f"{v}d.read_only"]
        # A length or a stride is 0, 1, a multiple, or none of these.
        pairs, span = list(zip(shape, strides, strict=True)), ""
        for (n, s), stride in zip(pairs, sample.strides, strict=True):
            self.key.append(f"not {n} & {ALIGNMENT - 1} if {n} > 1 else {n} + 2")
            if (library, stride) != ("torch", 1):
                self.lines.append(f"if {s} {'!=' if stride == 1 else '=='} 1: return")
            if stride != 1:
                self.key.append(f"not {s} & {ALIGNMENT // size - 1} if {s} else 2")
            span += f" + {n} - 1" if stride == 1 else f" + ({n} - 1) * {s}"
            self.narrow += (
                [] if annotation.array.index_dtype == ct.int64 else [n] + [s] * (stride != 1)
            )
        span = shape[0] if sample.strides == (1,) else f"(1{span})"
        self.ends[v] = " and ".join([*shape, f"{v}p + {span} * {size}"])
        self.key.append(f"{v}p & {ALIGNMENT - 1} if {v}p else None")
        self.key += [shape[i] for i in annotation.array.static_shape_dims]
        self.key += [strides[i] for i in annotation.array.static_stride_dims]
        if len(pairs) > 1:
            nested = (
                " and ".join(f"{outer} >= {n} * {s}" for (_, outer), (n, s) in pairwise(order))
                for order in (pairs, pairs[::-1])
            )
            exact = f"{self.given(may_overlap_itself)}({_tuple(shape)}, {_tuple(strides)})"
            self.key.append(f"not ({' or '.join(nested)}) and {exact}")
        return ", ".join([f"{v}p", *shape, *strides])


def _tuple(items: Sequence[str]) -> str:
    return f"({''.join(f'{item}, ' for item in items)})"


def _plain(name: str, value: Any) -> Any:
    return binding.map_leaves(binding.plain_scalar, name, value)


def _narrowed(number: float) -> float:
    with np.errstate(over="ignore"):
        return float(np.float32(number))


def _sharing(spans: Sequence[tuple[int, int]]) -> frozenset[tuple[int, int]]:
    """Each array that overlaps one at a lower address, with the first of their group."""
    found, first, reach = [], 0, 0
    for place in sorted(range(len(spans)), key=spans.__getitem__):
        start, end = spans[place]
        if end and start < reach:
            found.append((place, first))
        elif end:
            first = place
        reach = max(reach, end)
    return frozenset(found)
