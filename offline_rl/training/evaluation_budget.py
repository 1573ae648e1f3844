"""The time budget for off-policy evaluation during a run."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from offline_rl.evaluation.off_policy.progress_and_deadline import BASE_BUDGET_SECONDS, ProgressMonitor

_FINAL_RESERVE = 1.5
"""Time set aside for the final evaluation, as a multiple of what the last one with models took."""
_EARLY_SHARE = 0.5
"""The share of the remaining time that an evaluation before the final one may take."""


class EvaluationBudget:
    """Reserves time for evaluating the final weights, and spreads the rest evenly over training."""

    def __init__(self, max_seconds: float | None, planned_updates: int) -> None:
        self._max_seconds = max_seconds
        self._planned_updates = planned_updates
        self._spent = 0.0
        self._total = max_seconds or BASE_BUDGET_SECONDS
        self._progress = 0.0
        self._costs = {False: 0.0, True: 0.0}
        """Seconds that the last evaluation took, by whether it fitted models."""

    def record_progress(self, updates: int, seconds: float) -> None:
        """Records training progress. Without `max_seconds`, the budget grows with the projected training time."""
        self._progress = updates / self._planned_updates
        self._total = self._max_seconds or BASE_BUDGET_SECONDS + seconds / self._progress

    def allows(self, fit_models: bool) -> bool:
        """Whether there is time to evaluate weights that are not the final ones."""
        cost = self._costs[fit_models]
        spare = self._total - _FINAL_RESERVE * self._costs[True]
        return self._spent + cost <= spare and (self._spent <= spare * self._progress or not fit_models)

    @contextmanager
    def charging(self, fit_models: bool, on_progress: Callable[[str, float], None]) -> Iterator[ProgressMonitor]:
        """Yields a monitor with this evaluation's time limit, and charges the block's time to the budget."""
        started = time.monotonic()
        try:
            yield ProgressMonitor(
                on_progress, (self._total - self._spent) * (1 if self._progress == 1 else _EARLY_SHARE)
            )
        finally:
            self._costs[fit_models] = time.monotonic() - started
            self._spent += self._costs[fit_models]
