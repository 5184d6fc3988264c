"""A chart as a picture that is saved with the notebook. It suits a light page and a dark one."""

import base64
import math
from collections.abc import Callable, Iterator
from html import escape

# As in extension/src/widgets/charts/chart.ts.
_COLORS = ("#3b8bd9", "#f28e2b", "#3fa66b", "#d9534f", "#9c74d4", "#29b1b8", "#b5a02e")
_LETTER = 6  # pixels, about
_MAX_LABEL = 24

Scale = Callable[[float], float]


def chart_picture(chart: dict, width: int) -> str:
    """An image and not inline SVG, which Jupyter strips from a notebook that isn't trusted."""
    height, marks = chart.get("height", 210), chart["marks"]
    legend = {mark["legend"]: _color(mark) for mark in marks if mark.get("legend")}
    left, right = 26 + _room([text for _, text in chart["y"]["ticks"]]), width - 16
    top, bottom = 24, height - 36
    x, y = _scale(chart["x"], left, right), _scale(chart["y"], bottom, top)
    parts = [_text(4, 14, chart["title"], 'font-weight="bold" text-anchor="start"')]
    for place, label in chart["x"]["ticks"]:
        parts.append(_text(x(place), bottom + 14, _short(label)))
    for place, label in chart["y"]["ticks"]:
        parts.append(_text(left - 4, y(place) + 4, _short(label), 'text-anchor="end"'))
    grid = [f"M{x(at):.0f} {top}V{bottom}" for at, _ in chart["x"]["ticks"] if "grid" in chart["x"]]
    grid += [
        f"M{left} {y(at):.0f}H{right}" for at, _ in chart["y"]["ticks"] if "grid" in chart["y"]
    ]
    parts += [
        f'<path d="{"".join(grid)}" stroke="#8883"/>',
        f'<path d="M{left} {top}V{bottom}H{right}" stroke="#888" fill="none"/>',
        _text((left + right) / 2, height - 6, chart["x"].get("label", "")),
        _text(-(top + bottom) / 2, 12, chart["y"].get("label", ""), 'transform="rotate(-90)"'),
        *(shape for mark in marks for shape in _shapes(mark, x, y)),
    ]
    for row, (name, color) in enumerate(legend.items()):
        looks = f'text-anchor="start" fill="{color}"'
        parts.append(_text(width, top + 16 * row + 8, f"● {_short(name)}", looks))
    width += _room(list(legend)) + 24 * bool(legend)
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" fill="#808080" '
        f'font-family="sans-serif" font-size="11" text-anchor="middle">{"".join(parts)}</svg>'
    )
    source = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return f'<img alt="{escape(chart["title"])}" width="{width}" src="{source}">'


def _scale(axis: dict, first: float, last: float) -> Scale:
    """From a value to its pixel. What lies outside the range is put on the edge."""
    warp: Scale = (lambda value: math.log(max(value, 1e-300))) if axis.get("log") else float
    start, end = map(warp, axis["range"])
    share: Scale = lambda value: (warp(value) - start) / (end - start or 1)
    return lambda value: first + (last - first) * min(max(share(value), 0), 1)


def _shapes(mark: dict, x: Scale, y: Scale) -> Iterator[str]:
    data, kind, color = mark["data"], mark["kind"], _color(mark)
    count = max((len(column) for column in data.values() if isinstance(column, list)), default=1)

    def pixels(scale: Scale, key: str) -> list[str]:
        values = data[key] if isinstance(data[key], list) else [data[key]] * count
        return [f"{scale(value):.0f}" for value in values]

    if kind == "quad":
        sides = pixels(x, "left"), pixels(x, "right"), pixels(y, "top"), pixels(y, "bottom")
        boxes = (f"M{l} {t}H{r}V{b}H{l}Z" for l, r, t, b in zip(*sides, strict=True) if t != b)
        yield f'<path d="{"".join(boxes)}" fill="{color}"/>'
    elif points := list(zip(pixels(x, "x"), pixels(y, "y"), strict=True)):
        # A dot is a stroke of no length with round ends.
        move = {"scatter": "M{0} {1}h0", "line": "L{0} {1}", "step": "V{1}H{0}"}[kind]
        path = "M{} {}".format(*points[0]) + "".join(move.format(*point) for point in points)
        yield (
            f'<path d="{path}" fill="none" stroke="{color}" stroke-linecap="round" '
            f'stroke-width="{9 if kind == "scatter" else 2}"/>'
        )


def _color(mark: dict) -> str:
    return _COLORS[mark.get("color", 0) % len(_COLORS)]


def _short(label: str) -> str:
    return label if len(label) <= _MAX_LABEL else f"{label[: _MAX_LABEL - 1]}…"


def _room(labels: list[str]) -> int:
    return _LETTER * max((len(_short(label)) for label in labels), default=0)


def _text(x: float, y: float, text: str, looks: str = "") -> str:
    printable = "".join(filter(str.isprintable, text))  # XML has no place for the rest
    return f'<text x="{x:.0f}" y="{y:.0f}" {looks}>{escape(printable)}</text>'
