"""Placeholders: numbers such as -9999 that loggers write where they have no reading.

A value counts as one only if it is well known and lies far outside its column's other values.
"""

import math
from collections.abc import Callable, Iterable

import numpy as np
from pydantic import BaseModel, ConfigDict

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate

_NINES = (999.0, 9999.0, 99999.0, 999999.0, 9999999.0, 999.9, 999.99, 9999.9, 9999.99, 99999.9)
_WRITTEN = (*_NINES, *(-value for value in _NINES), -999.25, -32768.0, -32767.0, 32767.0, 65535.0)

PLACEHOLDERS: tuple[float, ...] = tuple(sorted({*_WRITTEN, *(float(np.float32(value)) for value in _WRITTEN)}))
"""The well-known values, as written and as float32 rounds them, so that `np.isin` finds them in either precision."""

SMALLEST_PLACEHOLDER, _SMALLEST_REWARD = 999, 9999
_FAR, _WIDEST, _IMAGE_SIDE = 3, 1024, 8


class PlaceholderCount(BaseModel):
    """One well-known value in one column."""

    column: str
    element: int
    value: float
    count: int
    first: str

    def __str__(self) -> str:
        return f"{self.value:.7g} in {self.column}"


class PlaceholderCounter(BaseModel):
    """What the rule needs to know of an array. It adds up over batches, so their size does not change the verdict."""

    model_config = ConfigDict(ser_json_inf_nan="constants")

    is_reward: bool = False
    low: list[float] = []
    high: list[float] = []
    """The range of each element, without the well-known values."""
    sightings: dict[str, PlaceholderCount] = {}

    def add(self, values: Array, column_name: Callable[[int], str], locate: Locate) -> None:
        """`values` is [rows, ...], and `column_name` names an element of a flattened row."""
        if not values.size or not can_hold_placeholders(values.dtype, values.shape[1:]):
            return
        flat = values.reshape(len(values), -1)
        low, high = np.fmin.reduce(flat).astype(float), np.fmax.reduce(flat).astype(float)
        # A penalty of -999 or a sale of 999 is an everyday reward.
        smallest = _SMALLEST_REWARD if self.is_reward else SMALLEST_PLACEHOLDER
        known, sightings = [value for value in PLACEHOLDERS if abs(value) >= smallest], []
        for element in np.flatnonzero(~((low > -smallest) & (high < smallest))).tolist():
            column = flat[:, element].astype(float)
            is_known = np.isin(column, known)
            others, rows = column[~is_known & np.isfinite(column)], np.flatnonzero(is_known)
            low[element], high[element] = others.min(initial=np.inf), others.max(initial=-np.inf)
            sightings += [
                PlaceholderCount(
                    column=column_name(element), element=element, value=value, count=count, first=locate(rows[at])
                )
                for value, at, count in zip(
                    *np.unique(column[rows], return_index=True, return_counts=True), strict=True
                )
            ]
        self.extend(low.tolist(), high.tolist(), sightings)

    def extend(self, low: list[float], high: list[float], sightings: Iterable[PlaceholderCount]) -> None:
        if low:
            self.low = np.minimum(self.low or low, low).tolist()
            self.high = np.maximum(self.high or high, high).tolist()
        for sighting in sightings:
            key = f"{sighting.value} {sighting.column}"
            earlier = self.sightings.get(key)
            self.sightings[key] = (
                sighting if earlier is None else earlier.model_copy(update={"count": earlier.count + sighting.count})
            )

    def placeholders(self) -> list[PlaceholderCount]:
        return [
            sighting
            for sighting in self.sightings.values()
            if _is_far(sighting.value, self.low[sighting.element], self.high[sighting.element])
        ]


def can_hold_placeholders(dtype: np.dtype[np.generic], shape: tuple[int, ...]) -> bool:
    """Not bytes, and not images, in which a saturated pixel is a real reading."""
    is_image = len(shape) > 2 or (len(shape) == 2 and min(shape) >= _IMAGE_SIDE) or math.prod(shape) > _WIDEST
    return dtype.kind in "iuf" and dtype.itemsize > 1 and not is_image


def _is_far(value: float, low: float, high: float) -> bool:
    """Whether `value` lies far outside the range of a column's other values, if it has any."""
    if low > high:
        return False
    nearest = min(max(value, low), high)
    gap, span = abs(value - nearest), high - low
    if value < 0 <= low:
        # In a column that is never negative, the sign is most of the evidence.
        return gap > span / 2
    # Size counts as well as spread: 999 is no stranger among prices of 499 and 599.
    return gap > _FAR * max(span, min(abs(value), abs(nearest)))


def placeholder_mask(values: Array, placeholders: Iterable[PlaceholderCount]) -> Array:
    """Where these placeholders are in `values`, which is [rows, ...]."""
    flat = values.reshape(len(values), -1)
    mask = np.zeros(flat.shape, bool)
    for sighting in placeholders:
        mask[:, sighting.element] |= flat[:, sighting.element] == sighting.value
    return mask.reshape(values.shape)
