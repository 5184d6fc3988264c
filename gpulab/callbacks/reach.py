"""What memory a launch of CUDA C++ may touch, beyond what its parameters declare."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gpulab.callbacks import declarations, ptx
from gpulab.callbacks.functions import CFunction
from gpulab.callbacks.python_code import c_type

_HARMLESS = ("vprintf", "__assertfail")


@dataclass(frozen=True)
class Reached:
    """`written` names the parameters that it may write through. `hidden` is as in `Call`."""

    written: frozenset[str]
    hidden: str | None


def effects(
    reach: ptx.PtxReach,
    changing: set[ptx.Root],
    link: Mapping[str, CFunction],
    args: Mapping[str, Any],
    arrays: Sequence[str],
) -> Reached:
    """Applies what the PTX reaches to the arguments of one launch.

    `changing` holds the variables that the module may write, and `arrays` names the arguments that
    are arrays.
    """
    names, values = list(args), list(args.values())
    read, written, causes = set(reach.read | reach.stored), set(reach.written), []
    for target, arguments in reach.calls:
        if isinstance(target, str):
            functions: list[Any] = [] if target in _HARMLESS else [link.get(target)]
        else:
            given = (
                values[root] if isinstance(root, int) else root for root in target - {ptx.NULL}
            )
            functions = [function for function in given if function is not None]
        for function in functions:
            if not _stays_in_its_arguments(function):
                called = "a function by its address"
                if isinstance(target, str):
                    called = f"`{declarations.demangled(target)}`"
                causes.append(f"calls {called}")
                continue
            for parameter, roots in zip(function.parameters, arguments, strict=False):
                if parameter.pointer:
                    (read if parameter.const else written).update(roots)
    causes += _strays(read | written, changing, args, arrays)
    causes += (
        f"stores the address of `{names[root]}`"
        for root in sorted(reach.stored, key=str)
        if isinstance(root, int) and names[root] in arrays
    )
    through = frozenset(names[root] for root in written if isinstance(root, int))
    return Reached(through, causes[0] if causes else None)


def _stays_in_its_arguments(function: Any) -> bool:
    """Compiled Python can reach other memory only through a pointer to pointers."""
    return isinstance(function, CFunction) and all(
        c_type(each).count("*") <= 1 for each in function.signature.args
    )


def _strays(
    roots: set[ptx.Root], changing: set[ptx.Root], args: Mapping[str, Any], arrays: Sequence[str]
) -> Iterator[str]:
    for root in sorted(roots - {ptx.OWN, ptx.NULL, ptx.UNKNOWN}, key=str):
        if isinstance(root, int):
            name, value = list(args.items())[root]
            if name not in arrays and value is not None:
                yield f"uses the bare address `{name}`"
        elif root in changing:
            kind = "a static variable of" if root.startswith("_ZZ") else "the __device__ variable"
            yield f"uses {kind} `{declarations.demangled(root)}`"
    if ptx.UNKNOWN in roots:
        yield "follows a pointer that can't be traced to one of its arrays"
