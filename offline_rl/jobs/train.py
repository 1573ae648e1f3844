"""The `train` verb."""

from collections.abc import Callable, Collection

from offline_rl.config.job import Job
from offline_rl.config.job_file import load_job
from offline_rl.cures import cure
from offline_rl.distributed.ray_session import ray_session
from offline_rl.errors import InputError, warn
from offline_rl.fs.paths import AnyPath
from offline_rl.registry.run_queries import check_run_name
from offline_rl.runs.catalogue import entry_called, run_entries
from offline_rl.runs.run import Run
from offline_rl.training.stop_signals import interruptible
from offline_rl.training.trainers import trainer_for


def train(
    job: Job | AnyPath | str,
    *,
    name: str | None = None,
    out: AnyPath | str | None = None,
    resume: bool = False,
    allow: Collection[str] = (),
    progress: bool = True,
    on_progress: Callable[[int, int], None] | None = None,
) -> Run:
    """Trains a policy and writes the run's folder: `out`, or a new one under the home folder.

    The run is listed in the registry, under `name` or else its folder's. With `resume`, the run in `out`, or the one
    of that name, goes on from its newest checkpoint; if there is none yet, it starts. `allow` lists the modules that
    the dataset's environment and any `init` policy may import. `on_progress(done, total)` is called several times a
    second with the number of updates.
    """
    if name is not None:
        check_run_name(name)
    if resume and out is None:
        if name is None:
            raise InputError(f"To resume, give the run's folder with {cure(out=...)}, or its {cure(name=...)}.")
        if (entry := entry_called(name)) is not None:
            out, name = entry.path, entry.name
    if name is not None and not resume and any(entry.name == name for entry in run_entries(search=name)):
        warn(f"Another run is called {name!r}, so the two can be found only by their ids. Delete one to free the name.")
    job = job if isinstance(job, Job) else load_job(job)
    if job.sweep is not None:
        raise InputError("This job has a `sweep`, so it is many runs. Use offline_rl.sweep.")
    with interruptible(), ray_session():
        return trainer_for(job)(job, out, resume, allow, progress, on_progress, name)
