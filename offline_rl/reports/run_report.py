"""The report of one run or several."""

import base64
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError, warn
from offline_rl.fs.paths import AnyPath
from offline_rl.reports.html_pages import page_path, render_template, write_page
from offline_rl.reports.run_content import report_content
from offline_rl.runs.run import ANIMATION_FILE, Run, open_run

_MAX_RUNS_IN_FULL = 4


def report(
    *runs: Run | AnyPath | str, out: AnyPath | str | None = None, notes: Sequence[str] = (), force: bool = False
) -> AnyPath:
    """Writes an HTML page on one run or several, with the JSON beside it, and returns its path.

    By default it goes into a single run's folder, or else the current one. `notes` are shown at its top. Without
    `force`, it replaces no file but an earlier report.
    """
    if not runs:
        raise InputError("A report needs at least one run.")
    distinct_runs = list({str(run.path): run for run in map(open_run, runs)}.values())
    default_path = (distinct_runs[0].path if len(distinct_runs) == 1 else Path()) / "report.html"
    gif = distinct_runs[0].path / ANIMATION_FILE
    animation = base64.b64encode(gif.read_bytes()).decode() if len(distinct_runs) == 1 and gif.is_file() else None
    return write_page(
        page_path(out or default_path, force),
        report_content(distinct_runs, notes),
        partial(_render, animation=animation),
    )


def refresh_report(*runs: Run, out: AnyPath | None = None, notes: Sequence[str] = ()) -> None:
    """Like `report`, but only warns on failure, since the training or evaluation has succeeded all the same."""
    try:
        report(*runs, out=out, notes=notes)
    except InputError as error:
        warn(f"The report was not written. {error}")


def _render(content: Mapping[str, Any], animation: str | None) -> str:
    runs = content["runs"]
    return render_template(
        "report.html",
        **content,
        many=len(runs) > _MAX_RUNS_IN_FULL,
        datasets=list({run["dataset"]["fingerprint"]: run["dataset"] for run in runs}.values()),
        charts=_charts(content),
        animation=animation,
    )


def _charts(content: Mapping[str, Any]) -> dict[str, list[Any]]:
    """Draws all charts, keyed by the section of the page that shows them."""
    from offline_rl.reports import charts

    runs = content["runs"]
    headlines = [
        charts.ranking_chart(content["comparison"]),
        None if len(runs) > _MAX_RUNS_IN_FULL else charts.returns_chart(runs),
        charts.estimates_chart(runs[0]) if len(runs) == 1 else None,
        charts.evaluation_chart(runs),
    ]
    assessment = runs[0]["assessment"] if len(runs) == 1 else None
    return {
        "headlines": [chart for chart in headlines if chart],
        "actions": [charts.action_chart(counts) for counts in assessment["actions"]] if assessment else [],
        "stretches": charts.stretch_charts(assessment["stretches"]) if assessment else [],
        "curves": charts.value_charts(runs) + charts.metric_charts(runs),
    }
