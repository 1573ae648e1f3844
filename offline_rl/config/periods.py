"""How often a run logs, saves and evaluates."""

from typing import NamedTuple

from offline_rl.config.job import Job

_ROUND_NUMBERS = [digit * 10**zeros for zeros in range(2, 12) for digit in (1, 2, 5)]
_FEWEST_ROWS, _ROWS_PER_CHECKPOINT = 100, 10


class Periods(NamedTuple):
    """In updates."""

    log: int
    checkpoint: int
    evaluation: int

    @classmethod
    def of(cls, job: Job) -> "Periods":
        """Automatic ones grow with the run, or a GPU would spend its time between updates."""
        log = max((number for number in _ROUND_NUMBERS if number * _FEWEST_ROWS <= job.training.updates), default=100)
        given = job.training.log_every, job.training.checkpoint_every, job.evaluation.every
        automatic = log, _ROWS_PER_CHECKPOINT * log, _ROWS_PER_CHECKPOINT * log
        return cls(*(usual if value == "auto" else value for value, usual in zip(given, automatic, strict=True)))
