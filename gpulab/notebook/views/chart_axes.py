"""The ranges and ticks of a chart's axes, which the live plot and its picture share.

Bokeh's own ticks mislead on a short logarithmic axis: it rounds their labels to powers of ten.
"""

import math

_FIELDS = {"x": ("x", "left", "right"), "y": ("y", "top", "bottom")}
_MAX_TICKS = 6


def with_axes(chart: dict) -> dict:
    """The chart, with a range and ticks on each axis. Ticks that are added get grid lines."""
    return chart | {name: _axis(chart, name) for name in _FIELDS}


def _axis(chart: dict, name: str) -> dict:
    axis = dict(chart[name])
    log = bool(axis.get("log"))
    if "range" not in axis:
        columns = (mark["data"].get(key, []) for mark in chart["marks"] for key in _FIELDS[name])
        values = [v for each in columns for v in (each if isinstance(each, list) else [each])]
        axis["range"] = _range([v for v in values if math.isfinite(v) and (v > 0 or not log)], log)
    if "ticks" not in axis:
        low, high = sorted(axis["range"])
        places = _log_ticks(low, high) if log else _linear_ticks(low, high)
        axis |= {"ticks": [(place, _label(place)) for place in places], "grid": True}
    return axis


def _range(values: list[float], log: bool) -> list[float]:
    low, high = min(values, default=1), max(values, default=1)
    if log:
        margin = max((high / low) ** 0.06, 1.1)
        return [low / margin, high * margin]
    margin = 0.05 * (high - low or abs(high) or 1)
    return [low - margin, high + margin]


def _linear_ticks(low: float, high: float) -> list[float]:
    if low == high:
        return [low]
    rough = (high - low) / (_MAX_TICKS - 1)
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * next(n for n in (1, 2, 5, 10, 20) if n * power >= rough)
    return [_clean(n * step) for n in range(math.ceil(low / step), math.floor(high / step) + 1)]


def _log_ticks(low: float, high: float) -> list[float]:
    powers = range(math.floor(math.log10(low)), math.ceil(math.log10(high)) + 1)
    for leads in ((1, 2, 5), (1,)):
        places = [_clean(lead * 10.0**power) for power in powers for lead in leads]
        places = [place for place in places if low <= place <= high]
        if len(places) <= _MAX_TICKS:
            break
    if len(places) < 2:
        return _linear_ticks(low, high)
    return places[:: math.ceil(len(places) / _MAX_TICKS)]


def _clean(number: float) -> float:
    """Without the last bits that a product of floats picks up."""
    return float(f"{number:.12g}")


def _label(place: float) -> str:
    if place and not 1e-4 <= abs(place) < 1e7:
        digits, _, power = f"{place:.11e}".partition("e")
        return f"{digits.rstrip('0').rstrip('.')}e{int(power)}"
    return f"{place:,.12g}"
