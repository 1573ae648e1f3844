"""One learner's side of a job: its share of the data, and its copy of every module."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.code_references import register_objects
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


@dataclass(frozen=True)
class TrainableModule:
    """A module that is not frozen, with what trains it."""

    data: DataSpec
    objective: Objective
    algorithm: Algorithm


@dataclass(frozen=True)
class LearnerSpec:
    """Everything that a learner needs to start. The pieces are fitted, and the networks are initialised."""

    trainable_modules: dict[str, TrainableModule]
    modules: dict[str, ModulePolicy]
    mapping: AgentToModule
    training: TrainingSettings
    named_classes: dict[str, Any]
    """The classes that the saved policy refers to, by reference, so that another process names them the same."""


@dataclass(frozen=True)
class WorkerReport:
    """What happened on one rank since its last report. State that all ranks share is sent by rank 0 alone."""

    wait_seconds: float
    """Time spent waiting for data."""
    metrics: dict[str, float]
    failures: list[tuple[int, str]]
    """The first update at which a loss was not finite, and its name."""
    positions: dict[str, ReadPosition]
    tensors: dict[str, Tensor]
    """This rank's part of a checkpoint, if one was asked for."""
    snapshot: Snapshot | None
    """Still on the learner's device, if that is in the job's process."""


def _seed(*entropy: int) -> int:
    return int(np.random.SeedSequence(entropy).generate_state(1)[0])


class LearnerWorker(ExitStack):
    """Holds this rank's learner and batch feed for every module."""

    def __init__(
        self,
        spec: LearnerSpec,
        loaders: Mapping[str, DataLoader],
        rank_info: RankInfo,
        device: torch.device,
        resumed: TrainingState | None,
    ) -> None:
        super().__init__()
        self._spec = spec
        self.rank_info = rank_info
        self.device = device
        self.wait_seconds = 0.0
        self.learners: dict[str, Learner] = {}
        self.feeds: dict[str, BatchFeed] = {}
        self.training = training = spec.training
        register_objects(spec.named_classes)
        for index, (name, module) in enumerate(spec.trainable_modules.items()):
            samples = module.data.samples_in(training.batch_size)
            length = module.data.batch_maker.length
            loaders[name].preload()
            self.learners[name] = Learner(
                module.objective.to(device),
                module.algorithm,
                planned_updates=training.updates,
                seed=_seed(training.seed, index),
                precision="bfloat16" if training.precision == "bfloat16" else "float32",
                collectives=Collectives(
                    rank_info, first_row=rank_info.share_of(samples).start * length, global_rows=samples * length
                ),
            )
            position = ReadPosition()
            if resumed is not None:
                self.learners[name].restore(resumed.tensors_under(name), resumed.progress.updates)
                position = resumed.progress.modules[name].positions[rank_info.rank]
            chunks = self.enter_context(closing(loaders[name].chunks(training.batch_size, training.seed, position)))
            self.feeds[name] = BatchFeed(chunks, position)
        # For users' networks that draw their own numbers, as dropout does.
        self._generator = torch.default_generator
        if device.type == "cuda":
            gpu = torch.cuda.current_device() if device.index is None else device.index
            self._generator = torch.cuda.default_generators[gpu]
        self._generator.manual_seed(_seed(training.seed, rank_info.rank, 1))
        if resumed is not None:
            self._generator.set_state(resumed.tensors[f"random.{rank_info.rank}"])

    def report(self, checkpoint: bool) -> WorkerReport:
        spec = self._spec
        is_chief = self.rank_info.rank == 0
        metrics: dict[str, float] = {}
        failures = []
        tensors = {f"random.{self.rank_info.rank}": self._generator.get_state()} if checkpoint else {}
        for name, learner in self.learners.items():
            prefix = f"{name}/" if len(spec.modules) > 1 else ""
            means, failure = learner.drain_metrics()
            metrics |= {prefix + key: value for key, value in means.items()}
            if failure is not None:
                update, loss_name = failure
                failures.append((update, prefix + loss_name))
            if checkpoint and is_chief:
                targets = spec.trainable_modules[name].data.connectors.learner.state_dict()
                state = prefixed(name, learner.state() | prefixed("targets", targets))
                # Copies, since tied weights share their memory, which safetensors refuses.
                tensors |= {key: tensor.detach().to("cpu", copy=True).contiguous() for key, tensor in state.items()}
        wait_seconds = self.wait_seconds
        self.wait_seconds = 0.0
        updates = next(iter(self.learners.values())).updates
        snapshot = Snapshot.take(spec.modules, spec.mapping, updates, device=None) if is_chief else None
        positions = {name: feed.position for name, feed in self.feeds.items()}
        return WorkerReport(wait_seconds, metrics, failures, positions, tensors, snapshot)
