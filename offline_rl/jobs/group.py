"""The learners of a job: one in this process, or any number on Ray Train."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

import torch

from offline_rl.errors import InputError
from offline_rl.jobs.lockstep import Lockstep
from offline_rl.jobs.rank import Rank, Report, Workload
from offline_rl.learning.checkpoint import TrainingState
from offline_rl.loading.plan import Seat
from offline_rl.runs.job import ResourceSettings
from offline_rl.storage.ray_session import cluster_address

if TYPE_CHECKING:
    from offline_rl.cluster.workers import Desk, Workers

_SECONDS_PER_ORDER = 0.5


def is_remote(resources: ResourceSettings) -> bool:
    return resources.learners > 1 or (cluster_address() is not None and resources.engine != "local")


@dataclass(frozen=True)
class Hardware:
    """Where the learners will run. If that is on Ray, it must be running."""

    resources: ResourceSettings
    remote: bool
    device: torch.device

    @classmethod
    def find(cls, resources: ResourceSettings) -> "Hardware":
        name = resources.device
        if not is_remote(resources):
            return cls(resources, False, _local_device(name))
        from offline_rl.cluster.capacity import has_gpus, require_learners

        if ":" in name:
            raise InputError(f"Ray chooses each learner's GPU, so resources.device cannot be {name}. Use cuda.")
        on_gpu = has_gpus() if name == "auto" else name == "cuda"
        require_learners(resources.learners, on_gpu, resources.wait)
        return cls(resources, True, torch.device("cuda" if on_gpu else "cpu"))


def _local_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    device = torch.device(name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"resources.device is {name}, but torch finds {torch.cuda.device_count()} GPUs. Use cpu or auto."
        )
    return device


class Group(Protocol):
    def update(self, most: int) -> int:
        """Makes at least one update, returns soon, and says how many it made."""

    def reports(self, checkpoint: bool) -> list[Report]:
        """By rank."""


class OnWorkers:
    def __init__(self, workers: "Workers", work: Workload, resumed: TrainingState | None) -> None:
        self._workers, self._stride = workers, 1
        for trainee in work.trainees.values():
            trainee.data.ready_to_travel(workers.count)
        workers.call(_seat_rank, work, resumed)

    def update(self, most: int) -> int:
        """Every order costs a round trip, but progress and signals are attended to only between two."""
        count, started = min(most, self._stride), time.perf_counter()
        self._workers.call(_update, count)
        self._stride = max(1, min(4 * self._stride, int(count * _SECONDS_PER_ORDER / (time.perf_counter() - started))))
        return count

    def reports(self, checkpoint: bool) -> list[Report]:
        return self._workers.call(_report, checkpoint)


def _seat_rank(desk: "Desk", work: Workload, resumed: TrainingState | None) -> None:
    desk.close()
    desk.kept = Lockstep([desk.enter_context(Rank(work, Seat(desk.rank, desk.workers), desk.device, resumed))])


def _update(desk: "Desk", count: int) -> None:
    while count:
        count -= desk.kept.update(count)


def _report(desk: "Desk", checkpoint: bool) -> Report:
    report: Report = desk.kept.reports(checkpoint)[0]
    return report


@contextmanager
def started_group(hardware: Hardware, work: Workload, resumed: TrainingState | None) -> Iterator[Group]:
    if hardware.remote:
        from offline_rl.cluster.workers import Workers

        with Workers(hardware.resources.learners, hardware.device.type == "cuda", hardware.resources.wait) as workers:
            yield OnWorkers(workers, work, resumed)
    else:
        with Rank(work, Seat(), hardware.device, resumed) as rank:
            yield Lockstep([rank])
