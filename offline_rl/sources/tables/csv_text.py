"""CSV and TSV files, as people and spreadsheets save them. Every cell is read as text."""

import csv
import io
import re
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl.cures import cure
from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.size_limits import MAX_CELL_BYTES, too_large
from offline_rl.sources.tables.encodings import not_in_encoding
from offline_rl.sources.tables.streams import TableStream, with_folder_columns

_SAMPLE_BYTES = 2**20
_SAMPLE_ROWS = 2000
_MAX_TITLE_ROWS = 50
_DELIMITERS = ",;\t|"
_GROUPED = r"[1-9]\d{{0,2}}(?:[{mark} '\x{{a0}}\x{{202f}}]\d{{3}})+"
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_DECIMALS = {
    mark: re.compile(rf"[-+\u2212]?[\d{other} ']*\d{re.escape(mark)}\d+([eE][-+]?\d+)?") for mark, other in (".,", ",.")
}


_Rows = list[tuple[int, list[str]]]
"""Each row's cells, after the number of the line on which it ends."""


class _Header(NamedTuple):
    fit: tuple[int, int]
    """How well the delimiter fits: the number of rows with the header's width, then that width."""
    last_line: int
    names: list[str]
    rows_below: list[list[str]]


@dataclass(frozen=True)
class _Dialect:
    delimiter: str
    lines_before_data: int
    header: tuple[str, ...]
    decimal: str | None
    """None where no number needs rewriting."""


def csv_stream(file: SourceFile, options: ImportOptions, unit: str = "line") -> TableStream:
    """The file must be in UTF-8."""
    dialect = _sniff(file, options)
    read = partial(_read, file, dialect)
    describe_row = partial(_describe_row, file.path, dialect, unit)
    return TableStream(file.name, file.short_name, file.path.stat().st_size, read, describe_row=describe_row)


def _describe_row(path: Path, dialect: _Dialect, unit: str, row: int) -> str:
    rows, lines = _line_jumps(path, dialect, path.stat().st_mtime_ns)
    jump = bisect_right(rows, row) - 1
    return f"{unit} {lines[jump] + row - rows[jump]}"


@lru_cache(maxsize=4)
def _line_jumps(path: Path, dialect: _Dialect, modified: int) -> tuple[list[int], list[int]]:
    """Returns the rows that do not start one line below the previous row, and their line numbers.

    Arrow does not count lines. `modified` only keys the cache.
    """
    first_line = dialect.lines_before_data + 1
    rows, lines = [0], [first_line]
    row, line = 0, first_line
    with path.open(encoding="utf-8", errors="replace", newline="") as stream:
        reader = _csv_reader(islice(stream, dialect.lines_before_data, None), dialect.delimiter)
        for cells in reader:
            if len(cells) == len(dialect.header):
                if line != lines[-1] + row - rows[-1]:
                    rows.append(row)
                    lines.append(line)
                row += 1
            line = first_line + reader.line_num
    return rows, lines


def _csv_reader(lines: Iterable[str], delimiter: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_CELL_BYTES))
    return csv.reader(lines, delimiter=delimiter)


def _sniff(file: SourceFile, options: ImportOptions) -> _Dialect:
    if b"\0" in file.head(_SAMPLE_BYTES):
        raise InputError(f"{file.name} is in no format that can be imported. Save the table as CSV or Parquet.")
    lines: list[str] = []
    size = 0
    with file.path.open(encoding="utf-8", errors="replace", newline="") as stream:
        while (
            (size < _SAMPLE_BYTES or len(lines) < 3)
            and len(lines) < _SAMPLE_ROWS
            and (line := stream.readline(MAX_CELL_BYTES))
        ):
            if len(line) == MAX_CELL_BYTES:
                raise too_large(f"Line {len(lines) + 1} of {file.name}", MAX_CELL_BYTES)
            lines.append(line)
            size += len(line)
    text = "".join(lines).removeprefix("\ufeff")
    find = _find_header if options.header else _number_columns
    candidates = {}
    for delimiter in _DELIMITERS:
        if header := find(_parse_rows(text, delimiter)):
            candidates[delimiter] = header
    # NumPy separates by spaces, but so do the words of a title.
    if not candidates and not set(_DELIMITERS) & set(text):
        header = find(_parse_rows(text, " "))
        if header and all(len(row) == len(header.names) for row in header.rows_below):
            candidates[" "] = header
    if not candidates:
        raise InputError(
            f"{file.name} has no header of column names, separated by commas, semicolons, tabs or bars. "
            f"If it has only rows, pass {cure(header=False)}. The columns are then called 0, 1, 2 and so on."
        )
    delimiter, best = max(candidates.items(), key=lambda pair: pair[1].fit)
    decimal = options.decimal or _decimal_mark(best.rows_below, file.name)
    return _Dialect(delimiter, best.last_line, tuple(best.names), decimal)


def _parse_rows(text: str, delimiter: str) -> _Rows:
    reader = _csv_reader(io.StringIO(text, newline=""), delimiter)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except csv.Error:
        return []


def _number_columns(rows: _Rows) -> _Header | None:
    if not rows or (width := len(rows[0][1])) < 2:
        return None
    fit = sum(len(row) == width for _, row in rows), width
    return _Header(fit, 0, list(map(str, range(width))), [row for _, row in rows])


