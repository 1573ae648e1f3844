"""The critics and the schedule of TD3, on which TD3+BC and ReBRAC each put their own losses for the policy."""

from abc import abstractmethod
from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step, frozen
from offline_rl.algorithms.common import require_continuous, smoothed
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Critics, PolicyNetwork


class TD3Settings(RewardAlgorithm):
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    actor_learning_rate: PositiveFloat = 1e-3
    """The policy's step size; `learning_rate` is that of the Q-functions."""
    actor_every: PositiveInt = 2
    """The policy is trained at one update in this many."""
    target_rate: float = Field(default=0.005, gt=0, le=1)
    """The share of the way that the target networks move at a time."""
    target_every: PositiveInt = 1
    """The target networks move at one update in this many."""
    target_noise: NonNegativeFloat = 0.2
    """The deviation of the noise on the target's action."""
    noise_clip: NonNegativeFloat = 0.5
    """That noise is clipped to ± this value."""

    def for_actions(self, actions: ActionLayout) -> Self:
        require_continuous(self, actions)
        return self


class TD3Objective(Objective):
    def __init__(self, settings: TD3Settings, policy: PolicyNetwork, critics: Critics) -> None:
        super().__init__()
        self.settings, self.reward_scale = settings, RewardScale()
        self.policy, self.critics = policy, critics
        self.target_policy = self.target_of(policy, settings.target_rate, settings.target_every)
        self.targets = self.target_of(critics, settings.target_rate, settings.target_every)
        self.set_learning_rate(policy, settings.actor_learning_rate)

    def next_values(self, batch: Batch, actions: Tensor) -> Tensor:
        """[rows], for the target's actions at the next observations."""
        values: Tensor = self.targets(batch["next_obs"], actions).amin(dim=0)
        return values

    def relative(self, values: Tensor, step: Step) -> Tensor:
        """Q [rows] over its typical size, so that it can be weighed against cloning.

        The papers divide by mean |Q|. Around a fitted level that can be near 0, so the scale's span is added.
        """
        return values / (step.mean(values.abs()) + self.reward_scale.span + 1e-8)

    @abstractmethod
    def policy_losses(self, features: Tensor, actions: Tensor, recorded: Tensor, step: Step) -> dict[str, Loss]:
        """From the critics' features of the states, and the policy's actions there. The critics are frozen."""

    def phase(self, update: int) -> bool:
        return update % self.settings.actor_every == 0

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings, recorded, known = self.settings, batch["action"], batch["has_target"]
        features = self.critics.trunk(batch["obs"])
        with torch.no_grad():
            after, noise = self.target_policy(batch["next_obs"]).greedy(), step.normal(recorded.shape[1])
            after = smoothed(after, noise, settings.target_noise, settings.noise_clip)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], self.next_values(batch, after))
        taken = self.critics.score(features, recorded)
        step.log("q", self.reward_scale.value(taken[0]))
        losses = {"td": Loss((taken - targets).square().mean(dim=0), known)}
        if step.update % settings.actor_every == 0:
            actions = self.policy(batch["obs"]).greedy()
            with frozen(self.critics.heads):
                losses |= self.policy_losses(features.detach(), actions, recorded, step)
        return losses
