"""Occupancy, its limiter, and how it would change with registers and shared memory."""

import ipywidgets

from gpulab.backends.cuda.architectures import architecture
from gpulab.measure.occupancy import block_limits, curves
from gpulab.measure.resources import Resources
from gpulab.notebook.views.base import Box, Charts, note
from gpulab.results import listed


def occupancy_view(found: Resources) -> ipywidgets.Widget:
    arch = architecture(found.arch)
    needs = arch, found.threads, found.registers, found.shared_bytes, found.tensor_columns
    limits, steps = block_limits(*needs), curves(*needs)

    def curve(name: str, title: str, label: str, amount: int, unit: int) -> dict:
        xs, ys = [x / unit for x, _ in steps[name]], [100 * y for _, y in steps[name]]
        here = {
            "x": [amount / unit],
            "y": [100 * found.occupancy],
            "tip": [f"{amount:,}: {found.occupancy:.0%}"],
        }
        return {
            "title": title,
            "x": {"label": label},
            "y": {"label": "occupancy, %", "range": [0, 106]},
            "marks": [
                {"kind": "step", "data": {"x": xs, "y": ys}},
                {"kind": "scatter", "data": here, "color": 1},
            ],
        }

    def bar(place: int, name: str) -> dict:
        data = {"left": 0, "right": [limits[name]], "top": [place - 0.35], "bottom": [place + 0.35]}
        return {
            "kind": "quad",
            "data": data | {"tip": [f"{limits[name]} blocks"]},
            "color": int(name in found.limiters),
        }

    allowed = {
        "title": "Blocks that each limit allows",
        "x": {"label": "blocks for each SM", "range": [0, 1.05 * limits["blocks"]]},
        "y": {"range": [len(limits) - 0.5, -0.5], "ticks": [*enumerate(limits)]},
        "marks": [bar(place, name) for place, name in enumerate(limits)],
    }
    charts = [
        allowed,
        curve("registers", "Against registers", "registers for each thread", found.registers, 1),
        curve("shared", "Against shared memory", "KiB for each block", found.shared_bytes, 1024),
    ]
    summary = (
        f"Occupancy is {found.occupancy:.0%} on {found.arch}, limited by {listed(found.limiters)}: "
        f"each SM holds {found.blocks_per_sm} × {found.threads} threads."
    )
    return Box([Charts(charts), note(summary)])
