"""Four kinds of chart, each as a Chart.js configuration. `static/charts.js` draws them."""

import math
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from offline_rl.formatting import number
from offline_rl.reports.colours import faded

_HEIGHT = 200
_MAX_MARKED_POINTS = 12
_MAX_POINTS_IN_BOLD = 100
_MAX_LINES_IN_TOOLTIP = 5


@dataclass(frozen=True)
class Chart:
    title: str
    config: dict[str, Any]
    height: int = _HEIGHT
    legend: Mapping[str, str] = field(default_factory=dict)
    """Colours by label, where the section around the chart does not explain them."""


class Line(NamedTuple):
    label: str
    colour: str
    x: Sequence[float]
    y: Sequence[float]
    band: tuple[Sequence[float], Sequence[float]] | None = None
    """The low and the high ends of each point's 95% interval."""


class Bars(NamedTuple):
    label: str
    colour: str
    heights: Sequence[float]
    suffix: str = ""
    """What follows a height in a tooltip."""


class IntervalRow(NamedTuple):
    label: str
    colour: str
    interval: Mapping[str, float]
    doubted: bool = False


def line_config(lines: Sequence[Line], x_title: str, baseline: float | None = None) -> dict[str, Any]:
    # A tooltip lists every line at that x, if they fit.
    hover_axis = "x" if len(lines) <= _MAX_LINES_IN_TOOLTIP else "xy"
    x_axis = _x_axis(x_title, 0, max(line.x[-1] for line in lines), precision=0)
    options = {
        "interaction": {"mode": "nearest", "axis": hover_axis, "intersect": False},
        "scales": {"x": x_axis, "y": _y_axis()},
    }
    datasets = [dataset for line in lines for dataset in _line_datasets(line)]
    return {"type": "line", "data": {"datasets": datasets}, "options": _with_baseline(options, "y", baseline)}


def _line_datasets(line: Line) -> list[dict[str, Any]]:
    def points(values: Sequence[float]) -> list[tuple[float, float | None]]:
        return [(x, _rounded(y)) for x, y in zip(line.x, values, strict=True)]

    dataset = {
        "label": line.label,
        "data": points(line.y),
        "borderColor": line.colour,
        "backgroundColor": line.colour,
        "borderWidth": 1.75 if len(line.x) <= _MAX_POINTS_IN_BOLD else 1.1,
        "clip": 6,
        "borderJoinStyle": "round",
        "pointRadius": 2 if len(line.x) <= _MAX_MARKED_POINTS else 0,
    }
    if line.band is None:
        return [dataset]
    lows, highs = line.band
    tips = [_with_interval(*values) for values in zip(line.y, lows, highs, strict=True)]
    edge = {"borderWidth": 0, "pointRadius": 0, "pointHoverRadius": 0, "backgroundColor": faded(line.colour, 0.14)}
    return [dataset | {"tips": tips}, edge | {"data": points(lows)}, edge | {"data": points(highs), "fill": "-1"}]


def bar_config(labels: Sequence[str], bars: Sequence[Bars], y_title: str) -> dict[str, Any]:
    """For each label, one bar from each of `bars`."""
    ticks = [label if len(label) <= 16 else f"{label[:15]}…" for label in labels]
    datasets = [_bar_dataset(series) | {"maxBarThickness": 56, "borderRadius": 2} for series in bars]
    options = _bar_options({"grid": {"display": False}}, y_title)
    return {"type": "bar", "data": {"labels": ticks, "titles": list(labels), "datasets": datasets}, "options": options}


def histogram_config(edges: Sequence[float], bars: Sequence[Bars], y_title: str) -> dict[str, Any]:
    """Histograms over the same bins, laid over each other."""
    overlaid = {"grouped": False, "barPercentage": 0.94, "categoryPercentage": 1}
    datasets = [_bar_dataset(series, 1 if len(bars) == 1 else 0.65) | overlaid for series in bars]
    # Enough decimals to tell one edge from the next.
    decimals = max(0, 1 - math.floor(math.log10(edges[1] - edges[0])))
    data = {
        "labels": [round((low + high) / 2, decimals + 3) for low, high in pairwise(edges)],
        "titles": [f"{low:,.{decimals}f} to {high:,.{decimals}f}" for low, high in pairwise(edges)],
        "datasets": datasets,
    }
    return {"type": "bar", "data": data, "options": _bar_options(_x_axis("", edges[0], edges[-1]), y_title)}


