"""Bokeh's own JavaScript, for the kernel or the server to hand to a page."""

from functools import cache
from importlib.util import find_spec
from pathlib import Path


@cache
def bokeh_source() -> bytes:
    spec = find_spec("bokeh")
    folder = Path(spec.origin if spec and spec.origin else "").parent / "server" / "static" / "js"
    names = ("bokeh.min.js", "bokeh-api.min.js")
    return b"\n;".join((folder / name).read_bytes() for name in names)
