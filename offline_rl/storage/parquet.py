"""Parquet files that hold plain Arrow types and nothing else."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.errors import InputError


def write_parquet(path: Path, table: pa.Table, row_groups: Sequence[int]) -> str:
    """Writes row groups of exactly the given sizes, and returns the file's SHA-256."""
    text = [field.name for field in table.schema if pa.types.is_string(field.type)]
    with path.open("w+b") as file:
        with pq.ParquetWriter(
            file,
            table.schema,
            compression="zstd",
            use_dictionary=text,
            store_schema=False,
            write_statistics=False,
            write_page_checksum=True,
        ) as writer:
            start = 0
            for rows in row_groups:
                writer.write_table(table.slice(start, rows), row_group_size=rows)
                start += rows
        file.flush()
        os.fsync(file.fileno())
        file.seek(0)
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def open_parquet(path: Path) -> Iterator[pq.ParquetFile]:
    """Opens a file of a dataset version. Failures to read it, in the block too, are errors that name it."""
    try:
        with path.open("rb") as file:
            size = file.seek(0, os.SEEK_END)
            file.seek(max(size - 8, 0))
            tail = file.read()
            footer_bytes = int.from_bytes(tail[:4], "little")
            if tail[4:] != b"PAR1" or footer_bytes + 12 > size:
                raise InputError(f"{path} is cut off or is not Parquet. Restore it, or import the data again.")
            # Arrow runs an extension type's deserialiser as it opens a file, so the raw footer is judged first.
            file.seek(size - 8 - footer_bytes)
            if b"ARROW:schema" in file.read(footer_bytes):
                raise InputError(f"{path} embeds an Arrow schema, which could name code. offline-rl did not write it.")
        with pq.ParquetFile(path, page_checksum_verification=True) as parquet:
            yield parquet
    except InputError:
        raise
    except (OSError, ValueError, KeyError, pa.ArrowException) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it, or import the data again.") from None
