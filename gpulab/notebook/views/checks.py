"""The checker's findings."""

import base64
import io
from html import escape

import numpy as np
from PIL import Image

from gpulab.backends.cpu.checker import Finding
from gpulab.measure.checking import Report
from gpulab.notebook import markup

_MAX_FINDINGS = 20


def findings_html(report: Report, brief: bool = False) -> str:
    mark, color = ("✓", markup.GOOD) if report.ok else ("✗", markup.BAD)
    html = '<div style="margin:4px 0">'
    html += f'<b style="color:{color}">{mark}</b> <b>{escape(report.verdict)}</b></div>'
    html += "".join(map(_finding, report.findings[:_MAX_FINDINGS]))
    notes = list(report.notes)
    if report.ok and not brief:
        notes.append(
            "Looked for undefined values, races, accesses out of bounds, unwritten elements and hangs."
        )
    return html + "".join(map(markup.aside, notes))


def _finding(finding: Finding) -> str:
    where = finding.location
    return (
        f'<div style="border-left:3px solid {markup.BAD};padding-left:10px;margin:6px 0;line-height:1.45">'
        f'<b>{finding.kind}</b> <span style="opacity:.75">{escape(str(where or ""))}</span>'
        f"{markup.code(where.text) if where and where.text else ''}<div>{markup.prose(finding.message)}</div>"
        f"{'' if finding.heat is None else _heat_map(finding.heat)}</div>"
    )


def _heat_map(heat: np.ndarray) -> str:
    """Grey where all is right. One wrong element is enough to show red."""
    red = np.stack([*(np.full(heat.shape, level) for level in (229, 57, 53)), 130 + 125 * heat], -1)
    pixels = np.where(heat[..., None] > 0, red, (128, 128, 128, 50)).astype("u1")
    Image.fromarray(pixels).save(png := io.BytesIO(), "png")
    height = min(max(256 * heat.shape[0] // heat.shape[1], 20), 160)
    return (
        f'<img alt="Where the wrong elements are" width="256" height="{height}" '
        f'style="image-rendering:pixelated;margin-top:6px;height:{height}px" '
        f'src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'
    )
