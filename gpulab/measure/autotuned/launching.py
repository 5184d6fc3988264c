"""`gl.autotune`, and the quick way from a launch to the choice that was made for it."""

import os
from collections.abc import Callable, Mapping
from operator import itemgetter
from typing import Any, NamedTuple

from gpulab import forking
from gpulab.errors import LaunchError
from gpulab.frontend import pytorch
from gpulab.frontend.grids import GridLike, sizes_of
from gpulab.measure.auto.reach import deciding_words
from gpulab.measure.autotuned.choosing import Chooser
from gpulab.measure.autotuned.keys import own_key
from gpulab.measure.autotuned.tables import ChoiceTable
from gpulab.measure.spaces import Space, is_automatic, listed_space
from gpulab.runtime.forms import Variant
from gpulab.runtime.kernel import Kernel, as_kernel
from gpulab.runtime.tile_call import TileCall

Key = Callable[[Mapping[str, Any]], Any]
_MAX_SHAPES = 2**15  # that are remembered for one variant


class _Shortcut(NamedTuple):
    """What turns a given call into the tuned one. Their arrays and numbers are the same."""

    kernel: Kernel
    variant: Variant
    constants: list[tuple[int, Any]]  # by position
    grid: tuple[int, ...]
    given_grid: Any


class _Seen(NamedTuple):
    """The launches of one variant. `shape_of` takes from a call's words all that a choice depends on."""

    stale: Callable[[], bool]
    chooser: Chooser
    shape_of: Callable[[tuple], Any]
    shortcuts: dict[tuple, _Shortcut]


class Autotuned:
    """A kernel that tunes itself. `gl.autotune` returns it.

    `fast[grid](...)` launches it, and `fast[grid].bind(...)` gives the tuned Call. Either searches
    first if it must.

    Attributes:
        kernel: The kernel that it was given.
        space: "auto", None, or the configurations as a list of dicts.
        key: The function that it was given, or None.
        table: Where it keeps its choices. `table.path` is the file's path, or None.

    Example:
        >>> from gpulab.examples import stencil
        >>> fast = gl.autotune(stencil.stencil, {"TN": [16, 32]})
        >>> x, out = gl.xp.ones((10, 34), "float32"), gl.xp.empty((8, 32), "float32")
        >>> call = fast[stencil.grid].bind(x, out, 0.2, TM=4, TN=32)
        >>> call.args["TN"] in (16, 32)
        True
    """

    def __init__(self, kernel: Kernel, space: Any, key: Key | None, table: ChoiceTable) -> None:
        self.kernel, self.space, self.key, self.table = kernel, space, key, table
        self.__name__, self.__doc__ = kernel.__name__, kernel.__doc__
        self._seen: dict[Variant, _Seen] = {}
        self._choosing = forking.Lock()

    def __getitem__(self, grid: GridLike) -> "AutotunedLauncher":
        return AutotunedLauncher(self, grid)

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.kernel()

    def __repr__(self) -> str:
        return f"<Autotuned {self.kernel!r}>"

    def __reduce__(self) -> tuple[Callable[..., Any], tuple]:
        return autotune, (self.kernel, self.space, self.key, self.table.path)

    def call_for(self, grid: GridLike, values: tuple) -> TileCall:
        """The tuned call. For a shape that was seen before, the arguments are read only once.

        The call is made with the given constants, and a `_Shortcut` then changes it in place.
        """
        follows, names = callable(grid), self.kernel.parameters
        call = TileCall(self.kernel, 1 if follows else grid, values, False)
        own = self.key and self.key(dict(zip(names, call.values)))  # noqa: B905
        seen = self._seen.get(call.variant)
        if seen is not None and not seen.stale():
            shape = seen.shape_of(call.words), follows or call.grid
            try:
                way = seen.shortcuts.get((shape, own))
            except TypeError:  # it holds a list
                way = seen.shortcuts.get((shape, own_key(own)))
            if way is not None:
                changed = list(call.values)
                for place, value in way.constants:
                    changed[place] = value
                # A function may read more than the shapes.
                if not follows or way.grid == sizes_of(grid(dict(zip(names, changed)))):  # type: ignore[operator]  # noqa: B905
                    call.kernel, call.variant, call.values = way.kernel, way.variant, tuple(changed)
                    call.grid, call.given_grid = way.grid, grid if follows else way.given_grid
                    return call
        return self._chosen(TileCall(self.kernel, grid, values), own)

    def _chosen(self, call: TileCall, own: Any) -> TileCall:
        if 0 in call.grid:
            return call
        with self._choosing:
            seen = self._seen.get(call.variant)
            if seen is None or seen.stale():
                chooser = Chooser(call, self.space, self.table)
                seen = _Seen(self.kernel.build().stale, chooser, _shape_reader(call), {})
                self._seen[call.variant] = seen
            if (tuned := seen.chooser.tuned_call(call, self.key and own_key(own))) is None:
                return call
            if len(seen.shortcuts) >= _MAX_SHAPES:
                seen.shortcuts.clear()
            follows, pairs = callable(call.given_grid), enumerate(tuned.args.items())
            constants = [(place, x) for place, (name, x) in pairs if name in seen.chooser.tuned]
            way = (
                tuned.kernel,
                tuned.variant,
                constants,
                tuned.grid,
                None if follows else tuned.given_grid,
            )
            shape = seen.shape_of(call.words), follows or call.grid
            try:
                seen.shortcuts[shape, own] = _Shortcut(*way)
            except TypeError:
                seen.shortcuts[shape, own_key(own)] = _Shortcut(*way)
            return tuned


