"""Numbers as people read them."""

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
    return text[:1].upper() + text[1:]


def listing(items: Sequence[object], most: int = 10) -> str:
    shown = ", ".join(map(str, items[:most]))
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"
