"""Things that happened many times, told once each."""

from collections.abc import Callable, Iterable

import numpy as np
from pydantic import BaseModel

from offline_rl.episodes.spaces import Array


class WarningCounts(BaseModel):
    """Each key is a warning, with `{}` where its count and its first place go."""

    entries: dict[str, tuple[int, str]] = {}

    def add(self, warning: str, count: int, first: str) -> None:
        if count:
            earlier, place = self.entries.get(warning, (0, first))
            self.entries[warning] = (earlier + count, place)

    def add_rows(self, warning: str, flags: Array, locate: Callable[[int], str]) -> None:
        if flags.any():
            self.add(warning, int(np.count_nonzero(flags)), locate(int(flags.argmax())))

    @classmethod
    def combine(cls, several: Iterable["WarningCounts"]) -> "WarningCounts":
        combined = cls()
        for notes in several:
            for warning, (count, first) in notes.entries.items():
                combined.add(warning, count, first)
        return combined

    def warnings(self) -> list[str]:
        return [
            f"{count:,} (first: {first})".join(warning.rsplit("{}", 1))
            for warning, (count, first) in self.entries.items()
        ]
