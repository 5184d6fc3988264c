"""What the printer must know of a kernel's parameters. A dtype is its name in cuTile."""

import keyword
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from gpulab.errors import CompileError


@dataclass(frozen=True)
class ArraySpec:
    """`shape` and `strides` have the numbers that the program was compiled for, or else None."""

    dtype: str
    shape: tuple[int | None, ...]
    strides: tuple[int | None, ...]
    index_dtype: str = "int32"

    @property
    def rank(self) -> int:
        return len(self.shape)


@dataclass(frozen=True)
class ListSpec:
    item: ArraySpec


@dataclass(frozen=True)
class ScalarSpec:
    dtype: str


@dataclass(frozen=True)
class ConstantSpec:
    """A value that is compiled into the program, and so is not among its parameters."""

    value: object


Leaf = ArraySpec | ListSpec | ScalarSpec | ConstantSpec
Spec = Leaf | tuple["Spec", ...] | Mapping[str, "Spec"]  # a mapping has a dataclass's fields


@dataclass(frozen=True)
class KernelSpec:
    """A hint is a number, or the keywords of a `ct.ByTarget`."""

    name: str
    parameters: Mapping[str, Spec]
    hints: Mapping[str, int | Mapping[str, int]] = field(default_factory=dict)


def leaves(path: str, spec: Spec) -> Iterator[tuple[str, Leaf]]:
    """Each part of a parameter, with its expression. A tuple's length is a constant too."""
    if isinstance(spec, tuple):
        yield f"len({path})", ConstantSpec(len(spec))
        for index, item in enumerate(spec):
            yield from leaves(f"{path}[{index}]", item)
    elif isinstance(spec, Mapping):
        for name, item in spec.items():
            yield from leaves(f"{path}.{identifier(name)}", item)
    else:
        yield path, spec


def identifier(name: str) -> str:
    if not name.isidentifier() or keyword.iskeyword(name):
        raise CompileError(f"{name!r} can't be a name in Python source.")
    return name
