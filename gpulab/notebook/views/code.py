"""The source beside Tile IR, PTX, SASS and WGSL, linked by line, with its heat or its counts."""

import json
import zlib
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

import traitlets

from gpulab.backends.cuda.watching import require_gpu
from gpulab.errors import Error, Location
from gpulab.measure.listings import Listing, Listings
from gpulab.measure.profiling import Profile, profile
from gpulab.measure.resources import Resources
from gpulab.measure.sass import instructions_of
from gpulab.measure.wgsl_listing import own_shader, wgsl_listing
from gpulab.notebook.attempts import Attempt, answer, attempt
from gpulab.notebook.launches import Launch
from gpulab.notebook.views.base import View, asset
from gpulab.notebook.views.line_figures import Figures, counts, heat, saved_table

Rows = list[tuple[str, list[int]]]

_MAX_LINES = 6000
_NOT_ASKED = "On a GPU, gl.profile(call) measures where the time goes."


class CodeView(View):
    """`listing` is compressed JSON: for each line, its text and the rows of `source` behind it.

    The page sets `language`, and shows `listing` only once `listed` says that it is in that one.
    Counting instructions takes the disassembler, so that waits until the page sets `shown`.
    WGSL is among the languages if there is a `launch` of a tile kernel to make it from.
    """

    _esm = asset("code.js")
    _css = asset("code.css")
    source = traitlets.List[Any]().tag(sync=True)
    languages = traitlets.List[str]().tag(sync=True)
    language = traitlets.Enum([*Listings.languages, "WGSL"], "Tile IR").tag(sync=True)
    listing = traitlets.Bytes().tag(sync=True)
    listed = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)
    figures = traitlets.Dict().tag(sync=True)
    shown = traitlets.Bool().tag(sync=True)

    def __init__(
        self,
        found: Resources | Profile,
        why_no_profile: str = _NOT_ASKED,
        launch: Launch | None = None,
    ) -> None:
        self._listings, self._launch = found.listings, launch
        lines = self._listings.source
        self._rows = {location: row for row, location in enumerate(lines)}
        languages = [*self._listings.languages, *["WGSL"] * bool(launch and launch.call.tiled)]
        source = [[location.line, text] for location, text in lines.items()]
        self._of_shader = False  # whether the launch runs WGSL, of which SASS's counts say nothing
        self._counts: Callable[[Counter[Location] | None], Figures] | None = None
        if isinstance(found, Profile):
            hottest = self._rows.get(next(iter(found.lines)), -1)
            start = {"figures": heat(found), "language": "SASS", "selected": hottest}
        else:
            work = attempt("Counting", found.count_work) if found.count_work else Attempt[Any]()
            why = f"{work.problem} {why_no_profile}".strip()
            self._counts = partial(counts, lines, work=work.value, why=why)
            self._of_shader = bool(launch and attempt("", partial(own_shader, launch.call)).value)
            if self._of_shader:
                start = {"figures": self._counts(None), "language": "WGSL"}
            else:
                start = {"figures": self._counts(Counter()), "language": languages[0]}
        super().__init__(source=source, languages=languages, **start)
        self._list(None)

    def saved_form(self) -> str:
        return saved_table(self.figures, self.source)

    @traitlets.observe("shown")
    def _count_instructions(self, _: Any) -> None:
        if self._of_shader:
            return
        if self._counts and (found := attempt("", partial(instructions_of, self._listings)).value):
            real = (each for each in found.values() if not each.matches("NOP"))
            self.figures = self._counts(Counter(at for each in real for at in each.origins[:1]))

    @traitlets.observe("language")
    def _list(self, _: Any) -> None:
        answer(f"Listing {self.language}", self._lines, self._give)

    def _chosen(self) -> Listing:
        if self.language == "WGSL" and self._launch:
            return wgsl_listing(self._launch.call, self._listings.source)
        return getattr(self._listings, Listings.languages[self.language])

    def _lines(self) -> Rows:
        listing = self._chosen()
        pairs = zip(listing.lines[:_MAX_LINES], listing.origins, strict=False)
        rows = [
            (text, [self._rows[o] for o in origins if o in self._rows]) for text, origins in pairs
        ]
        if (more := len(listing.lines) - _MAX_LINES) > 0:
            rest = ", which gl.inspect gives as text" * (self.language in Listings.languages)
            rows.append((f"… and {more:,} more lines{rest}.", []))
        return rows

    def _give(self, lines: Attempt[Rows]) -> None:
        rows = [(lines.problem, [])] if lines.value is None else lines.value
        with self.hold_sync():
            self.listing = zlib.compress(json.dumps(rows, separators=(",", ":")).encode(), 9)
            self.listed = self.language


def code_view(launch: Launch, resources: Resources) -> CodeView:
    """The Code tab, with a profile of the launch if there can be one."""
    try:
        if require_gpu(launch.call).arch != resources.arch:
            raise Error(
                f"The code is for {resources.arch}, so this GPU can't give a profile of it."
            )
        if launch.call.prints():
            raise Error("A kernel that prints isn't profiled.")
        if launch.no_data:
            raise Error(f"There is no profile. {launch.no_data}")
        return CodeView(profile(launch.call), launch=launch)
    except Error as error:
        return CodeView(resources, str(error), launch)
