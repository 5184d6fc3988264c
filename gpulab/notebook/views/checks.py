"""The checker's findings."""

from html import escape

import numpy as np
from PIL import Image

from gpulab.backends.cpu.checker import Finding
from gpulab.measure.checking import Report
from gpulab.notebook import markup

_MAX_FINDINGS = 20
_BUTTON = (
    '<button data-lm-suppress-shortcuts="true" style="display:none;margin-left:10px;border:none;'
    'background:none;font:inherit;color:var(--jp-content-link-color,#1976d2);cursor:pointer">'
    "Open in Values</button>"
)


def findings_html(report: Report, brief: bool = False, token: str = "") -> str:
    """With an `Opener`'s token, a click on a finding goes to it."""
    traced = report.traced_notes
    # A NaN in the answer is no finding, but it doesn't earn a tick either.
    html = markup.verdict(None if report.ok and traced else report.ok, report.verdict)
    cards = [*report.findings]
    cards += [Finding("note", each.location, None, text) for text, each in traced.items()]
    html += "".join(
        finding_html(each, token, lead) for lead, each in enumerate(cards[:_MAX_FINDINGS])
    )
    notes = [text for text in report.notes if text not in traced]
    if report.ok and not brief:
        notes.append(
            "Looked for undefined values, races, accesses out of bounds, unwritten elements and hangs."
        )
    if cards and not token:
        notes.append("gl.debug(call, block=...) shows the values in a block.")
    return html + "".join(map(markup.aside, notes))


def finding_html(finding: Finding, token: str = "", lead: int = 0) -> str:
    where, color = finding.location, markup.WARN if finding.kind == "note" else markup.BAD
    opens = token and f' data-gpulab-opener="{token}" data-gpulab-lead="{lead}"'
    return (
        f'<div{opens} style="border-left:3px solid {color};padding-left:10px;margin:6px 0;line-height:1.45">'
        f'<b>{finding.kind}</b> <span style="opacity:.75">{escape(str(where or ""))}</span>{token and _BUTTON}'
        f"{markup.code(where.text) if where and where.text else ''}<div>{markup.prose(finding.message)}</div>"
        f"{'' if finding.heat is None else _heat_map(finding.heat)}</div>"
    )


def _heat_map(heat: np.ndarray) -> str:
    """Grey where all is right. One wrong element is enough to show red."""
    red = np.stack([*(np.full(heat.shape, level) for level in (229, 57, 53)), 130 + 125 * heat], -1)
    pixels = np.where(heat[..., None] > 0, red, (128, 128, 128, 50)).astype("u1")
    height = min(max(256 * heat.shape[0] // heat.shape[1], 20), 160)
    return (
        f'<img alt="Where the wrong elements are" width="256" height="{height}" '
        f'style="image-rendering:pixelated;margin-top:6px;height:{height}px" '
        f'src="{markup.png_url(Image.fromarray(pixels))}">'
    )
