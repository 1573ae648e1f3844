"""How judging shows its progress, hears a request to stop, and keeps to its time."""

import math
import time
from collections.abc import Callable

Tick = Callable[[float], None]
"""Takes the share of a stage that is done. It may raise KeyboardInterrupt."""

FREE_SECONDS = 30
"""By default judging may take this long, and beyond that as long as the training did."""


class ProgressMonitor:
    def __init__(self, tell: Callable[[str, float], None] = lambda stage, share: None, seconds: float = math.inf):
        self._tell, self._deadline = tell, time.monotonic() + seconds

    def stage(self, title: str) -> Tick:
        self._tell(title, 0)
        return lambda share: self._tell(title, share)

    def seconds(self, share: float = 1) -> float:
        """That share of the time that is left."""
        return max(self._deadline - time.monotonic(), 1e-3) * share
