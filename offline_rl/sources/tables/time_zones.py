"""Converts between local wall-clock times and UTC, including across daylight-saving changes."""

from collections.abc import Callable, Hashable
from datetime import tzinfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.cures import cure
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate, first_row
from offline_rl.errors import InputError
from offline_rl.sources.tables.cells import is_numeric, refuse
from offline_rl.sources.tables.timestamps import NO_TIME
from offline_rl.time_parsing import offset_name

HOUR = 3_600_000_000
_DAY = 24 * HOUR
_OFFSET = r":\d\d(?:[.,]\d+)?\s*(?:(?P<sign>[-+])(?P<hours>\d\d):?(?P<minutes>\d\d)?|Z|UTC|GMT)\s*$"
CLOCK_CHANGE = f"The clocks may have gone back then. Pass {cure(timezone=...)} with a zone such as Europe/Berlin."


def written_offsets(column: pa.Array, times: Array, time_format: str | None) -> Array:
    """Returns each time's UTC offset in microseconds, or NaN where the column gives none."""
    if getattr(column.type, "tz", None):
        local = pc.local_timestamp(column).cast(pa.timestamp("us"), safe=False).cast(pa.int64())
        return np.asarray(local.fill_null(NO_TIME).to_numpy() - times, float)
    if (time_format or "").startswith("unix"):
        return np.zeros(len(times))
    if is_numeric(column.type) or column.type != pa.string():
        return np.full(len(times), np.nan)
    match = pc.extract_regex(column, _OFFSET)
    sign, hours, minutes = (group.fill_null("") for group in match.flatten())
    hours, minutes = (pc.utf8_lpad(group, 1, "0").cast(pa.int64()).to_numpy() for group in (hours, minutes))
    offsets = np.where(pc.equal(sign, "-"), -HOUR, HOUR) * (hours + minutes / 60)
    return np.where(match.is_valid(), offsets, np.nan)


def written_zones(column: pa.Array, offsets: Array) -> set[str]:
    """The zone of the column's type, or else the names of its `written_offsets`."""
    if zone := getattr(column.type, "tz", None):
        return {zone}
    return {offset_name(round(60 * offset / HOUR)) for offset in np.unique(offsets[~np.isnan(offsets)])}


def near_a_clock_change(times: Array) -> Array:
    """Whether wall-clock times fall in the hours in which most countries put their clocks back."""
    days = times // _DAY
    months = times.astype("datetime64[us]").astype("datetime64[M]").astype(int) % 12 + 1
    # 1 January 1970 was a Thursday.
    return np.asarray((days % 7 == 3) & (times % _DAY < 4 * HOUR) & np.isin(months, (3, 4, 10, 11)))


def refuse_clock_change(times: Array, owners: Array, name: str, locate: Locate) -> None:
    """Refuses naive times, in file order, that step back at a clock change. Sorting would shuffle the repeated hour."""
    order = np.argsort(owners, kind="stable")
    order = order[times[order] != NO_TIME]
    steps = np.diff(times[order]) * (np.diff(owners[order]) == 0)
    backwards = steps * _direction(steps) < 0
    changes = backwards & (np.abs(steps) < HOUR) & near_a_clock_change(times[order[1:]])
    index = first_row(changes)
    if index is not None and 2 * changes.sum() >= backwards.sum():
        raise InputError(f"{name!r} goes back by under an hour at {locate(int(order[index + 1]))}. {CLOCK_CHANGE}")


def _direction(steps: Array) -> int:
    return -1 if np.sign(steps).sum() < 0 else 1


class LocalClock:
    """Reads a file's times in a zone. The two passes through a repeated hour are told apart by row order."""

    def __init__(self, zone: tzinfo, strict: bool) -> None:
        """With `strict`, the times order the rows, so no time may occur twice in one episode or group."""
        self._zone, self._strict = zone, strict
        self._passes: dict[Hashable, tuple[int, int]] = {}
        """By owner and day: the last time seen in the repeated hour, and how often the times have turned back."""

    def offsets(self, utc_times: Array) -> Array:
        import pandas as pd

        known = np.where(utc_times == NO_TIME, 0, utc_times)
        local = pd.DatetimeIndex(known.astype("datetime64[us]"), tz="UTC").tz_convert(self._zone).tz_localize(None)
        return np.asarray(local.to_numpy().astype(np.int64) - known)

    def to_utc(
        self, times: Array, naive: Array, owner: Callable[[int], Hashable], column: pa.Array, name: str, locate: Locate
    ) -> Array:
        """Converts the `naive` times to UTC. `owner` gives a row's episode, group and agent."""
        import pandas as pd

        naive = naive & (times != NO_TIME)
        index = pd.DatetimeIndex(np.where(naive, times, 0).astype("datetime64[us]"))
        readings = [index.tz_localize(self._zone, np.full(len(times), summer), "NaT") for summer in (True, False)]
        refuse(column, naive & readings[0].isna(), name, locate, f"a time that the clocks skipped in {self._zone}.")
        first, second = np.sort([reading.tz_convert(None).to_numpy().astype(np.int64) for reading in readings], axis=0)
        direction = _direction(np.diff(times[naive]))
        for row in np.flatnonzero(naive & (first != second)).tolist():
            key = (owner(row), times[row] // _DAY)
            last, turns = self._passes.get(key, (None, 0))
            if last is not None:
                advance = (times[row] - last) * direction
                if advance < 0 or (advance == 0 and self._strict):
                    turns += 1
            if turns > 1 and self._strict:
                problem = "in the hour that came twice, and the rows' order does not say which. Sort them by time."
                refuse(column, np.arange(len(times)) == row, name, locate, problem)
            self._passes[key] = times[row], turns
            if (turns > 0) == (direction > 0):
                first[row] = second[row]
        return np.where(naive, first, times)
