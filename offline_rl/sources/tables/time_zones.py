"""Wall-clock times as moments, and moments on the wall clock."""

from collections.abc import Callable, Hashable
from datetime import tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate, first_row
from offline_rl.errors import InputError
from offline_rl.sources.tables.cells import is_numeric, refuse
from offline_rl.sources.tables.timestamps import NO_TIME

HOUR = 3_600_000_000
_DAY = 24 * HOUR
_OFFSET = r":\d\d(?:[.,]\d+)?\s*(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?|Z|UTC|GMT)\s*$"
CLOCK_CHANGE = "The clocks may have gone back then. Name the zone, as in --timezone Europe/Berlin."


def written_offsets(column: pa.Array, times: Array, time_format: str | None) -> Array:
    """How far each time's clock was ahead of UTC, or NaN where the column does not say."""
    if getattr(column.type, "tz", None):
        local = pc.local_timestamp(column).cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return np.asarray(local.fill_null(NO_TIME).to_numpy() - times, float)
    if (time_format or "").startswith("unix"):
        return np.zeros(len(times))
    if is_numeric(column.type) or column.type != pa.string():
        return np.full(len(times), np.nan)
    found = pc.extract_regex(column, _OFFSET)
    sign, hours, minutes = (part.fill_null("") for part in found.flatten())
    hours, minutes = (pc.utf8_lpad(part, 1, "0").cast(pa.int64()).to_numpy() for part in (hours, minutes))
    offsets = np.where(pc.equal(sign, "-"), -HOUR, HOUR) * (hours + minutes / 60)
    return np.where(found.is_valid(), offsets, np.nan)


def near_a_clock_change(times: Array) -> Array:
    """Whether wall-clock times fall in the hours in which most countries put their clocks back."""
    days, months = times // _DAY, times.astype("datetime64[us]").astype("datetime64[M]").astype(int) % 12 + 1
    # 1 January 1970 was a Thursday.
    return np.asarray((days % 7 == 3) & (times % _DAY < 4 * HOUR) & np.isin(months, (3, 4, 10, 11)))


def refuse_clock_change(times: Array, owners: Array, name: str, locate: Locate) -> None:
    """For times without a zone, in the file's order. Sorting would shuffle the hour that came twice."""
    order = np.argsort(owners, kind="stable")
    order = order[times[order] != NO_TIME]
    steps = np.diff(times[order]) * (np.diff(owners[order]) == 0)
    backwards = steps * _direction(steps) < 0
    changes = backwards & (np.abs(steps) < HOUR) & near_a_clock_change(times[order[1:]])
    if (at := first_row(changes)) is not None and 2 * changes.sum() >= backwards.sum():
        raise InputError(f"{name!r} goes back by under an hour at {locate(int(order[at + 1]))}. {CLOCK_CHANGE}")


def _direction(steps: Array) -> int:
    return -1 if np.sign(steps).sum() < 0 else 1


class LocalClock:
    """Reads a file's times in a zone. The hour that comes twice is told apart by the order of the rows."""

    def __init__(self, zone: tzinfo, strict: bool) -> None:
        """With `strict`, the times order the rows, so a unit has each only once."""
        self._zone, self._strict = zone, strict
        self._passes: dict[Hashable, tuple[int, int]] = {}
        """By unit and day: its last time within that hour, and how often it has turned back."""

    def offsets(self, moments: Array) -> Array:
        import pandas as pd

        known = np.where(moments == NO_TIME, 0, moments)
        local = pd.DatetimeIndex(known.astype("datetime64[us]"), tz="UTC").tz_convert(self._zone).tz_localize(None)
        return np.asarray(local.to_numpy().astype(np.int64) - known)

    def moments(
        self, times: Array, naive: Array, owner: Callable[[int], Hashable], column: pa.Array, name: str, locate: Locate
    ) -> Array:
        import pandas as pd

        naive = naive & (times != NO_TIME)
        index = pd.DatetimeIndex(np.where(naive, times, 0).astype("datetime64[us]"))
        readings = [index.tz_localize(self._zone, np.full(len(times), summer), "NaT") for summer in (True, False)]
        refuse(column, naive & readings[0].isna(), name, locate, f"a time that the clocks skipped in {self._zone}.")
        first, second = np.sort([reading.tz_convert(None).to_numpy().astype(np.int64) for reading in readings], axis=0)
        direction = _direction(np.diff(times[naive]))
        for row in np.flatnonzero(naive & (first != second)).tolist():
            last, turns = self._passes.get(key := (owner(row), times[row] // _DAY), (None, 0))
            turns += last is not None and (times[row] - last) * direction < self._strict
            if turns > 1 and self._strict:
                problem = "in the hour that came twice, and the rows' order does not say which. Sort them by time."
                refuse(column, np.arange(len(times)) == row, name, locate, problem)
            self._passes[key] = times[row], turns
            if (turns > 0) == (direction > 0):
                first[row] = second[row]
        return np.where(naive, first, times)
