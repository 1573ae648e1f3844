"""Which function trains a job."""

from collections.abc import Callable

from offline_rl.algorithms.auto import Auto
from offline_rl.config.job import Job
from offline_rl.runs.run import Run
from offline_rl.training.auto.auto_run import train_auto_run
from offline_rl.training.single_run import train_run


def trainer_for(job: Job) -> Callable[..., Run]:
    return train_auto_run if isinstance(job.algorithm, Auto) else train_run
