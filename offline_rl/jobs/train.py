"""The `train` verb."""

from collections.abc import Callable, Collection

from offline_rl.config.job import Job
from offline_rl.config.job_file import load_job
from offline_rl.cures import cure
from offline_rl.distributed.ray_session import ray_session
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.runs.run import Run
from offline_rl.training.stop_signals import interruptible
from offline_rl.training.trainers import trainer_for


def train(
    job: Job | AnyPath | str,
    *,
    out: AnyPath | str | None = None,
    resume: bool = False,
    allow: Collection[str] = (),
    progress: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Run:
    """Trains a policy and writes the run's folder: `out`, or a new one under the home folder.

    With `resume`, a run in `out` goes on from its newest checkpoint; if there is none yet, it starts. `allow` lists the
    modules that the dataset's environment and any `init` policy may import. `on_progress(done, total)` is called
    several times a second with the number of updates.
    """
    if resume and out is None:
        raise InputError(f"To resume, name the run's folder with {cure(out=...)}.")
    job = job if isinstance(job, Job) else load_job(job)
    if job.sweep is not None:
        raise InputError("This job has a `sweep`, so it is many runs. Use offline_rl.sweep.")
    with interruptible(), ray_session():
        return trainer_for(job)(job, out, resume, allow, progress, on_progress)
