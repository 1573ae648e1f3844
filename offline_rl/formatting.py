"""Numbers as people read them."""

import math


def number(value: float | None) -> str:
    """One decimal, or three significant digits for small values."""
    if value is None:
        return "n/a"
    if value == 0 or abs(value) >= 10 or not math.isfinite(value):
        return f"{value:,.1f}"
    return f"{value:.3g}"
