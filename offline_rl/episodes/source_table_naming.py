"""The column names and category vocabularies of the table that a dataset was imported from."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

FLAG_WORDS = {"true": 1, "yes": 1, "false": 0, "no": 0}
CATEGORY_BLANKS = ("", "n/a", "#n/a", "nan", "<na>", "null", "\\n")
"""In lower case, how a missing category is written. NA, none and - may well be categories."""
OTHER = "<other>"
"""The word of the category that an observation's unknown and rarest values share."""
PACKED = "Numbers"
"""The observation key of the vector that holds a wide table's numeric columns. No `column_key` has a capital."""
PACKED_LEAF = f"obs.{PACKED}"


def column_key(name: object) -> str:
    """Normalises a column name for matching: ignores case and padding, and treats spaces as underscores."""
    return "_".join(unicodedata.normalize("NFC", str(name)).casefold().split())


@dataclass(frozen=True)
class TableNaming:
    columns: Mapping[str, list[str]] = field(default_factory=dict)
    """For `obs` and `action`, the source's columns in order."""
    vocabularies: Mapping[str, list[str]] = field(default_factory=dict)
    """For each categorical leaf, the word that each of its integer codes stands for."""
    numeric: list[str] = field(default_factory=list)
    """The categorical leaves whose words are numbers, such as prices."""
    packed: list[str] = field(default_factory=list)
    """The keys of the columns that make up the observation's `PACKED` vector, in its order."""

    def observed_vocabularies(self) -> dict[str, list[str]]:
        return {leaf: words for leaf, words in self.vocabularies.items() if leaf.startswith("obs")}

    def other_codes(self) -> dict[str, int]:
        """The code of `OTHER` in each of the observation's leaves that has it."""
        observed = sorted(self.observed_vocabularies().items())
        return {leaf: words.index(OTHER) for leaf, words in observed if OTHER in words}

    def values_of(self, leaf: str) -> Sequence[str | int | float]:
        """The original value of each code of a categorical leaf."""
        words = self.vocabularies[leaf]
        if leaf not in self.numeric:
            return words
        numbers = list(map(float, words))
        return list(map(int, numbers)) if all(number.is_integer() for number in numbers) else numbers

    def element_name(self, leaf: str, element: int, size: int) -> str:
        """The user's name for one element of a leaf that has `size` elements."""
        columns = self.packed if leaf == PACKED_LEAF else self.columns.get(leaf, [])
        if len(columns) == size:
            return columns[element]
        return leaf if size == 1 else f"{leaf}[{element}]"

    def value_name(self, leaf: str, value: int) -> str:
        return repr(self.vocabularies[leaf][value]) if leaf in self.vocabularies else str(value)
