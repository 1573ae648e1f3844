"""Writes a self-contained HTML page, with its numbers as JSON beside it."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from importlib.resources import files
from typing import Any

import jinja2

from offline_rl.config.job_file import dump_job
from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.evaluation.off_policy.results import GAIN_TITLES, TITLES
from offline_rl.formatting import number, sentence
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, locate, open_input
from offline_rl.secret_redaction import hide_in_document

_REPORT_MARKER = {"offline_rl_report": 1}


def page_path(out: AnyPath | str, force: bool) -> AnyPath:
    """Resolves and checks a report's path. Without `force`, only an earlier report may be overwritten."""
    page = locate(out).resolve()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"A report is written to a file whose name ends in .html, not to {page}.")
    # An earlier report is recognised by its first bytes.
    head = files("offline_rl.reports").joinpath("templates/page.html").read_bytes().partition(b"<title>")[0]
    for path, signature in ((page, head), (page.with_suffix(".json"), json.dumps(_REPORT_MARKER)[:-1].encode())):
        if path.is_file() and not force:
            with open_input(path) as file:
                if file.read(len(signature)) != signature:
                    raise InputError(
                        f"That would overwrite {path}, which is no report. Choose another name, or pass "
                        f"{cure(force=True)}."
                    )
    return page


def write_page(page: AnyPath, content: Mapping[str, Any], render: Callable[[Mapping[str, Any]], str]) -> AnyPath:
    content = hide_in_document(content)
    html = render(content)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, html)
        write_atomically(page.with_suffix(".json"), json.dumps({**_REPORT_MARKER, **content}))
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {page}: {error.strerror}.") from None
    return page


def render_template(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> jinja2.Environment:
    # matplotlib is slow to import, and nothing needs it before a run has ended.
    from offline_rl.reports.charts import colour

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("offline_rl.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"number": number, "sentence": sentence, "colour": colour, "yaml": dump_job}
    environment.globals |= {"titles": TITLES, "gain_titles": GAIN_TITLES}
    return environment
