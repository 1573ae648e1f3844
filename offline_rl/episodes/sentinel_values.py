"""Placeholders: sentinel values such as -9999 that loggers write for a missing reading.

A value counts as one only if it is well known and lies far outside its column's other values.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from pydantic import BaseModel, ConfigDict

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate

_NINES = (999.0, 9999.0, 99999.0, 999999.0, 9999999.0, 999.9, 999.99, 9999.9, 9999.99, 99999.9)
_SENTINELS = (*_NINES, *(-value for value in _NINES), -999.25, -32768.0, -32767.0, 32767.0, 65535.0)

PLACEHOLDERS: tuple[float, ...] = tuple(sorted({*_SENTINELS, *(float(np.float32(value)) for value in _SENTINELS)}))
"""The well-known values, as written and as float32 rounds them, so that `np.isin` finds them in either precision."""

MIN_PLACEHOLDER_MAGNITUDE = 999
_MIN_REWARD_PLACEHOLDER_MAGNITUDE = 9999
_OUTLIER_FACTOR = 3
_MAX_ELEMENTS = 1024
_MIN_IMAGE_SIDE = 8


class PlaceholderCount(BaseModel):
    """How often one well-known value occurs in one column, and where it first does."""

    column: str
    element: int
    value: float
    count: int
    first: str

    def __str__(self) -> str:
        return f"{self.value:.7g} in {self.column}"


class PlaceholderCounter(BaseModel):
    """Running statistics for finding an array's placeholders. The result does not depend on the batch size."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    is_reward: bool = False
    low: list[float] = []
    high: list[float] = []
    """The range of each element, without the well-known values."""
    occurrences: dict[str, PlaceholderCount] = {}

    def add(self, values: Array, column_name: Callable[[int], str], locate: Locate) -> None:
        """`values` is [rows, ...], and `column_name` names an element of a flattened row."""
        if not values.size or not can_hold_placeholders(values.dtype, values.shape[1:]):
            return
        flat = values.reshape(len(values), -1)
        low, high = np.fmin.reduce(flat).astype(float), np.fmax.reduce(flat).astype(float)
        # Rewards need a higher threshold: a penalty of -999 or a sale of 999 is common.
        min_magnitude = _MIN_REWARD_PLACEHOLDER_MAGNITUDE if self.is_reward else MIN_PLACEHOLDER_MAGNITUDE
        candidates = [value for value in PLACEHOLDERS if abs(value) >= min_magnitude]
        occurrences: list[PlaceholderCount] = []
        for element in np.flatnonzero(~((low > -min_magnitude) & (high < min_magnitude))).tolist():
            column = flat[:, element].astype(float)
            is_candidate = np.isin(column, candidates)
            readings = column[~is_candidate & np.isfinite(column)]
            low[element], high[element] = readings.min(initial=np.inf), readings.max(initial=-np.inf)
            rows = np.flatnonzero(is_candidate)
            distinct, first_indices, counts = np.unique(column[rows], return_index=True, return_counts=True)
            occurrences += [
                PlaceholderCount(
                    column=column_name(element), element=element, value=value, count=count, first=locate(rows[first])
                )
                for value, first, count in zip(distinct, first_indices, counts, strict=True)
            ]
        self.extend(low.tolist(), high.tolist(), occurrences)

    def extend(self, low: list[float], high: list[float], occurrences: Iterable[PlaceholderCount]) -> None:
        if low:
            self.low = np.minimum(self.low or low, low).tolist()
            self.high = np.maximum(self.high or high, high).tolist()
        for occurrence in occurrences:
            key = f"{occurrence.value} {occurrence.column}"
            earlier = self.occurrences.get(key)
            self.occurrences[key] = (
                occurrence
                if earlier is None
                else earlier.model_copy(update={"count": earlier.count + occurrence.count})
            )

    def placeholders(self) -> list[PlaceholderCount]:
        return [
            occurrence
            for occurrence in self.occurrences.values()
            if _is_outlier(occurrence.value, self.low[occurrence.element], self.high[occurrence.element])
        ]


def can_hold_placeholders(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> bool:
    """False for one-byte types and for images, in which a saturated pixel is a real reading."""
    is_image = len(shape) > 2 or (len(shape) == 2 and min(shape) >= _MIN_IMAGE_SIDE) or math.prod(shape) > _MAX_ELEMENTS
    return dtype.kind in "iuf" and dtype.itemsize > 1 and not is_image


def _is_outlier(value: float, low: float, high: float) -> bool:
    """Whether `value` lies far outside the range of a column's other values, if it has any."""
    if low > high:
        return False
    nearest = min(max(value, low), high)
    gap = abs(value - nearest)
    span = high - low
    if value < 0 <= low:
        # In a column that is never negative, the sign is already suspicious, so a smaller gap is enough.
        return gap > span / 2
    # Magnitude counts as well as spread: 999 is no outlier among prices of 499 and 599.
    return gap > _OUTLIER_FACTOR * max(span, min(abs(value), abs(nearest)))


def placeholder_mask(values: Array, placeholders: Iterable[PlaceholderCount]) -> Array:
    """Mask of the entries of `values`, which is [rows, ...], that are one of these placeholders."""
    flat = values.reshape(len(values), -1)
    mask = np.zeros(flat.shape, bool)
    for placeholder in placeholders:
        mask[:, placeholder.element] |= flat[:, placeholder.element] == placeholder.value
    return mask.reshape(values.shape)
