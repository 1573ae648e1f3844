"""What a policy does differently from the log, in sentences and in charts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.formatting import number
from offline_rl.reports.charts import Bars, Chart, Line, bar_config, histogram_config, line_config
from offline_rl.reports.colours import LOG_COLOUR, POLICY_COLOUR

_MAX_CHOICES = 12
_RETURN_BINS = 30
_NOTABLE_SHARE = 0.01
_NOTABLE_SHARE_AT_BOUND = 0.1


@dataclass(frozen=True)
class Behaviour:
    differences: list[str]
    charts: list[Chart]
    stretches: list[list[Chart]]
    """For each replayed stretch of the log, a chart for each column."""


def behaviour_of(run: Mapping[str, Any]) -> Behaviour | None:
    """From a run's part of `report.json`. None if it was never judged."""
    assessment, evaluation = run["assessment"], run["evaluation"]
    differences, charts, stretches = [], [], []
    if assessment:
        differences += [_action_difference(counts) for counts in assessment["actions"]]
        differences += _agreement(assessment["modules"])
        charts += [_action_chart(counts) for counts in assessment["actions"]]
        stretches = [_stretch_charts(columns) for columns in assessment["stretches"]]
    if evaluation:
        lengths = number(evaluation["mean_length"]), number(run["dataset"]["lengths"]["mean"])
        differences.append("Its rollouts last {} steps on average, and the log's episodes {}.".format(*lengths))
        charts.append(_returns_chart(evaluation["returns"], run["dataset_returns"]))
    return Behaviour(differences, charts, list(filter(None, stretches))) if differences else None


def _shares(counts: Sequence[int] | Array) -> Array:
    shares: Array = np.asarray(counts) / max(sum(counts), 1)
    return shares


def _action_difference(counts: Mapping[str, Any]) -> str:
    name, labels = counts["name"], counts["labels"]
    policy, logged = _shares(counts["policy"]), _shares(counts["logged"])
    if labels is None:
        edges = np.array(counts["edges"])
        centres = (edges[:-1] + edges[1:]) / 2
        (mean, deviation), (logged_mean, logged_deviation) = _moments(policy, centres), _moments(logged, centres)
        return (
            f"It sets {name} to about {number(mean)} on average, and the log to {number(logged_mean)}. "
            f"The standard deviation is {number(deviation)}, against {number(logged_deviation)}."
        )
    more, less = int(np.argmax(policy - logged)), int(np.argmin(policy - logged))
    if policy[more] - logged[more] < _NOTABLE_SHARE:
        return f"It makes each choice of {name} about as often as the log does."
    return (
        f"For {name} it chooses “{labels[more]}” more often ({policy[more]:.0%} of steps, against the log's "
        f"{logged[more]:.0%}) and “{labels[less]}” less often ({policy[less]:.0%} against {logged[less]:.0%})."
    )


def _moments(shares: Array, centres: Array) -> tuple[float, float]:
    """The mean and the standard deviation, as nearly as a histogram gives them."""
    mean = float(shares @ centres)
    return mean, float(np.sqrt(shares @ (centres - mean) ** 2))


def _agreement(modules: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
    for name, fit in modules.items():
        subject = "It" if len(modules) == 1 else f"The module {name}"
        yield f"{subject} departs from the logged action in {1 - fit['agreement']:.0%} of the steps."
        if fit["outside_range"] >= _NOTABLE_SHARE:
            yield f"{subject} goes beyond anything that the log tried in {fit['outside_range']:.0%} of them."
        if (fit["at_bound"] or 0) >= _NOTABLE_SHARE_AT_BOUND:
            yield f"{subject} sits at an action's bound in {fit['at_bound']:.0%} of them."


def _bars(policy: Array, logged: Array) -> list[Bars]:
    return [
        Bars("the policy", POLICY_COLOUR, (100 * policy).tolist(), "%"),
        Bars("the log", LOG_COLOUR, (100 * logged).tolist(), "%"),
    ]


def _action_chart(counts: Mapping[str, Any]) -> Chart:
    title, labels = counts["name"], counts["labels"]
    policy, logged = _shares(counts["policy"]), _shares(counts["logged"])
    if labels is None:
        return Chart(title, histogram_config(counts["edges"], _bars(policy, logged), "% of steps"))
    shown = np.sort(np.argsort(-np.abs(policy - logged), kind="stable")[:_MAX_CHOICES])
    if len(labels) > _MAX_CHOICES:
        title += f": the {_MAX_CHOICES} of {len(labels):,} choices that change most"
    return Chart(title, bar_config([labels[i] for i in shown], _bars(policy[shown], logged[shown]), "% of steps"))


def _returns_chart(returns: Sequence[float], logged_returns: Sequence[float]) -> Chart:
    edges = np.histogram_bin_edges([*returns, *logged_returns], _RETURN_BINS)
    policy, logged = (_shares(np.histogram(values, edges)[0]) for values in (returns, logged_returns))
    bars = _bars(policy, logged)[: 2 if logged_returns else 1]
    return Chart("Return of an episode", histogram_config(edges.tolist(), bars, "% of episodes"))


def _stretch_charts(columns: Sequence[Mapping[str, Any]]) -> list[Chart]:
    charts = []
    for column in columns:
        sides = (("the policy", POLICY_COLOUR, column["replayed"]), ("the log", LOG_COLOUR, column["logged"]))
        lines = [Line(label, colour, range(len(values)), values) for label, colour, values in sides if len(values) > 1]
        if lines:
            charts.append(Chart(column["name"], line_config(lines, "step"), height=160))
    return charts
