"""Counts repeated problems, so that each is reported in one warning."""

from collections.abc import Callable, Iterable

import numpy as np
from pydantic import BaseModel

from offline_rl.episodes.spaces import Array


class WarningCounts(BaseModel):
    """Maps a warning's template to its count and first location, which fill the template's last `{}`."""

    entries: dict[str, tuple[int, str]] = {}

    def add(self, warning: str, count: int, first: str) -> None:
        if count:
            earlier_count, first_location = self.entries.get(warning, (0, first))
            self.entries[warning] = (earlier_count + count, first_location)

    def add_rows(self, warning: str, flags: Array, locate: Callable[[int], str]) -> None:
        if flags.any():
            self.add(warning, int(np.count_nonzero(flags)), locate(int(flags.argmax())))

    @classmethod
    def combine(cls, counters: Iterable["WarningCounts"]) -> "WarningCounts":
        combined = cls()
        for counter in counters:
            for warning, (count, first) in counter.entries.items():
                combined.add(warning, count, first)
        return combined

    def warnings(self) -> list[str]:
        return [
            f"{count:,} (first: {first})".join(warning.rsplit("{}", 1))
            for warning, (count, first) in self.entries.items()
        ]
