"""Carries any call's arguments through one operator schema.

A schema has fixed types, and a kernel's parameters have none until it is called. So tensors, ints
and floats travel in a list each, and all else in a text, the form: `tensor, tensor, N=int, fast=True`.
`torch.compile` traces `pack`, so it holds only what Dynamo can follow.
"""

import ast
import dataclasses
import enum
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import cuda.tile as ct
import numpy as np
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from gpulab.errors import LaunchError
from gpulab.frontend.constraints import cutile_dtype
from gpulab.runtime.binding import plain_scalar

SCHEMA = "Tensor[] tensors, SymInt[] ints, float[] floats, str form"
_classes: dict[str, Any] = {}  # the enums and dataclasses that forms name


class Operands(NamedTuple):
    """The arguments that `SCHEMA` names."""

    tensors: list[Any]
    ints: list[Any]
    floats: list[float]
    form: str


_LISTS = "tensor", "int", "float"  # a form's word for an item of each
Reader = Callable[[Any], Any]  # takes one argument from the operands
Places = Mapping[str, Iterator[int]]  # the next item of each list


def pack(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Operands:
    lists: tuple[list, list, list] = [], [], []
    words = [_word(f"Argument {i + 1}", value, lists) for i, value in enumerate(args)]
    words += [f"{name}={_word(f'`{name}`', value, lists)}" for name, value in kwargs.items()]
    return Operands(*lists, ", ".join(words))


def _word(name: str, value: Any, lists: tuple[list, list, list]) -> str:
    tensors, ints, floats = lists
    if isinstance(value, torch.Tensor):
        tensors.append(value)
        return "tensor"
    if isinstance(value, enum.Enum):
        return f"member({_name_of(type(value))!r}, {value.name!r})"
    if value is None or isinstance(value, bool | str):
        return repr(value)
    if isinstance(value, int | torch.SymInt):
        if statically_known_true(value >= 2**63):  # a uint64 constant, which no schema holds
            return repr(value)
        ints.append(value)
        return "int"
    if isinstance(value, float | torch.SymFloat):
        floats.append(value)
        return "float"
    if isinstance(value, list | tuple):
        items = "".join([f"{_word(name, item, lists)}, " for item in value])
        return f"[{items}]" if isinstance(value, list) else f"({items})"
    if isinstance(value, torch.dtype):
        return f"torch_dtype({str(value).removeprefix('torch.')!r})"
    if isinstance(value, ct.DType):
        return f"dtype({value.name!r})"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
        fields = "".join([f", {n}={_word(name, getattr(value, n), lists)}" for n in names])
        return f"record({_name_of(type(value))!r}{fields})"
    if isinstance(value, np.generic | np.dtype | type):
        plain = plain_scalar(name, value)
        if plain is not value:
            return _word(name, plain, lists)
    raise LaunchError(
        f"{name} is a {type(value).__name__}, which a PyTorch operator can't take. Pass a tensor, "
        "a number, a dtype, or a list, tuple or frozen dataclass of them."
    )


@torch.compiler.assume_constant_result  # so it runs while Dynamo traces, before the fake version
def _name_of(kind: type) -> str:
    name = f"{kind.__module__}.{kind.__qualname__}"
    while _classes.setdefault(name, kind) is not kind:  # its cell has been run again
        name += "+"
    return name


def _class_named(name: str) -> Any:
    if name not in _classes:
        raise LaunchError(
            f"This graph was saved by another process, and has an argument of class {name}. Call "
            "the operator once with such an argument first."
        )
    return _classes[name]


def unpack(packed: Operands) -> tuple[list[Any], dict[str, Any]]:
    """The positional arguments and the keywords that `pack` was given."""
    args, kwargs = _readers(packed.form)
    return [read(packed) for read in args], {name: read(packed) for name, read in kwargs.items()}


@lru_cache(maxsize=1024)
def _readers(form: str) -> tuple[list[Reader], dict[Any, Reader]]:
    call: Any = ast.parse(f"call({form})", mode="eval").body
    return _arguments(call, {name: itertools.count() for name in _LISTS})


def _arguments(call: ast.Call, places: Places) -> tuple[list[Reader], dict[Any, Reader]]:
    args = [_reader(node, places) for node in call.args]
    return args, {each.arg: _reader(each.value, places) for each in call.keywords}


def _reader(node: ast.expr, places: Places) -> Reader:
    match node:
        case ast.Name(name):
            which, place = _LISTS.index(name), next(places[name])
            return lambda packed: packed[which][place]
        case ast.List(nodes) | ast.Tuple(nodes):
            kind = list if isinstance(node, ast.List) else tuple
            items = [_reader(item, places) for item in nodes]
            return lambda packed: kind(read(packed) for read in items)
        case ast.Call(ast.Name(name)):
            args, kwargs = _arguments(node, places)
            return lambda packed: _MAKERS[name](
                *(read(packed) for read in args), **{k: read(packed) for k, read in kwargs.items()}
            )
    value = ast.literal_eval(node)
    return lambda packed: value


def _record(kind: str, /, **fields: Any) -> Any:
    record: Any = object.__new__(_class_named(kind))
    for name, value in fields.items():
        object.__setattr__(record, name, value)
    return record


_MAKERS: dict[str, Callable[..., Any]] = {
    "member": lambda kind, name: _class_named(kind)[name],
    "record": _record,
    "dtype": cutile_dtype,
    "torch_dtype": lambda name: getattr(torch, name),
}
