"""Charts of scores with their intervals: a run's estimates, and a comparison's ranking."""

from collections.abc import Mapping, Sequence
from typing import Any

from offline_rl.evaluation.off_policy.results import GAIN_TITLES, TITLES
from offline_rl.reports.charts import Chart, IntervalRow, interval_chart
from offline_rl.reports.colours import POLICY_COLOUR

UNITS = {"return": "per episode", "reward_per_step": "per step"}


def estimate_charts(assessment: Mapping[str, Any] | None) -> list[Chart]:
    """The gains behind the verdict, and the discounted returns."""
    if assessment is None or assessment["logged"] is None:
        return []
    unit, logged = UNITS[assessment["terms"]["measure"]], assessment["logged"]["value"]
    charts = []
    if gains := _rows(assessment["gains"], GAIN_TITLES):
        charts.append(interval_chart("Gain over the log", gains, f"gain {unit}", 0))
    if returns := _rows(assessment["estimates"], TITLES):
        charts.append(interval_chart("Discounted return", returns, "discounted return", logged))
    return charts


def _rows(estimates: Mapping[str, Any], titles: Mapping[Any, str]) -> list[IntervalRow]:
    return [
        IntervalRow(titles[name].removeprefix("the "), POLICY_COLOUR, estimate, bool(estimate["doubts"]))
        for name, estimate in estimates.items()
        if "value" in estimate
    ]


def ranking_chart(groups: Sequence[Mapping[str, Any]], measure_title: str, logged: float | None) -> Chart | None:
    rows = [
        IntervalRow(group["title"], group["colour"], group["score"], group["doubted"])
        for group in groups
        if group["score"]
    ]
    title = "Ranking" if logged is None else "Ranking (dashed: the log)"
    return interval_chart(title, rows, measure_title, logged) if len(rows) > 1 else None
