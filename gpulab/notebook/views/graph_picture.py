"""The graph view as a picture that is saved with the notebook. It suits a light page and a dark one."""

from html import escape

import numpy as np
from PIL import Image, ImageColor, ImageDraw

from gpulab.graphs.dag import Dag
from gpulab.notebook.markup import png_url
from gpulab.notebook.views.graph_scenes import COLOURS, DagScene, Timeline, colour_numbers

_WIDTH, _HEIGHT = 900, 600  # of each half. It is shown at half its size, which smooths it
_RGB = np.array([ImageColor.getrgb(colour) for colour in COLOURS])
_GREY, _RED = (128, 128, 128, 70), (220, 50, 47, 255)


def picture(scene: DagScene, timeline: Timeline | None) -> str:
    """The graph and any timeline beside it, as HTML with a legend."""
    image = Image.new("RGBA", ((2 * _WIDTH + 40 if timeline else _WIDTH), _HEIGHT))
    _draw_dag(ImageDraw.Draw(image), scene, timeline)
    if timeline:
        _draw_timeline(image, timeline)
    what = "The graph and its timeline" if timeline else "The graph"
    source = png_url(image, compress_level=3)
    return f'<img alt="{what}" width="{image.width // 2}" src="{source}">{_legend(scene.dag)}'


def _draw_dag(draw: ImageDraw.ImageDraw, scene: DagScene, timeline: Timeline | None) -> None:
    for line in (scene.lines * (_WIDTH, _HEIGHT, _WIDTH, _HEIGHT)).tolist():
        draw.line(line, _GREY, 2 if len(scene.edges) < 600 else 1)
    half = np.multiply(scene.size, (_WIDTH / 2, _HEIGHT / 2))
    if not scene.grouped:
        half[:] = np.clip(0.7 * half.min(), 2.5, 14)
    centres = np.column_stack([scene.x * _WIDTH, scene.y * _HEIGHT])
    boxes = np.hstack([centres - half, centres + half])
    opacity = 255 * (0.35 + 0.65 * scene.counts / scene.counts.max(initial=1))
    fills = np.column_stack([scene.mixes @ _RGB, opacity]).astype(int)
    if timeline:
        fills[scene.each(np.maximum, timeline.times.end) == np.inf, 3] = 60
        failed = np.arange(len(scene.dag)) == timeline.times.trace.failed
        fills[scene.each(np.logical_or, failed)] = _RED
    for box, fill in zip(boxes.tolist(), fills.tolist(), strict=True):
        (draw.rectangle if scene.grouped else draw.ellipse)(box, tuple(fill))
    for box, fill, parts in zip(boxes, fills.tolist(), scene.parts, strict=False):
        if parts:  # a ring marks a merged launch
            draw.ellipse(
                (box + half[0] * np.array([-0.5, -0.5, 0.5, 0.5])).tolist(), None, tuple(fill), 3
            )


def _draw_timeline(image: Image.Image, timeline: Timeline) -> None:
    left, draw = _WIDTH + 40, ImageDraw.Draw(image)
    if timeline.grouped:
        cells = np.zeros((*timeline.busy.shape, 4), "u1")
        cells[..., :3], cells[..., 3] = (
            _RGB[0],
            255 * timeline.busy / max(timeline.busy.max(), 1e-9),
        )
        image.paste(
            Image.fromarray(cells).resize((_WIDTH, _HEIGHT), Image.Resampling.NEAREST), (left, 0)
        )
    else:
        starts, ends = (
            left + t / timeline.period[1] * _WIDTH for t in (timeline.start, timeline.end)
        )
        tops, heights = (row * _HEIGHT / max(len(timeline.workers), 4) for row in timeline.rows)
        boxes = np.column_stack([starts, tops, np.maximum(ends - 1, starts), tops + 0.85 * heights])
        colours = colour_numbers(timeline.times.trace.dag)[timeline.tasks]
        for box, colour in zip(boxes.tolist(), colours, strict=True):
            draw.rectangle(box, COLOURS[colour])
    draw.rectangle((left, 0, left + _WIDTH - 1, _HEIGHT - 1), outline=_GREY)


def _legend(dag: Dag) -> str:
    names = [name[:40] for name in dag.names[: len(COLOURS)]]
    if len(dag.names) > len(COLOURS):
        names[-1] = "others"
    items = (
        f'<span style="color:{colour}">●</span> {escape(name)}'
        for colour, name in zip(COLOURS, names, strict=False)
    )
    return f'<div style="font-size:12px">{" &nbsp; ".join(items)}</div>'
