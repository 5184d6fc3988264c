"""The source beside Tile IR, PTX and SASS, linked by line."""

import json
import zlib
from typing import Any

import traitlets

from gpulab.errors import Error
from gpulab.measure.listings import Listings
from gpulab.measure.resources import Resources
from gpulab.notebook.views.base import View, asset

_MAX_LINES = 6000


class CodeView(View):
    """`listing` is compressed JSON: for each line, its text and the rows of `source` behind it."""

    _esm = asset("dom.js", "code.js")
    _css = asset("views.css")
    source = traitlets.List[Any]().tag(sync=True)
    languages = traitlets.List[str]().tag(sync=True)
    language = traitlets.Enum(list(Listings.languages), "Tile IR").tag(sync=True)
    listing = traitlets.Bytes().tag(sync=True)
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
        rows: list[tuple[str, list[int]]]
        try:
            listing = getattr(self._listings, Listings.languages[self.language])
            pairs = zip(listing.lines[:_MAX_LINES], listing.origins, strict=False)
            rows = [
                (text, [self._rows[o] for o in origins if o in self._rows])
                for text, origins in pairs
            ]
            if (more := len(listing.lines) - _MAX_LINES) > 0:
                rows.append((f"… and {more:,} more lines, which gl.inspect gives as text.", []))
        except Error as error:
            rows = [(str(error), [])]
        self.listing = zlib.compress(json.dumps(rows, separators=(",", ":")).encode(), 9)
