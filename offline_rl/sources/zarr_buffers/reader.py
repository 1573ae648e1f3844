"""A replay buffer has all episodes' rows in the arrays under `data/`, and where each stops in `meta/episode_ends`."""

import math
import os
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from offline_rl.cures import cure
from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError
from offline_rl.extras import require_extra
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.robots.folder import DatasetFolder
from offline_rl.sources.robots.recording import Entry, Fetch, Frames, Key, Recording, UnreadableKey, unsupported_key
from offline_rl.sources.robots.splits import parse_split
from offline_rl.sources.robots.stored_arrays import RowReader, array_key
from offline_rl.sources.size_limits import check_expansion
from offline_rl.sources.zarr_buffers.codecs import codec_names, is_image_codec, is_safe, register_image_codecs

EPISODE_ENDS = "meta/episode_ends"
_METADATA_FILES = (".zarray", "zarr.json")
_ERRORS = (OSError, ValueError, RuntimeError, TypeError, KeyError, EOFError, ArithmeticError, zlib.error)


@dataclass(frozen=True)
class _StoredArray:
    """An array whose codecs have been checked. It is opened from this copy of its metadata, and from no other."""

    path: Path
    metadata: dict[str, Any]

    def open(self) -> Any:
        zarr = require_extra("zarr", "zarr", "Reading a zarr replay buffer")
        if self.has_image_codec:
            register_image_codecs()
        store = zarr.storage.LocalStore(self.path, read_only=True)
        return zarr.Array.from_dict(zarr.storage.StorePath(store), dict(self.metadata))

    @property
    def has_image_codec(self) -> bool:
        return any(map(is_image_codec, codec_names(self.metadata)))


class _Rows:
    """Turns whatever a codec raises for a damaged chunk into one kind of error."""

    def __init__(self, stored: _StoredArray) -> None:
        self._array = stored.open()

    def __getitem__(self, rows: slice) -> Array:
        try:
            return np.asarray(self._array[rows])
        except InputError:
            raise
        except _ERRORS as error:
            raise UnreadableKey(f"has a chunk that is cut off or damaged ({error})") from None


def open_zarr(folder: DatasetFolder, options: ImportOptions) -> Recording:
    arrays, keys, lengths = _find_arrays(folder, options)
    ends_key = keys.pop(EPISODE_ENDS, Key(problem="is missing, or is no zarr array"))
    ends = _episode_ends(folder, arrays, ends_key, options)
    for name, key in keys.items():
        expected = len(ends) if key.per_episode else int(ends[-1])
        if key.problem is None and lengths[name] != expected:
            keys[name] = replace(key, problem=f"has {lengths[name]:,} rows, but {EPISODE_ENDS} needs {expected:,}")
    _, chosen = parse_split(options.split, [], folder.name)
    starts = [0, *ends[:-1].tolist()]
    entries = [
        Entry(str(index), (index, starts[index], int(ends[index])), folder.name, folder.place)
        for index in range(len(ends))[chosen]
    ]
    return Recording(
        "zarr",
        keys,
        entries,
        partial(_read, arrays, keys),
        folder.stored_bytes,
        lambda name, addresses, essential: _require_chunks(name, arrays[name], keys[name], essential, options),
    )


def _find_arrays(
    folder: DatasetFolder, options: ImportOptions
) -> tuple[dict[str, _StoredArray], dict[str, Key], dict[str, int]]:
    """Returns the arrays, their keys and their lengths. Those under `meta/` have a row per episode."""
    arrays, keys, lengths = {}, {}, {}
    plain_bytes = 0
    for relative, metadata in _array_metadata(folder):
        name = relative.removeprefix("data/")
        if unsafe := [codec for codec in codec_names(metadata) if not is_safe(codec)]:
            keys[name] = unsupported_key(f"has the codec {unsafe[0]!r}, which is not read because it could run code")
            continue
        arrays[name] = _StoredArray(folder.file(relative), metadata)
        try:
            array = arrays[name].open()
        except InputError:
            raise
        except _ERRORS as error:
            keys[name] = Key(problem=f"has metadata that zarr cannot read ({error})")
            continue
        if not array.shape:
            keys[name] = unsupported_key("has no rows")
            continue
        keys[name] = array_key(np.dtype(array.dtype), array.shape[1:], per_episode=relative.startswith("meta/"))
        lengths[name] = array.shape[0]
        # Images are counted later, if they are used. But even their first frame takes a whole chunk to read.
        rows = 1 if keys[name].is_image else array.shape[0]
        plain_bytes += max(rows * math.prod(array.shape[1:]), math.prod(array.chunks)) * array.dtype.itemsize
    check_expansion(folder.name, folder.stored_bytes(), plain_bytes, options.max_expansion)
    return arrays, keys, lengths


