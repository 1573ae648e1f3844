"""Learners on Ray Train workers, which the job's process drives with two commands: update and report."""

import time
from dataclasses import replace

from offline_rl.distributed.worker_group import WorkerGroup, WorkerState
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.local_group import LocalLearnerGroup
from offline_rl.learning.worker import LearnerSpec, LearnerWorker, WorkerReport
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.read_plan import RankInfo

_SECONDS_PER_COMMAND = 0.5


class RemoteLearnerGroup:
    def __init__(self, workers: WorkerGroup, work: LearnerSpec, resumed: TrainingState | None) -> None:
        self._workers, self._updates_per_command = workers, 1
        trainees = {
            name: replace(module, data=module.data.for_remote_learners(workers.count))
            for name, module in work.trainees.items()
        }
        workers.call(_start, replace(work, trainees=trainees), resumed)

    def update(self, most: int) -> int:
        """Every command costs a round trip, but progress and signals are handled only between two."""
        count, started = min(most, self._updates_per_command), time.perf_counter()
        self._workers.call(_update, count)
        affordable = int(count * _SECONDS_PER_COMMAND / (time.perf_counter() - started))
        self._updates_per_command = max(1, min(4 * self._updates_per_command, affordable))
        return count

    def reports(self, checkpoint: bool) -> list[WorkerReport]:
        return self._workers.call(_report, checkpoint)


def _start(state: WorkerState, work: LearnerSpec, resumed: TrainingState | None) -> None:
    state.close()
    rank = RankInfo(state.rank, state.workers)
    loaders = {
        name: DataLoader(module.data, state.device, rank, work.training.batch_size)
        for name, module in work.trainees.items()
    }
    worker = state.enter_context(LearnerWorker(work, loaders, rank, state.device, resumed))
    state.kept = LocalLearnerGroup([worker])


def _update(state: WorkerState, count: int) -> None:
    while count:
        count -= state.kept.update(count)


def _report(state: WorkerState, checkpoint: bool) -> WorkerReport:
    report: WorkerReport = state.kept.reports(checkpoint)[0]
    return report
