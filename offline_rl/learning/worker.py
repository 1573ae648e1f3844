"""One learner's side of a job: its share of the data, and its copy of every module."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.connectors.agent_mapping import AgentToModule
from offline_rl.learning.checkpoint import TrainingState, prefixed
from offline_rl.learning.collectives import Collectives
from offline_rl.learning.learner import Learner
from offline_rl.learning.settings import TrainingSettings
from offline_rl.loading.batch_feed import BatchFeed
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.data_spec import DataSpec
from offline_rl.loading.read_plan import RankInfo, ReadPosition
from offline_rl.policy.module_policy import ModulePolicy
from offline_rl.policy.saving import Snapshot
from offline_rl.references import remember


@dataclass(frozen=True)
class TrainableModule:
    """A module that is being trained."""

    data: DataSpec
    objective: Objective
    algorithm: Algorithm


@dataclass(frozen=True)
class LearnerSpec:
    """All that a learner is given. The pieces are fitted, and the networks have their first weights."""

    trainees: dict[str, TrainableModule]
    modules: dict[str, ModulePolicy]
    mapping: AgentToModule
    training: TrainingSettings
    named: dict[str, Any]
    """The classes that the policy names, which must keep those names in another process."""


@dataclass(frozen=True)
class WorkerReport:
    """Since the last one. What all learners have in common comes from the first alone."""

    waited: float
    metrics: dict[str, float]
    failures: list[tuple[int, str]]
    """The first update at which a loss was not finite, and its name."""
    positions: dict[str, ReadPosition]
    tensors: dict[str, Tensor]
    """For a checkpoint, if one was asked for."""
    snapshot: Snapshot | None


def _seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class LearnerWorker(ExitStack):
    """Holds this rank's learner and batch feed for every module."""

    def __init__(
        self,
        work: LearnerSpec,
        loaders: Mapping[str, DataLoader],
        seat: RankInfo,
        device: torch.device,
        resumed: TrainingState | None,
    ) -> None:
        super().__init__()
        self._work, self.seat, self.device, self.waited = work, seat, device, 0.0
        self.learners: dict[str, Learner] = {}
        self.feeds: dict[str, BatchFeed] = {}
        self.training = training = work.training
        remember(work.named)
        for number, (name, trainee) in enumerate(work.trainees.items()):
            samples, length = trainee.data.samples_in(training.batch_size), trainee.data.maker.length
            loaders[name].preload()
            self.learners[name] = Learner(
                trainee.objective.to(device),
                trainee.algorithm,
                planned_updates=training.updates,
                seed=_seed(training.seed, number),
                precision="bfloat16" if training.precision == "bfloat16" else "float32",
                peers=Collectives(seat, first_row=seat.share_of(samples).start * length, rows=samples * length),
            )
            position = ReadPosition()
            if resumed is not None:
                self.learners[name].restore(resumed.part(name), resumed.progress.updates)
                position = resumed.progress.modules[name].positions[seat.rank]
            chunks = self.enter_context(closing(loaders[name].chunks(training.batch_size, training.seed, position)))
            self.feeds[name] = BatchFeed(chunks, position)
        # For users' networks that draw their own numbers, as dropout does.
        self._generator = torch.default_generator
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generator = torch.cuda.default_generators[index]
        self._generator.manual_seed(_seed(training.seed, seat.rank, 1))
        if resumed is not None:
            self._generator.set_state(resumed.tensors[f"random.{seat.rank}"])

    def report(self, checkpoint: bool) -> WorkerReport:
        work, leads = self._work, self.seat.rank == 0
        metrics: dict[str, float] = {}
        failures = []
        tensors = {f"random.{self.seat.rank}": self._generator.get_state()} if checkpoint else {}
        for name, learner in self.learners.items():
            prefix = f"{name}/" if len(work.modules) > 1 else ""
            means, failure = learner.drain()
            metrics |= {prefix + key: value for key, value in means.items()}
            failures += [] if failure is None else [(failure[0], prefix + failure[1])]
            if checkpoint and leads:
                targets = work.trainees[name].data.connectors.learner.state_dict()
                state = prefixed(name, learner.state() | prefixed("targets", targets))
                # Copies, since tied weights share their memory, which safetensors refuses.
                tensors |= {key: own.detach().to("cpu", copy=True).contiguous() for key, own in state.items()}
        waited, self.waited = self.waited, 0.0
        updates = next(iter(self.learners.values())).updates
        snapshot = Snapshot.take(work.modules, work.mapping, updates) if leads else None
        positions = {name: feed.position for name, feed in self.feeds.items()}
        return WorkerReport(waited, metrics, failures, positions, tensors, snapshot)
