"""The source beside Tile IR, PTX and SASS, linked by line."""

import json
import zlib
from typing import Any

import traitlets

from gpulab.measure.listings import Listings
from gpulab.measure.resources import Resources
from gpulab.notebook.attempts import Attempt, answer
from gpulab.notebook.views.base import View, asset

Rows = list[tuple[str, list[int]]]

_MAX_LINES = 6000


class CodeView(View):
    """`listing` is compressed JSON: for each line, its text and the rows of `source` behind it.

    The page sets `language`, and shows `listing` only once `listed` says that it is in that one.
    """

    _esm = asset("code.js")
    _css = asset("views.css")
    source = traitlets.List[Any]().tag(sync=True)
    languages = traitlets.List[str]().tag(sync=True)
    language = traitlets.Enum(list(Listings.languages), "Tile IR").tag(sync=True)
    listing = traitlets.Bytes().tag(sync=True)
    listed = traitlets.Unicode().tag(sync=True)
    selected = traitlets.Int(-1).tag(sync=True)

    def __init__(self, resources: Resources) -> None:
        self._listings = resources.listings
        lines = self._listings.source
        self._rows = {location: row for row, location in enumerate(lines)}
        languages = list(self._listings.languages)
        source = [[location.line, text] for location, text in lines.items()]
        super().__init__(source=source, languages=languages, language=languages[0])
        self._list(None)

    @traitlets.observe("language")
    def _list(self, _: Any) -> None:
        answer(f"Listing {self.language}", self._lines, self._give)

    def _lines(self) -> Rows:
        listing = getattr(self._listings, Listings.languages[self.language])
        pairs = zip(listing.lines[:_MAX_LINES], listing.origins, strict=False)
        rows = [
            (text, [self._rows[o] for o in origins if o in self._rows]) for text, origins in pairs
        ]
        if (more := len(listing.lines) - _MAX_LINES) > 0:
            rows.append((f"… and {more:,} more lines, which gl.inspect gives as text.", []))
        return rows

    def _give(self, lines: Attempt[Rows]) -> None:
        rows = [(lines.problem, [])] if lines.value is None else lines.value
        with self.hold_sync():
            self.listing = zlib.compress(json.dumps(rows, separators=(",", ":")).encode(), 9)
            self.listed = self.language
