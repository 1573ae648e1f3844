"""Turns an objective's per-row losses into updates, one operation at a time."""

import math

import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Objective
from offline_rl.connectors.batch import Batch
from offline_rl.learning.adam import FORGET_EVERY, Adam
from offline_rl.learning.checkpoint import prefixed
from offline_rl.learning.collectives import Collectives
from offline_rl.learning.metrics import Failure, MetricTotals
from offline_rl.learning.noise import noise_for
from offline_rl.learning.update_step import Metrics, Precision, UpdateStep
from offline_rl.policy.saving import under
from offline_rl.private_apis import torch_private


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
        peers: Collectives | None = None,
    ) -> None:
        self.objective, self.algorithm = objective, algorithm
        self.planned_updates, self.precision = planned_updates, precision
        self._peers = peers or Collectives()
        self._saved_names = set(objective.state_dict())
        self.trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
        self.rates = [objective.learning_rates.get(parameter, algorithm.learning_rate) for parameter in self.trained]
        self.optimizer = Adam(self.trained, self.rates)
        self._followers: list[tuple[list[Tensor], list[Tensor], float, int]] = [
            (list(target.parameters()), list(source.parameters()), rate, every)
            for target, source, rate, every in objective.target_pairs
        ]
        self.followed_buffers = [
            pair
            for target, source, *_ in objective.target_pairs
            for pair in zip(target.buffers(), source.buffers(), strict=True)
        ]
        self.noise = noise_for(seed, self.trained[0].device)
        self._history: list[tuple[int, Metrics]] = []
        self.totals = MetricTotals()
        self.updates = 0

    def update(self, batch: Batch) -> None:
        step = UpdateStep(self.updates, batch["mask"], self.noise.draw, self._peers)
        terms, metrics = step.run(self.objective, batch, self.precision)
        self.optimizer.clear_gradients()
        torch.autograd.backward(terms)
        if self._peers.seat.learners > 1:
            self._synchronise()
        if self.algorithm.max_gradient_norm is not None:
            nn.utils.clip_grad_norm_(self.trained, self.algorithm.max_gradient_norm)
        cosine = self.algorithm.schedule == "cosine"
        with torch.no_grad():
            self.optimizer.step((1 + math.cos(math.pi * self.updates / self.planned_updates)) / 2 if cosine else 1)
            if self.updates % FORGET_EVERY == FORGET_EVERY - 1:
                self.optimizer.forget_negligible()
            for targets, sources, rate, every in self._followers:
                if self.updates % every == 0:
                    torch_private.foreach_lerp_(targets, sources, rate)
            for target, source in self.followed_buffers:
                target.copy_(source)

        self._history.append((self.updates, metrics))
        self.updates += 1

    @torch.no_grad()
    def _synchronise(self) -> None:
        """Statistics from `step.mean` agree already. Those that a network keeps itself follow the first learner's."""
        statistics = [
            buffer
            for name, buffer in self.objective.named_buffers()
            if name in self._saved_names and buffer.dtype != torch.bool
        ]
        self._peers.combine([parameter.grad for parameter in self.trained if parameter.grad is not None], statistics)

    def state(self) -> dict[str, Tensor]:
        """The networks with their targets and statistics, the optimiser's moments, and the noise's place."""
        tensors = prefixed("objective", self.objective.state_dict()) | prefixed("optimizer", self.optimizer.state())
        return tensors | self.noise.state()

    def restore(self, state: dict[str, Tensor], updates: int) -> None:
        self.objective.load_state_dict(under(state, "objective/"))
        self.optimizer.restore(under(state, "optimizer/"))
        self.noise.restore(state)
        self.updates = updates

    def drain(self) -> tuple[dict[str, float], Failure | None]:
        """The metrics' means since the last call."""
        history, totals = self._history, self.totals
        self._history, self.totals = [], MetricTotals()
        numbers = iter(torch.cat([means for _, (_, means) in history]).tolist() if history else ())
        for update, (names, _) in history:
            values = [next(numbers) for _ in names]
            totals.add(names, values, 1, [math.inf if math.isfinite(value) else update for value in values])
        return totals.summary()
