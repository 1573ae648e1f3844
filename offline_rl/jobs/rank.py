"""One learner's side of a job: its share of the data, and its copy of every module."""

from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.connectors.mapping import AgentToModule
from offline_rl.learning.checkpoint import TrainingState, prefixed
from offline_rl.learning.learner import Learner
from offline_rl.learning.peers import Peers
from offline_rl.loading.feed import Feed
from offline_rl.loading.offline_data import OfflineData
from offline_rl.loading.plan import Position, Seat
from offline_rl.policy.module import ModulePolicy
from offline_rl.policy.saving import Snapshot
from offline_rl.references import remember
from offline_rl.runs.job import TrainingSettings


@dataclass(frozen=True)
class Trainee:
    """A module that is being trained."""

    data: OfflineData
    objective: Objective
    algorithm: Algorithm


@dataclass(frozen=True)
class Workload:
    """All that a learner is given. The pieces are fitted, and the networks have their first weights."""

    trainees: dict[str, Trainee]
    modules: dict[str, ModulePolicy]
    mapping: AgentToModule
    training: TrainingSettings
    named: dict[str, Any]
    """The classes that the policy names, which must keep those names in another process."""


@dataclass(frozen=True)
class Report:
    """Since the last one. What all learners have in common comes from the first alone."""

    waited: float
    metrics: dict[str, float]
    failures: list[tuple[int, str]]
    """The first update at which a loss was not finite, and its name."""
    positions: dict[str, Position]
    tensors: dict[str, Tensor]
    """For a checkpoint, if one was asked for."""
    snapshot: Snapshot | None


def _seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class Rank(ExitStack):
    def __init__(self, work: Workload, seat: Seat, device: torch.device, resumed: TrainingState | None) -> None:
        super().__init__()
        self._work, self.seat, self.device, self.waited = work, seat, device, 0.0
        self.learners: dict[str, Learner] = {}
        self.feeds: dict[str, Feed] = {}
        self.training = training = work.training
        remember(work.named)
        for number, (name, trainee) in enumerate(work.trainees.items()):
            rows = trainee.data.take_seat(seat, device, training.batch_size)
            trainee.data.prepare()
            self.learners[name] = Learner(
                trainee.objective.to(device),
                trainee.algorithm,
                planned_updates=training.updates,
                seed=_seed(training.seed, number),
                precision="bfloat16" if training.precision == "bfloat16" else "float32",
                peers=Peers(seat, *rows),
            )
            position = Position()
            if resumed is not None:
                self.learners[name].restore(resumed.part(name), resumed.progress.updates)
                position = resumed.progress.modules[name].positions[seat.rank]
            chunks = self.enter_context(closing(trainee.data.chunks(training.batch_size, training.seed, position)))
            self.feeds[name] = Feed(chunks, position)
        # For users' networks that draw their own numbers, as dropout does.
        self._generator = torch.default_generator
        if device.type == "cuda":
            index = torch.cuda.current_device() if device.index is None else device.index
            self._generator = torch.cuda.default_generators[index]
        self._generator.manual_seed(_seed(training.seed, seat.rank, 1))
        if resumed is not None:
            self._generator.set_state(resumed.tensors[f"random.{seat.rank}"])

    def report(self, checkpoint: bool) -> Report:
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
        return Report(waited, metrics, failures, positions, tensors, snapshot)
