"""Bokeh's own JavaScript, for the kernel or the server to hand to a page.

Bokeh doesn't document where its files lie, but asking it would import it into both processes.
tests/test_bokeh_names.py holds these to be the files that it would give.
"""

from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def bokeh_source() -> bytes:
    spec = find_spec("bokeh")
    folder = Path(spec.origin if spec and spec.origin else "").parent / "server" / "static" / "js"
    names = ("bokeh.min.js", "bokeh-api.min.js")
    return b"\n;".join((folder / name).read_bytes() for name in names)
