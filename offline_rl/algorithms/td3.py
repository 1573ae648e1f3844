"""The critics and the schedule of TD3, on which TD3+BC and ReBRAC each put their own losses for the policy."""

from abc import abstractmethod
from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Loss, Objective, Step, frozen
from offline_rl.algorithms.parts import Unit, require_continuous, smoothed, td_target
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Critics, PolicyNetwork


class TD3Settings(Algorithm):
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    actor_learning_rate: PositiveFloat = 1e-3
    """The policy's step size; `learning_rate` is that of the Q-functions."""
    actor_every: PositiveInt = 2
    """The policy is trained at one update in this many."""
    target_rate: float = Field(default=0.005, gt=0, le=1)
    """The share of the way that the target networks move at every update."""
    target_noise: NonNegativeFloat = 0.2
    """The deviation of the noise on the target's action."""
    noise_clip: NonNegativeFloat = 0.5
    """The most of that noise."""

    def for_actions(self, actions: ActionLayout) -> Self:
        require_continuous(self, actions)
        return self


class TD3Objective(Objective):
    def __init__(self, settings: TD3Settings, policy: PolicyNetwork, critics: Critics) -> None:
        super().__init__()
        self.settings, self.unit = settings, Unit()
        self.policy, self.critics = policy, critics
        self.target_policy = self.target_of(policy, settings.target_rate)
        self.targets = self.target_of(critics, settings.target_rate)
        self.set_learning_rate(policy, settings.actor_learning_rate)

    def next_values(self, batch: Batch, actions: Tensor) -> Tensor:
        """[rows], for the target's actions at the next observations."""
        values: Tensor = self.targets(batch["next_obs"], actions).amin(dim=0)
        return values

    @abstractmethod
    def policy_losses(self, features: Tensor, actions: Tensor, recorded: Tensor, step: Step) -> dict[str, Loss]:
        """From the critics' features of the states, and the policy's actions there. The critics are frozen."""

    def phase(self, update: int) -> tuple[bool, bool]:
        return update == 0, update % self.settings.actor_every == 0

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings, recorded, known = self.settings, batch["action"], batch["has_target"]
        unit, features = self.unit(batch["reward"], known, step), self.critics.trunk(batch["obs"])
        with torch.no_grad():
            after, noise = self.target_policy(batch["next_obs"]).greedy(), step.normal(recorded.shape[1])
            after = smoothed(after, noise, settings.target_noise, settings.noise_clip)
            targets = td_target(batch["reward"] / unit, batch["discount"], self.next_values(batch, after))
        taken = self.critics.score(features, recorded)
        step.log("q", taken[0] * unit)
        losses = {"td": Loss((taken - targets).square().mean(dim=0), known)}
        if step.update % settings.actor_every == 0:
            actions = self.policy(batch["obs"]).greedy()
            with frozen(self.critics.heads):
                losses |= self.policy_losses(features.detach(), actions, recorded, step)
        return losses
