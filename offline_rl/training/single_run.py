"""Trains one run from start to end."""

from collections.abc import Callable, Collection
from functools import partial

from offline_rl.config.job import Job
from offline_rl.distributed.ray_session import release_ray
from offline_rl.episodes.spaces import Array
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.group import started_group
from offline_rl.progress import ProgressBar
from offline_rl.runs.run import Run
from offline_rl.training.run_folder import algorithm_title
from offline_rl.training.run_lifecycle import opened_run


def train_run(
    job: Job,
    out: AnyPath | str | None,
    resume: bool,
    allow: Collection[str],
    progress: bool = False,
    on_progress: Callable[[int, int], None] | None = None,
    name: str | None = None,
    candidate_rows: Array | None = None,
) -> Run:
    with opened_run(job, out, resume, allow, name, candidate_rows) as opened:
        # Later candidates may need Ray again.
        if not opened.needs_ray and candidate_rows is None:
            release_ray()
        start_group = partial(started_group, opened.hardware, opened.loop.learner_spec, opened.loaders)
        show_progress = partial(
            ProgressBar, algorithm_title(job), progress, job.training.updates, "updates", on_progress=on_progress
        )
        opened.loop.train(start_group, opened.state, show_progress)
    # A request that came during the last updates is for the search that this candidate is part of.
    if candidate_rows is not None and opened.loop.stop_requested.is_set():
        raise KeyboardInterrupt
    return Run(opened.path)
