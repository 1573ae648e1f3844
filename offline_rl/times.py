"""Periods and moments as people write them."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from offline_rl.errors import InputError, suggestion

_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def duration_in_microseconds(text: str) -> int:
    found = re.fullmatch(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_SECONDS)})\s*", text.lower())
    if found is None or not 0 < (count := round(float(found[1]) * _SECONDS[found[2]] * 1e6)) < 2**62:
        raise InputError(f"{text!r} is not a period. Write a number and one of {', '.join(_SECONDS)}, as in 30min.")
    return count


def as_moment(given: datetime | str) -> datetime:
    """A time without a zone is in UTC."""
    try:
        moment = given if isinstance(given, datetime) else datetime.fromisoformat(str(given))
    except ValueError:
        raise InputError(f"{given!r} is not a time. Write it like 2024-05-31 or 2024-05-31T14:30+02:00.") from None
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


def as_zone(name: str) -> tzinfo:
    if offset := re.fullmatch(r"([-+])([01]\d):?([0-5]\d)", name):
        return timezone(timedelta(hours=int(offset[2]), minutes=int(offset[3])) * (-1 if offset[1] == "-" else 1))
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f"There is no time zone {name!r}. {suggestion(name, available_timezones())}") from None
