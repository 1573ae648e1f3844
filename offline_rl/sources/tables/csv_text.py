"""CSV and TSV files, as people and spreadsheets save them. Every cell is read as text."""

import codecs
import csv
import io
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.limits import CELL_BYTES, too_large
from offline_rl.sources.tables.sheets import Sheet, with_folder_columns

_SAMPLE_BYTES, _SAMPLE_ROWS, _MOST_TITLE_ROWS = 2**20, 2000, 50
_DELIMITERS = ",;\t|"
_GROUPED = r"[1-9]\d{{0,2}}(?:[{mark} '\x{{a0}}\x{{202f}}]\d{{3}})+"
_AMBIGUOUS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_WITH_DECIMALS = {
    mark: re.compile(rf"[-+\u2212]?[\d{other} ']*\d{re.escape(mark)}\d+([eE][-+]?\d+)?") for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class _Dialect:
    encoding: str
    delimiter: str
    lines_before_data: int
    header: list[str]
    decimal: str | None
    """None where no number needs rewriting."""


def csv_sheet(file: SourceFile, decimal: str | None) -> Sheet:
    return Sheet(file.name, file.short_name, file.path.stat().st_size, partial(_read, file, decimal))


def text_encoding(file: SourceFile) -> str:
    head = file.head(_SAMPLE_BYTES)
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if b"\0" in head:
        raise InputError(f"{file.name} is in no format that can be imported. `datasets import --help` lists them.")
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return "cp1252"
    return "utf-8"


def _sniff(file: SourceFile, decimal: str | None) -> _Dialect:
    encoding = text_encoding(file)
    lines: list[str] = []
    size = 0
    with file.path.open(encoding=encoding, errors="replace", newline="") as stream:
        while (
            (size < _SAMPLE_BYTES or len(lines) < 3)
            and len(lines) < _SAMPLE_ROWS
            and (line := stream.readline(CELL_BYTES))
        ):
            if len(line) == CELL_BYTES:
                raise too_large(f"Line {len(lines) + 1} of {file.name}", CELL_BYTES)
            lines.append(line)
            size += len(line)
    csv.field_size_limit(max(csv.field_size_limit(), CELL_BYTES))
    text = "".join(lines).removeprefix("\ufeff")
    candidates = [(found, delimiter) for delimiter in _DELIMITERS if (found := _find_header(text, delimiter))]
    if not candidates:
        raise InputError(f"{file.name} has no header of column names, separated by commas, semicolons, tabs or bars.")
    (_, lines_before, header, rows), delimiter = max(candidates, key=lambda pair: pair[0][0])
    return _Dialect(encoding, delimiter, lines_before, header, decimal or _decimal_mark(rows, file.name))


def _find_header(text: str, delimiter: str) -> tuple[tuple[int, int], int, list[str], list[list[str]]] | None:
    """How well the delimiter fits, the header's last line, its names, and the rows below it."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if any(map(str.strip, row))]
    except csv.Error:
        return None
    widths = Counter(len(row) for _, row in rows if len(row) > 1)
    width = max(widths, key=lambda own: (widths[own], own), default=0)
    for at, (line, row) in enumerate(rows[:_MOST_TITLE_ROWS]):
        named = [cell for cell in row if cell]
        # A spreadsheet pads a title with empty cells to the table's width.
        below = max((sum(map(bool, own)) for _, own in rows[at + 1 : at + _MOST_TITLE_ROWS]), default=0)
        if len(row) > 1 and len(row) >= width - 1 and len(named) >= max(2, below - 1):
            if sum(re.match(r"[-+]?[\d.,]+([eE][-+]?\d+)?$|\[", cell) is None for cell in named) < 2:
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


def _read(file: SourceFile, decimal: str | None) -> Iterator[pa.Table]:
    dialect = _sniff(file, decimal)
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
                encoding=dialect.encoding,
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
        if "Empty CSV" not in str(error):
            raise InputError(f"{file.name} cannot be read as CSV: {error}. Save it in UTF-8.") from None


def _tidy(batch: pa.RecordBatch, dialect: _Dialect) -> pa.Table:
    columns = batch.columns
    # Files that were joined end to end repeat their header, which is then as good as an empty row.
    first, second = (pc.equal(own, name) for own, name in list(zip(columns, dialect.header, strict=True))[-2:])
    if pc.any(repeated := pc.and_(first, second).fill_null(False)).as_py():
        columns = [pc.if_else(repeated, None, own) for own in columns]
    if dialect.decimal is not None:
        columns = [_with_plain_numbers(own, dialect.decimal) for own in columns]
    return pa.table(columns, dialect.header)