def _bar_dataset(bars: Bars, opacity: float = 1) -> dict[str, Any]:
    return {
        "label": bars.label,
        "data": [round(height, 1) for height in bars.heights],
        "suffix": bars.suffix,
        "borderColor": bars.colour,
        "backgroundColor": faded(bars.colour, opacity),
    }


def _bar_options(x_axis: dict[str, Any], y_title: str) -> dict[str, Any]:
    y_axis = _y_axis(precision=0) | {"title": {"display": True, "text": y_title}}
    return {"interaction": {"mode": "index", "intersect": False}, "scales": {"x": x_axis, "y": y_axis}}


def interval_chart(title: str, rows: Sequence[IntervalRow], x_title: str, baseline: float | None) -> Chart:
    """Values with their intervals, from the top down. A doubted one is hollow and pale."""
    labels = [textwrap.wrap(row.label, 23, max_lines=3, placeholder="…") for row in rows]
    values = {
        "type": "line",
        "label": x_title,
        "showLine": False,
        "data": [row.interval["value"] for row in rows],
        "tips": [
            _with_interval(*(row.interval[key] for key in ("value", "low", "high")))
            + (", not to be trusted" if row.doubted else "")
            for row in rows
        ],
        "borderColor": [row.colour for row in rows],
        "backgroundColor": ["#ffffff" if row.doubted else row.colour for row in rows],
        "pointRadius": 5,
        "pointHoverRadius": 7,
        "pointBorderWidth": 2,
    }
    intervals = {
        "data": [(row.interval["low"], row.interval["high"]) for row in rows],
        "backgroundColor": [faded(row.colour, 0.2 if row.doubted else 0.5) for row in rows],
        "barThickness": 6,
    }
    ends = [row.interval[end] for row in rows for end in ("low", "value", "high")]
    ends += [] if baseline is None else [baseline]
    padding = 0.06 * (max(ends) - min(ends) or abs(ends[0]) or 1)
    options = {
        "indexAxis": "y",
        "interaction": {"mode": "index", "axis": "y", "intersect": False},
        "scales": {
            "x": _x_axis(x_title, min(ends) - padding, max(ends) + padding) | {"grid": {}},
            "y": {"grid": {"display": False}, "border": {"display": False}, "ticks": {"autoSkip": False}},
        },
    }
    data = {"labels": labels, "titles": [row.label for row in rows], "datasets": [values, intervals]}
    config = {"type": "bar", "data": data, "options": _with_baseline(options, "x", baseline)}
    return Chart(title, config, height=60 + len(rows) * max(30, 8 + 15 * max(map(len, labels))))


def _x_axis(title: str, low: float, high: float, **ticks: Any) -> dict[str, Any]:
    return {
        "type": "linear",
        "min": low,
        "max": high,
        "offset": False,
        "title": {"display": bool(title), "text": title, "padding": 0},
        "grid": {"display": False},
        "ticks": {"maxTicksLimit": 7, "maxRotation": 0, "includeBounds": False, **ticks},
    }


def _y_axis(**ticks: Any) -> dict[str, Any]:
    return {"border": {"display": False}, "ticks": {"maxTicksLimit": 6, **ticks}}


def _with_baseline(options: dict[str, Any], axis: str, value: float | None) -> dict[str, Any]:
    if value is None:
        return options
    scales = options["scales"] | {axis: options["scales"][axis] | {"suggestedMin": value, "suggestedMax": value}}
    return options | {"scales": scales, "plugins": {"baseline": {"axis": axis, "value": value}}}


def _with_interval(value: float, low: float, high: float) -> str:
    return f"{number(value)} ({number(low)} to {number(high)})"


def _rounded(value: float) -> float | None:
    """Keeps the page small. JSON has no infinity, so that leaves a gap in the line."""
    return float(f"{value:.6g}") if math.isfinite(value) else None