def _array_metadata(folder: DatasetFolder) -> Iterator[tuple[str, dict[str, Any]]]:
    for top in ("data", "meta"):
        for parent, children, files in os.walk(folder.path / top, followlinks=True):
            children.sort()
            relative = Path(parent).relative_to(folder.path).as_posix()
            for file in (file for file in _METADATA_FILES if file in files):
                metadata = folder.read_json(f"{relative}/{file}")
                if not isinstance(metadata, dict):
                    raise InputError(f"{folder.name_of(relative)}/{file} is not zarr's metadata. Copy it again.")
                if metadata.get("node_type", "array") == "array":
                    children.clear()
                    yield relative, metadata
                    break
            else:
                if any(file[0].isdecimal() for file in files):
                    raise InputError(
                        f"{folder.name_of(relative)} has chunks, but no .zarray. Copy it again, with its hidden files."
                    )


def _episode_ends(folder: DatasetFolder, arrays: Mapping[str, _StoredArray], key: Key, options: ImportOptions) -> Array:
    try:
        if key.problem is not None:
            raise UnreadableKey(key.problem)
        ends = _Rows(arrays[EPISODE_ENDS])[:].ravel()
        if ends.dtype.kind not in "iuf" or math.prod(key.shape) > 1 or (ends % 1 != 0).any():
            raise UnreadableKey("does not hold one whole number for each episode")
        if not len(ends) or not ends[-1] or (np.diff(ends.astype(np.int64), prepend=0) < 0).any():
            raise UnreadableKey("is empty, or does not rise from one episode to the next")
        _require_chunks(EPISODE_ENDS, arrays[EPISODE_ENDS], key, True, options)
    except UnreadableKey as problem:
        raise InputError(f"{folder.name_of(EPISODE_ENDS)} {problem}. Mend it, or copy it again.") from None
    return ends.astype(np.int64)


def _require_chunks(name: str, stored: _StoredArray, key: Key, essential: bool, options: ImportOptions) -> list[str]:
    """zarr reads a chunk that is not there as its fill value, whether it was lost or held nothing else."""
    if options.placeholders == "keep":
        return []
    array = stored.open()
    chunk_shape = array.shards or array.chunks
    grid = [math.ceil(size / max(chunk, 1)) for size, chunk in zip(array.shape, chunk_shape, strict=True)]
    chunk_key = array.metadata.encode_chunk_key
    absent = (index for index in np.ndindex(*grid) if not (stored.path / chunk_key(index)).is_file())
    if (first := next(absent, None)) is None:
        return []
    problem = f"lacks chunks (first: {chunk_key(first)}), so those rows read as {array.fill_value}"
    # zarr 2, which leaves this field out, wrote every chunk.
    if stored.metadata.get("zarr_format") != 2 or "dimension_separator" in stored.metadata:
        if essential:
            # A camera drops a frame now and then. Any other gap cannot be told from a loss.
            is_isolated = (after[0] - before[0] != 1 for before, after in pairwise(chain([first], absent)))
            is_plausible = key.is_image and chunk_shape[0] == 1 and all(is_isolated)
        elif math.prod(key.shape) == 1:
            # Sparse rewards and flags are like that.
            return []
        else:
            is_unused = all(path.name.startswith((".", "zarr.")) for path in stored.path.iterdir())
            is_plausible = chunk_shape[0] == 1 or is_unused
        if is_plausible:
            return [f"{name!r} {problem}. If they held anything else, copy it again."]
    raise UnreadableKey(f"{problem}. If that is what they hold, pass {cure(placeholders='keep')}")


def _read(
    arrays: Mapping[str, _StoredArray],
    keys: Mapping[str, Key],
    addresses: Sequence[tuple[int, int, int]],
    names: Collection[str],
) -> Iterator[Fetch]:
    last_index, _, last_row = addresses[-1]
    readers = {
        name: RowReader(_Rows(arrays[name]), keys[name], last_index + 1 if keys[name].per_episode else last_row)
        for name in names
    }

    def fetch(index: int, start: int, stop: int, name: str) -> Array | Frames:
        return readers[name].episode(*((index, index + 1) if keys[name].per_episode else (start, stop)))

    return (partial(fetch, *address) for address in addresses)
