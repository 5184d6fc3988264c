"""The variable that `--tune` names. A fault in it is refused as early as it can be known."""

import ast
import keyword
import re
import reprlib
from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

from gpulab.errors import Error
from gpulab.notebook.cells import as_typed
from gpulab.runtime.describing import is_array

# These can define a name that the cell never spells.
_DEFINES_ANYTHING = re.compile(r"import\s*\*|%run\b|%store\b|\b(exec|globals)\(")


def refuse_early(name: str, namespace: dict[str, Any], cell: str) -> None:
    """Before the cell runs. A variable that the cell computes has to wait for `space_of`."""
    if not name.isidentifier() or keyword.iskeyword(name):
        raise Error(f"--tune takes the name of a variable, not {name!r}.")
    if _DEFINES_ANYTHING.search(cell):
        return
    mentions = len(re.findall(rf"\b{re.escape(name)}\b", re.sub(r"(?m)^\s*#.*", "", cell)))
    if mentions == 0:
        space_of(name, namespace)
    elif mentions == 1 and (assigned := _literal(name, cell)):
        space_of(name, assigned)


def _literal(name: str, cell: str) -> dict[str, Any]:
    """The name with its value, if the cell assigns it a literal."""
    with suppress(SyntaxError, ValueError, TypeError):
        for statement in ast.parse(as_typed(cell)).body:
            match statement:
                case ast.Assign([ast.Name(target)], value) if target == name:
                    return {name: ast.literal_eval(value)}
    return {}


def space_of(name: str, namespace: dict[str, Any]) -> Any:
    """Only its form is checked: whether its names fit depends on the launch."""
    if name not in namespace:
        cure = " For an automatic search, write --auto." * (name == "auto")
        raise Error(f"--tune takes the name of a variable, and `{name}` is not defined.{cure}")
    space = namespace[name]
    if isinstance(space, Mapping):
        for key, values in space.items():
            if isinstance(values, str) or not (isinstance(values, Iterable) or is_array(values)):
                raise Error(
                    f"--tune takes a dict of lists. In `{name}`, write {key!r}: [{values!r}]."
                )
        empty = any(isinstance(each, Sized) and not len(each) for each in space.values())
    elif isinstance(space, Sequence) and all(isinstance(each, Mapping) for each in space):
        empty = not space
    elif space is None or (isinstance(space, str) and space == "auto"):
        empty = False
    else:
        raise Error(
            f"--tune takes a dict of lists or a list of dicts, and `{name}` is {reprlib.repr(space)}."
        )
    if empty:
        raise Error(f"`{name}` has no configuration in it for --tune.")
    return space
