"""The eager learner, which turns an objective's per-row losses into gradient steps."""

import math
from collections import defaultdict
from typing import Literal, Protocol

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Objective
from offline_rl.connectors.batch import Batch
from offline_rl.learning.adam import FLUSH_EVERY, Adam
from offline_rl.learning.checkpoint import prefixed
from offline_rl.learning.collectives import Collectives
from offline_rl.learning.metrics import Failure, MetricTotals
from offline_rl.learning.noise import noise_for
from offline_rl.learning.update_step import Metrics, Precision, UpdateStep
from offline_rl.policy.saving import tensors_with_prefix
from offline_rl.private_apis import torch_private


class OptimizerSettings(Protocol):
    """An `Algorithm` is one."""

    @property
    def learning_rate(self) -> float: ...

    @property
    def schedule(self) -> Literal["cosine", "constant"]: ...

    @property
    def max_gradient_norm(self) -> float | None: ...


class Learner:
    """Trains one module. An update reads nothing back from the device; `drain_metrics` does, for many at once."""

    def __init__(
        self,
        objective: Objective,
        settings: OptimizerSettings,
        *,
        planned_updates: int,
        seed: int,
        precision: Precision = "float32",
        collectives: Collectives | None = None,
    ) -> None:
        self.objective = objective
        self.settings = settings
        self.planned_updates = planned_updates
        self.precision = precision
        self.collectives = collectives or Collectives()
        saved_names = set(objective.state_dict())
        self.broadcast_names = {
            name for name, buffer in objective.named_buffers() if name in saved_names and buffer.dtype != torch.bool
        }
        """With several ranks, the buffers of these names follow rank 0's."""
        self.trained_parameters = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self.parameter_rates = [
            objective.learning_rates.get(parameter, settings.learning_rate) for parameter in self.trained_parameters
        ]
        self.optimizer = Adam(self.trained_parameters, self.parameter_rates)
        self._decayed: defaultdict[tuple[float, float], list[Tensor]] = defaultdict(list)
        for parameter, rate in zip(self.trained_parameters, self.parameter_rates, strict=True):
            if parameter in objective.weight_decays:
                self._decayed[rate, objective.weight_decays[parameter]].append(parameter)
        self._target_pairs: list[tuple[list[Tensor], list[Tensor], float, int]] = [
            (list(target.parameters()), list(source.parameters()), rate, every)
            for target, source, rate, every in objective.target_pairs
        ]
        self.target_buffer_pairs = [
            pair
            for target, source, *_ in objective.target_pairs
            for pair in zip(target.buffers(), source.buffers(), strict=True)
        ]
        self.noise = noise_for(seed, self.trained_parameters[0].device)
        self._history: list[tuple[int, Metrics]] = []
        self.metric_totals = MetricTotals()
        self.updates = 0

    def update(self, batch: Batch) -> None:
        step = UpdateStep(self.updates, batch["mask"], self.noise.draw, self.collectives)
        terms, metrics = step.run(self.objective, batch, self.precision)
        self.optimizer.clear_gradients()
        torch.autograd.backward(terms)
        if not self.collectives.is_alone:
            self._synchronise()
        if self.settings.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(self.trained_parameters, self.settings.max_gradient_norm)
        lr_scale = 1.0
        if self.settings.schedule == "cosine":
            lr_scale = (1 + math.cos(math.pi * self.updates / self.planned_updates)) / 2
        with torch.no_grad():
            self.optimizer.step(lr_scale)
            for (rate, decay), parameters in self._decayed.items():
                torch_private.foreach_mul_(parameters, 1 - rate * lr_scale * decay)
            if self.updates % FLUSH_EVERY == FLUSH_EVERY - 1:
                self.optimizer.flush_negligible_moments()
            for targets, sources, rate, every in self._target_pairs:
                if self.updates % every == 0:
                    torch_private.foreach_lerp_(targets, sources, rate)
            for target, source in self.target_buffer_pairs:
                target.copy_(source)

        self._history.append((self.updates, metrics))
        self.updates += 1

    @torch.no_grad()
    def _synchronise(self) -> None:
        """All-reduces the gradients, and broadcasts rank 0's buffers, such as batch-norm statistics.

        Statistics that come from `step.mean` already agree.
        """
        statistics = [buffer for name, buffer in self.objective.named_buffers() if name in self.broadcast_names]
        gradients = [parameter.grad for parameter in self.trained_parameters if parameter.grad is not None]
        self.collectives.synchronise(gradients, statistics)

    def state(self) -> dict[str, Tensor]:
        """The networks with their targets and buffers, the optimiser's state, and the noise generator's."""
        tensors = prefixed("objective", self.objective.state_dict()) | prefixed("optimizer", self.optimizer.state())
        return tensors | self.noise.state()

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        self.objective.load_state_dict(tensors_with_prefix(state, "objective/"))
        self.optimizer.restore(tensors_with_prefix(state, "optimizer/"))
        self.noise.restore(state)
        self.updates = updates

    def drain_metrics(self) -> tuple[dict[str, float], Failure | None]:
        """The metrics' means since the last call, and the first loss in that time that was not finite."""
        history, totals = self._history, self.metric_totals
        self._history, self.metric_totals = [], MetricTotals()
        numbers = iter(torch.cat([means for _, (_, means) in history]).tolist() if history else ())
        for update, (names, _) in history:
            values = [next(numbers) for _ in names]
            totals.add(names, values, 1, [math.inf if math.isfinite(value) else update for value in values])
        return totals.summary()
