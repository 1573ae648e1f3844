"""Trains runs that differ only in their seed in lockstep, with one batched update. Each stays an ordinary run."""

import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from threading import Event

import torch

from offline_rl.config.job import Job
from offline_rl.distributed.ray_session import release_ray
from offline_rl.errors import InputError
from offline_rl.fs.paths import AnyPath
from offline_rl.learning.local_group import LocalLearnerGroup
from offline_rl.learning.worker import LearnerWorker, WorkerReport
from offline_rl.loading.read_plan import RankInfo
from offline_rl.progress import ProgressBar
from offline_rl.training.loop import LogInterval, TrainingLoop
from offline_rl.training.run_lifecycle import opened_run
from offline_rl.training.stop_signals import interruptible, stop_requests


def train_together(jobs: Mapping[str, Job], folder: AnyPath, allow: Collection[str]) -> dict[str, Exception]:
    """Starts or resumes each job under its name in the folder. Returns the errors of those that failed."""
    with interruptible(), torch.random.fork_rng(devices=[]), _LockstepRuns() as runs:
        for name, job in jobs.items():
            runs.open(name, job, folder / name, allow)
        if not runs.need_ray:
            release_ray()
        runs.train()
    return runs.errors


@dataclass(frozen=True)
class _ActiveRun:
    loop: TrainingLoop
    worker: LearnerWorker
    bar: ProgressBar

    def reports(self, checkpoint: bool) -> list[WorkerReport]:
        return [self.worker.report(checkpoint)]


class _LockstepRuns(ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._stacks: dict[str, ExitStack] = {}
        self._active: dict[str, _ActiveRun] = {}
        self._stop_requested = Event()
        self.need_ray = False
        self.errors: dict[str, Exception] = {}

    @contextmanager
    def _isolating_errors(self, name: str) -> Iterator[None]:
        """An error in the block closes this run and is recorded, while the others continue."""
        try:
            with ExitStack() as on_error:
                on_error.push(self._stacks[name])
                yield
                on_error.pop_all()
        except Exception as error:
            self.errors[name] = error
            self._active.pop(name, None)

    def open(self, name: str, job: Job, folder: AnyPath, allow: Collection[str]) -> None:
        stack = self._stacks[name] = self.enter_context(ExitStack())
        with self._isolating_errors(name):
            opened = stack.enter_context(opened_run(job, folder, resume=True, allow=allow))
            if opened.hardware.remote:
                raise InputError("On a cluster, sweep.together needs the trials to be Ray tasks. Leave out at_once.")
            self.need_ray |= opened.needs_ray
            loop = opened.loop
            loop.stop_requested = self._stop_requested
            loop.rewind_to(opened.state)
            worker = stack.enter_context(
                LearnerWorker(loop.learner_spec, opened.loaders, RankInfo(), opened.hardware.device, opened.state)
            )
            stack.enter_context(loop.tensorboard_logging())
            bar = stack.enter_context(ProgressBar(name, False, job.training.updates, "updates", loop.updates))
            run = self._active[name] = _ActiveRun(loop, worker, bar)
            loop.begin(run.reports(checkpoint=False), bar)
            self._close_if_finished(name)

    def _close_if_finished(self, name: str) -> None:
        if self._active[name].loop.is_finished:
            del self._active[name]
            self._stacks[name].close()

    def train(self) -> None:
        group = None
        with stop_requests(self._stop_requested):
            while self._active:
                # After a kill some may have an older checkpoint, and catch up first.
                updates = min(run.loop.updates for run in self._active.values())
                behind = {name: run for name, run in self._active.items() if run.loop.updates == updates}
                workers = [run.worker for run in behind.values()]
                if group is None or group.workers != workers:
                    group = LocalLearnerGroup(workers)
                self._train_one_interval(behind, group)

    def _train_one_interval(self, runs: Mapping[str, _ActiveRun], group: LocalLearnerGroup) -> None:
        first = next(iter(runs.values())).loop
        started = time.perf_counter()
        updates = first.updates
        target = first.interval_end()
        while updates < target:
            updates += group.update(target - updates)
            if self._stop_requested.is_set():
                break
        group.flush_metrics()
        intervals: dict[str, LogInterval] = {}
        for name, run in runs.items():
            run.loop.updates = updates
            run.bar.advance(updates)
            with self._isolating_errors(name):
                intervals[name] = run.loop.finish_interval(run.reports, started)
        continuing: list[bool] = []
        for name, interval in intervals.items():
            with self._isolating_errors(name):
                continues = runs[name].loop.evaluate_and_log(interval, runs[name].bar)
                continuing.append(continues)
                if continues:
                    self._close_if_finished(name)
        # If the stop request came while the runs were saving, only some have a checkpoint. One more update saves all.
        if not all(continuing) and (first.is_finished or not any(continuing)):
            raise KeyboardInterrupt
