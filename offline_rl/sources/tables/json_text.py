"""JSON Lines, and JSON arrays of rows."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any

import pyarrow as pa

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.size_limits import MAX_CELL_BYTES, MAX_JSON_ARRAY_BYTES, too_deep, too_large
from offline_rl.sources.tables.nested_cells import from_python
from offline_rl.sources.tables.streams import BATCH_BYTES, TableStream, with_folder_columns

_ROWS_NOT_COLUMNS = "Save one object for each row, as pandas' to_json(orient='records') does."


def _leading_bytes(file: SourceFile) -> bytes:
    return file.head(4096).removeprefix(b"\xef\xbb\xbf").lstrip()


def looks_like_json(file: SourceFile) -> bool:
    return re.match(rb"\{|\[\s*[{\[]", _leading_bytes(file)) is not None


def json_stream(file: SourceFile) -> TableStream:
    size = file.path.stat().st_size
    if _leading_bytes(file).startswith(b"["):
        return TableStream(file.name, file.short_name, size, partial(_read_array, file))
    return TableStream(
        file.name, file.short_name, size, partial(_read_lines, file), describe_row=partial(_line_of, file)
    )


def _parse_json(text: bytes, where: str) -> Any:
    try:
        return json.loads(text)
    except RecursionError:
        raise too_deep(where) from None
    except ValueError as error:
        raise InputError(f"{where} is not JSON ({error}). Give one object per line, or an array of them.") from None


def json_lines(file: SourceFile, limit: int) -> Iterator[tuple[dict[str, Any], int]]:
    """Yields each line's object, and the line's size in bytes."""
    with file.path.open("rb") as stream:
        for line_number, line in enumerate(iter(partial(stream.readline, limit + 1), b""), 1):
            where = f"Line {line_number} of {file.name}"
            if len(line) > limit:
                raise too_large(where, limit)
            if not line.strip():
                continue
            record = _parse_json(line, where)
            if not isinstance(record, dict):
                raise InputError(f"{where} is a {type(record).__name__}. JSON Lines has one object per line.")
            yield record, len(line)


def _line_of(file: SourceFile, row: int) -> str:
    with file.path.open("rb") as stream:
        line_numbers = (line_number for line_number, line in enumerate(stream, 1) if line.strip())
        return f"line {next(islice(line_numbers, row, None))}"


def _read_lines(file: SourceFile) -> Iterator[pa.Table]:
    first_records = [record for record, _ in islice(json_lines(file, MAX_CELL_BYTES), 2)]
    if len(first_records) == 1 and all(isinstance(value, list | dict) for value in first_records[0].values()):
        raise InputError(f"{file.name} is one object that holds whole columns or tables. {_ROWS_NOT_COLUMNS}")
    return _tables(json_lines(file, MAX_CELL_BYTES), file)


def _read_array(file: SourceFile) -> Iterator[pa.Table]:
    if (size := file.path.stat().st_size) > MAX_JSON_ARRAY_BYTES:
        raise too_large(f"{file.name}, a JSON array that must be read whole,", MAX_JSON_ARRAY_BYTES)
    records = _parse_json(file.path.read_bytes(), file.name)
    if not all(isinstance(record, dict) for record in records):
        raise InputError(f"{file.name} is an array of something other than objects. {_ROWS_NOT_COLUMNS}")
    return _tables(((record, size // len(records)) for record in records), file)


def _tables(sized_records: Iterable[tuple[dict[str, Any], int]], file: SourceFile) -> Iterator[pa.Table]:
    records = []
    total_bytes = 0
    for record, size in sized_records:
        records.append(record)
        total_bytes += size
        if total_bytes >= BATCH_BYTES:
            yield with_folder_columns(_table(records, file.name), file)
            records = []
            total_bytes = 0
    if records:
        yield with_folder_columns(_table(records, file.name), file)


def _table(records: Sequence[Mapping[str, Any]], where: str) -> pa.Table:
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: from_python([row.get(name) for row in records], f"{name!r} in {where}") for name in names})
