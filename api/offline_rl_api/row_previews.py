"""Stored rows as short text, for a person to look at."""

from collections.abc import Mapping, Sequence
from typing import Any

_MAX_NUMBERS = 8
_MAX_LENGTH = 80


def as_cells(rows: Sequence[Mapping[str, Any]]) -> list[dict[str, str]]:
    """Leaves out the columns that mean something only with several agents."""
    hidden = ("agent", "env_step") if all(row.get("agent") == "agent" for row in rows) else ()
    return [{name: _shortened(_text(value)) for name, value in row.items() if name not in hidden} for row in rows]


def _text(value: Any) -> str:
    if isinstance(value, bytes):
        return f"{len(value):,} bytes"
    if isinstance(value, list):
        return ", ".join([*map(_text, value[:_MAX_NUMBERS]), *(["…"] if len(value) > _MAX_NUMBERS else [])])
    if isinstance(value, float):
        return f"{value:.6g}"
    return "" if value is None else str(value)


def _shortened(text: str) -> str:
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 1]}…"
