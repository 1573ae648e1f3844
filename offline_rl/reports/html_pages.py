"""Writes a self-contained HTML page, with its numbers as JSON beside it."""

import base64
import hashlib
import json
from collections.abc import Mapping
from functools import cache
from typing import Any

from markupsafe import Markup

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.fs.atomic import write_atomically
from offline_rl.fs.paths import AnyPath, locate, open_input
from offline_rl.reports.templating import STATIC, render_template

_REPORT_MARKER = {"offline_rl_report": 1}
_PAGE_START = b"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'"""
"""The first bytes of every release's reports, by which they are recognised."""


def page_path(out: AnyPath | str, force: bool) -> AnyPath:
    """Resolves and checks a report's path. Without `force`, only an earlier report may be overwritten."""
    page = locate(out).resolve()
    if page.suffix.lower() not in (".html", ".htm") or page.is_dir():
        raise InputError(f"A report is written to a file whose name ends in .html, not to {page}.")
    for path, signature in ((page, _PAGE_START), (page.with_suffix(".json"), json.dumps(_REPORT_MARKER)[:-1].encode())):
        if path.is_file() and not force:
            with open_input(path) as file:
                if file.read(len(signature)) != signature:
                    raise InputError(
                        f"That would overwrite {path}, which is no report. Choose another name, or pass "
                        f"{cure(force=True)}."
                    )
    return page


def write_page(page: AnyPath, content: Mapping[str, Any], title: str, body: Markup) -> AnyPath:
    html = render_template("page.html", title=title, body=body, **_inlined_files())
    try:
        page.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(page, str(html))
        write_atomically(page.with_suffix(".json"), json.dumps({**_REPORT_MARKER, **content}))
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"Cannot write {page}: {error.strerror}.") from None
    return page


@cache
def _inlined_files() -> dict[str, Any]:
    style, *scripts = (
        Markup((STATIC / name).read_text(encoding="utf-8")) for name in ("report.css", "chart.umd.min.js", "charts.js")
    )
    hashes = [base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts]
    return {"style": style, "scripts": scripts, "script_hashes": hashes}
