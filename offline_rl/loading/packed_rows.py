"""Packs a row's narrow columns side by side, so that gathering it costs one cache miss and not one per column."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_MAX_COLUMN_BYTES = 256


class PackedRows:
    """The byte layout of a packed row. Records are uint8 tensors shaped [..., size]."""

    def __init__(self, columns: Mapping[str, tuple[np.dtype[np.generic], tuple[int, ...]]]) -> None:
        self._fields: dict[str, tuple[slice, torch.dtype, tuple[int, ...]]] = {}
        end = 0
        alignment = 1
        # Larger types first, so that each is aligned with no gap before it.
        for name in sorted(columns, key=lambda name: -columns[name][0].itemsize):
            dtype, shape = columns[name]
            size = dtype.itemsize * math.prod(shape)
            if 0 < size <= _MAX_COLUMN_BYTES:
                self._fields[name] = slice(end, end + size), torch.from_numpy(np.empty(0, dtype)).dtype, shape
                end += size
                alignment = max(alignment, dtype.itemsize)
        self.size = end + -end % alignment

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def columns(self, records: Tensor) -> dict[str, Tensor]:
        """Each packed column, as a view of the records' memory."""
        return {
            name: records[..., byte_range].view(dtype).view(records.shape[:-1] + shape)
            for name, (byte_range, dtype, shape) in self._fields.items()
        }
