"""The learners of a job: one in this process, or any number on Ray Train."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Protocol

from offline_rl.learning.checkpoint import TrainingState
from offline_rl.learning.hardware import Hardware
from offline_rl.learning.local_group import LocalLearnerGroup
from offline_rl.learning.worker import LearnerSpec, LearnerWorker, WorkerReport
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.read_plan import RankInfo


class LearnerGroup(Protocol):
    def update(self, max_updates: int) -> int:
        """Makes between one and `max_updates` updates, few enough to return promptly, and returns how many."""

    def reports(self, checkpoint: bool) -> list[WorkerReport]:
        """Each rank's report, in rank order."""


@contextmanager
def started_group(
    hardware: Hardware, spec: LearnerSpec, loaders: Mapping[str, DataLoader], resumed: TrainingState | None
) -> Iterator[LearnerGroup]:
    """`loaders` are for a learner in this process. Remote ones make their own."""
    if hardware.remote:
        # These import Ray Train, which takes seconds.
        from offline_rl.distributed.worker_group import WorkerGroup
        from offline_rl.learning.remote_group import RemoteLearnerGroup

        resources = hardware.resources
        with WorkerGroup(resources.learners, hardware.device.type == "cuda", resources.wait) as workers:
            yield RemoteLearnerGroup(workers, spec, resumed)
    else:
        with LearnerWorker(spec, loaders, RankInfo(), hardware.device, resumed) as worker:
            yield LocalLearnerGroup([worker])
