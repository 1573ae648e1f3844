"""The three encodings in RLlib's files: compressed pickles, msgpack with arrays, and spaces."""

import base64
import io
import zlib
from typing import Any

import lz4.frame
import msgpack
import numpy as np
import pyarrow as pa
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple

from offline_rl.episodes.spaces import Array, Space
from offline_rl.errors import InputError
from offline_rl.sources.rllib.safe_pickle import NotPlain, load_array, plain_array, plain_dtype
from offline_rl.sources.size_limits import BATCH_BYTES, too_deep, too_large
from offline_rl.sources.tables.nested_cells import from_python

_LZ4_IN_BASE64 = "BCJNG"


def is_packed(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_LZ4_IN_BASE64)


def _refusal(where: str, error: NotPlain) -> InputError:
    return InputError(f"{where} holds {error}. Only plain arrays are read, since anything else could run code.")


def unpack(text: str, where: str) -> Array:
    try:
        decompressor = lz4.frame.LZ4FrameDecompressor()
        compressed = base64.b64decode(text)
        # LZ4 cannot expand by more than 255 times, and asking for less keeps the buffer small.
        data = decompressor.decompress(compressed, min(256 * len(compressed), BATCH_BYTES + 1))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{where} is damaged: {error}.") from None
    if len(data) > BATCH_BYTES:
        raise too_large(where, BATCH_BYTES)
    try:
        return load_array(data)
    except NotPlain as error:
        raise _refusal(where, error) from None


def as_cells(values: list[Any], where: str) -> pa.Array:
    return from_python([unpack(value, where) if is_packed(value) else value for value in values], where)


def _with_arrays(item: dict[Any, Any]) -> Any:
    if b"nd" not in item:
        return item
    # msgpack-numpy pickles an array of objects. It is left unread, and refused if it is needed.
    if item.get(b"kind") or "U" in str(item[b"type"]):
        return NotPlain("an array of objects")
    array = plain_array(item[b"data"], plain_dtype(item[b"type"]), item.get(b"shape", ()))
    return array if array.ndim else array[()]


def unpack_episode(data: bytes, where: str) -> dict[str, Any]:
    try:
        state = msgpack.unpackb(data, object_hook=_with_arrays, strict_map_key=False)
        for key in ("observations", "actions", "rewards"):
            _refuse_objects(state[key]["data"])
    except NotPlain as error:
        raise _refusal(where, error) from None
    except (msgpack.StackError, RecursionError):
        raise too_deep(where) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{where} is not one of RLlib's episodes: {error!r}.") from None
    return dict(state)


def _refuse_objects(value: Any) -> None:
    if isinstance(value, NotPlain):
        raise value
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        _refuse_objects(part)


def space_from(described: dict[str, Any]) -> Space:
    def array(key: str) -> Array:
        data = zlib.decompressobj().decompress(base64.b64decode(described[key]), BATCH_BYTES)
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)

    match described["space"]:
        case "box":
            return Box(array("low"), array("high"), dtype=plain_dtype(described["dtype"]).type)
        case "discrete":
            return Discrete(described["n"], start=described.get("start", 0))
        case "multi-discrete":
            return MultiDiscrete(array("nvec"))
        case "multi-binary":
            return MultiBinary(described["n"])
        case "tuple":
            return Tuple(map(space_from, described["spaces"]))
        case "dict":
            return Dict({key: space_from(part) for key, part in described["spaces"].items()})
    raise InputError(f"RLlib's {described['space']} spaces are not supported.")
