"""A stream of rows from one file, or from a table in memory."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.tables.nested_cells import from_python, with_shape
from offline_rl.sources.untrusted_parquet import HARMLESS_EXTENSIONS, foreign_batches, open_foreign, unknown_extension
from offline_rl.storage.source import FILE_BYTES

BATCH_BYTES = 8 * 2**20
_MOST_BATCH_ROWS = 100_000


@dataclass(frozen=True)
class TableStream:
    name: str
    short_name: str
    nbytes: int
    """About how large it is in memory."""
    read: Callable[[], Iterator[pa.Table]]
    first_row: int = 0
    """Above 0 for the later pieces of a large file."""
    place: Callable[[int], str] = "row {}".format
    """What the user's editor calls a row."""

    def locate(self, row: int) -> str:
        return f"{self.place(row)} of {self.name}"


@dataclass(frozen=True)
class ArrayStream(TableStream):
    """Named arrays. Their types are the user's choice and are kept, and episodes are numbered in the rows' order."""

    rows: int = 0
    id_prefix: str = ""


def parquet_streams(file: SourceFile) -> list[TableStream]:
    """A large file is split at its row groups, to be read side by side."""
    with open_foreign(file.path, file.name) as (parquet, _):
        groups = [parquet.metadata.row_group(number) for number in range(parquet.num_row_groups)]
    # Encoded sizes can be far below decoded ones, so the number of values counts too.
    sizes = [
        max(group.total_byte_size, 4 * sum(group.column(at).num_values for at in range(group.num_columns)))
        for group in groups
    ]
    rows, runs = np.cumsum([0, *(group.num_rows for group in groups)]), (np.cumsum(sizes) - sizes) // (4 * FILE_BYTES)
    batch_rows = int(np.clip(BATCH_BYTES * rows[-1] // max(sum(sizes), 1), 1, _MOST_BATCH_ROWS))
    pieces = [np.flatnonzero(runs == run).tolist() for run in np.unique(runs)]
    return [
        TableStream(
            file.name,
            file.short_name,
            sum(sizes[at] for at in own),
            partial(_read_parquet, file, own, batch_rows),
            int(rows[own[0]]),
        )
        for own in pieces
    ]


def _read_parquet(file: SourceFile, row_groups: list[int], batch_rows: int) -> Iterator[pa.Table]:
    with open_foreign(file.path, file.name) as (parquet, shapes):
        for batch in parquet.iter_batches(batch_rows, row_groups, use_threads=False):
            yield with_folder_columns(_shaped(batch, shapes), file)


def _shaped(batch: pa.RecordBatch, shapes: Mapping[str, tuple[int, ...]]) -> pa.Table:
    columns = zip(batch.schema.names, batch.columns, strict=True)
    shaped = [with_shape(column, shapes[name]) if name in shapes else column for name, column in columns]
    return pa.table(shaped, batch.schema.names)


def arrow_stream(file: SourceFile) -> TableStream:
    return TableStream(file.name, file.short_name, file.path.stat().st_size, partial(_read_arrow, file))


def _read_arrow(file: SourceFile) -> Iterator[pa.Table]:
    for batch, shapes in foreign_batches(file.path, file.name):
        rows = int(np.clip(BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1, _MOST_BATCH_ROWS))
        for start in range(0, len(batch), rows):
            yield with_folder_columns(_shaped(batch.slice(start, rows), shapes), file)


def with_folder_columns(table: pa.Table, file: SourceFile) -> pa.Table:
    """Hive and Spark keep a partitioning column in the folders' names, as `site=north/`."""
    for folder in PurePosixPath(file.short_name).parent.parts:
        name, equals, value = unquote(folder).partition("=")
        if equals and name not in table.column_names:
            table = table.append_column(name, pa.repeat(value, len(table)))
    return table


def frame_tables(frame: Any) -> Iterator[pa.Table]:
    """A pandas DataFrame, with an index that is named or holds times as a column."""
    if frame.index.dtype.kind == "M" and frame.index.name is None and "time" not in frame:
        frame = frame.rename_axis("time")
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    for start in range(0, len(frame), _MOST_BATCH_ROWS):
        part = frame.iloc[start : start + _MOST_BATCH_ROWS]
        columns = [
            from_python(own.where(own.notna(), None).tolist(), repr(name)) if own.dtype == object else _typed(own, name)
            for name, own in part.items()
        ]
        yield pa.table(columns, [str(name) for name in part.columns])


def _typed(column: Any, name: object) -> pa.Array:
    try:
        return pa.array(column)
    except (pa.ArrowException, TypeError):
        raise InputError(f"The column {name!r} has the type {column.dtype}. Convert or drop it.") from None


def spooled_stream(tables: Iterable[pa.Table], name: str, scratch: Path) -> TableStream:
    """Puts tables from memory on disk, where any worker can read them."""
    paths: list[Path] = []
    for table in tables:
        plain = pa.table(
            [_plain(own, column, name) for column, own in zip(table.column_names, table.columns, strict=True)],
            table.column_names,
        )
        paths.append(scratch / f"table-{uuid.uuid4().hex}.arrow")
        with pa.ipc.new_stream(str(paths[-1]), plain.schema) as writer:
            writer.write_table(plain, max(1, BATCH_BYTES * len(plain) // max(plain.nbytes, 1)))
    return TableStream(name, "table", sum(path.stat().st_size for path in paths), partial(_read_spooled, paths))


def _plain(column: pa.ChunkedArray, name: str, table: str) -> pa.ChunkedArray | pa.Array:
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    if column.type.extension_name not in HARMLESS_EXTENSIONS:
        raise unknown_extension(table, name, column.type.extension_name)
    return with_shape(column.combine_chunks().storage, tuple(getattr(column.type, "shape", ())))


def _read_spooled(paths: list[Path]) -> Iterator[pa.Table]:
    for path in paths:
        with pa.OSFile(str(path)) as file:
            yield from (pa.table(batch) for batch in pa.ipc.open_stream(file))
