"""A few values of each of a source's columns, for a person who is to give them roles."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

import numpy as np

SAMPLE_VALUES = 4
_MAX_LENGTH = 40
_MAX_SHOWN_NUMBERS = 8


class ColumnSamples(dict[str, list[str]]):
    """Readers fill it in before they assign roles, so that it is there even if the import is then refused."""

    roles: dict[str, list[str]] | None = None
    """The likely roles, from a reader whose rules for them are not those of tables."""

    def add(self, name: str, values: Iterable[Any]) -> None:
        if name not in self:
            self[name] = [_as_text(value) for value in islice(values, SAMPLE_VALUES)]

    def add_array(self, name: str, array: Any) -> None:
        """`array` has a row per step. Large rows are described, and not read."""
        if array.shape and np.prod(array.shape[1:]) > _MAX_SHOWN_NUMBERS:
            self.add(name, [f"{array.dtype} of shape {tuple(array.shape[1:])}"])
        elif array.shape:
            self.add(name, array[:SAMPLE_VALUES])


def _as_text(value: Any) -> str:
    if isinstance(value, bytes):
        value = value[: 2 * _MAX_LENGTH].decode(errors="replace")
    text = " ".join(str(value).split())
    return text if len(text) <= _MAX_LENGTH else f"{text[: _MAX_LENGTH - 1]}…"
