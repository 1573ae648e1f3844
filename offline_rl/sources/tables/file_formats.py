"""Opens a file of any tabular format as streams of rows."""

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
    """Returns the file's streams, and warnings."""
    if container == "parquet":
        return parquet_streams(file), []
    if container == "arrow":
        return [arrow_stream(file)], []
    if container == "xlsx":
        return [csv_stream(worksheet, options, "row") for worksheet in worksheets(file, options, scratch)], []

    def open_text(file: SourceFile, encoding: str | None) -> tuple[TableStream, list[str]]:
        text, warnings = as_utf8(file, encoding, scratch)
        is_json = options.format in ("json", "jsonl") or (options.format is None and looks_like_json(text))
        return json_stream(text) if is_json else csv_stream(text, options), warnings

    stream, warnings = open_text(file, options.encoding)
    if file.stored_bytes:
        imported_stream, _ = open_text(_imported_prefix(file, scratch), options.encoding)
        skipped = sum(map(len, imported_stream.read()))
        stream = replace(stream, read=partial(_skip_rows, stream.read, skipped), first_row=skipped)
        warnings.append(f"Rows at the start of {file.name} that are stored already, and were left out: {skipped:,}.")
    return [stream], warnings


def _imported_prefix(file: SourceFile, scratch: Path) -> SourceFile:
    """Copies the leading bytes that an earlier import took, so that their rows can be counted."""
    with file.path.open("rb") as stream, tempfile.NamedTemporaryFile(dir=scratch, delete=False) as copy:
        while chunk := stream.read(min(file.stored_bytes - stream.tell(), _CHUNK_BYTES)):
            copy.write(chunk)
    return replace(file, path=Path(copy.name))


def _skip_rows(read: Callable[[], Iterator[pa.Table]], rows: int) -> Iterator[pa.Table]:
    for table in read():
        if len(table) > rows:
            yield table[rows:]
        rows = max(rows - len(table), 0)
