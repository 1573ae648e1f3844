"""Keys and rows of the arrays that HDF5 and zarr keep on disk."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.sources.robots.images import is_image_shape
from offline_rl.sources.robots.recording import Frames, Key, as_text, unsupported_key

_WINDOW_BYTES = 8 * 2**20


def array_key(dtype: np.dtype[Any], shape: tuple[int, ...], per_episode: bool = False) -> Key:
    """`shape` is that of one row."""
    if dtype.kind in "SUOT" and math.prod(shape) == 1:
        return Key(per_episode=per_episode)
    if dtype.kind not in "biuf" or dtype.itemsize > 8 or 0 in shape:
        return unsupported_key(f"holds {dtype} of shape {shape}, which cannot be stored")
    return Key(dtype.newbyteorder("="), shape, is_image_shape(shape) and not per_episode, per_episode)


class RowReader:
    """Reads ahead up to `limit`, since a read has a fixed cost and decompresses whole chunks."""

    def __init__(self, array: Any, key: Key, limit: int) -> None:
        self._array = array
        self._key = key
        self._limit = limit
        self._window_rows = max(1, _WINDOW_BYTES // (math.prod(key.shape) * key.dtype.itemsize))
        self._start = 0
        self._window: Array = np.zeros((0, *key.shape), key.dtype)

    def episode(self, start: int, stop: int) -> Array | Frames:
        def frames(rows: range) -> Iterator[Array]:
            return (self._rows(start + row, start + row + 1)[0] for row in rows)

        return Frames(stop - start, frames) if self._key.is_image else self._rows(start, stop)

    def _rows(self, start: int, stop: int) -> Array:
        if start < self._start or stop > self._start + len(self._window):
            values = self._array[start : max(stop, min(start + self._window_rows, self._limit))]
            self._start = start
            self._window = as_text(values.ravel()) if self._key.is_text else values.astype(self._key.dtype, copy=False)
        return self._window[start - self._start : stop - self._start]
