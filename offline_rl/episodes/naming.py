"""The column names and words of the table that a dataset came from."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass, field

FLAG_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}


def column_key(name: object) -> str:
    """Columns are matched whatever their letter case or padding, and a space is as good as an underscore."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().split())


@dataclass(frozen=True)
class Naming:
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    """For `obs` and `action`, the source's columns in order."""
    vocabularies: Mapping[str, list[str]] = field(default_factory=dict)
    """For each leaf that stands for text, the word of each of its values."""

    def element_name(self, leaf: str, element: int, size: int) -> str:
        """What the user calls one number of a leaf."""
        columns = self.columns.get(leaf, [])
        return columns[element] if len(columns) == size else leaf if size == 1 else f"{leaf}[{element}]"

    def value_name(self, leaf: str, value: int) -> str:
        return repr(self.vocabularies[leaf][value]) if leaf in self.vocabularies else str(value)
