"""The distribution of a time, its place under the roofline, and the kernel's earlier edits."""

from collections.abc import Sequence

import numpy as np

from gpulab.measure.timing import Timing
from gpulab.notebook.history import Edit
from gpulab.notebook.views.base import Box, Charts, note
from gpulab.results import clock_of, duration, percent, significant


def time_axis(device: str, typical_us: float) -> tuple[str, float]:
    """An axis label, and the microseconds in its unit."""
    unit, scale = ("ms", 1e3) if typical_us >= 1e3 else ("µs", 1)
    return f"{clock_of(device).kind} time, {unit}", scale


def timing_view(timing: Timing, edits: Sequence[Edit]) -> Box:
    charts = [_distribution(timing)]
    remark = "Bytes and FLOPs can't both be known here, so there is no roofline."
    if timing.bytes_moved == 0:
        remark = "The launch moves no bytes, so there is no roofline."
    if timing.find_roof and timing.bytes_moved and timing.flops is not None:
        chart, remark = _roofline(timing)
        charts += [chart] if timing.flops else []
    if edits:
        charts.append(edits_chart(edits, "Edits of this kernel"))
    return Box([Charts(charts), note(f"{remark} {timing.counting}".strip())])


def _distribution(timing: Timing) -> dict:
    label, scale = time_axis(timing.device, timing.median_us)
    samples, median = np.array(timing.samples_us) / scale, timing.median_us / scale
    # A few stragglers go in the last bar, so that they don't squeeze the rest.
    low, high = min(samples.min(), 0.98 * median), max(np.quantile(samples, 0.95), 1.02 * median)
    counts, edges = np.histogram(samples.clip(low, high), 20, (low, high))
    bars = {
        "left": edges[:-1].tolist(),
        "right": edges[1:].tolist(),
        "top": counts.tolist(),
        "bottom": 0,
    }
    top = 1.1 * int(counts.max())
    return {
        "title": f"{len(samples)} run{'s' * (len(samples) > 1)}, median {duration(timing.median_us)}",
        "x": {"label": label},
        "y": {"label": "runs", "range": [0, top]},
        "marks": [
            {"kind": "quad", "data": bars},
            {"kind": "line", "data": {"x": [median] * 2, "y": [0, top]}, "color": 1},
        ],
    }


def _roofline(timing: Timing) -> tuple[dict, str]:
    assert timing.find_roof and timing.bytes_moved and timing.gb_per_s and timing.flops is not None
    roof = timing.find_roof(timing.gb_per_s, timing.tflops or 0)
    intensity = timing.flops / timing.bytes_moved
    ridge = roof.tflops * 1e3 / roof.gb_per_s
    share = max(timing.gb_per_s / roof.gb_per_s, (timing.tflops or 0) / roof.tflops)
    remark = (
        f"At {significant(intensity)} FLOP for each byte, "
        f"the roof is {'memory' if intensity < ridge else 'arithmetic'}. "
        f"This reaches {percent(share)} of it ({roof.label})."
    ) + f" {roof.beyond}" * (share > 1)
    xs = [min(intensity or 1, ridge) / 10, ridge, max(intensity, ridge) * 10]
    ys = [min(x, ridge) * roof.gb_per_s for x in xs]
    achieved = (timing.tflops or 0) * 1e3
    point = {"x": [intensity], "y": [achieved], "tip": [", ".join(timing.rates)]}
    return {
        "title": f"Roofline, {clock_of(timing.device).kind}",
        "x": {"label": "FLOP for each byte", "log": True, "range": [xs[0], xs[2]]},
        "y": {
            "label": "GFLOP/s",
            "log": True,
            "range": [min(ys[0], achieved, ys[2] / 30) / 2, max(ys[2], achieved) * 3],
        },
        "marks": [
            {"kind": "line", "data": {"x": xs, "y": ys}},
            {"kind": "scatter", "data": point, "color": 1},
        ],
    }, remark


def edits_chart(edits: Sequence[Edit], title: str) -> dict:
    longest = max(edit.timing.median_us for edit in edits)
    label, scale = time_axis(edits[-1].timing.device, longest)

    def bars(first: int, chosen: Sequence[Edit], color: int) -> dict:
        places = range(first, first + len(chosen))
        data = {
            "left": 0,
            "right": [edit.timing.median_us / scale for edit in chosen],
            "top": [place - 0.35 for place in places],
            "bottom": [place + 0.35 for place in places],
            "tip": [f"{edit.label}: {duration(edit.timing.median_us)}" for edit in chosen],
        }
        return {"kind": "quad", "data": data, "color": color}

    return {
        "title": title,
        "x": {"label": label, "range": [0, 1.05 * longest / scale]},
        "y": {
            "range": [max(len(edits), 4) - 0.5, -0.5],
            "ticks": [*enumerate(e.label for e in edits)],
        },
        "marks": [bars(0, edits[:-1], 0), bars(len(edits) - 1, edits[-1:], 1)],
    }
