"""Streams of rows, each from one file or from a table in memory."""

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
from offline_rl.sources.untrusted_parquet import (
    HARMLESS_EXTENSIONS,
    open_untrusted_parquet,
    unknown_extension,
    untrusted_arrow_batches,
)
from offline_rl.storage.source_interface import FILE_BYTES

BATCH_BYTES = 8 * 2**20
_MAX_BATCH_ROWS = 100_000


@dataclass(frozen=True)
class TableStream:
    name: str
    short_name: str
    nbytes: int
    """Its approximate size in memory."""
    read: Callable[[], Iterator[pa.Table]]
    first_row: int = 0
    """Above 0 for the later pieces of a large file."""
    describe_row: Callable[[int], str] = "row {}".format
    """Names a row as the user's editor would, such as `line 7`."""

    def locate(self, row: int) -> str:
        return f"{self.describe_row(row)} of {self.name}"


@dataclass(frozen=True)
class ArrayStream(TableStream):
    """A stream from named arrays. Their dtypes are kept, and episodes are numbered in row order."""

    rows: int = 0
    id_prefix: str = ""


def parquet_streams(file: SourceFile) -> list[TableStream]:
    """A large file is split at its row groups, so that the pieces can be read in parallel."""
    with open_untrusted_parquet(file.path, file.name) as (parquet, _):
        groups = [parquet.metadata.row_group(index) for index in range(parquet.num_row_groups)]
    # Encoded sizes can be far below decoded ones, so the number of values counts too.
    sizes = [
        max(group.total_byte_size, 4 * sum(group.column(index).num_values for index in range(group.num_columns)))
        for group in groups
    ]
    row_offsets = np.cumsum([0, *(group.num_rows for group in groups)])
    piece_of_group = (np.cumsum(sizes) - sizes) // (4 * FILE_BYTES)
    batch_rows = int(np.clip(BATCH_BYTES * row_offsets[-1] // max(sum(sizes), 1), 1, _MAX_BATCH_ROWS))
    pieces = [np.flatnonzero(piece_of_group == piece).tolist() for piece in np.unique(piece_of_group)]
    return [
        TableStream(
            file.name,
            file.short_name,
            sum(sizes[index] for index in row_groups),
            partial(_read_parquet, file, row_groups, batch_rows),
            int(row_offsets[row_groups[0]]),
        )
        for row_groups in pieces
    ]


def _read_parquet(file: SourceFile, row_groups: list[int], batch_rows: int) -> Iterator[pa.Table]:
    with open_untrusted_parquet(file.path, file.name) as (parquet, shapes):
        for batch in parquet.iter_batches(batch_rows, row_groups, use_threads=False):
            yield with_folder_columns(_with_tensor_shapes(batch, shapes), file)


def _with_tensor_shapes(batch: pa.RecordBatch, shapes: Mapping[str, tuple[int, ...]]) -> pa.Table:
    columns = zip(batch.schema.names, batch.columns, strict=True)
    shaped = [with_shape(column, shapes[name]) if name in shapes else column for name, column in columns]
    return pa.table(shaped, batch.schema.names)


def arrow_stream(file: SourceFile) -> TableStream:
    return TableStream(file.name, file.short_name, file.path.stat().st_size, partial(_read_arrow, file))


def _read_arrow(file: SourceFile) -> Iterator[pa.Table]:
    for batch, shapes in untrusted_arrow_batches(file.path, file.name):
        rows = int(np.clip(BATCH_BYTES * len(batch) // max(batch.nbytes, 1), 1, _MAX_BATCH_ROWS))
        for start in range(0, len(batch), rows):
            yield with_folder_columns(_with_tensor_shapes(batch.slice(start, rows), shapes), file)


def with_folder_columns(table: pa.Table, file: SourceFile) -> pa.Table:
    """Hive and Spark keep a partitioning column in the folders' names, as `site=north/`."""
    for folder in PurePosixPath(file.short_name).parent.parts:
        name, equals, value = unquote(folder).partition("=")
        if equals and name not in table.column_names:
            table = table.append_column(name, pa.repeat(value, len(table)))
    return table


def frame_tables(frame: Any) -> Iterator[pa.Table]:
    """Yields a pandas DataFrame as Arrow tables. An index that is named, or holds times, becomes a column."""
    if frame.index.dtype.kind == "M" and frame.index.name is None and "time" not in frame:
        frame = frame.rename_axis("time")
    if levels := [name for name in frame.index.names if name is not None and name not in frame]:
        frame = frame.reset_index(levels)
    for start in range(0, len(frame), _MAX_BATCH_ROWS):
        chunk = frame.iloc[start : start + _MAX_BATCH_ROWS]
        columns = [_series_to_arrow(series, name) for name, series in chunk.items()]
        yield pa.table(columns, [str(name) for name in chunk.columns])


def _series_to_arrow(series: Any, name: object) -> pa.Array:
    if series.dtype == object:
        return from_python(series.where(series.notna(), None).tolist(), repr(name))
    try:
        return pa.array(series)
    except (pa.ArrowException, TypeError):
        raise InputError(f"The column {name!r} has the type {series.dtype}. Convert or drop it.") from None


def spooled_stream(tables: Iterable[pa.Table], name: str, scratch: Path) -> TableStream:
    """Puts tables from memory on disk, where any worker can read them."""
    paths: list[Path] = []
    for table in tables:
        columns = zip(table.column_names, table.columns, strict=True)
        plain = pa.table(
            [_without_extension_type(column, column_name, name) for column_name, column in columns], table.column_names
        )
        paths.append(scratch / f"table-{uuid.uuid4().hex}.arrow")
        with pa.ipc.new_stream(str(paths[-1]), plain.schema) as writer:
            writer.write_table(plain, max(1, BATCH_BYTES * len(plain) // max(plain.nbytes, 1)))
    return TableStream(name, "table", sum(path.stat().st_size for path in paths), partial(_read_spooled, paths))


def _without_extension_type(column: pa.ChunkedArray, name: str, table: str) -> pa.ChunkedArray | pa.Array:
    if not isinstance(column.type, pa.BaseExtensionType):
        return column
    if column.type.extension_name not in HARMLESS_EXTENSIONS:
        raise unknown_extension(table, name, column.type.extension_name)
    return with_shape(column.combine_chunks().storage, tuple(getattr(column.type, "shape", ())))


def _read_spooled(paths: list[Path]) -> Iterator[pa.Table]:
    for path in paths:
        with pa.OSFile(str(path)) as file:
            yield from (pa.table(batch) for batch in pa.ipc.open_stream(file))
