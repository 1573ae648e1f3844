"""The `sweep` verb."""

from collections.abc import Callable, Collection

from offline_rl.config.job import Job
from offline_rl.config.job_file import load_job
from offline_rl.distributed.ray_session import ray_session
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.run_queries import check_run_name
from offline_rl.training.stop_signals import interruptible
from offline_rl.training.sweep import Sweep, run_sweep


def sweep(
    job: Job | AnyPath | str,
    *,
    name: str | None = None,
    out: AnyPath | str | None = None,
    allow: Collection[str] = (),
    progress: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Sweep:
    """Trains every trial of a job's `sweep` in a folder of its own, and writes one report that ranks them.

    Run again, it skips the finished trials and resumes the others. A trial that fails does not stop the rest.
    `on_progress` is given the trials that have ended and the trials in all.
    """
    if name is not None:
        check_run_name(name)
    job = job if isinstance(job, Job) else load_job(job)
    if job.sweep is None:
        raise InputError("This job has no `sweep`. Add one, or use train.")
    with interruptible(), ray_session():
        return run_sweep(job, name, out, allow, progress, on_progress)
