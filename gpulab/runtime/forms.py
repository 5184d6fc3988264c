"""Reads a launch's arguments quickly, with code that is written for their types.

A form is the types, dtypes, ranks and nesting of the arguments. Its reader gives a key that tells
apart all that `Binding` checks or assumes, and nothing else: no address, and no length. So a
`Binding` is needed only for a key's first launch. tests/test_forms.py holds the two together.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from gpulab.frontend.constraints import ALIGNMENT, may_overlap_itself
from gpulab.frontend.cutile import Annotation
from gpulab.runtime import binding
from gpulab.runtime.arrays import Array
from gpulab.runtime.backend import Device
from gpulab.runtime.describing import describe, is_array, library_of
from gpulab.runtime.devices import default_device

_MAX_FORMS = 32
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
        self._names, self._annotations = names, annotations
        self._forms: list[tuple[Callable[..., Any], dict[tuple, Variant]]] = []

    def read(self, values: tuple) -> tuple[Variant, tuple, tuple, tuple]:
        """Also the plain values, the arrays among them, and the words that the kernel is passed.

        An array's words are its address, lengths and strides, and a list has a row for each array.
        """
        for reader, variants in self._forms:
            try:
                found = reader(*values)
            except (ValueError, RuntimeError):  # another rank, or a tensor with no plain memory
                continue
            if found:
                key, plain, arrays, words = found
                if (variant := variants.get(key)) is None:
                    variant = variants[key] = self._checked(plain)
                return variant, plain, arrays, words
        variant = self._checked(tuple(map(_plain, self._names, values)))
        reader = _FormWriter().reader(self.parts(values))
        key, plain, arrays, words = reader(*values)
        self._forms = [(reader, {key: variant}), *self._forms[: _MAX_FORMS - 1]]
        return variant, plain, arrays, words

    def parts(self, values: tuple) -> list[binding.Part]:
        return list(zip(self._names, self._annotations, values, strict=True))

    def _checked(self, values: tuple) -> Variant:
        bound = binding.Binding(self.parts(values))
        return Variant(bound.assumptions, bound.device)


class _FormWriter:
    """No text of the user's enters the code: names and types are handed to it as objects."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.key: list[str] = []
        self.words: list[str] = []
        self.arrays: list[str] = []
        self.objects: dict[str, Any] = {}

    def reader(self, parts: Sequence[binding.Part]) -> Callable[..., Any]:
        variables = [f"v{i}" for i in range(len(parts))]
        plain = [self.value(v, *part) for v, part in zip(variables, parts, strict=True)]
        if not self.arrays:
            self.key.append(f"{self.given(default_device)}()")
        elif len(self.arrays) > _MAX_PAIRED:
            spans = _tuple([f"({v}p, {v}e)" for v in self.arrays])
            self.key.append(f"{self.given(_sharing)}({spans})")
        else:
            self.key += [f"{v}p < {w}e and {w}p < {v}e" for v, w in combinations(self.arrays, 2)]
        self.lines.append(
            f"return {_tuple([*map(_tuple, (self.key, plain, self.arrays, self.words))])}"
        )
        source = "\n    ".join([f"def read({', '.join(variables)}):", *self.lines])
        exec(_compiled(source, "<form>", "exec"), self.objects)
        return self.objects.pop("read")

    def given(self, value: Any) -> str:
        self.objects[name := f"c{len(self.objects)}"] = value
        return name

    def value(self, v: str, name: str, annotation: Annotation, value: Any) -> str:
        """Writes the lines for variable `v`, and returns an expression for its plain value."""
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
        targets = f"{v}p, {_tuple(shape)}, {_tuple(strides)}"
        library = getattr(value, "laid_out_as", None) or library_of(value)
        if library == "torch":
            self.lines.append(f"if {v}.dtype is not {self.given(value.dtype)}: return")
            self.lines.append(f"{targets} = {v}.data_ptr(), {v}.shape, {v}.stride()")
            self.key += [f"{v}.get_device()", f"{v}.is_cuda", f"{v}.is_neg()", f"not {v}p"]
        elif library == "cupy":
            self.lines.append(f"if {v}.dtype != {self.given(sample.dtype)}: return")
            self.lines.append(f"{targets} = ({v}d := {v}.data).ptr, {v}.shape, {v}.strides")
            odd = f"({' | '.join(strides) or 0}) & {size - 1 - 2**63}"  # negative, or not whole
            whole = _tuple([f"{s} // {size}" for s in strides])
            self.lines.append(f"{_tuple(strides)} = {described}.strides if {odd} else {whole}")
            self.key.append(f"{v}d.device_id")
        else:
            self.lines.append(
                f"if ({v}d := {described}).dtype != {self.given(sample.dtype)}: return"
            )
            self.lines.append(f"{targets} = {v}d.address, {v}d.shape, {v}d.strides")
            self.key += [f"{v}d.device", f"{v}d.read_only"]
        pairs = list(zip(shape, strides, strict=True))
        last = "".join(f" + ({n} - 1) * {s}" for n, s in pairs)
        self.lines.append(f"{v}e = {' and '.join([*shape, f'{v}p + (1{last}) * {size}'])}")
        self.key += [f"{v}p & {ALIGNMENT - 1}", f"({' | '.join(shape + strides) or 0}) < {2**31}"]
        for n, s in pairs:  # each is 0, 1, a multiple or none of these
            self.key += [
                f"not {n} % {ALIGNMENT}",
                f"{n} < 2",
                f"not {s} % {ALIGNMENT // size}",
                f"{s} < 2",
            ]
        self.key += [shape[i] for i in annotation.array.static_shape_dims]
        self.key += [strides[i] for i in annotation.array.static_stride_dims]
        if len(pairs) > 1:
            nested = (
                " and ".join(f"{outer} >= {n} * {s}" for (_, outer), (n, s) in pairwise(order))
                for order in (pairs, pairs[::-1])
            )
            exact = f"{self.given(may_overlap_itself)}({_tuple(shape)}, {_tuple(strides)})"
            self.key.append(f"not ({' or '.join(nested)}) and {exact}")
        self.arrays.append(v)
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
