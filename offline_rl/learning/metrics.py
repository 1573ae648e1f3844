"""Accumulates training metrics between two rows of a run's log."""

from collections import Counter, defaultdict
from collections.abc import Sequence

Failure = tuple[int, str]
"""The first update (from 1) at which a loss was not finite, and its name."""


class MetricTotals:
    def __init__(self) -> None:
        self._sums: defaultdict[str, float] = defaultdict(float)
        self._counts: Counter[str] = Counter()
        self._failures: list[Failure] = []

    def add(self, names: Sequence[str], sums: Sequence[float], count: int, not_finite_at: Sequence[float]) -> None:
        """Adds sums over `count` updates. `not_finite_at` has each metric's first bad update, from 0, or infinity."""
        for name, total, update in zip(names, sums, not_finite_at, strict=True):
            self._sums[name] += total
            self._counts[name] += count
            if name.startswith("loss/") and update != float("inf"):
                self._failures.append((int(update) + 1, name))

    def summary(self) -> tuple[dict[str, float], Failure | None]:
        means = {name: total / self._counts[name] for name, total in self._sums.items()}
        return means, min(self._failures, default=None)
