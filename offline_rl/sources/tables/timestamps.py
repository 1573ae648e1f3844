"""A column of times as microseconds since 1970 in UTC."""

from contextlib import suppress
from typing import cast
from warnings import catch_warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.cures import cure
from offline_rl.episodes.spaces import Array
from offline_rl.episodes.validation import Locate
from offline_rl.errors import InputError
from offline_rl.sources.tables.cells import as_numbers, as_strings, holds_numbers, refuse, without_blanks

NO_TIME = np.iinfo(np.int64).max
"""Sorts last."""

_MICROSECONDS_PER_UNIT = {"unix": 1e6, "unix-ms": 1e3, "unix-us": 1.0, "unix-ns": 1e-3, "spreadsheet": 86_400e6}
_SPREADSHEET_1970, _SPREADSHEET_2100 = 25_569, 73_051
_DATE_AS_NUMBER = r"^(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])(\d{4}|\d{6})?$"
_ABOVE_12 = r"(1[3-9]|2\d|3[01])"
_DATE_DIGITS = {8: "%Y%m%d", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}


def guess_format(sample: pa.Array, name: str, locate: Locate) -> str | None:
    """Infers what the whole column must share: a number's unit, or the day and month order. Refuses ambiguity."""
    if not holds_numbers(sample):
        time_format = _day_and_month_format(sample) if sample.type == pa.string() else None
        as_times(sample, name, locate, time_format)
        return time_format
    numbers = as_numbers(sample, name, locate)
    everywhere = sample.is_valid()
    digits = as_strings(sample, name, locate)
    if pc.all(pc.match_substring_regex(digits, _DATE_AS_NUMBER)).as_py():
        as_date = cure(time_format=_DATE_DIGITS[len(digits[0].as_py())])
        problem = f"which could be a date or a count. Pass {as_date} or {cure(time_format='unix')}."
        refuse(sample, everywhere, name, locate, problem)
    if numbers.min() >= _SPREADSHEET_1970 and numbers.max() <= _SPREADSHEET_2100:
        as_seconds, as_days = cure(time_format="unix"), cure(time_format="spreadsheet")
        problem = f"which could be seconds or a spreadsheet's days. Pass {as_seconds} or {as_days}."
        refuse(sample, everywhere, name, locate, problem)
    return list(_MICROSECONDS_PER_UNIT)[int(np.searchsorted([1e11, 1e14, 1e17], np.abs(numbers).max()))]


def _day_and_month_format(sample: pa.Array) -> str | None:
    """Guesses the format from a date with a number above 12, which can only be the day."""
    for day_first, pattern in (
        (True, rf"^{_ABOVE_12}[/-]\d\d?[/-]\d{{4}}"),
        (False, rf"^\d\d?[/-]{_ABOVE_12}[/-]\d{{4}}"),
    ):
        unambiguous = sample.filter(pc.match_substring_regex(sample, pattern))
        if len(unambiguous):
            from pandas.tseries.api import guess_datetime_format

            return cast(str | None, guess_datetime_format(unambiguous[0].as_py().strip(), day_first))
    return None


def as_times(column: pa.Array, name: str, locate: Locate, time_format: str | None) -> Array:
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        return _microseconds(column)
    if time_format not in _MICROSECONDS_PER_UNIT:
        text = column if column.type == pa.string() else as_strings(column, name, locate)
        return _parse(without_blanks(text), name, locate, time_format)
    numbers = as_numbers(column, name, locate).astype(np.float64)
    if time_format == "spreadsheet":
        microseconds = np.round((numbers - _SPREADSHEET_1970) * _MICROSECONDS_PER_UNIT[time_format], -3)
    else:
        microseconds = np.round(numbers * _MICROSECONDS_PER_UNIT[time_format])
    refuse(column, np.abs(microseconds) > 6e16, name, locate, f"which is not a time in the unit {time_format}.")
    return np.where(np.isnan(microseconds), NO_TIME, np.nan_to_num(microseconds).astype(np.int64))


def _microseconds(times: pa.Array) -> Array:
    zone = getattr(times.type, "tz", None)
    microseconds: Array = (
        times.cast(pa.timestamp("us", zone), safe=False).cast(pa.int64()).fill_null(NO_TIME).to_numpy()
    )
    return microseconds


def _parse(text: pa.Array, name: str, locate: Locate, time_format: str | None) -> Array:
    if time_format is None:
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                return _microseconds(text.cast(pa.timestamp("us", zone)))
    import pandas as pd

    written = text
    if time_format is None:
        # A date that starts with its year, or has dots or a month's name, can be read in only one way.
        written = pc.replace_substring_regex(text, r"^(\d\d?)\.(\d\d?)\.(\d{4})", r"\3-\2-\1")
        by_name = pc.all(pc.match_substring_regex(text, r"^(\d\d?[ -])?[A-Za-z]{3}.*\d{4}")).as_py()
        unclear = pc.invert(pc.match_substring_regex(written, "" if by_name else r"^\d{4}[-/.]\d"))
        if pc.any(unclear).as_py():
            refuse(text, unclear, name, locate, f"which is not a time, or could be more than one. {_advice(text)}")
        time_format = "mixed" if by_name else "ISO8601"
    try:
        times = pa.array(pd.to_datetime(written.to_pandas(), errors="coerce", utc=True, format=time_format))
    except ValueError as error:
        raise InputError(f"{time_format!r} is not a time format: {error}.") from None
    unread = pc.and_(times.is_null(), text.is_valid())
    if pc.any(unread).as_py():
        refuse(text, unread, name, locate, f"which is not a time. {_advice(text)}")
    return _microseconds(times)


def _advice(text: pa.Array) -> str:
    """Suggests only formats that read all of these times."""
    import pandas as pd
    from pandas.tseries.api import guess_datetime_format

    times = text.drop_null().to_pandas()
    with catch_warnings(action="ignore"):
        guesses = [guess_datetime_format(times[0], day_first) for day_first in (True, False)]
    fitting = [
        cure(time_format=guess)
        for guess in dict.fromkeys(filter(None, guesses))
        if pd.to_datetime(times, errors="coerce", utc=True, format=guess).notna().all()
    ]
    if len(fitting) == 2:
        return f"If the day comes first, pass {fitting[0]}; if the month does, {fitting[1]}."
    if fitting:
        return f"Pass {fitting[0]}."
    return f"Mend it, or say how times are written with {cure(time_format=...)}, such as %d/%m/%Y %H:%M."
