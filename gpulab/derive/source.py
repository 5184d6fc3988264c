"""From a Call to cuTile source, and from that source to a kernel."""

import copy
import dataclasses
import hashlib
from typing import Any

import cuda.tile as ct
from cuda.tile import compilation

from gpulab import cpython
from gpulab.errors import CompileError
from gpulab.frontend import cutile, hinting
from gpulab.runtime.call import Call
from gpulab.runtime.kernel import Kernel
from gpulab.tileir import Program
from gpulab.tileir.printer import PRINTED, print_kernel
from gpulab.tileir.printer.specs import (
    ArraySpec,
    ConstantSpec,
    KernelSpec,
    ListSpec,
    ScalarSpec,
    Spec,
)


def source_of(call: Call) -> str:
    """The call's kernel as a module of plain cuTile, with its helpers and constants written out.

    It takes the same arguments, in any layout. Other dtypes, ranks or constants fail to compile.
    """
    return print_kernel(*general_program(call))


def kernel_from(source: str) -> Kernel:
    """Runs printed source, and returns the kernel that it defines."""
    file = f"<printed {hashlib.sha256(source.encode()).hexdigest()[:12]}>"
    namespace = cpython.run_source(source, file, {"__name__": PRINTED})
    kernels = [value for value in namespace.values() if isinstance(value, ct.kernel)]
    if len(kernels) != 1:
        raise CompileError(f"The source must define one kernel, not {len(kernels)}.")
    return Kernel(kernels[0])


def general_program(call: Call) -> tuple[Program, KernelSpec]:
    """The program that assumes nothing of layouts or overlaps but what the annotations ask for."""
    if call.tiled is None:
        raise CompileError("Only a call of a tile kernel can be printed as cuTile source.")
    kernel, binding = call.tiled.kernel, copy.copy(call.tiled.binding)
    pairs = list(map(_general, binding.constraints, kernel.annotations))
    binding.constraints, binding.key = [pair[0] for pair in pairs], ("general", binding.key)
    parameters = {name: pair[1] for name, pair in zip(kernel.parameters, pairs, strict=True)}
    hints = hinting.plain(kernel.hints)
    name = kernel.__name__ if kernel.__name__.isidentifier() else "kernel"
    return kernel.build().program(binding), KernelSpec(name, parameters, hints)


def _general(given: Any, annotation: cutile.Annotation) -> tuple[Any, Spec]:
    match given:
        case compilation.ArrayConstraint():
            return _general_array(given, annotation.array)
        case compilation.ListConstraint():
            element, item = _general_array(given.element, annotation.array)
            anywhere = compilation.ListConstraint(element, alias_groups=(), elements_may_alias=True)
            return anywhere, ListSpec(item)
        case compilation.TupleConstraint():
            pairs = [_general(each, annotation.item(i)) for i, each in enumerate(given.items)]
            return compilation.TupleConstraint([c for c, _ in pairs]), tuple(s for _, s in pairs)
        case compilation.DataclassConstraint():
            pairs = [_general(each, annotation) for each in given.fields]
            named = zip(dataclasses.fields(given.cls), pairs, strict=True)
            specs = {field.name: spec for field, (_, spec) in named}
            return compilation.DataclassConstraint(given.cls, [c for c, _ in pairs]), specs
        case compilation.ScalarConstraint():
            return given, ScalarSpec(given.dtype.name)
    return given, ConstantSpec(given.value)


def _general_array(given: Any, annotation: ct.ArrayAnnotation) -> tuple[Any, ArraySpec]:
    def static(numbers: tuple, axes: tuple[int, ...]) -> tuple[int | None, ...]:
        return tuple(n if {i, i - given.ndim} & {*axes} else None for i, n in enumerate(numbers))

    shape = static(given.shape_constant, annotation.static_shape_dims)
    strides = static(given.stride_constant, annotation.static_stride_dims)
    general = compilation.ArrayConstraint(
        given.dtype,
        given.ndim,
        index_dtype=given.index_dtype,
        stride_lower_bound_incl=0,
        alias_groups=["all"],  # or a load would be hoisted past a store to another array
        may_alias_internally=True,
        shape_constant=shape,
        stride_constant=strides,
    )
    return general, ArraySpec(given.dtype.name, shape, strides, given.index_dtype.name)
