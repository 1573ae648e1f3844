"""Learners on Ray Train workers, which the job's process drives with two commands: update and report."""

import time
from dataclasses import replace

from offline_rl.distributed.worker_group import WorkerGroup, WorkerState
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.local_group import LocalLearnerGroup
from offline_rl.learning.worker import LearnerSpec, LearnerWorker, WorkerReport
from offline_rl.loading.mixed_loader import loader_for
from offline_rl.loading.read_plan import RankInfo

_SECONDS_PER_COMMAND = 0.5


class RemoteLearnerGroup:
    def __init__(self, workers: WorkerGroup, spec: LearnerSpec, resumed: TrainingState | None) -> None:
        self._workers = workers
        self._updates_per_command = 1
        trainable_modules = {
            name: replace(module, data=module.data.for_remote_learners(workers.world_size))
            for name, module in spec.trainable_modules.items()
        }
        workers.call(_start, replace(spec, trainable_modules=trainable_modules), resumed)

    def update(self, max_updates: int) -> int:
        """Sizes each command to amortise its round trip, yet return often enough to handle progress and signals."""
        count = min(max_updates, self._updates_per_command)
        started = time.perf_counter()
        self._workers.call(_update, count)
        affordable = int(count * _SECONDS_PER_COMMAND / (time.perf_counter() - started))
        self._updates_per_command = max(1, min(4 * self._updates_per_command, affordable))
        return count

    def reports(self, checkpoint: bool) -> list[WorkerReport]:
        return self._workers.call(_report, checkpoint)


def _start(state: WorkerState, spec: LearnerSpec, resumed: TrainingState | None) -> None:
    state.close()
    rank_info = RankInfo(state.rank, state.world_size)
    loaders = {
        name: loader_for(module.data, state.device, rank_info, spec.training.batch_size)
        for name, module in spec.trainable_modules.items()
    }
    worker = state.enter_context(LearnerWorker(spec, loaders, rank_info, state.device, resumed))
    state.learner_group = LocalLearnerGroup([worker])


def _update(state: WorkerState, count: int) -> None:
    while count:
        count -= state.learner_group.update(count)


def _report(state: WorkerState, checkpoint: bool) -> WorkerReport:
    report: WorkerReport = state.learner_group.reports(checkpoint)[0]
    return report if report.snapshot is None else replace(report, snapshot=report.snapshot.on_cpu())
