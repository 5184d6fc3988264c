"""Small pieces of HTML. They carry their own style, so that they read well with no widget."""

import base64
import io
import re
from collections.abc import Iterable, Sequence
from html import escape

from PIL import Image

from gpulab import results
from gpulab.backends.webgpu.shaders import Shader
from gpulab.measure.resources import Resources
from gpulab.measure.timing import Timing
from gpulab.results import clock_of, duration

GOOD, BAD = "var(--jp-success-color1,#2e7d32)", "var(--jp-error-color1,#c62828)"
WARN = "var(--jp-warn-color1,#ef6c00)"
_MONO = "font-family:var(--jp-code-font-family,monospace)"
_RULE = "1px solid rgba(128,128,128,.3)"


def prose(text: str) -> str:
    """A message, with its `names` set as code."""
    return re.sub(r"`([^`]+)`", rf'<span style="{_MONO}">\1</span>', escape(text))


def title(name: str, beside: str) -> str:
    return (
        f'<div style="margin:2px 0 6px"><b style="{_MONO};font-size:15px">{escape(name)}</b>'
        f'<span style="opacity:.7;margin-left:10px">{escape(beside)}</span></div>'
    )


def figures(pairs: Iterable[tuple[str, str]]) -> str:
    """Each pair is a figure and what it is."""
    cells = "".join(
        f'<div style="border:{_RULE};border-radius:6px;padding:4px 10px;line-height:1.35">'
        f'<div style="font-size:16px;font-weight:600">{escape(value)}</div>'
        f'<div style="font-size:11px;opacity:.75">{escape(label)}</div></div>'
        for value, label in pairs
    )
    return f'<div style="display:flex;flex-wrap:wrap;gap:6px;margin-bottom:6px">{cells}</div>'


def timing_figures(timing: Timing) -> list[tuple[str, str]]:
    kind = clock_of(timing.device).kind
    pairs = [(duration(timing.median_us), f"{kind} time")]
    for rate in timing.rates:
        value, _, label = rate.partition(" ")
        pairs.append((value, f"{label}, {kind}" if label.endswith("/s") else label))
    return pairs


def resource_figures(found: Resources) -> list[tuple[str, str]]:
    pairs = [
        (f"{found.occupancy:.0%}", f"occupancy, {found.arch}"),
        (str(found.registers), "registers"),
        (_size(found.shared_bytes), "shared"),
    ]
    return pairs + ([(f"{found.spill_bytes:,} B", "spilled")] if found.spill_bytes else [])


def shader_figures(shader: Shader) -> list[tuple[str, str]]:
    return [
        (str(shader.threads), "threads in a block"),
        (str(shader.elements), "elements in a thread"),
        (_size(shader.workgroup_bytes), "workgroup memory"),
    ]


def _size(count: int) -> str:
    return f"{count / 1024:.3g} KiB" if count >= 1024 else f"{count} B"


def verdict(passed: bool | None, text: str) -> str:
    """A line that begins with a tick, a cross, or for None a question mark."""
    mark, color = {True: ("✓", GOOD), False: ("✗", BAD), None: ("?", WARN)}[passed]
    return (
        f'<div style="margin:4px 0"><b style="color:{color}">{mark}</b> <b>{prose(text)}</b></div>'
    )


def bullets(lines: Sequence[str]) -> str:
    items = "".join(f"<li>{escape(line)}</li>" for line in lines)
    return (
        f'<ul style="margin:4px 0;padding-left:20px;line-height:1.45">{items}</ul>' if lines else ""
    )


def aside(text: str) -> str:
    return f'<div style="font-size:12px;opacity:.75;line-height:1.5;white-space:pre-wrap">{prose(text)}</div>'


def code(text: str) -> str:
    style = (
        f"{_MONO};background:rgba(128,128,128,.12);padding:4px 8px;margin:4px 0;border-radius:4px"
    )
    return f'<pre style="{style};line-height:1.4;white-space:pre-wrap">{escape(text)}</pre>'


def png_url(image: Image.Image, compress_level: int = 6) -> str:
    image.save(png := io.BytesIO(), "png", compress_level=compress_level)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def listing(rows: list[list[str]]) -> str:
    """A table that takes few bytes."""
    return code(results.table(rows))


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first row is the header."""
    style = f"text-align:left;padding:2px 16px 2px 0;border-bottom:{_RULE};line-height:1.5"
    lines = (
        "".join(f'<{tag} style="{style}">{prose(cell)}</{tag}>' for cell in row)
        for tag, row in zip(["th", *["td"] * len(rows)], rows, strict=False)
    )
    return f'<table style="border-collapse:collapse;margin:4px 0"><tr>{"</tr><tr>".join(lines)}</tr></table>'
