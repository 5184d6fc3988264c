"""The configurations that `gl.tune` tries."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from gpulab.errors import LaunchError
from gpulab.frontend.hinting import HINTS
from gpulab.measure.compilers import compiler_for
from gpulab.runtime.binding import plain_scalar
from gpulab.runtime.describing import is_array
from gpulab.runtime.tile_call import TileCall
from gpulab.tileir import Kind

Config = dict[str, Any]
Space = Mapping[str, Iterable[Any]] | Sequence[Mapping[str, Any]] | Literal["auto"]

MAX_CONFIGS = 4096
_FORMS = '`space` is "auto", a dict of lists, or a list of dicts.'


def is_automatic(space: Any) -> bool:
    if isinstance(space, str) and space != "auto":
        raise LaunchError(_FORMS)
    return isinstance(space, str)


def configs_of(call: TileCall, space: Space | None) -> list[Config]:
    if space is None:
        return _hints_alone(call)
    configs = listed_space(space)
    for name in {name for config in configs for name in config}:
        if name not in call.args and name not in HINTS:
            raise LaunchError(
                f"`space` names {name!r}, which is neither an argument ({', '.join(call.args)}) "
                f"nor a hint ({', '.join(HINTS)})."
            )
        if any(a.name.partition("[")[0].partition(".")[0] == name for a in call.arrays):
            raise LaunchError(f"`space` names the array `{name}`. Tune constants and hints.")
    return configs


def listed_space(space: Any) -> list[Config]:
    """The space as a list of configurations. Its names aren't checked, since that needs a call."""
    if isinstance(space, Mapping):
        choices = {name: _choices(name, values) for name, values in space.items()}
        _require_size(math.prod(map(len, choices.values())))
        space = [
            dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())
        ]
    if not isinstance(space, Sequence) or not all(isinstance(config, Mapping) for config in space):
        raise LaunchError(_FORMS)
    _require_size(len(space))
    return [{name: plain_scalar(name, value) for name, value in config.items()} for config in space]


def _choices(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not (isinstance(values, Iterable) or is_array(values)):
        raise LaunchError(f"{_FORMS} Write {name!r}: [{values!r}].")
    return list(itertools.islice(values, MAX_CONFIGS + 1))


def _require_size(count: int) -> None:
    if not count:
        raise LaunchError("`space` has no configuration in it.")
    if count > MAX_CONFIGS:
        raise LaunchError(
            f"`space` has more than {MAX_CONFIGS:,} configurations, which is the limit."
        )


def _hints_alone(call: TileCall) -> list[Config]:
    """The configurations for a search that is given no space. The call's own hints come first."""
    multiplies = bool(call.program().body.find(Kind.MATMUL))
    space = compiler_for(call.device).hints(multiplies)
    own = {name: call.kernel.hints.get(name) for name in space}
    return [own, *(config for config in configs_of(call, space) if config != own)]
