"""Parses durations, timestamps and time zones."""

import re
from datetime import UTC, datetime, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, available_timezones

from offline_rl.errors import InputError, suggestion

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def duration_in_microseconds(text: str) -> int:
    match = re.fullmatch(rf"\s*(\d+(?:\.\d+)?)\s*({'|'.join(_SECONDS_PER_UNIT)})\s*", text.lower())
    if match is not None:
        microseconds = round(float(match[1]) * _SECONDS_PER_UNIT[match[2]] * 1e6)
        if 0 < microseconds < 2**62:
            return microseconds
    units = ", ".join(_SECONDS_PER_UNIT)
    raise InputError(f"{text!r} is not a period. Write a number and one of {units}, as in 30min.")


def as_datetime(time: datetime | str, zone: tzinfo) -> datetime:
    """Parses an ISO 8601 time. One that names no zone is taken to be in `zone`."""
    try:
        parsed = time if isinstance(time, datetime) else datetime.fromisoformat(str(time))
    except ValueError:
        raise InputError(f"{time!r} is not a time. Write it like 2024-05-31 or 2024-05-31T14:30+02:00.") from None
    return parsed if parsed.tzinfo else parsed.replace(tzinfo=zone)


def offset_name(minutes: int) -> str:
    """The name that `as_zone` reads as this offset from UTC."""
    return f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02d}:{abs(minutes) % 60:02d}" if minutes else "UTC"


def as_zone(name: str) -> tzinfo:
    if name == "UTC":
        return UTC
    if offset := re.fullmatch(r"([-+])([01]\d):?([0-5]\d)", name):
        sign = -1 if offset[1] == "-" else 1
        return timezone(sign * timedelta(hours=int(offset[2]), minutes=int(offset[3])))
    try:
        return ZoneInfo(name)
    except (KeyError, ValueError, OSError):
        raise InputError(f"There is no time zone {name!r}. {suggestion(name, available_timezones())}") from None
