"""A kernel's decorator and parameters, and the assertions that hold it to its spec."""

import ast
import enum
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import cuda.tile as ct
import numpy as np

from gpulab.errors import CompileError
from gpulab.tileir.printer import literals
from gpulab.tileir.printer.arrays import extent_count, extent_text
from gpulab.tileir.printer.specs import (
    ArraySpec,
    ConstantSpec,
    KernelSpec,
    Leaf,
    ListSpec,
    ScalarSpec,
    Spec,
    identifier,
    leaves,
)
from gpulab.tileir.printer.statements import Block, Statement, Variable, parsed
from gpulab.tileir.printer.writer import SourceWriter, call

_SUBJECTS_IN_A_ROW = 5


@dataclass
class Header:
    name: str
    decorator: ast.expr
    annotations: dict[Variable, ast.expr | None] = field(default_factory=dict)
    guards: Block = field(default_factory=list)


def write(w: SourceWriter, spec: KernelSpec, complaint: str | None = None) -> Header:
    """Also tells `w` how to spell the program's parameters."""
    hints = {identifier(name): _hint(hint) for name, hint in spec.hints.items()}
    decorator = call("ct.kernel", **hints) if hints else "ct.kernel"
    header = Header(identifier(spec.name), parsed(decorator))
    found: list[tuple[str, Leaf]] = []
    owners: dict[str, str] = {}  # by a leaf's path, then by a subject: its parameter as a keyword
    for name, each in spec.parameters.items():
        variable, annotation = w.variable("parameter", identifier(name)), _annotation(name, each)
        header.annotations[variable] = parsed(annotation) if annotation else None
        found += (own := list(leaves(variable.key, each)))
        owners |= {path: f"{identifier(name)}={variable.key}" for path, _ in own}
    _bind(w, spec, found)
    expected: dict[tuple[str, str], list[str]] = defaultdict(list)
    for path, leaf in found:
        owner = owners[path]
        if isinstance(leaf, ListSpec):  # a static assertion can't index a list
            item = w.variable("item", stem="first")
            header.guards.append(Statement("let", [item], [parsed(f"{path}[0]")]))
            path, leaf = item.key, leaf.item
        for topic, subject, value in _expectations(path, leaf):
            expected[topic, value].append(subject)
            owners[subject] = owner
    for (topic, value), subjects in sorted(expected.items(), key=lambda item: item[0][0]):
        rows = -(-len(subjects) // _SUBJECTS_IN_A_ROW)
        for row in np.array_split(subjects, rows):
            test = (" is " if topic == "value is" else " == ").join([*row, value])
            if complaint:
                test += f", {complaint}({', '.join(dict.fromkeys(map(owners.__getitem__, row)))})"
            header.guards.append(Statement("let", [], [parsed(f"ct.static_assert({test})")]))
    return header


def _hint(hint: int | Mapping[str, int]) -> str:
    if isinstance(hint, Mapping):
        return call("ct.ByTarget", **{identifier(target): int(n) for target, n in hint.items()})
    return str(int(hint))


def _bind(w: SourceWriter, spec: KernelSpec, found: list[tuple[str, Leaf]]) -> None:
    wanted = [element for _, leaf in found for element in _elements(leaf)]
    given = [value.type.element for value in w.program.body.parameters]
    if wanted != given:
        raise CompileError(
            f"The spec of `{spec.name}` has the parameters ({', '.join(wanted)}), but the program "
            f"has ({', '.join(given)})."
        )
    values = iter(w.program.body.parameters)
    for path, leaf in found:
        if isinstance(leaf, ScalarSpec):
            w.spell(next(values), path, leaf.dtype)
        elif not isinstance(leaf, ConstantSpec):
            pointer, *extents = (next(values) for _ in _elements(leaf))
            w.spell(pointer, path, "array")
            w.arrays.add(pointer, leaf, [*extents])
            for slot, extent in enumerate(extents):
                w.spell(extent, extent_text(path, leaf, slot), w.dtype(extent, signed=True))


def _elements(leaf: Leaf) -> list[str]:
    """The types of the program's parameters for it."""
    match leaf:
        case ArraySpec():
            return ["ptr"] + [literals.element_of(leaf.index_dtype)] * extent_count(leaf)
        case ListSpec():
            return ["ptr", "i32"]
        case ScalarSpec():
            return [literals.element_of(leaf.dtype)]
    return []


def _known(numbers: tuple[int | None, ...]) -> dict[int, int]:
    return {axis: int(number) for axis, number in enumerate(numbers) if number is not None}


def _annotation(name: str, spec: Spec) -> str | None:
    match spec:
        case ConstantSpec(value) if type(value) in (bool, int, float):
            return f"ct.Constant[{type(value).__name__}]"
        case ConstantSpec():
            return "ct.Constant"
        case ScalarSpec(dtype):
            return "ct.ScalarInt64" if dtype == "int64" else None
        case ArraySpec():
            inner = _array_annotation(spec)
            return inner and f"typing.Annotated[ct.Array, {inner}]"
        case ListSpec(item):
            inner = _array_annotation(item)
            return inner and f"typing.Annotated[list, ct.ListAnnotation(element={inner})]"
        case tuple():
            items = [_annotation(name, item) for item in spec]
            return f"tuple[{', '.join(item or 'object' for item in items)}]" if any(items) else None
    # One annotation covers a dataclass. cuTile takes fields that aren't numbers for constants.
    fields = [leaf for path, leaf in leaves(name, spec) if not path.startswith("len(")]
    if all(isinstance(leaf, ConstantSpec) for leaf in fields):
        return "ct.Constant"
    needed = {_annotation(name, leaf) for leaf in fields} - {"ct.Constant"}
    if len(needed) > 1:
        raise CompileError(f"The fields of `{name}` need different annotations, and can have one.")
    return needed.pop()


def _array_annotation(spec: ArraySpec) -> str | None:
    given = {
        "index_dtype": "ct.int64" if spec.index_dtype == "int64" else None,
        "static_shape_dims": tuple(_known(spec.shape)) or None,
        "static_stride_dims": tuple(_known(spec.strides)) or None,
    }
    return call("ct.ArrayAnnotation", **given) if any(given.values()) else None


def _expectations(path: str, leaf: Leaf) -> Iterator[tuple[str, str, str]]:
    """Each is a topic, an expression, and what that must equal."""
    if isinstance(leaf, ArraySpec | ScalarSpec):
        yield "dtype", f"{path}.dtype", f"ct.{identifier(leaf.dtype)}"
    if isinstance(leaf, ArraySpec):
        yield "ndim", f"{path}.ndim", str(leaf.rank)
        for slot, number in _known(leaf.shape + leaf.strides).items():
            yield "shape", extent_text(path, leaf, slot), str(number)
    if isinstance(leaf, ConstantSpec):
        yield _equality(path, leaf.value)


def _equality(path: str, value: object) -> tuple[str, str, str]:
    match value:
        case enum.Enum():
            return "value", f"{path}.name", repr(value.name)
        case ct.DType():
            return "value", path, f"ct.{value.name}"
        case None | bool():
            return "value is", path, repr(value)
        case int() | str():
            return "value", path, repr(value)
        case float():
            with np.errstate(over="ignore"):
                seen = float(np.float32(value))  # as the kernel sees it
            if seen and math.isfinite(seen):
                return "value", path, repr(seen)
            return "value", f"repr({path})", repr(repr(seen))
    raise CompileError(f"A constant that is a {type(value).__name__} can't be printed.")
