"""The report of one run or several."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from offline_rl.errors import InputError
from offline_rl.reports.content import report_content
from offline_rl.reports.pages import fill, write_page
from offline_rl.runs.run import Run, open_run
from offline_rl.storage.paths import AnyPath


def report(*runs: Run | AnyPath | str, out: AnyPath | str | None = None) -> AnyPath:
    """Writes the page and, beside it, the JSON. By default into a single run's folder, or else the current one."""
    if not runs:
        raise InputError("A report needs at least one run.")
    opened = [open_run(run) for run in runs]
    usual = (opened[0].path if len(opened) == 1 else Path()) / "report.html"
    return write_page(out or usual, report_content(opened), _render)


def _render(content: Mapping[str, Any]) -> str:
    # matplotlib is slow to import, and nothing needs it before a run has ended.
    from offline_rl.reports import charts

    runs = content["runs"]
    return fill(
        "report.html",
        runs=runs,
        datasets=list({run["dataset"]["fingerprint"]: run["dataset"] for run in runs}.values()),
        colour=charts.colour,
        headline_charts=[chart for chart in (charts.returns_chart(runs), charts.evaluation_chart(runs)) if chart],
        metric_charts=charts.metric_charts(runs),
    )
