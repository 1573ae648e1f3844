"""The report of one run or several."""

import os
from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from pathlib import Path
from urllib.parse import quote

from offline_rl.errors import InputError, warn
from offline_rl.fs.paths import AnyPath
from offline_rl.reports.html_pages import page_path, write_page
from offline_rl.reports.run_content import distinct_runs, report_content
from offline_rl.reports.run_views import render_runs
from offline_rl.reports.wording import in_python, short_paths
from offline_rl.runs.run import Run

_FILE_NAME = "report.html"


def report(
    *runs: Run | AnyPath | str, out: AnyPath | str | None = None, notes: Sequence[str] = (), force: bool = False
) -> AnyPath:
    """Writes an HTML page on one run or several, with the JSON beside it, and returns its path.

    By default it goes into a single run's folder, or else the current one. `notes` are shown at its top. Without
    `force`, it replaces no file but an earlier report.
    """
    opened = distinct_runs(runs)
    page = page_path(out or (opened[0].path if len(opened) == 1 else Path()) / _FILE_NAME, force)
    content = report_content(opened, notes)
    link = partial(_relative_link, page)
    body = render_runs(opened, content, link=link, name=attrgetter("name"), word=in_python, standalone=True)
    return write_page(page, content, _title(opened), body)


def refresh_report(*runs: Run, out: AnyPath | None = None, notes: Sequence[str] = ()) -> None:
    """Like `report`, but only warns on failure, since the training or evaluation has succeeded all the same."""
    try:
        report(*runs, out=out, notes=notes)
    except InputError as error:
        warn(f"The report was not written. {error}")


def _relative_link(page: AnyPath, run: Run) -> str | None:
    target = run.path / _FILE_NAME
    if isinstance(page, Path) and isinstance(target, Path) and target != page and target.is_file():
        return quote(os.path.relpath(target, page.parent))
    return None


def _title(runs: Sequence[Run]) -> str:
    names = [run.record.dataset["name"] or short_paths(run.record.dataset["path"]) for run in runs]
    datasets = ", ".join(dict.fromkeys(names))
    if len(runs) > 1:
        return f"{len(runs)} runs on {datasets}"
    record = runs[0].record
    job = f"{record.job['algorithm']['name']} on {datasets}"
    return f"{record.name}: {job}" if record.name else job
