"""Opens untrusted Parquet and Arrow files.

Arrow runs an extension type's deserialiser as it opens a file, and some of those unpickle. So the Arrow schema that a
file embeds is hidden from Arrow, and checked here with its extension markers renamed so that Arrow ignores them.
"""

import base64
import json
import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from offline_rl.errors import InputError

_EXTENSION = b"ARROW:extension:name"
_INERT_EXTENSION = b"INERT:extension:name"
_TENSOR_EXTENSIONS = {"ray.data.arrow_tensor", "ray.data.arrow_tensor_v2", "arrow.fixed_shape_tensor"}
HARMLESS_EXTENSIONS = _TENSOR_EXTENSIONS | {"arrow.json", "arrow.uuid", "arrow.bool8"}
"""Extension types that are read as their plain storage type, so none of their code runs."""


def _read_footer(path: Path, name: object, magic: bytes) -> bytes:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        tail_bytes = 4 + len(magic)
        file.seek(max(size - tail_bytes, 0))
        tail = file.read()
        length = int.from_bytes(tail[:4], "little")
        if tail[4:] != magic or length + tail_bytes > size:
            raise InputError(f"{name} is cut off or damaged: it does not end as its format must. Copy it again.")
        file.seek(size - tail_bytes - length)
        return file.read()


def unknown_extension(name: object, column: str, extension: str) -> InputError:
    return InputError(
        f"{name}: the column {column!r} has the Arrow extension type {extension!r}, and reading that could run code. "
        "Save it as plain numbers, text or lists."
    )


def _extensions(field: pa.Field) -> Iterator[str]:
    if _INERT_EXTENSION in (field.metadata or {}):
        yield field.metadata[_INERT_EXTENSION].decode(errors="replace")
    for index in range(field.type.num_fields):
        yield from _extensions(field.type.field(index))


def _embedded_schema(metadata: pq.FileMetaData) -> pa.Schema:
    encoded = (metadata.metadata or {}).get(b"INERT:schema")
    inert = base64.b64decode(encoded or b"").replace(_EXTENSION, _INERT_EXTENSION)
    return pa.ipc.read_schema(pa.py_buffer(inert)) if inert else pa.schema([])


def _check_schema(schema: pa.Schema, name: object, allowed: set[str]) -> dict[str, tuple[int, ...]]:
    """Refuses extension types that are not `allowed`, and returns the shapes of the tensor columns."""
    shapes = {}
    for field in schema:
        for extension in _extensions(field):
            if extension not in allowed:
                raise unknown_extension(name, field.name, extension)
        if (field.metadata or {}).get(_INERT_EXTENSION, b"").decode() in _TENSOR_EXTENSIONS:
            # Older releases of Ray pickled the shape. Such a column is read flat.
            with suppress(ValueError, KeyError, TypeError):
                tensor_metadata = json.loads(field.metadata[b"ARROW:extension:metadata"])
                shape = tensor_metadata["shape"] if isinstance(tensor_metadata, dict) else tensor_metadata
                shapes[field.name] = tuple(map(int, shape))
    return shapes


@contextmanager
def open_untrusted_parquet(
    path: Path, name: object, allowed: set[str] = HARMLESS_EXTENSIONS
) -> Iterator[tuple[pq.ParquetFile, dict[str, tuple[int, ...]]]]:
    """Yields the Parquet file, with plain types only, and the shapes of its tensor columns.

    Read errors inside the `with` block also become an InputError that names the file.
    """
    try:
        footer = _read_footer(path, name, b"PAR1").replace(b"ARROW:schema", b"INERT:schema")
        metadata = pq.ParquetFile(pa.BufferReader(b"PAR1" + footer), arrow_extensions_enabled=False).metadata
        shapes = _check_schema(_embedded_schema(metadata), name, allowed)
        with pq.ParquetFile(
            path, metadata=metadata, arrow_extensions_enabled=False, buffer_size=2**20, pre_buffer=False
        ) as parquet:
            yield parquet, shapes
    except InputError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{name} is damaged or unreadable ({error}). Copy it again.") from None


def untrusted_arrow_batches(path: Path, name: object) -> Iterator[tuple[pa.RecordBatch, dict[str, tuple[int, ...]]]]:
    """Yields each batch of an Arrow file or stream, with plain types only, and the shapes of the tensor columns."""
    try:
        with path.open("rb") as file:
            content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        offset = 0
        while (offset := content.find(_EXTENSION, offset)) >= 0:
            content[offset : offset + len(_EXTENSION)] = _INERT_EXTENSION
        if content[:6] == b"ARROW1":
            reader = pa.ipc.open_file(pa.py_buffer(content))
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = reader = pa.ipc.open_stream(pa.py_buffer(content))
        shapes = _check_schema(reader.schema, name, HARMLESS_EXTENSIONS)
        for batch in batches:
            batch.validate(full=True)
            yield batch, shapes
    except InputError:
        raise
    except (OSError, ValueError, pa.ArrowException) as error:
        raise InputError(f"{name} is cut off, damaged or unreadable ({error}). Copy it again.") from None


def refuse_any_extension(path: Path, storage: str) -> None:
    """Checks a Parquet or Arrow file that another library is about to open."""
    if storage == "parquet":
        with open_untrusted_parquet(path, path, allowed=set()):
            return
    if _EXTENSION in _read_footer(path, path, b"ARROW1"):
        raise InputError(f"{path} has an Arrow extension type, and reading that could run code.")
