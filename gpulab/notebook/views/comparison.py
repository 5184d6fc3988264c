"""Times against size, with a line for each name."""

from numbers import Real

from gpulab.measure.comparing import Comparison
from gpulab.notebook.views.base import Charts
from gpulab.results import duration


def comparison_view(comparison: Comparison) -> Charts:
    sizes = list(comparison.sizes)
    numeric = all(isinstance(size, Real) and float(size) > 0 for size in sizes)
    sizes = sorted(sizes) if numeric else sizes
    places = [float(size) for size in sizes] if numeric else list(range(len(sizes)))
    marks = []
    for color, (name, timings) in enumerate(comparison.timings.items()):
        times = [timings[size].median_us for size in sizes]
        data = {"x": places, "y": times, "tip": [f"{name}: {duration(time)}" for time in times]}
        marks += [
            {"kind": kind, "data": data, "color": color, "legend": str(name)}
            for kind in ("line", "scatter")
        ]
    x = {"label": "size", "log": numeric, "ticks": [*zip(places, map(str, sizes), strict=True)]}
    chart = {"title": comparison.clock, "x": x, "y": {"label": "µs", "log": True}, "marks": marks}
    return Charts([chart | {"height": 300}])
