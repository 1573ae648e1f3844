"""A policy's features, actions and log-probabilities at each logged step."""

import math

import torch
from torch import Tensor

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.connectors.feature_kinds import is_image
from offline_rl.episodes.spaces import leaves
from offline_rl.evaluation.off_policy.energy_score import energy_scores
from offline_rl.evaluation.off_policy.logged_episodes import LoggedEpisodes
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.evaluation.off_policy.results import ActionAgreement
from offline_rl.models.distributions import ActionDistribution
from offline_rl.policy.fallback import SwitchedDistribution
from offline_rl.policy.module_policy import ModulePolicy

SAMPLES = 4
_AGREEMENT_TOLERANCE = 0.1
"""5% of the normalised action range, -1 to 1."""
_BOUND_TOLERANCE = 0.02
_IMAGE_FEATURES = 128


class PolicyOutputs:
    """`steps` holds a tensor per output. The policy's actions are [steps, samples, ...], with one sample if greedy.

    `features` come from the policy's encoder and memory, and are the inputs of the estimators' models. `deployed` are
    the actions of the policy as it is deployed, and `weighted` those of the policy that importance weights evaluate.
    Of a chunk they have the first action.
    """

    def __init__(self, module: ModulePolicy, log: LoggedEpisodes, tick: Tick) -> None:
        self._module, self.layout = module, module.connectors.layout
        self.deployed_is_stochastic = module.samples
        self.weighted_is_stochastic = self.deployed_is_stochastic or self.layout.dimensions > 0
        """A deterministic continuous policy has no density, so importance weights evaluate the stochastic one."""
        self._generator = torch.Generator().manual_seed(0)
        self._bounds = log.action_bounds
        self.continuous_bounds = (
            self._bounds[0][len(self.layout.choices) :],
            self._bounds[1][len(self.layout.choices) :],
        )
        self._projection = None
        size = module.network.trunk.size
        if size > _IMAGE_FEATURES and any(map(is_image, leaves(module.spaces.observation, "obs").values())):
            # A random projection preserves distances, at a fraction of the time and memory.
            self._projection = torch.randn(size, _IMAGE_FEATURES, generator=self._generator) / math.sqrt(size)
        self.steps = log.per_step(self._batch_outputs, tick)

    def _batch_outputs(self, batch: Batch) -> dict[str, Tensor]:
        features = self._module.network.trunk(batch["obs"])
        return {
            "features": features if self._projection is None else features @ self._projection,
            "logged": batch["action"],
            **{name: batch[name] for name in ("reward", "action_logp", "action_mask") if name in batch},
            **self._policy_outputs(batch, features),
        }

    def _policy_outputs(self, batch: Batch, features: Tensor) -> dict[str, Tensor]:
        logged = batch["action"]
        distribution = self._module.distribution(batch["obs"], features, batch.get("action_mask"))
        if not self._module.has_density:
            actions = self._actions(distribution, self.deployed_is_stochastic, len(logged))
            return {"greedy": actions[:, 0], "deployed": actions, "weighted": actions}
        greedy = self._clipped(distribution.greedy())
        if self.weighted_is_stochastic:
            weighted_log_probability = distribution.log_prob(logged, self.continuous_bounds)
        else:
            weighted_log_probability = torch.where((greedy == logged).reshape(len(logged), -1).all(dim=1), 0, -math.inf)
        return {
            "greedy": greedy,
            "log_probability": distribution.log_prob(logged),
            "weighted_log_probability": weighted_log_probability,
            "deployed": self._actions(distribution, self.deployed_is_stochastic, len(logged)),
            "weighted": self._actions(distribution, self.weighted_is_stochastic, len(logged)),
        }

    def _actions(self, distribution: ActionDistribution | SwitchedDistribution, sample: bool, rows: int) -> Tensor:
        if not sample:
            return self._clipped(distribution.greedy())[:, None]
        noises = torch.randn(SAMPLES, rows, self._module.connectors.chunk_layout.width, generator=self._generator)
        return torch.stack([self._clipped(distribution.sample(noise)[0]) for noise in noises], dim=1)

    def _clipped(self, actions: Tensor) -> Tensor:
        """The first action of each prediction, clipped to its bounds as the environment would receive it."""
        return actions[:, : self.layout.width].clamp(*self._bounds) if self.layout.dimensions else actions

    def fit_metrics(self) -> ActionAgreement:
        logged, greedy = self.steps["logged"], self.steps["greedy"]
        agrees = ((greedy - logged).abs() <= _AGREEMENT_TOLERANCE).reshape(len(logged), -1).all(dim=1)
        losses = -self.steps["log_probability"] if "log_probability" in self.steps else None
        if not self._module.has_density:
            losses = energy_scores(self.steps["deployed"], logged)
        return ActionAgreement(
            steps=len(logged),
            loss=None if losses is None else float(losses.double().mean()),
            agreement=float(agrees.double().mean()),
            outside_range=float(self._outside_range().double().mean()),
            at_bound=self._share_at_bound() if self.layout.dimensions else None,
        )

    def _outside_range(self) -> Tensor:
        return outside_logged_range(self.layout, self.steps["greedy"], self.steps["logged"])

    def _share_at_bound(self) -> float:
        def shares(actions: Tensor) -> Tensor:
            distances = self.layout.split(actions)[1][:, None] - torch.stack(self.continuous_bounds)
            return (distances.abs() <= _BOUND_TOLERANCE).double().mean(dim=0)

        return float((shares(self.steps["greedy"]) * (shares(self.steps["logged"]) < 0.5)).max())


def outside_logged_range(layout: ActionLayout, actions: Tensor, logged: Tensor) -> Tensor:
    """bool [steps]. Random continuous actions never quite reach their bounds, so the range gets a 1% margin."""
    choices, numbers = layout.split(actions)
    logged_choices, logged_numbers = layout.split(logged)
    low, high = logged_numbers.amin(dim=0), logged_numbers.amax(dim=0)
    margin = (high - low) / 100
    outside = ((numbers < low - margin) | (numbers > high + margin)).any(dim=1)
    for column, logged_column in zip(choices.T, logged_choices.T, strict=True):
        outside |= ~torch.isin(column, logged_column.unique())
    return outside
