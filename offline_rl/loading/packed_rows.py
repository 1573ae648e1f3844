"""A row's narrow columns side by side, so that gathering a row costs one trip to memory and not one per column."""

import math
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

_WIDEST_BYTES = 256


class PackedRows:
    """The layout. Records are bytes shaped [..., size]."""

    def __init__(self, columns: Mapping[str, tuple[np.dtype[np.generic], tuple[int, ...]]]) -> None:
        self._fields: dict[str, tuple[slice, torch.dtype, tuple[int, ...]]] = {}
        end, alignment = 0, 1
        # Larger types first, so that each is aligned with no gap before it.
        for name, (dtype, shape) in sorted(columns.items(), key=lambda own: -own[1][0].itemsize):
            if 0 < (size := dtype.itemsize * math.prod(shape)) <= _WIDEST_BYTES:
                self._fields[name] = slice(end, end + size), torch.from_numpy(np.empty(0, dtype)).dtype, shape
                end, alignment = end + size, max(alignment, dtype.itemsize)
        self.size = end + -end % alignment

    def __contains__(self, name: str) -> bool:
        return name in self._fields

    def columns(self, records: Tensor) -> dict[str, Tensor]:
        """Views of the records' memory."""
        return {
            name: records[..., place].view(dtype).view(records.shape[:-1] + shape)
            for name, (place, dtype, shape) in self._fields.items()
        }
