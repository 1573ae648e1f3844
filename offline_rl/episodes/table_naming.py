"""The column names and words of the table that a dataset came from."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

FLAG_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
PACKED = "Numbers"
"""The key under which a wide table's columns of numbers are one vector. No column's key has a capital."""
PACKED_LEAF = f"obs.{PACKED}"


def column_key(name: object) -> str:
    """Columns are matched whatever their letter case or padding, and a space is as good as an underscore."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().split())


@dataclass(frozen=True)
class TableNaming:
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    """For `obs` and `action`, the source's columns in order."""
    vocabularies: Mapping[str, list[str]] = field(default_factory=dict)
    """For each leaf that stands for text, the word of each of its values."""
    numeric: list[str] = field(default_factory=list)
    """Those of these leaves whose words are numbers, such as prices."""
    packed: list[str] = field(default_factory=list)
    """The keys of the columns that make up the observation's `PACKED` vector, in its order."""

    def values_of(self, leaf: str) -> Sequence[str | int | float]:
        """What each value of a leaf with a vocabulary stands for."""
        words = self.vocabularies[leaf]
        if leaf not in self.numeric:
            return words
        numbers = list(map(float, words))
        return list(map(int, numbers)) if all(number.is_integer() for number in numbers) else numbers

    def element_name(self, leaf: str, element: int, size: int) -> str:
        """What the user calls one number of a leaf."""
        columns = self.packed if leaf == PACKED_LEAF else self.columns.get(leaf, [])
        return columns[element] if len(columns) == size else leaf if size == 1 else f"{leaf}[{element}]"

    def value_name(self, leaf: str, value: int) -> str:
        return repr(self.vocabularies[leaf][value]) if leaf in self.vocabularies else str(value)
