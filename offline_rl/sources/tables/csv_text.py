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
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.size_limits import CELL_BYTES, too_large
from offline_rl.sources.tables.encodings import not_in_encoding
from offline_rl.sources.tables.streams import TableStream, with_folder_columns

_SAMPLE_BYTES, _SAMPLE_ROWS, _MOST_TITLE_ROWS = 2**20, 2000, 50
_DELIMITERS = ",;\t|"
_GROUPED = r"[1-9]\d{{0,2}}(?:[{mark} '\x{{a0}}\x{{202f}}]\d{{3}})+"
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_DECIMALS = {
    mark: re.compile(rf"[-+\u2212]?[\d{other} ']*\d{re.escape(mark)}\d+([eE][-+]?\d+)?") for mark, other in (".,", ",.")
}


_Rows = list[tuple[int, list[str]]]
"""Each with its last line."""
_Header = tuple[tuple[int, int], int, list[str], list[list[str]]]
"""How well the delimiter fits, the header's last line, its names, and the rows below it."""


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
    read, place = partial(_read, file, dialect), partial(_place, file.path, dialect, unit)
    return TableStream(file.name, file.short_name, file.path.stat().st_size, read, place=place)


def _place(path: Path, dialect: _Dialect, unit: str, row: int) -> str:
    rows, lines = _line_jumps(path, dialect, path.stat().st_mtime_ns)
    at = bisect_right(rows, row) - 1
    return f"{unit} {lines[at] + row - rows[at]}"


@lru_cache(maxsize=4)
def _line_jumps(path: Path, dialect: _Dialect, modified: int) -> tuple[list[int], list[int]]:
    """The rows that do not start one line below the row before, and their lines. Arrow does not count lines."""
    rows, lines, row = [0], [dialect.lines_before_data + 1], 0
    with path.open(encoding="utf-8", errors="replace", newline="") as stream:
        reader, line = _reader(islice(stream, dialect.lines_before_data, None), dialect.delimiter), lines[0]
        for cells in reader:
            if len(cells) == len(dialect.header):
                if line != lines[-1] + row - rows[-1]:
                    rows.append(row)
                    lines.append(line)
                row += 1
            line = lines[0] + reader.line_num
    return rows, lines


def _reader(lines: Iterable[str], delimiter: str) -> Any:
    csv.field_size_limit(max(csv.field_size_limit(), CELL_BYTES))
    return csv.reader(lines, delimiter=delimiter)


def _sniff(file: SourceFile, options: ImportOptions) -> _Dialect:
    if b"\0" in file.head(_SAMPLE_BYTES):
        raise InputError(f"{file.name} is in no format that can be imported. `datasets import --help` lists them.")
    lines: list[str] = []
    size = 0
    with file.path.open(encoding="utf-8", errors="replace", newline="") as stream:
        while (
            (size < _SAMPLE_BYTES or len(lines) < 3)
            and len(lines) < _SAMPLE_ROWS
            and (line := stream.readline(CELL_BYTES))
        ):
            if len(line) == CELL_BYTES:
                raise too_large(f"Line {len(lines) + 1} of {file.name}", CELL_BYTES)
            lines.append(line)
            size += len(line)
    text, find = "".join(lines).removeprefix("\ufeff"), _find_header if options.header else _number_columns
    candidates = [(found, delimiter) for delimiter in _DELIMITERS if (found := find(_rows(text, delimiter)))]
    # NumPy separates by spaces, but so do the words of a title.
    if not candidates and not set(_DELIMITERS) & set(text) and (found := find(_rows(text, " "))):
        candidates = [(found, " ")] if all(len(row) == len(found[2]) for row in found[3]) else []
    if not candidates:
        raise InputError(
            f"{file.name} has no header of column names, separated by commas, semicolons, tabs or bars. "
            "If it has only rows, pass --no-header, and name the columns by number, as in --column obs=0,1."
        )
    (_, lines_before, header, rows), delimiter = max(candidates, key=lambda pair: pair[0][0])
    return _Dialect(delimiter, lines_before, tuple(header), options.decimal or _decimal_mark(rows, file.name))


