"""One self-contained HTML page for one run or several, and the same numbers as JSON."""

import json
from pathlib import Path
from typing import Any

import jinja2

from offline_rl.errors import InputError
from offline_rl.formatting import number
from offline_rl.reports.content import report_content
from offline_rl.runs.job_file import dump_job
from offline_rl.runs.run import Run, open_run
from offline_rl.storage.atomic import write_atomically


def report(*runs: Run | Path | str, out: Path | str | None = None) -> Path:
    """Writes the page and, beside it, the JSON. By default into a single run's folder, or else the current one."""
    if not runs:
        raise InputError("A report needs at least one run.")
    opened = [open_run(run) for run in runs]
    page = Path(out or (opened[0].path if len(opened) == 1 else Path()) / "report.html").expanduser().resolve()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"A report is written to a file whose name ends in .html, not to {page}.")
    content = report_content(opened)
    html = _render(content["runs"])
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, html)
        write_atomically(page.with_suffix(".json"), json.dumps(content))
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {page}: {error.strerror}.") from None
    return page


def _render(runs: list[dict[str, Any]]) -> str:
    # matplotlib is slow to import, and nothing needs it before a run has ended.
    from offline_rl.reports import charts

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("offline_rl.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": number, "yaml": dump_job}
    return pages.get_template("report.html").render(
        runs=runs,
        datasets=list({run["dataset"]["fingerprint"]: run["dataset"] for run in runs}.values()),
        colour=charts.colour,
        headline_charts=[chart for chart in (charts.returns_chart(runs), charts.evaluation_chart(runs)) if chart],
        metric_charts=charts.metric_charts(runs),
    )
