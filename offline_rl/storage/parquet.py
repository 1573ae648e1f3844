"""Reads and writes Parquet files that hold only plain Arrow types."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.errors import InputError
from offline_rl.fs.atomic import staged_file, write_atomically
from offline_rl.fs.paths import AnyPath, open_input

_TAIL_BYTES = 2**16
"""Enough for most footers, so that one request to object storage fetches them."""


def write_parquet(path: AnyPath, table: pa.Table, row_groups: Sequence[int]) -> tuple[str, int]:
    """Writes row groups of exactly the given sizes, and returns the file's SHA-256 and size."""
    if isinstance(path, Path):
        # Not through memory, since one episode of video can take gigabytes.
        with staged_file(path) as staging, staging.open("w+b") as file:
            _write_row_groups(file, table, row_groups)
            size = file.tell()
            file.seek(0)
            return hashlib.file_digest(file, "sha256").hexdigest(), size
    sink = pa.BufferOutputStream()
    _write_row_groups(sink, table, row_groups)
    content = memoryview(sink.getvalue())
    write_atomically(path, content)
    return hashlib.sha256(content).hexdigest(), len(content)


def _write_row_groups(sink: Any, table: pa.Table, row_groups: Sequence[int]) -> None:
    string_columns = [field.name for field in table.schema if pa.types.is_string(field.type)]
    with pq.ParquetWriter(
        sink,
        table.schema,
        compression="zstd",
        use_dictionary=string_columns,
        store_schema=False,
        write_statistics=False,
        write_page_checksum=True,
    ) as writer:
        start = 0
        for rows in row_groups:
            writer.write_table(table.slice(start, rows), row_group_size=rows)
            start += rows


@contextmanager
def open_parquet(path: AnyPath) -> Iterator[pq.ParquetFile]:
    """Opens a file of a dataset version. Read errors, in the block too, become an InputError naming the file."""
    try:
        with open_input(path) as file:
            size = file.size()
            tail = file.read_at(min(size, _TAIL_BYTES), max(size - _TAIL_BYTES, 0))
            footer_size = int.from_bytes(tail[-8:-4], "little") + 8
            if tail[-4:] != b"PAR1" or footer_size + 4 > size:
                raise InputError(f"{path} is cut off or is not Parquet. Restore it, or import the data again.")
            footer = tail[-footer_size:] if footer_size <= len(tail) else file.read_at(footer_size, size - footer_size)
            # Arrow runs an extension type's deserialiser as it opens a file, so the raw footer is checked first.
            if b"ARROW:schema" in footer:
                raise InputError(f"{path} embeds an Arrow schema, which could name code. offline-rl did not write it.")
            metadata = pq.read_metadata(pa.BufferReader(b"PAR1" + footer))
            is_remote = not isinstance(file, pa.OSFile)
            yield pq.ParquetFile(file, metadata=metadata, page_checksum_verification=True, pre_buffer=is_remote)
    except InputError:
        raise
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it, or import the data again.") from None