def _rows(text: str, delimiter: str) -> _Rows:
    reader = _reader(io.StringIO(text, newline=""), delimiter)
    try:
        return [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except csv.Error:
        return []


def _number_columns(rows: _Rows) -> _Header | None:
    if not rows or (width := len(rows[0][1])) < 2:
        return None
    fit = sum(len(row) == width for _, row in rows), width
    return fit, 0, list(map(str, range(width))), [row for _, row in rows]


def _are_names(cells: list[str]) -> bool:
    """pandas numbers the columns that have no name from 0."""
    numbers = [cell for cell in cells if re.match(r"[-+]?[\d.,]+([eE][-+]?\d+)?$|\[", cell)]
    return len(cells) - len(numbers) >= 2 or (len(numbers) >= 2 and numbers == list(map(str, range(len(numbers)))))


def _find_header(rows: _Rows) -> _Header | None:
    # NumPy writes its header as a comment.
    if rows and re.fullmatch(r"#( .+)?", rows[0][1][0]):
        (line, (first, *others)), *below_it = rows
        is_column = first == "#" and all(len(row) == len(others) + 1 for _, row in below_it[:1])
        rows = rows if is_column else [(line, [first[2:], *others] if first[2:] else others), *below_it]
    widths = Counter(len(row) for _, row in rows if len(row) > 1)
    width = max(widths, key=lambda own: (widths[own], own), default=0)
    for at, (line, row) in enumerate(rows[:_MOST_TITLE_ROWS]):
        named = [cell for cell in row if cell]
        # A spreadsheet pads a title with empty cells to the table's width.
        below = max((sum(map(bool, own)) for _, own in rows[at + 1 : at + _MOST_TITLE_ROWS]), default=0)
        if len(row) > 1 and len(row) >= width - 1 and len(named) >= max(2, below - 1):
            if not _are_names(named):
                return None
            return (widths[len(row)], len(row)), line, row, [own for _, own in rows[at + 1 :]]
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
            "Pass --decimal , or --decimal ."
        )
    return "." if marks == ["."] and with_comma else None


def _with_plain_numbers(column: pa.Array, decimal: str) -> pa.Array:
    """Rewrites the cells that are numbers in the file's style, and leaves the others."""
    thousands, mark = ("," if decimal == "." else "."), re.escape(decimal)
    number = rf"^\s*[-+\x{{2212}}]?(\d*|{_GROUPED.format(mark=thousands)})({mark}\d+)?([eE][-+]?\d+)?\s*$"
    ungrouped = pc.replace_substring_regex(column, rf"[{thousands} '\x{{a0}}\x{{202f}}]", "")
    return pc.if_else(pc.match_substring_regex(column, number), pc.replace_substring(ungrouped, decimal, "."), column)


def _read(file: SourceFile, dialect: _Dialect) -> Iterator[pa.Table]:
    names, ragged = [f"c{number}" for number in range(len(dialect.header))], []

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
                block_size=CELL_BYTES,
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
                yield with_folder_columns(_tidy(batch, dialect), file)
    except (pa.ArrowException, UnicodeError) as error:
        if ragged:
            raise InputError(
                f"{file.name}: a row has {ragged[0].actual_columns} cells where the header has {len(names)}: "
                f"{ragged[0].text[:80]!r}. The file may be cut off, or a cell may need quotes."
            ) from None
        if "straddl" in str(error):
            raise too_large(f"A line of {file.name}", CELL_BYTES) from None
        if "invalid UTF8" in str(error) or isinstance(error, UnicodeError):
            raise not_in_encoding(file, "UTF-8 throughout", error) from None
        if "Empty CSV" not in str(error):
            raise InputError(f"{file.name} cannot be read as CSV: {error}.") from None


def _tidy(batch: pa.RecordBatch, dialect: _Dialect) -> pa.Table:
    columns = batch.columns
    # Files that were joined end to end repeat their header, which is then as good as an empty row.
    first, second = (pc.equal(own, name) for own, name in list(zip(columns, dialect.header, strict=True))[-2:])
    is_numbered = all(name.isdecimal() for name in dialect.header[-2:])
    if not is_numbered and pc.any(repeated := pc.and_(first, second).fill_null(False)).as_py():
        columns = [pc.if_else(repeated, None, own) for own in columns]
    if dialect.decimal is not None:
        columns = [_with_plain_numbers(own, dialect.decimal) for own in columns]
    return pa.table(columns, list(dialect.header))
