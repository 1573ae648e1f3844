"""How often a run logs, saves and evaluates."""

from typing import NamedTuple

from offline_rl.config.job import Job

_ROUND_NUMBERS = [digit * 10**zeros for zeros in range(2, 12) for digit in (1, 2, 5)]
_MIN_ROWS = 100
_ROWS_PER_CHECKPOINT = 10


class Periods(NamedTuple):
    """Updates between rows of metrics, between checkpoints, and between evaluations."""

    log: int
    checkpoint: int
    evaluation: int

    @classmethod
    def of(cls, job: Job) -> "Periods":
        """Resolves `auto`. Those periods grow with the run's length, or a GPU would mostly wait between updates."""
        log = max((number for number in _ROUND_NUMBERS if number * _MIN_ROWS <= job.training.updates), default=100)
        configured = job.training.log_every, job.training.checkpoint_every, job.evaluation.every
        automatic = log, _ROWS_PER_CHECKPOINT * log, _ROWS_PER_CHECKPOINT * log
        return cls(
            *(default if value == "auto" else value for value, default in zip(configured, automatic, strict=True))
        )