def _are_names(cells: list[str]) -> bool:
    """Whether the cells can be a header. 0, 1, 2 and so on can: pandas numbers unnamed columns so."""
    numbers = [cell for cell in cells if re.match(r"[-+]?[\d.,]+([eE][-+]?\d+)?$|\[", cell)]
    return len(cells) - len(numbers) >= 2 or (len(numbers) >= 2 and numbers == list(map(str, range(len(numbers)))))


def _find_header(rows: _Rows) -> _Header | None:
    # NumPy writes its header as a comment.
    if rows and re.fullmatch(r"#( .+)?", rows[0][1][0]):
        (line, (first, *others)), *rest = rows
        is_column = first == "#" and all(len(row) == len(others) + 1 for _, row in rest[:1])
        if not is_column:
            names = [first[2:], *others] if first[2:] else others
            rows = [(line, names), *rest]
    widths = Counter(len(row) for _, row in rows if len(row) > 1)
    width = max(widths, key=lambda size: (widths[size], size), default=0)
    for index, (line, row) in enumerate(rows[:_MAX_TITLE_ROWS]):
        named = [cell for cell in row if cell]
        # A spreadsheet pads a title with empty cells to the table's width.
        following = rows[index + 1 : index + _MAX_TITLE_ROWS]
        filled_below = max((sum(map(bool, cells)) for _, cells in following), default=0)
        if len(row) > 1 and len(row) >= width - 1 and len(named) >= max(2, filled_below - 1):
            if not _are_names(named):
                return None
            return _Header((widths[len(row)], len(row)), line, row, [cells for _, cells in rows[index + 1 :]])
    return None


def _decimal_mark(rows: list[list[str]], name: str) -> str | None:
    cells = {cell for row in rows for cell in row}
    unclear = {cell for cell in cells if _AMBIGUOUS.fullmatch(cell)}
    marks = [mark for mark, pattern in _WITH_DECIMALS.items() if any(map(pattern.fullmatch, cells - unclear))]
    with_comma = [cell for cell in cells if re.fullmatch(r"[-+]?\d[\d.,]*,\d[\d.,]*", cell)]
    if marks == [","]:
        return ","
    if with_comma and not marks and unclear.intersection(with_comma):
        raise InputError(
            f"{name}: the comma in {min(unclear.intersection(with_comma))!r} could mark decimals or thousands. "
            f"If it marks decimals, pass {cure(decimal=',')}, and otherwise {cure(decimal='.')}."
        )
    return "." if marks == ["."] and with_comma else None


def _with_plain_numbers(column: pa.Array, decimal: str) -> pa.Array:
    """Rewrites the cells that are numbers in the file's style, and leaves the others."""
    thousands = "," if decimal == "." else "."
    mark = re.escape(decimal)
    number = rf"^\s*[-+\x{{2212}}]?(\d*|{_GROUPED.format(mark=thousands)})({mark}\d+)?([eE][-+]?\d+)?\s*$"
    ungrouped = pc.replace_substring_regex(column, rf"[{thousands} '\x{{a0}}\x{{202f}}]", "")
    return pc.if_else(pc.match_substring_regex(column, number), pc.replace_substring(ungrouped, decimal, "."), column)


def _read(file: SourceFile, dialect: _Dialect) -> Iterator[pa.Table]:
    names = [f"c{index}" for index in range(len(dialect.header))]
    ragged = []

    def skip_if_blank(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(f' \t"\x1a{dialect.delimiter}'):
            return "skip"
        ragged.append(row)
        return "error"

    try:
        with pyarrow.csv.open_csv(
            pa.OSFile(str(file.path)),
            pyarrow.csv.ReadOptions(
                use_threads=False,
                block_size=MAX_CELL_BYTES,
                skip_rows=dialect.lines_before_data,
                column_names=names,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter, newlines_in_values=True, invalid_row_handler=skip_if_blank
            ),
            pyarrow.csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()), null_values=[""], strings_can_be_null=True
            ),
        ) as reader:
            for batch in reader:
                yield with_folder_columns(_clean_batch(batch, dialect), file)
    except (pa.ArrowException, UnicodeError) as error:
        if ragged:
            raise InputError(
                f"{file.name}: a row has {ragged[0].actual_columns} cells where the header has {len(names)}: "
                f"{ragged[0].text[:80]!r}. The file may be cut off, or a cell may need quotes."
            ) from None
        if "straddl" in str(error):
            raise too_large(f"A line of {file.name}", MAX_CELL_BYTES) from None
        if "invalid UTF8" in str(error) or isinstance(error, UnicodeError):
            raise not_in_encoding(file, "UTF-8 throughout", error) from None
        if "Empty CSV" not in str(error):
            raise InputError(f"{file.name} cannot be read as CSV: {error}.") from None


def _clean_batch(batch: pa.RecordBatch, dialect: _Dialect) -> pa.Table:
    columns = batch.columns
    # Files that were joined end to end repeat their header, which is blanked so that it is skipped.
    first, second = (pc.equal(column, name) for column, name in list(zip(columns, dialect.header, strict=True))[-2:])
    is_numbered = all(name.isdecimal() for name in dialect.header[-2:])
    if not is_numbered:
        repeated = pc.and_(first, second).fill_null(False)
        if pc.any(repeated).as_py():
            columns = [pc.if_else(repeated, None, column) for column in columns]
    if dialect.decimal is not None:
        columns = [_with_plain_numbers(column, dialect.decimal) for column in columns]
    return pa.table(columns, list(dialect.header))
