"""Converts between a block's columns and plain Arrow arrays."""

import math

import numpy as np
import pyarrow as pa

from offline_rl.episodes.block import TERMINATED, TRUNCATED, Column, EpisodeBlock
from offline_rl.episodes.spaces import Array
from offline_rl.storage.manifest import ColumnType


def block_to_table(block: EpisodeBlock) -> pa.Table:
    arrays = {name: block.labels[name].take(block.trajectory) for name in ("episode_id", "agent")}
    arrays["step"] = pa.array(block.step)
    arrays |= {name: column_to_arrow(column) for name, column in block.columns.items()}
    for name, end in (("terminated", TERMINATED), ("truncated", TRUNCATED)):
        flags = np.zeros(block.rows, bool)
        flags[block.closing_rows - 1] = block.ends == end
        arrays[name] = pa.array(flags, mask=~block.columns["env_step"].present)
    return pa.table(arrays)


def column_to_arrow(column: Column) -> pa.Array:
    """Scalars stay scalars, images become fixed-size binary, and other arrays become flat lists."""
    values = column.values
    absent = ~column.present
    if values.dtype == object:
        return pa.array(np.where(absent, None, values), pa.string())  # type: ignore[call-overload]
    if values.ndim == 1:
        return pa.array(values, mask=absent)
    if values.dtype == np.uint8 and values.ndim > 2:
        return to_binary(values, column.present)
    offsets = np.concatenate([[0], np.cumsum(column.present)]) * math.prod(values.shape[1:])
    flat = pa.array(values[column.present].ravel())
    return pa.LargeListArray.from_arrays(offsets, flat, mask=pa.array(absent))


def column_from_arrow(chunks: pa.ChunkedArray, column_type: ColumnType) -> Column:
    array = chunks.combine_chunks()
    present = array.is_valid().to_numpy(zero_copy_only=False)
    non_null = array.drop_null()
    if pa.types.is_fixed_size_binary(array.type):
        values = from_binary(non_null, np.dtype(column_type.dtype), column_type.shape)
    else:
        values = (non_null.flatten() if column_type.shape else non_null).to_numpy(zero_copy_only=False)
    values = values.astype(column_type.dtype, copy=False).reshape(-1, *column_type.shape)
    return Column.scatter(len(array), present, values)


def to_binary(values: Array, present: Array | None = None) -> pa.Array:
    """A fixed-size binary array with one row's bytes in each cell, without a copy."""
    validity = None if present is None else pa.py_buffer(np.packbits(present, bitorder="little"))
    data = pa.py_buffer(np.ascontiguousarray(values).reshape(-1).view(np.uint8))
    width = values.itemsize * math.prod(values.shape[1:])
    return pa.Array.from_buffers(pa.binary(width), len(values), [validity, data])


def from_binary(array: pa.Array, dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> Array:
    if len(array) == 0:
        return np.zeros((0, *shape), dtype)
    count = len(array) * math.prod(shape)
    byte_offset = array.offset * array.type.byte_width
    return np.frombuffer(array.buffers()[1], dtype, count, byte_offset).reshape(len(array), *shape)
