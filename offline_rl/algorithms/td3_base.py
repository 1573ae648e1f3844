"""TD3's critic update and delayed actor update, shared by TD3+BC and ReBRAC. Each adds its own actor losses."""

from abc import abstractmethod
from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step, frozen
from offline_rl.algorithms.common import require_bounds, require_continuous, smooth_target_actions
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Critics, PolicyNetwork


class TD3Settings(RewardAlgorithm):
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    actor_learning_rate: PositiveFloat = 1e-3
    """The actor's learning rate; `learning_rate` is the critics'."""
    actor_every: PositiveInt = 2
    """Policy delay: the actor is trained once every this many updates."""
    target_rate: float = Field(default=0.005, gt=0, le=1)
    """Polyak averaging coefficient τ of the target networks."""
    target_every: PositiveInt = 1
    """The target networks are updated once every this many updates."""
    target_noise: NonNegativeFloat = 0.2
    """Standard deviation of the target-policy smoothing noise."""
    noise_clip: NonNegativeFloat = 0.5
    """Target-policy noise is clipped to ± this value."""

    def for_actions(self, actions: ActionLayout) -> Self:
        require_continuous(self, actions)
        require_bounds(self, actions)
        return self


class TD3Objective(Objective):
    def __init__(self, settings: TD3Settings, policy: PolicyNetwork, critics: Critics) -> None:
        super().__init__()
        self.settings = settings
        self.reward_scale = RewardScale()
        self.policy, self.critics = policy, critics
        self.target_policy = self.target_of(policy, settings.target_rate, settings.target_every)
        self.targets = self.target_of(critics, settings.target_rate, settings.target_every)
        self.set_learning_rate(policy, settings.actor_learning_rate)

    def next_values(self, batch: Batch, actions: Tensor) -> Tensor:
        """The lower target critic's Q [rows] of the target policy's actions at the next observations."""
        values: Tensor = self.targets(batch["next_obs"], actions).amin(dim=0)
        return values

    @abstractmethod
    def policy_losses(self, features: Tensor, actions: Tensor, recorded: Tensor, step: Step) -> dict[str, Loss]:
        """The actor's losses, from the critics' state features and the policy's actions. The critics are frozen."""

    def phase(self, update: int) -> bool:
        return update % self.settings.actor_every == 0

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings = self.settings
        recorded = batch["action"]
        features = self.critics.trunk(batch["obs"])
        with torch.no_grad():
            next_actions = self.target_policy(batch["next_obs"]).greedy()
            noise = step.normal(recorded.shape[1])
            next_actions = smooth_target_actions(next_actions, noise, settings.target_noise, settings.noise_clip)
            next_values = self.next_values(batch, next_actions)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], next_values)
        q_data = self.critics.score(features, recorded)
        step.log("q", self.reward_scale.value(q_data[0]))
        losses = {"td": Loss((q_data - targets).square().mean(dim=0), batch["has_target"])}
        if step.update % settings.actor_every == 0:
            actions = self.policy(batch["obs"]).greedy()
            with frozen(self.critics.heads):
                losses |= self.policy_losses(features.detach(), actions, recorded, step)
        return losses
