"""What a merged kernel calls its arguments, and what it says of those that don't fit."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import count

from gpulab.derive.fusion.stages import LaunchStage, StageArgument
from gpulab.tileir.printer.specs import ArraySpec, ConstantSpec, ScalarSpec, identifier

MISFIT = "misfit"
_MISFIT = '''\
def misfit(**given):
    """Says how these arguments differ from those that the launches were merged for."""
    merged_for = {{
{rows}
    }}
    for name, argument in given.items():
        for what, then in merged_for[name].items():
            now = argument if what == "value" else getattr(argument, what)
            now = tuple(map(int, now)) if isinstance(now, tuple) else now
            if now != then:
                return (
                    f"this kernel was merged for `{{name}}` with the {{what}} {{then}}, not {{now}}. "
                    "Record the launches with the new arguments, and compile that graph."
                )
'''


def named(
    arguments: Sequence[StageArgument], parts: Sequence[LaunchStage]
) -> dict[str, StageArgument]:
    """Gives each argument a name of its own. A shared name is prefixed with that of its launch."""
    shared, labels = Counter(each.name for each in arguments), _labels(parts)
    found: dict[str, StageArgument] = {}
    for each in arguments:
        name, owners = each.name, (label for label, part in labels if _takes(part, each))
        if shared[name] > 1 and (owner := next(owners, None)):
            name = f"{owner}_{name}"
        names = (name + f"_{n}" * (n > 1) for n in count(1))
        found[next(name for name in names if name not in found)] = each
    return found


def _labels(parts: Sequence[LaunchStage]) -> list[tuple[str, LaunchStage]]:
    """Several launches of one kernel are numbered from 1."""
    names = [part.name for part in parts]
    return [
        (name + f"_{names[: at + 1].count(name)}" * (names.count(name) > 1), parts[at])
        for at, name in enumerate(names)
    ]


def _takes(part: LaunchStage, argument: StageArgument) -> bool:
    """Whether the launch has this argument, of which the merged kernel may have another view."""
    if not argument.is_array:
        return argument in part.arguments
    alike = (each for each in part.arrays.values() if each.name == argument.name)
    return any(each.extent.overlaps(argument.extent) for each in alike)


def misfit_source(specs: Mapping[str, ArraySpec | ScalarSpec | ConstantSpec]) -> str:
    """The source of the function `MISFIT`, which words the merged kernel's failed assertions."""
    rows = (f'        "{name}": {{{_expected(spec)}}},' for name, spec in specs.items())
    return _MISFIT.format(rows="\n".join(rows))


def _expected(spec: ArraySpec | ScalarSpec | ConstantSpec) -> str:
    if isinstance(spec, ConstantSpec):
        return f'"value": {spec.value}'
    fields = [f'"dtype": ct.{identifier(spec.dtype)}']
    if isinstance(spec, ArraySpec):
        fields += [f'"ndim": {spec.rank}', f'"shape": {spec.shape}']
        fields += [f'"strides": {spec.strides}'] * (None not in spec.strides and spec.rank > 0)
    return ", ".join(fields)