def _shape_reader(call: TileCall) -> Callable[[tuple], Any]:
    places = deciding_words(call)
    if any(isinstance(word, tuple) for word in call.words):  # a list's rows start with an address
        return lambda words: tuple(
            tuple(row[1:] for row in word) if isinstance(word, tuple) else word
            for word in map(words.__getitem__, places)
        )
    return itemgetter(*places) if places else len


class AutotunedLauncher:
    """An autotuned kernel with a grid."""

    __slots__ = ("grid", "owner")

    def __init__(self, owner: Autotuned, grid: GridLike) -> None:
        self.owner, self.grid = owner, grid

    @pytorch.breaks_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        if pytorch.dynamo_is_loaded() and pytorch.is_watched():  # as `uncompiled`, but quicker
            pytorch.dynamo.skip_frame()
            return self.bind(*args, **kwargs)()
        self.owner.call_for(self.grid, self.owner.kernel.ordered(args, kwargs)).submit()

    @pytorch.uncompiled
    def bind(self, /, *args: Any, **kwargs: Any) -> TileCall:
        """The tuned launch, not yet made. It searches now if it must."""
        call = self.owner.call_for(self.grid, self.owner.kernel.ordered(args, kwargs))
        call.keep()
        return call


def autotune(
    kernel: Any = None,
    space: Space | None = "auto",
    key: Key | None = None,
    table: str | os.PathLike | None = None,
) -> Any:
    """A kernel that tunes itself, on copies, at the first launch for each key.

    A key is the dtypes, the layouts, the untuned constants, and the lengths rounded up to a power of
    two. With no GPU, or during stream capture, it uses the table or else the given constants. It also
    uses those at any length for which its choice might be wrong.

    Args:
        kernel: A `gl.kernel` or a `ct.kernel`. With none, `gl.autotune(...)` is a decorator.
        space: As in `gl.tune`. The constants of the first launch are the start.
        key: `key(args)` replaces the lengths in a key. It returns numbers or strings, or a tuple of
            those.
        table: The path of a JSON file that keeps the choices.

    Returns:
        An `Autotuned`, which is launched as the kernel is. Its `[grid].bind(...)` gives the tuned Call.

    Example:
        >>> from gpulab.examples import stencil
        >>> fast = gl.autotune(stencil.stencil, {"TN": [16, 32]})
        >>> x, out = gl.xp.ones((10, 34), "float32"), gl.xp.empty((8, 32), "float32")
        >>> fast[stencil.grid](x, out, 0.2, TM=4, TN=32)
    """
    if not (key is None or callable(key)):
        raise LaunchError(
            f'`key` is a function of the arguments, as in lambda args: args["x"].shape, not {key!r}.'
        )
    space = space if space is None or is_automatic(space) else listed_space(space)
    if kernel is None:
        return lambda kernel: autotune(kernel, space, key, table)
    return Autotuned(as_kernel(kernel), space, key, ChoiceTable(table))
