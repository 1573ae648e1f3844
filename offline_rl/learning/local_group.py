"""Runs updates in this process, eagerly or traced, for one run or for several that differ only in their seed."""

import time
from collections.abc import Sequence
from typing import NamedTuple

import torch

from offline_rl.errors import InputError
from offline_rl.learning.settings import TrainingSettings
from offline_rl.learning.worker import LearnerWorker, WorkerReport

_MIN_UPDATES_TO_COMPILE = 100_000


def check_device_fits(training: TrainingSettings, device: torch.device) -> None:
    if training.cuda_graphs is True and device.type != "cuda":
        raise InputError(f"training.cuda_graphs needs a GPU, but this job runs on {device.type}. Leave it out.")


class UpdateMode(NamedTuple):
    cuda_graphs: bool
    compile: bool

    @classmethod
    def choose(cls, training: TrainingSettings, device: torch.device) -> "UpdateMode":
        cuda_graphs = device.type == "cuda" if training.cuda_graphs == "auto" else training.cuda_graphs
        worth_compiling = cuda_graphs and training.updates >= _MIN_UPDATES_TO_COMPILE
        return cls(cuda_graphs, worth_compiling if training.compile == "auto" else training.compile)


class LocalLearnerGroup:
    """Steps workers in lockstep. Each belongs to a different run, and all have made the same number of updates."""

    def __init__(self, workers: Sequence[LearnerWorker]) -> None:
        self.workers = workers
        first = workers[0]
        mode = UpdateMode.choose(first.training, first.device)
        self._traced = {}
        if mode.cuda_graphs or mode.compile or len(workers) > 1:
            # It imports torch's compiler, which takes seconds.
            from offline_rl.learning.traced_learner import TracedLearner

            self._traced = {
                name: TracedLearner(
                    [worker.learners[name] for worker in workers], compile=mode.compile, cuda_graphs=mode.cuda_graphs
                )
                for name in first.learners
            }

    def update(self, max_updates: int) -> int:
        """Makes between one and `max_updates` updates, few enough to return promptly, and returns how many."""
        started = time.perf_counter()
        count = min(max_updates, *(feed.ready() for worker in self.workers for feed in worker.feeds.values()))
        wait_seconds = time.perf_counter() - started
        # Eager updates and the first trace are slow, so they go one at a time.
        if not self._traced or any(traced.eager_reason or not traced.has_started for traced in self._traced.values()):
            count = 1
        # Ranks may have different numbers of batches ready, but must all-reduce their modules in the same order.
        if self.workers[0].rank_info.world_size > 1 and len(self._traced) > 1:
            count = 1
        for name in self.workers[0].learners:
            if self._traced:
                self._traced[name].update([worker.feeds[name].take(count) for worker in self.workers])
            else:
                self.workers[0].learners[name].update(self.workers[0].feeds[name].take_one())
        for worker in self.workers:
            worker.wait_seconds += wait_seconds
        return count

    def reports(self, checkpoint: bool) -> list[WorkerReport]:
        self.flush_metrics()
        return [worker.report(checkpoint) for worker in self.workers]

    def flush_metrics(self) -> None:
        for traced in self._traced.values():
            traced.flush_metrics()
