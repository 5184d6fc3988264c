"""Runs exported text in this process."""

import enum
import hashlib
import os
from typing import Any

from gpulab import cpython
from gpulab.derive.exporting.bundles import Bundle
from gpulab.runtime.binding import fields_of


class LoadedExport:
    """`names` are the module's globals. It seems to lie beside the file `original`."""

    def __init__(self, source: str, bundle: Bundle, original: str) -> None:
        self._defined = bundle.defined
        digest = hashlib.sha256(source.encode()).hexdigest()[:12]
        file = os.path.join(os.path.dirname(original), f"<exported {digest}>")
        self.names = cpython.run_source(source, file, {"__name__": "exported"})

    def theirs(self, value: Any) -> Any:
        """The value remade from the export's own classes, which are not equal to the original's."""
        if isinstance(value, type):
            return self.names.get(self._defined.get(id(value), ""), value)
        if isinstance(value, enum.Enum):
            return self.theirs(type(value))(self.theirs(value.value))
        if type(value) in (list, tuple):
            return type(value)(map(self.theirs, value))
        if type(value) is dict:
            return {key: self.theirs(item) for key, item in value.items()}
        if (fields := fields_of(value)) is None:
            return value
        copy = object.__new__(self.theirs(type(value)))
        for key, item in fields.items():
            object.__setattr__(copy, key, self.theirs(item))
        return copy
