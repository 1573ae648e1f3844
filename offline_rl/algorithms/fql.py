"""Flow Q-learning."""

from typing import ClassVar, Literal, Self

import torch
from pydantic import Field, PositiveFloat, PositiveInt
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step, frozen
from offline_rl.algorithms.common import layer_norm_critics, normalise_q, recorded_elements, require_continuous
from offline_rl.algorithms.flow_bc import flow_matching_loss
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import FlowNetwork, Networks

_MIN_VARIANCE = 1e-6
_OVERSHOOT_COST = 5.0
"""In the fitted unit of value. It holds an action close to its bound against the usual slopes of Q."""


class FQL(RewardAlgorithm):
    """Clones the log with a flow f, and trains a one-step policy on alpha |π(s, z) - f(s, z)|² / c - Q / mean |Q|.

    Both start from the same noise z, so the policy keeps the log's modes, and no gradient passes through the flow's
    steps. c is the variance of the log's actions in a state. With chunks, Q values a chunk's executed actions, from
    the sum of their rewards. Park, Li and Levine 2025, "Flow Q-Learning"; Li, Zhou and Levine 2025, "Reinforcement
    Learning with Action Chunking".
    """

    purpose: ClassVar[str] = "Improves on continuous actions that were chosen in several ways, also in chunks."
    takes_chunks: ClassVar[bool] = True
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    alpha: PositiveFloat = 0.002
    """Weight of the distance from the flow, against Q over its mean size. Tune this first: higher is safer."""
    normalize_distance: bool = True
    """Divides that distance by the variance of the log's actions, so narrow data binds more. The paper does not."""
    flow_steps: PositiveInt = 10
    """Euler steps of the flow that clones the log. The policy takes one."""
    target_rate: float = Field(default=0.02, gt=0, le=1)
    """Polyak averaging coefficient τ of the target networks, applied at every update."""
    target_q: Literal["mean", "min"] = "mean"
    """How the two target critics are combined. `min` is clipped double Q-learning."""

    def for_actions(self, actions: ActionLayout) -> Self:
        require_continuous(self, actions)
        return self

    def build(self, networks: Networks) -> Objective:
        return FQLObjective(self, networks)


class FQLObjective(Objective):
    policy: FlowNetwork
    action_low: Tensor
    action_high: Tensor

    def __init__(self, settings: FQL, networks: Networks) -> None:
        super().__init__()
        self.settings = settings
        self.reward_scale = RewardScale()
        self.policy = networks.flow_policy(steps=1)
        self.flow = networks.flow_policy(settings.flow_steps)
        self.critics = layer_norm_critics(networks)
        self.targets = self.target_of(self.critics, settings.target_rate)
        low, high = self.policy.layout.bounds()
        self.register_buffer("action_low", low, persistent=False)
        self.register_buffer("action_high", high, persistent=False)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        flow_features, critic_features = self.flow.trunk(batch["obs"]), self.critics.trunk(batch["obs"])
        noise = step.normal(self.policy.layout.dimensions)
        actions = self.policy.generate(self.policy.trunk(batch["obs"]), noise)
        with torch.no_grad():
            cloned = self._clipped(self.flow.generate(flow_features, noise))
        return {
            "td": self._td_loss(batch, step, critic_features, actions.detach()),
            "flow": Loss(flow_matching_loss(self.flow, flow_features, batch, step)),
            "distillation": Loss(self._distance_weight(batch, step, cloned) * (actions - cloned).square().mean(dim=1)),
            "actor": Loss(-normalise_q(self._value_of(actions, critic_features.detach()), self.reward_scale, step)),
        }

    def _value_of(self, actions: Tensor, features: Tensor) -> Tensor:
        """Q [rows] of the policy's actions, less a cost for going beyond their bounds.

        Q's gradient passes through the clip. Otherwise an action that an early, nearly linear critic has driven
        beyond a bound would never come back.
        """
        overshoot = actions - self._clipped(actions)
        executed = (actions - overshoot.detach())[:, : self.critics.layout.dimensions]
        with frozen(self.critics.heads):
            q_values = self.critics.score(features, executed).mean(dim=0)
        return q_values - _OVERSHOOT_COST * overshoot.square().sum(dim=1)

    def _distance_weight(self, batch: Batch, step: Step, cloned: Tensor) -> Tensor | float:
        if not self.settings.normalize_distance:
            return self.settings.alpha
        # Two independent draws in one state differ by twice the variance.
        recorded = recorded_elements(batch)
        squares = ((cloned - batch["action"]).square() * recorded).sum(dim=1) / recorded.sum(dim=1).clamp(min=1)
        return self.settings.alpha / (step.mean(squares) / 2 + _MIN_VARIANCE)

    def _td_loss(self, batch: Batch, step: Step, features: Tensor, policy_actions: Tensor) -> Loss:
        with torch.no_grad():
            noise = step.normal(self.policy.layout.dimensions)
            next_actions = self.policy.generate(self.policy.trunk(batch["next_obs"]), noise)
            next_q = self.targets(batch["next_obs"], self._executed(next_actions))
            next_values = next_q.amin(dim=0) if self.settings.target_q == "min" else next_q.mean(dim=0)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], next_values)
        # The policy completes a chunk that the episode's end cut short. Padding would give the end away to Q, and
        # leaving such chunks out would hide most terminations from it.
        recorded = torch.where(recorded_elements(batch), batch["action"], policy_actions)
        q_data = self.critics.score(features, self._executed(recorded))
        step.log("q", self.reward_scale.value(q_data.mean(dim=0)))
        return Loss((q_data - targets).square().mean(dim=0), batch["has_target"])

    def _clipped(self, actions: Tensor) -> Tensor:
        return actions.clamp(self.action_low, self.action_high)

    def _executed(self, actions: Tensor) -> Tensor:
        """The part of each chunk that is played, as the environment would get it."""
        return self._clipped(actions)[:, : self.critics.layout.dimensions]
