"""Writes a self-contained HTML page, with its numbers as JSON beside it."""

import json
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import jinja2

from offline_rl.errors import InputError
from offline_rl.estimation.results import GAIN_TITLES, TITLES
from offline_rl.formatting import number, sentence
from offline_rl.runs.job_file import dump_job
from offline_rl.storage.atomic import write_atomically
from offline_rl.storage.paths import AnyPath, locate, open_input

_MARK = {"offline_rl_report": 1}


def write_page(out: AnyPath | str, content: Mapping[str, Any], render: Callable[[Mapping[str, Any]], str]) -> AnyPath:
    page = locate(out).resolve()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"A report is written to a file whose name ends in .html, not to {page}.")
    if (numbers := page.with_suffix(".json")).is_file():
        with open_input(numbers) as file:
            if not file.read(64).startswith(json.dumps(_MARK)[:-1].encode()):
                raise InputError(
                    f"The report's numbers would overwrite {numbers}, which is no report. Choose another name."
                )
    html = render(content)
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, html)
        write_atomically(numbers, json.dumps({**_MARK, **content}))
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {page}: {error.strerror}.") from None
    return page


def fill(template: str, **values: Any) -> str:
    return _templates().get_template(template).render(values)


@cache
def _templates() -> jinja2.Environment:
    # matplotlib is slow to import, and nothing needs it before a run has ended.
    from offline_rl.reports.charts import colour

    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("offline_rl.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    pages.filters |= {"number": number, "sentence": sentence, "colour": colour, "yaml": dump_job}
    pages.globals |= {"titles": TITLES, "gain_titles": GAIN_TITLES}
    return pages
