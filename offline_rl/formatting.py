"""Formats numbers and lists for messages."""

import math
from collections.abc import Sequence


def number(value: float | None) -> str:
    """One decimal, or three significant digits for small values."""
    if value is None:
        return "n/a"
    if value == 0 or abs(value) >= 10 or not math.isfinite(value):
        return f"{value:,.1f}"
    return f"{value:.3g}"


def sentence(text: str) -> str:
    """Capitalises the first letter, and leaves the rest unchanged."""
    return text[:1].upper() + text[1:]


def listing(items: Sequence[object], limit: int = 10) -> str:
    """Joins the first `limit` items with commas, and says how many more there are."""
    joined = ", ".join(map(str, items[:limit]))
    return joined if len(items) <= limit else f"{joined} and {len(items) - limit:,} more"


def duration(seconds: float | None) -> str:
    """Such as `45 s`, `3 min 20 s` or `2 h 5 min`. Empty if it is not known."""
    if seconds is None:
        return ""
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min"
    return f"{minutes} min {rest} s" if minutes else f"{rest} s"
