"""Decodes the three encodings in RLlib's files: compressed pickles, msgpack with arrays, and serialised spaces."""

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
from offline_rl.sources.rllib.safe_pickle import NotPlainArray, load_array, plain_array, plain_dtype
from offline_rl.sources.size_limits import MAX_RLLIB_BATCH_BYTES, too_deep, too_large
from offline_rl.sources.tables.nested_cells import from_python

_LZ4_IN_BASE64 = "BCJNG"


def is_packed(value: Any) -> bool:
    return isinstance(value, str) and value.startswith(_LZ4_IN_BASE64)


def _not_plain_error(where: str, error: NotPlainArray) -> InputError:
    return InputError(f"{where} holds {error}. Only plain arrays are read, since anything else could run code.")


def unpack(text: str, where: str) -> Array:
    try:
        decompressor = lz4.frame.LZ4FrameDecompressor()
        compressed = base64.b64decode(text)
        # LZ4 cannot expand by more than 255 times, and asking for less keeps the buffer small.
        data = decompressor.decompress(compressed, min(256 * len(compressed), MAX_RLLIB_BATCH_BYTES + 1))
    except (RuntimeError, ValueError) as error:
        raise InputError(f"{where} is damaged: {error}.") from None
    if len(data) > MAX_RLLIB_BATCH_BYTES:
        raise too_large(where, MAX_RLLIB_BATCH_BYTES)
    try:
        return load_array(data)
    except NotPlainArray as error:
        raise _not_plain_error(where, error) from None


def as_cells(values: list[Any], where: str) -> pa.Array:
    return from_python([unpack(value, where) if is_packed(value) else value for value in values], where)


def _decode_array(mapping: dict[Any, Any]) -> Any:
    """The msgpack object hook that decodes msgpack-numpy's arrays."""
    if b"nd" not in mapping:
        return mapping
    # msgpack-numpy pickles an array of objects. It is left unread, and refused if it is needed.
    if mapping.get(b"kind") or "U" in str(mapping[b"type"]):
        return NotPlainArray("an array of objects")
    array = plain_array(mapping[b"data"], plain_dtype(mapping[b"type"]), mapping.get(b"shape", ()))
    return array if array.ndim else array[()]


def unpack_episode(data: bytes, where: str) -> dict[str, Any]:
    try:
        state = msgpack.unpackb(data, object_hook=_decode_array, strict_map_key=False)
        for key in ("observations", "actions", "rewards"):
            _refuse_objects(state[key]["data"])
    except NotPlainArray as error:
        raise _not_plain_error(where, error) from None
    except (msgpack.StackError, RecursionError):
        raise too_deep(where) from None
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{where} is not one of RLlib's episodes: {error!r}.") from None
    return dict(state)


def _refuse_objects(value: Any) -> None:
    if isinstance(value, NotPlainArray):
        raise value
    if isinstance(value, dict | list):
        children = value.values() if isinstance(value, dict) else value
        for child in children:
            _refuse_objects(child)


def space_from(serialised: dict[str, Any]) -> Space:
    def array(key: str) -> Array:
        data = zlib.decompressobj().decompress(base64.b64decode(serialised[key]), MAX_RLLIB_BATCH_BYTES)
        return np.lib.format.read_array(io.BytesIO(data), allow_pickle=False)

    match serialised["space"]:
        case "box":
            return Box(array("low"), array("high"), dtype=plain_dtype(serialised["dtype"]).type)
        case "discrete":
            return Discrete(serialised["n"], start=serialised.get("start", 0))
        case "multi-discrete":
            return MultiDiscrete(array("nvec"))
        case "multi-binary":
            return MultiBinary(serialised["n"])
        case "tuple":
            return Tuple(map(space_from, serialised["spaces"]))
        case "dict":
            return Dict({key: space_from(subspace) for key, subspace in serialised["spaces"].items()})
    raise InputError(f"RLlib's {serialised['space']} spaces are not supported.")
