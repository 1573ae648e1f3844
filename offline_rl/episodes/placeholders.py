"""Placeholders: numbers such as -9999 that loggers write where they have no reading."""

import numpy as np

_NINES = (999.0, 9999.0, 99999.0, 999999.0, 9999999.0, 999.9, 999.99, 9999.9, 9999.99, 99999.9)
_WRITTEN = (*_NINES, *(-value for value in _NINES), -999.25, -32768.0, -32767.0, 32767.0, 65535.0)

PLACEHOLDERS: tuple[float, ...] = tuple(sorted({*_WRITTEN, *(float(np.float32(value)) for value in _WRITTEN)}))
"""The well-known values, as written and as float32 rounds them, so that `np.isin` finds them in either precision."""
