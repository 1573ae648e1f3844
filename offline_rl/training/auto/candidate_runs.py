"""Trains candidates as ordinary runs inside the run's folder, here or side by side on Ray."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import closing
from functools import partial
from typing import NamedTuple

import torch

from offline_rl.algorithms.auto import Auto
from offline_rl.config.job import Job
from offline_rl.config.trials import SweepSettings
from offline_rl.distributed.ray_session import cluster_address
from offline_rl.episodes.spaces import Array
from offline_rl.errors import TrainingDiverged
from offline_rl.fs.paths import AnyPath
from offline_rl.runs.run import Run
from offline_rl.storage.dataset import Dataset
from offline_rl.training.auto.field import Candidate, candidate_job
from offline_rl.training.auto.splits import Splits
from offline_rl.training.single_run import train_run
from offline_rl.training.stop_signals import interruptible

_MIN_UPDATES_FOR_RAY = 5000
"""With fewer in a round, starting Ray and its workers takes longer than it saves."""


class Fit(NamedTuple):
    """A candidate, trained from the start for so many updates on all episodes but those of some folds."""

    candidate: Candidate
    updates: int
    without: frozenset[int]


class CandidateRuns:
    """A fit is never trained twice, so a resumed run goes through its rounds again without their cost."""

    def __init__(
        self,
        job: Job,
        dataset: Dataset,
        splits: Splits,
        folder: AnyPath,
        allow: Collection[str],
        on_progress: Callable[[int, str], None],
    ) -> None:
        """`on_progress` gets the number of updates done since it was last called, and what is going on."""
        self._job, self._dataset, self._splits = job, dataset, splits
        self.folder, self._allow, self._on_progress = folder, allow, on_progress
        self._counted: set[AnyPath] = set()

    def path_of(self, fit: Fit) -> AnyPath:
        name = re.sub(r"[^\w.]+", "-", fit.candidate.name)
        return self.folder / f"{name}-{fit.updates}-without-{'-'.join(map(str, sorted(fit.without)))}"

    def run_of(self, fit: Fit) -> Run:
        return Run(self.path_of(fit))

    def train(self, fits: Iterable[Fit]) -> None:
        waiting = {}
        for path, fit in {self.path_of(fit): fit for fit in fits}.items():
            if not (Run.is_at(path) and Run(path).record.status in ("finished", "diverged")):
                waiting[path] = fit
            elif path not in self._counted:
                self._on_progress(fit.updates, "resuming")
            self._counted.add(path)
        workers = self._workers(list(waiting.values()))
        if workers > 1:
            self._train_on_ray(waiting, workers)
            return
        for path, fit in waiting.items():
            self._train_here(path, fit)

    def _arguments(self, fit: Fit) -> tuple[Job, Array]:
        job = candidate_job(self._job, self._dataset, fit.candidate, fit.updates)
        return job, self._splits.rows_without(fit.without)

    def _train_here(self, path: AnyPath, fit: Fit) -> None:
        reported = 0

        def report(done: int, total: int) -> None:
            nonlocal reported
            self._on_progress(done - reported, f"training {fit.candidate.name}")
            reported = done

        _train_all({path: self._arguments(fit)}, self._allow, report)

    def _workers(self, fits: list[Fit]) -> int:
        job = self._job
        assert isinstance(job.algorithm, Auto)
        if job.algorithm.at_once is not None:
            return min(job.algorithm.at_once, len(fits))
        # Callbacks are to see every candidate, and several learners have the CPUs already.
        if job.callbacks or job.resources.learners > 1 or ":" in job.resources.device:
            return 1
        if sum(fit.updates for fit in fits) < _MIN_UPDATES_FOR_RAY:
            return 1
        if cluster_address() is not None:
            return len(fits)
        on_gpu = job.resources.device != "cpu" and torch.cuda.is_available()
        return min(torch.cuda.device_count() if on_gpu else torch.get_num_threads(), len(fits))

    def _train_on_ray(self, fits: Mapping[AnyPath, Fit], workers: int) -> None:
        """Each task trains several fits in turn, since its process takes seconds to start."""
        from offline_rl.training.parallel_trials import run_in_parallel

        # Only nodes that see this folder get a task.
        self.folder.mkdir(exist_ok=True)
        paths = sorted(fits, key=lambda path: fits[path].candidate.family)
        shares = {str(worker): paths[worker::workers] for worker in range(workers)}
        arguments = {name: {path: self._arguments(fits[path]) for path in share} for name, share in shares.items()}
        tasks = {name: partial(_train_all, share, self._allow) for name, share in arguments.items()}
        jobs = {name: next(iter(share.values()))[0] for name, share in arguments.items()}
        settings = SweepSettings(seeds=[0], at_once=workers)
        note = f"training {len(fits)} candidates on Ray"
        with closing(run_in_parallel(tasks, jobs, settings, self.folder, partial(self._on_progress, 0, note))) as ended:
            for name, get_result in ended:
                get_result()
                self._on_progress(sum(fits[path].updates for path in shares[name]), note)


def _train_all(
    fits: Mapping[AnyPath, tuple[Job, Array]],
    allow: Collection[str],
    on_progress: Callable[[int, int], None] | None = None,
) -> None:
    # In a Ray task, no verb has set up the signal handlers.
    with interruptible():
        for path, (job, rows) in fits.items():
            try:
                train_run(job, path, resume=True, allow=allow, on_progress=on_progress, candidate_rows=rows)
            except TrainingDiverged:
                # Its record says so, and it loses.
                continue
