"""Models a log's outcome columns as the dynamics model does its reward, and adds them up along a replay."""

from collections.abc import Sequence
from contextlib import closing

import numpy as np
import torch
from torch import Tensor, nn

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.connectors.batch import Batch
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.mlp_ensemble import MEMBERS, Ensemble
from offline_rl.evaluation.off_policy.model_replay.dynamics_model import DynamicsModel
from offline_rl.evaluation.off_policy.model_replay.estimator import ReplayResult, neighbour_pool
from offline_rl.evaluation.off_policy.model_replay.simulation import ReplayActor, ReplayState
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.evaluation.statistics import SPLITS, Numbers
from offline_rl.learning.supervised import AdamSettings, fit

_LEARNING_RATE = 1e-2
_WEIGHT_DECAY = 0.02
_MIN_ZERO_SHARE = 0.5


class _OutcomeObjective(Objective):
    """Least squares. An outcome that is often 0 and never less gets a softplus, so that it can stay flat at 0."""

    rectified: Tensor
    offset: Tensor

    def __init__(self, inputs: int, targets: Tensor, rectified: Tensor) -> None:
        super().__init__()
        self.network = Ensemble(inputs, targets.shape[1], bounded=False)
        self.weight_decays = dict.fromkeys(self.network.weights, _WEIGHT_DECAY)
        self.register_buffer("rectified", rectified)
        # Predictions start at the mean.
        self.register_buffer("offset", targets.mean(dim=0).clamp(min=1e-6).expm1().log() * rectified)

    def predict(self, inputs: Tensor) -> Tensor:
        outputs = self.network.forward(inputs) + self.offset
        return torch.where(self.rectified, nn.functional.softplus(outputs), outputs)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        return {"outcomes": Loss((self.predict(batch["inputs"]) - batch["targets"]).square().sum(dim=2).mean(dim=0))}


class OutcomeModel:
    """One ensemble for all outcomes. It is apart from the dynamics, so that outcomes cannot move the reward's gain."""

    def __init__(self, dynamics: DynamicsModel, outcomes: Sequence[Array]) -> None:
        self.dynamics = dynamics
        self.values = torch.from_numpy(np.stack(outcomes, axis=1))
        """[steps, outcomes]"""
        self._scale = self.values.std(dim=0, correction=0)
        rectified = (self.values >= 0).all(dim=0) & ((self.values == 0).double().mean(dim=0) > _MIN_ZERO_SHARE)
        centred = self.values - self.values.mean(dim=0) * ~rectified
        self._targets = (centred / torch.where(self._scale > 0, self._scale, 1)).float()
        self._objective = _OutcomeObjective(dynamics.inputs.shape[1], self._targets, rectified)
        self.updates = 0

    def fit(self, seconds: float, tick: Tick, device: torch.device) -> None:
        def draw_batch() -> Batch:
            rows = self.dynamics.folds.draw()
            mask = torch.ones(rows.shape[1], dtype=torch.bool)
            return {"mask": mask, "inputs": self.dynamics.inputs[rows], "targets": self._targets[rows]}

        objective, updates = self._objective, self.dynamics.default_updates
        with closing(fit(objective, draw_batch, updates, AdamSettings(_LEARNING_RATE), device, seconds)) as progress:
            for done in progress:
                self.updates = done
                tick(done / updates)

    def differences(self, inputs: Tensor, rows: Tensor) -> Tensor:
        """[members, trajectories, outcomes]: how far the outcomes at `inputs` exceed those of the logged `rows`."""
        return self._scale * (self._objective.predict(inputs) - self._objective.predict(self.dynamics.inputs[rows]))

    @torch.no_grad()
    def bias(self, replayed: ReplayResult) -> Numbers:
        """[outcomes]: the held-out error at the replayed steps' nearest logged neighbours, in the gain's units."""
        rows = neighbour_pool(self.dynamics)
        pool = self.dynamics.inputs[rows]
        errors = self._objective.predict(pool.expand(MEMBERS, -1, -1)) - self._targets[rows]
        errors = (errors * ~self.dynamics.folds.steps[:, rows, None]).sum(dim=0) / SPLITS
        nearest = replayed.nearest_rows(pool)
        return ((errors[nearest.flatten()].mean(dim=0) - errors.mean(dim=0)) * self._scale * replayed.steps).numpy()


class OutcomeMeter:
    """Acts as `actor` does and notes each step's outcomes, so that one replay serves the reward and all of them."""

    def __init__(self, actor: ReplayActor, model: OutcomeModel) -> None:
        self._actor, self._model = actor, model
        self._steps: list[tuple[Tensor, Tensor, Tensor]] = []

    def __call__(self, state: ReplayState) -> Tensor:
        dynamics = self._model.dynamics
        actions = self._actor(state)
        action_vectors = dynamics.actions.vectors(actions.unflatten(0, state.rows.shape))
        inputs = torch.cat([dynamics.states.vectors(state.numbers, state.levels), action_vectors], dim=2)
        self._steps.append((state.rows, state.ended, self._model.differences(inputs, state.rows)))
        return actions

    def gains(self, is_running_log: bool) -> Numbers:
        """[members, outcomes], over the steps at which the replay measures the reward."""
        rows, ended, differences = (torch.stack(column) for column in zip(*self._steps, strict=True))
        if is_running_log:
            return differences[len(rows) // 2 :].mean(dim=(0, 2)).numpy()
        dynamics, values = self._model.dynamics, self._model.values
        episodes = dynamics.episodes
        chosen = np.searchsorted(episodes.first_rows, rows[0].numpy())
        # Only an episode that terminated in the log may run on, to the length of the longest.
        limits = np.where(dynamics.terminal.numpy()[episodes.last_rows], episodes.lengths.max(), episodes.lengths)
        alive = ~ended & (torch.arange(len(rows))[:, None, None] < torch.from_numpy(limits[chosen]))
        sums = ((values[rows] + differences) * alive[..., None]).sum(dim=0).numpy()
        return np.asarray((sums - np.add.reduceat(values.numpy(), episodes.first_rows)[chosen]).mean(axis=1))
