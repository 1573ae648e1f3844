"""TFRecord files, and the `tf.train.Example` messages in them.

A record is its length (8 bytes), that length's checksum (4), its content, and the content's checksum (4).
"""

import struct
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import google_crc32c
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from offline_rl.errors import InputError

_HEADER = struct.Struct("<QI")
_CHECKSUM_BYTES = 4
_Field = descriptor_pb2.FieldDescriptorProto
# Each message's fields, numbered from 1: the name, the type, and whether it repeats.
_MESSAGES: dict[str, list[tuple[str, str | int, bool]]] = {
    "BytesList": [("value", _Field.TYPE_BYTES, True)],
    "FloatList": [("value", _Field.TYPE_FLOAT, True)],
    "Int64List": [("value", _Field.TYPE_INT64, True)],
    "Feature": [("bytes", "BytesList", False), ("floats", "FloatList", False), ("integers", "Int64List", False)],
    "Entry": [("key", _Field.TYPE_STRING, False), ("value", "Feature", False)],
    "Features": [("entries", "Entry", True)],
    "Example": [("features", "Features", False)],
}


def _masked_checksum(content: bytes) -> int:
    checksum: int = google_crc32c.value(content)
    return (((checksum >> 15) | (checksum << 17)) + 0xA282EAD8) & 0xFFFFFFFF


def starts_a_record(head: bytes) -> bool:
    return len(head) >= _HEADER.size and _HEADER.unpack_from(head)[1] == _masked_checksum(head[:8])


def record_offsets(path: Path, name: str) -> Iterator[int]:
    """Reads only the headers."""
    size, offset = path.stat().st_size, 0
    with path.open("rb", buffering=0) as file:
        while offset < size:
            file.seek(offset)
            head = file.read(_HEADER.size)
            if not starts_a_record(head):
                raise _damaged(name, offset)
            end = offset + _HEADER.size + _HEADER.unpack(head)[0] + _CHECKSUM_BYTES
            if end > size:
                raise _damaged(name, offset)
            yield offset
            offset = end


def read_example(path: Path, name: str, offset: int) -> dict[str, Any]:
    """Returns each feature by name. It has lists of `bytes`, `floats` and `integers`, of which one is filled."""
    with path.open("rb") as file:
        file.seek(offset)
        content = file.read(_HEADER.unpack(file.read(_HEADER.size))[0])
        if int.from_bytes(file.read(_CHECKSUM_BYTES), "little") != _masked_checksum(content):
            raise _damaged(name, offset)
    try:
        return {entry.key: entry.value for entry in _example_class().FromString(content).features.entries}
    except DecodeError:
        raise _damaged(name, offset) from None


def _damaged(name: str, offset: int) -> InputError:
    return InputError(f"{name} is cut off or damaged in the record at byte {offset:,}. Copy or download it again.")


@cache
def _example_class() -> Any:
    """Declared in a pool of its own, so that it cannot clash with TensorFlow's in the same process."""
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    for message_name, fields in _MESSAGES.items():
        message = file.message_type.add(name=message_name)
        for number, (name, kind, repeats) in enumerate(fields, 1):
            typed = {"type": _Field.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            label = _Field.LABEL_REPEATED if repeats else _Field.LABEL_OPTIONAL
            message.field.add(name=name, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))
