"""Progress reports, interruption and the time budget of an off-policy evaluation."""

import math
import time
from collections.abc import Callable

Tick = Callable[[float], None]
"""Takes the share of a stage that is done. It may raise KeyboardInterrupt."""

BASE_BUDGET_SECONDS = 30
"""The default time budget is this plus the training time."""


class ProgressMonitor:
    def __init__(self, report: Callable[[str, float], None] = lambda stage, share: None, seconds: float = math.inf):
        self._report = report
        self._deadline = time.monotonic() + seconds

    def stage(self, title: str) -> Tick:
        self._report(title, 0)
        return lambda share: self._report(title, share)

    def part(self, share: float) -> "ProgressMonitor":
        """A monitor whose deadline comes after that share of the time that is left."""
        return ProgressMonitor(self._report, self.seconds_left(share))

    def seconds_left(self, share: float = 1) -> float:
        """That share of the time until the deadline. Always above 0."""
        return max(self._deadline - time.monotonic(), 1e-3) * share
