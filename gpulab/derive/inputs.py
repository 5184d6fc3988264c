"""A kernel's run-time arguments, with their places among its program's parameters."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gpulab.tileir.ir import FLOAT_BITS
from gpulab.tileir.printer import literals
from gpulab.tileir.printer.arrays import extent_count
from gpulab.tileir.printer.specs import (
    ArraySpec,
    ConstantSpec,
    KernelSpec,
    ListSpec,
    ScalarSpec,
    leaves,
)


class Input(NamedTuple):
    """A run-time argument, or a part of a tuple or a dataclass.

    `place` is the index of its first parameter among the program's. Gradients know inputs by it.
    """

    name: str
    spec: ArraySpec | ListSpec | ScalarSpec
    place: int

    @property
    def width(self) -> int:
        """How many of the program's parameters it has."""
        return 1 if isinstance(self.spec, ScalarSpec) else 1 + extent_count(self.spec)

    @property
    def dtype(self) -> str:
        return (self.spec.item if isinstance(self.spec, ListSpec) else self.spec).dtype

    @property
    def element(self) -> str:
        return literals.element_of(self.dtype)

    @property
    def is_float(self) -> bool:
        return self.element in FLOAT_BITS


def inputs_of(spec: KernelSpec) -> Iterator[Input]:
    place = 0
    for parameter in spec.parameters.items():
        for name, leaf in leaves(*parameter):
            if not isinstance(leaf, ConstantSpec):
                yield (found := Input(name, leaf, place))
                place += found.width


def identifier(name: str) -> str:
    """For the part of a tuple or a dataclass: `pair[0]` becomes `pair_0`."""
    return re.sub(r"\W+", "_", name).rstrip("_") or "_"
