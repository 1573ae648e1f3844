"""Shares out the time that a run may spend on being judged by logged episodes."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from offline_rl.evaluation.off_policy.progress_monitor import FREE_SECONDS, ProgressMonitor

_FINAL_RESERVE, _EARLY_SHARE = 1.5, 0.5


class EvaluationBudget:
    """The final weights come first. Earlier ones get what is left, spread evenly over the training."""

    def __init__(self, max_seconds: float | None, planned_updates: int) -> None:
        self._max_seconds, self._planned_updates = max_seconds, planned_updates
        self._spent, self._total, self._progress = 0.0, max_seconds or FREE_SECONDS, 0.0
        self._costs = {False: 0.0, True: 0.0}
        """Of the last assessment without models, and with them."""

    def trained(self, updates: int, seconds: float) -> None:
        self._progress = updates / self._planned_updates
        self._total = self._max_seconds or FREE_SECONDS + seconds / self._progress

    def allows(self, fit_models: bool) -> bool:
        """For weights that are not the final ones."""
        cost, spare = self._costs[fit_models], self._total - _FINAL_RESERVE * self._costs[True]
        return self._spent + cost <= spare and (self._spent <= spare * self._progress or not fit_models)

    @contextmanager
    def watch(self, fit_models: bool, tell: Callable[[str, float], None]) -> Iterator[ProgressMonitor]:
        started = time.monotonic()
        try:
            yield ProgressMonitor(tell, (self._total - self._spent) * (1 if self._progress == 1 else _EARLY_SHARE))
        finally:
            self._costs[fit_models] = time.monotonic() - started
            self._spent += self._costs[fit_models]
