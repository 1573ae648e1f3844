"""From a file of any of the tabular formats to its streams of rows."""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import pyarrow as pa

from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.tables.csv_text import csv_stream
from offline_rl.sources.tables.encodings import as_utf8
from offline_rl.sources.tables.json_text import json_stream, looks_like_json
from offline_rl.sources.tables.streams import TableStream, arrow_stream, parquet_streams
from offline_rl.sources.tables.workbook import worksheets

_CHUNK_BYTES = 2**20


def open_streams(
    file: SourceFile, container: str, options: ImportOptions, scratch: Path
) -> tuple[list[TableStream], list[str]]:
    """With warnings."""
    if container == "parquet":
        return parquet_streams(file), []
    if container == "arrow":
        return [arrow_stream(file)], []
    if container == "xlsx":
        return [csv_stream(sheet, options, "row") for sheet in worksheets(file, options, scratch)], []

    def text_sheet(file: SourceFile, encoding: str | None) -> tuple[TableStream, list[str]]:
        text, warnings = as_utf8(file, encoding, scratch)
        is_json = options.format in ("json", "jsonl") or (options.format is None and looks_like_json(text))
        return json_stream(text) if is_json else csv_stream(text, options), warnings

    sheet, warnings = text_sheet(file, options.encoding)
    if file.stored_bytes:
        stored = sum(map(len, text_sheet(_stored_start(file, scratch), options.encoding)[0].read()))
        sheet = replace(sheet, read=partial(_after, sheet.read, stored), first_row=stored)
        warnings.append(f"Rows at the start of {file.name} that are stored already, and were left out: {stored:,}.")
    return [sheet], warnings


def _stored_start(file: SourceFile, scratch: Path) -> SourceFile:
    with file.path.open("rb") as stream, tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        while chunk := stream.read(min(file.stored_bytes - stream.tell(), _CHUNK_BYTES)):
            copy.write(chunk)
    return replace(file, path=Path(copy.name))


def _after(read: Callable[[], Iterator[pa.Table]], rows: int) -> Iterator[pa.Table]:
    for table in read():
        if len(table) > rows:
            yield table[rows:]
        rows = max(rows - len(table), 0)
