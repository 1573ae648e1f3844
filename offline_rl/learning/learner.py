"""Turns an objective's per-row losses into updates."""

import math
from contextlib import nullcontext
from typing import Literal

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Loss, Objective
from offline_rl.connectors.batch import Batch
from offline_rl.errors import InputError
from offline_rl.learning.adam import FORGET_EVERY, Adam
from offline_rl.learning.checkpoint import prefixed
from offline_rl.learning.graphs import Graphs
from offline_rl.learning.peers import Peers
from offline_rl.learning.step import Metrics, UpdateStep
from offline_rl.policy.saving import under

Precision = Literal["float32", "bfloat16"]


class Learner:
    """Trains one module. An update reads nothing back from the device; `drain` does, for many at once."""

    def __init__(
        self,
        objective: Objective,
        algorithm: Algorithm,
        *,
        planned_updates: int,
        seed: int,
        precision: Precision = "float32",
        peers: Peers | None = None,
        cuda_graphs: bool = False,
    ) -> None:
        self.objective, self._algorithm = objective, algorithm
        self._planned_updates, self._precision = planned_updates, precision
        self._peers = peers or Peers()
        self._saved_names = set(objective.state_dict())
        self._trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self._device = self._trained[0].device
        rates = [objective.learning_rates.get(own, algorithm.learning_rate) for own in self._trained]
        self._optimizer = Adam(self._trained, rates)
        self._followers: list[tuple[list[Tensor], list[Tensor], float, int]] = [
            (list(target.parameters()), list(source.parameters()), rate, every)
            for target, source, rate, every in objective.followers
        ]
        self._followed_buffers = [
            pair
            for target, source, *_ in objective.followers
            for pair in zip(target.buffers(), source.buffers(), strict=True)
        ]
        self._generator = torch.Generator(self._device).manual_seed(seed)
        self._graphs = Graphs(self._trained, self._generator) if cuda_graphs else None
        self._history: list[Metrics] = []
        self.updates = 0

    def update(self, batch: Batch) -> None:
        if self._graphs is None:
            metrics = self._differentiate(batch)
        else:
            metrics = self._graphs.differentiate(self._differentiate, batch, self.objective.phase(self.updates))
        if self._peers.seat.learners > 1:
            self._synchronise()
        if self._algorithm.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(self._trained, self._algorithm.max_gradient_norm)
        cosine = self._algorithm.schedule == "cosine"
        with torch.no_grad():
            self._optimizer.step((1 + math.cos(math.pi * self.updates / self._planned_updates)) / 2 if cosine else 1)
            if self.updates % FORGET_EVERY == FORGET_EVERY - 1:
                self._optimizer.forget_negligible()
            for targets, sources, rate, every in self._followers:
                if self.updates % every == 0:
                    torch._foreach_lerp_(targets, sources, rate)
            for target, source in self._followed_buffers:
                target.copy_(source)

        self._history.append(metrics)
        self.updates += 1

    def _differentiate(self, batch: Batch) -> Metrics:
        step, name = (
            UpdateStep(self.updates, batch["mask"], self._generator, self._peers),
            type(self.objective).__name__,
        )
        lowered = self._precision == "bfloat16"
        with torch.autocast(self._device.type, torch.bfloat16, cache_enabled=False) if lowered else nullcontext():
            losses = self.objective.losses(batch, step)
        if not (isinstance(losses, dict) and losses and all(isinstance(loss, Loss) for loss in losses.values())):
            raise InputError(f"{name}.losses must return a dict of offline_rl.Loss by name.")
        if self._graphs is not None and step.told_update and self.objective.phase(self.updates) is None:
            raise InputError(
                f"{name} reads step.update, which a CUDA graph would freeze. Give it phase(update), or turn "
                "training.cuda_graphs off."
            )
        terms, metrics = step.finish(losses)
        self._optimizer.clear_gradients()
        torch.autograd.backward(terms)
        return metrics

    @torch.no_grad()
    def _synchronise(self) -> None:
        """Statistics from `step.mean` agree already. Those that a network keeps itself follow the first learner's."""
        statistics = [
            own for name, own in self.objective.named_buffers() if name in self._saved_names and own.dtype != torch.bool
        ]
        self._peers.combine([own.grad for own in self._trained if own.grad is not None], statistics)

    def state(self) -> dict[str, Tensor]:
        """The networks with their targets and statistics, the optimiser's moments, and the noise's place."""
        tensors = prefixed("objective", self.objective.state_dict()) | prefixed("optimizer", self._optimizer.state())
        return tensors | {"noise": self._generator.get_state()}

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        self.objective.load_state_dict(under(state, "objective/"))
        self._optimizer.restore(under(state, "optimizer/"))
        self._generator.set_state(state["noise"])
        self.updates = updates

    def drain(self) -> tuple[dict[str, float], tuple[int, str] | None]:
        """The metrics' means since the last call, and the first update (from 1) whose loss was not finite."""
        history, self._history = self._history, []
        numbers = iter(torch.cat([means for _, means in history]).tolist() if history else ())
        by_name: dict[str, list[float]] = {}
        failures = []
        for update, (names, _) in enumerate(history, self.updates - len(history) + 1):
            for name in names:
                by_name.setdefault(name, []).append(value := next(numbers))
                if name.startswith("loss/") and not math.isfinite(value):
                    failures.append((update, name))
        return {name: sum(own) / len(own) for name, own in by_name.items()}, min(failures, default=None)
