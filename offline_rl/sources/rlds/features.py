"""`features.json`, which says how TFDS flattened each episode into an Example, and so how to decode one."""

import json
import math
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import MAX_DEPTH, Array
from offline_rl.sources.robots.images import encoded_frames
from offline_rl.sources.robots.recording import TEXT, AbsentValue, Frames, Key, UnreadableKey, as_text, unsupported_key
from offline_rl.sources.robots.stored_arrays import array_key
from offline_rl.sources.size_limits import MAX_CELL_BYTES, too_deep

STEPS = "steps"
_KINDS = {
    "FeaturesDict": "featuresDict",
    "Dataset": "sequence",
    "Sequence": "sequence",
    "Tensor": "tensor",
    "Scalar": "tensor",
    "Image": "image",
    "Text": "text",
    "ClassLabel": "classLabel",
}
"""The field that holds each class's settings. Files from before TFDS 4.5 name only the class."""


@dataclass(frozen=True)
class Feature:
    stored_name: str
    """Its name in an Example."""
    key: Key
    """A size that is not declared is -1."""
    encoding: str = "none"
    """`none`, `bytes` or `zlib` for a tensor, or `image`."""


def parse_features(document: Mapping[str, Any]) -> dict[str, Feature]:
    """Returns the features by key. A step's have no `steps/` in front."""
    return {feature.stored_name.removeprefix(f"{STEPS}/"): feature for feature in _leaves(document, ())}


def _kind_and_settings(node: Mapping[str, Any]) -> tuple[str, Any]:
    for kind in _KINDS.values():
        if kind in node:
            return kind, node[kind]
    class_name = (node.get("type") or node["pythonClassName"]).rpartition(".")[2]
    settings = node["content"] if "type" in node else node.get("jsonFeature", {}).get("json", {})
    settings = json.loads(settings) if isinstance(settings, str) else settings
    if class_name == "FeaturesDict" and not node.get("proto_cls"):
        settings = {"features": settings}
    return _KINDS.get(class_name, class_name), settings


def _leaves(node: Mapping[str, Any], path: tuple[str, ...], in_steps: bool = False) -> Iterator[Feature]:
    if len(path) > MAX_DEPTH:
        raise too_deep("features.json")
    kind, settings = _kind_and_settings(node)
    if kind == "featuresDict":
        for name, child in sorted(settings.get("features", {}).items()):
            yield from _leaves(child, (*path, name), in_steps)
    elif kind == "sequence" and path == (STEPS,) and not in_steps:
        yield from _leaves(settings["feature"], path, in_steps=True)
    else:
        yield _leaf("/".join(path), kind, settings, per_episode=not in_steps)


def _leaf(name: str, kind: str, settings: Mapping[str, Any], per_episode: bool) -> Feature:
    if kind == "text" and not settings.get("use_encoder"):
        return Feature(name, Key(per_episode=per_episode))
    if kind == "classLabel":
        return Feature(name, Key(np.dtype(np.int64), per_episode=per_episode))
    if kind not in ("tensor", "image") or (kind == "image" and per_episode):
        return Feature(name, unsupported_key(f"is a feature of the kind {kind!r}, which is not read here"))
    sizes = settings.get("shape", [])
    sizes = sizes.get("dimensions", []) if isinstance(sizes, Mapping) else sizes
    shape = tuple(-1 if size is None else int(size) for size in sizes)
    try:
        dtype = TEXT if settings["dtype"] == "string" else np.dtype(settings["dtype"])
    except TypeError:
        return Feature(name, unsupported_key(f"holds {settings['dtype']}, which cannot be stored"))
    if kind == "image":
        if len(shape) != 3 or (dtype != np.uint8 and shape[-1] != 1):
            return Feature(name, unsupported_key(f"holds images of {dtype} in the shape {shape}, which are not read"))
        return Feature(name, Key(dtype, shape, is_image=True), "image")
    if shape.count(-1) > 1:
        return Feature(name, unsupported_key("has no fixed shape"))
    return Feature(name, array_key(dtype, shape, per_episode), str(settings.get("encoding") or "none").lower())


def with_known_shape(feature: Feature, example: Mapping[str, Any], rows: int) -> Feature:
    """Fills in a tensor's undeclared size from an episode of `rows` rows."""
    key = feature.key
    if -1 not in key.shape or feature.encoding == "image":
        return feature
    try:
        shape = _flat_values(feature, example).reshape(1 if key.per_episode else rows, *key.shape).shape[1:]
    except (UnreadableKey, ValueError):
        return replace(feature, key=unsupported_key("has no fixed shape"))
    return replace(feature, key=array_key(key.dtype, shape, key.per_episode))


def decode(feature: Feature, example: Mapping[str, Any]) -> Array | Frames:
    key = feature.key
    if feature.encoding == "image":
        return _images(key, _stored(feature, example).bytes.value)
    if key.is_text:
        return as_text(_stored(feature, example).bytes.value)
    flat = _flat_values(feature, example)
    if len(flat) % math.prod(key.shape):
        raise UnreadableKey(f"has {len(flat):,} values, which do not make rows of shape {key.shape}")
    values = flat.reshape(-1, *key.shape)
    return Frames(len(values), lambda rows: iter(values[rows.start : rows.stop])) if key.is_image else values


def _stored(feature: Feature, example: Mapping[str, Any]) -> Any:
    if feature.stored_name not in example:
        raise (AbsentValue if feature.key.per_episode else UnreadableKey)("is in features.json, but not in the record")
    return example[feature.stored_name]


def _flat_values(feature: Feature, example: Mapping[str, Any]) -> Array:
    stored, dtype = _stored(feature, example), feature.key.dtype
    if feature.encoding != "none":
        cells = [_inflate(cell, feature.key) if feature.encoding == "zlib" else cell for cell in stored.bytes.value]
        return np.frombuffer(b"".join(cells), dtype)
    # An Example has no other types, so even float64 is written as float32.
    values, stored_type = (stored.floats, np.float32) if dtype.kind == "f" else (stored.integers, np.int64)
    if not len(values.value) and any(len(other.value) for other in (stored.bytes, stored.floats, stored.integers)):
        raise UnreadableKey(f"is {dtype} in features.json, but not in the record")
    return np.array(values.value, stored_type).astype(dtype)


def _inflate(cell: bytes, key: Key) -> bytes:
    limit = MAX_CELL_BYTES if -1 in key.shape else min(MAX_CELL_BYTES, math.prod(key.shape) * key.dtype.itemsize)
    inflater = zlib.decompressobj()
    try:
        content = inflater.decompress(cell, limit + 1)
    except zlib.error as error:
        raise UnreadableKey(f"is damaged ({error})") from None
    if len(content) > limit or not inflater.eof:
        raise UnreadableKey(f"has a row that is cut off, or holds more than {limit:,} bytes")
    return content


def _images(key: Key, contents: Any) -> Frames:
    if key.dtype != np.float32:
        return encoded_frames(contents, key.shape[-1])
    # TFDS writes the four bytes of each float as the channels of a PNG.
    packed = encoded_frames(contents, channels=4)
    return Frames(len(packed), lambda rows: (frame.view("<f4") for frame in packed.read(rows)))
