"""Pickles functions together with their source, which cuTile reads and errors quote."""

import dataclasses
import io
import linecache
import marshal
import os
from importlib import import_module
from types import CodeType
from typing import Any

import cloudpickle
import cuda.tile as ct

from gpulab import cpython


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle would drop the file's name
            return _code, (marshal.dumps(value), linecache.getlines(value.co_filename))
        if value is dataclasses.MISSING:  # a copy would pass for a field's default
            return getattr, (dataclasses, "MISSING")
        if type(value) is ct.kernel:  # it can't be pickled, and gpulab's stands in for it
            return import_module("gpulab.runtime.kernel").as_kernel(value).__reduce__()
        return super().reducer_override(value)


def _code(data: bytes, lines: list[str]) -> CodeType:
    code = marshal.loads(data)
    if lines and not os.path.exists(file := code.co_filename):
        cpython.remember_source(file, lines)
    return code


def dumps(value: Any) -> bytes:
    """`pickle.loads` reads it, also in a process that never saw the cell or the file."""
    _Pickler(output := io.BytesIO()).dump(value)
    return output.getvalue()
