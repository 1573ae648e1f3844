"""Learning curves: from rows of metrics, and into charts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import sha256
from statistics import fmean
from typing import Any, NamedTuple

from offline_rl.reports.charts import Chart, Line, line_config
from offline_rl.reports.colours import LOG_COLOUR

Curves = dict[str, dict[str, list[float]]]
"""For each metric, its `updates` and its `values`."""

_MAX_POINTS = 500
_MAX_LEADING = 6
_RETURN = "evaluation/mean_return"
_BAND = ("evaluation/low", "evaluation/high")
_TITLES = {_RETURN: "Return during training", "holdout/gain": "Gain over the log, on the holdout"}
_SPEED = ("updates_per_second", "data_wait_fraction")


class CurveSet(NamedTuple):
    """The curves that are drawn in one colour."""

    label: str
    colour: str
    curves: Curves


@dataclass(frozen=True)
class CurveCharts:
    """Charts are keyed by an element id, which depends only on the metric."""

    leading: dict[str, Chart]
    more: dict[str, Chart]
    single_values: dict[str, float]
    """A lone run's metrics that have too few points for a curve."""


def curves_of(rows: Sequence[Mapping[str, Any]]) -> Curves:
    """Each metric against the update count. Long curves are thinned, always keeping the first and the last point."""
    curves = {}
    for name in dict.fromkeys(name for names in dict.fromkeys(map(tuple, rows)) for name in names if name != "update"):
        if measured := [row for row in rows if row.get(name) is not None]:
            kept = measured[: -1 : len(measured) // _MAX_POINTS + 1] + measured[-1:]
            curves[name] = {"updates": [row["update"] for row in kept], "values": [row[name] for row in kept]}
    return curves


def mean_curves(seeds: Sequence[Curves]) -> Curves:
    """At each update, the mean over the seeds that have a value there."""
    if len(seeds) == 1:
        return seeds[0]
    points: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for curves in seeds:
        for name, curve in curves.items():
            for update, value in zip(curve["updates"], curve["values"], strict=True):
                points[name][update].append(value)
    return {
        name: {"updates": sorted(values), "values": [fmean(values[update]) for update in sorted(values)]}
        for name, values in points.items()
    }


def curve_charts(sets: Sequence[CurveSet], logged_return: float | None = None) -> CurveCharts:
    """A chart for each metric that has two points or more, with the most telling first."""
    names = dict.fromkeys(name for curve_set in sets for name in curve_set.curves if name not in _BAND)
    charts, single_values = {}, {}
    for name in sorted(names, key=_priority):
        if lines := [line for curve_set in sets if (line := _line(curve_set, name))]:
            charts[name] = _chart(name, lines, sets[0] if len(sets) == 1 else None, logged_return)
        elif len(sets) == 1:
            single_values[name] = sets[0].curves[name]["values"][0]
    leading = [name for name in charts if not _is_minor(name)][:_MAX_LEADING]
    return CurveCharts(
        leading={_element_id(name): charts[name] for name in leading},
        more={_element_id(name): chart for name, chart in charts.items() if name not in leading},
        single_values=single_values,
    )


def _priority(name: str) -> tuple[bool, ...]:
    """Scores come first, then losses and Q-values, and speed last."""
    is_loss, is_q = "loss/" in name or name == "holdout/loss", name.rpartition("/")[2] == "q"
    return name != _RETURN, name not in _TITLES, not is_loss, not is_q, name in _SPEED


def _is_minor(name: str) -> bool:
    return name in _SPEED or (name.startswith("evaluation/") and name != _RETURN)


def _element_id(name: str) -> str:
    return f"curve-{sha256(name.encode()).hexdigest()[:10]}"


def _line(curve_set: CurveSet, name: str) -> Line | None:
    curve = curve_set.curves.get(name)
    if curve is None or len(curve["updates"]) < 2:
        return None
    return Line(curve_set.label, curve_set.colour, curve["updates"], curve["values"])


def _chart(name: str, lines: list[Line], lone: CurveSet | None, logged_return: float | None) -> Chart:
    """With one set of curves there is room for the return's interval, and for real returns beside Q."""
    title, baseline = _TITLES.get(name, name), {_RETURN: logged_return, "holdout/gain": 0}.get(name)
    if baseline is not None:
        title += " (dashed: the log)"
    if lone is None:
        return Chart(title, line_config(lines, "update", baseline))
    line = lines[0]._replace(label=name)
    if name == _RETURN and all(end in lone.curves for end in _BAND):
        low, high = (lone.curves[end]["values"] for end in _BAND)
        line = line._replace(band=(low, high))
    module, slash, kind = name.rpartition("/")
    if kind == "q" and (real := _line(lone, f"evaluation/{module}{slash}discounted_return")):
        lines = [line._replace(label="Q"), real._replace(label="discounted return of rollouts", colour=LOG_COLOUR)]
        legend = {line.label: line.colour for line in lines}
        return Chart(f"{module}{slash}Q against real returns", line_config(lines, "update"), 180, legend)
    return Chart(title, line_config([line], "update", baseline))
