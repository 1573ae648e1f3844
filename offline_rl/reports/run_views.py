"""Lays out the content of a report on one run, or on several."""

import base64
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from markupsafe import Markup

from offline_rl.reports.behaviour import behaviour_of
from offline_rl.reports.colours import POLICY_COLOUR, palette
from offline_rl.reports.curves import CurveSet, curve_charts, mean_curves
from offline_rl.reports.score_charts import UNITS, estimate_charts, ranking_chart
from offline_rl.reports.templating import render_template
from offline_rl.reports.wording import CureWording
from offline_rl.runs.run import ANIMATION_FILE, Run

_View = dict[str, Any]
"""A part of `report.json`, plus what only the page needs: a `title`, a `colour`, a `url`."""


def render_runs(
    runs: Sequence[Run],
    content: Mapping[str, Any],
    *,
    link: Callable[[Run], str | None],
    name: Callable[[Run], str],
    word: CureWording,
    standalone: bool,
) -> Markup:
    """`content` is that of `runs`. A comparison leaves a linked run's details to its page, unless it is standalone."""
    views = [
        run_content | {"name": name(run), "named": run.record.name is not None, "url": link(run)}
        for run, run_content in zip(runs, content["runs"], strict=True)
    ]
    values = {"notes": content["notes"], "word": word}
    if len(runs) == 1:
        return render_template("run.html", **values, **_run_values(views[0]), animation=_animation(runs[0]))
    compared = _comparison_values(content["comparison"], views)
    return render_template("comparison.html", **values, **compared, standalone=standalone)


def _animation(run: Run) -> str | None:
    gif = run.path / ANIMATION_FILE
    return base64.b64encode(gif.read_bytes()).decode() if gif.is_file() else None


def _run_values(run: _View) -> dict[str, Any]:
    return {
        "run": run,
        "behaviour": behaviour_of(run),
        "estimate_charts": estimate_charts(run["assessment"]),
        "curves": curve_charts([CurveSet(run["label"], POLICY_COLOUR, run["curves"])], run["dataset"]["mean_return"]),
    }


def _comparison_values(comparison: Mapping[str, Any], runs: Sequence[_View]) -> dict[str, Any]:
    by_path = {run["run"]: run for run in runs}
    colours = palette(len(runs))
    groups = [_group_view(group, by_path, colours[rank]) for rank, group in enumerate(comparison["groups"])]
    if len(groups) == 1:
        # The seeds of a single job are what is compared.
        groups[0]["runs"] = [run | {"colour": colour} for run, colour in zip(groups[0]["runs"], colours, strict=True)]
        sets = [CurveSet(run["title"], run["colour"], run["curves"]) for run in groups[0]["runs"]]
    else:
        sets = [
            CurveSet(group["title"], group["colour"], mean_curves([run["curves"] for run in group["runs"]]))
            for group in groups
        ]
    ranked_runs = [run for group in groups for run in group["runs"]]
    winner = next((run for run in ranked_runs if run["run"] == comparison["winner"]), None)
    datasets = list({run["dataset"]["fingerprint"]: run["dataset"] for run in runs}.values())
    logged_return = datasets[0]["mean_return"] if len(datasets) == 1 else None
    measure_title, logged_score = _measure(comparison, ranked_runs, logged_return)
    return {
        "comparison": comparison,
        "groups": groups,
        "group_titles": {group["label"]: group["title"] for group in groups},
        "runs": ranked_runs,
        "winner": winner,
        "behaviour": behaviour_of(winner) if winner else None,
        "datasets": datasets,
        "measure_title": measure_title,
        "ranking_chart": ranking_chart(groups, measure_title, logged_score),
        "curve_sets": sets,
        "curves": curve_charts(sets, logged_return),
    }


def _group_view(group: Mapping[str, Any], by_path: Mapping[str, _View], colour: str) -> _View:
    """A run goes by the name that the user gave it, and else by its settings. Its verdict is the compared one."""
    runs = [
        run | verdict | {"title": run["name"] if run["named"] else run["label"], "colour": colour, "score": score}
        for run, verdict, score in zip(
            (by_path[path] for path in group["runs"]), group["verdicts"], group["scores"], strict=True
        )
    ]
    return {**group, "title": runs[0]["title"] if len(runs) == 1 else group["label"], "colour": colour, "runs": runs}


def _measure(
    comparison: Mapping[str, Any], runs: Sequence[_View], logged_return: float | None
) -> tuple[str, float | None]:
    """What the scores are called, and the log's own score if it has one on that scale."""
    verdicts = [run["verdict"] for run in runs if run["verdict"]]
    if comparison["measure"] == "gain":
        units = {UNITS[verdict["measure"]] for verdict in verdicts}
        return f"gain {units.pop()}" if len(units) == 1 else comparison["title"], 0
    if comparison["measure"] == "return":
        return comparison["title"], logged_return if any(verdict["gain"] for verdict in verdicts) else None
    return comparison["title"] or "score", comparison["logged"] and comparison["logged"]["value"]
