"""Excel workbooks. Each worksheet is rewritten as CSV, so that titles, headers and cells are read by the same rules."""

import csv
import tempfile
import warnings
import zipfile
from dataclasses import replace
from datetime import date, time
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import ParseError

from offline_rl.errors import InputError, suggestion
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.size_limits import check_expansion


def worksheets(file: SourceFile, options: ImportOptions, scratch: Path) -> list[SourceFile]:
    """Returns, as CSV files, the worksheet that the options name, or else the visible ones that hold a table."""
    import openpyxl

    try:
        with zipfile.ZipFile(file.path) as archive:
            size = sum(member.file_size for member in archive.filelist)
        check_expansion(file.name, file.path.stat().st_size, size, options.max_expansion)
        with file.path.open("rb") as stream, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False)
            by_title = {worksheet.title: worksheet for worksheet in book.worksheets}
            if options.sheet is not None and options.sheet not in by_title:
                raise InputError(f"{file.name} has no sheet {options.sheet!r}. {suggestion(options.sheet, by_title)}")
            visible = [title for title, worksheet in by_title.items() if worksheet.sheet_state == "visible"]
            paths = {
                title: _as_csv(by_title[title], scratch) for title in ([options.sheet] if options.sheet else visible)
            }
    except InputError:
        raise
    except (OSError, KeyError, ValueError, TypeError, ParseError, zipfile.BadZipFile) as error:
        raise InputError(f"{file.name} is damaged or unreadable ({error}). Save it again.") from None
    tables = {title: path for title, path in paths.items() if path is not None}
    if not tables:
        raise InputError(f"{file.name} has no sheet with a table.")
    return [
        replace(
            file,
            name=f"the sheet {title!r} of {file.name}",
            path=path,
            short_name=file.short_name if len(tables) == 1 else f"{file.short_name}/{title}",
        )
        for title, path in tables.items()
    ]


def _as_csv(worksheet: Any, scratch: Path) -> Path | None:
    """Returns None if the sheet holds no table. The CSV's line numbers equal the sheet's row numbers."""
    # The size that a file claims is often wrong.
    worksheet.reset_dimensions()
    rows = [list(map(_text, row)) for row in worksheet.iter_rows(min_row=1, min_col=1, values_only=True)]
    if sum(sum(map(bool, row)) > 1 for row in rows) < 2:
        return None
    width = max(map(len, rows))
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", newline="", dir=scratch, delete=False) as copy:
        csv.writer(copy).writerows(row + [""] * (width - len(row)) if any(row) else [] for row in rows)
    return Path(copy.name)


def _text(value: Any) -> str:
    if isinstance(value, date | time):
        return value.isoformat()
    return "" if value is None else " ".join(str(value).splitlines())
