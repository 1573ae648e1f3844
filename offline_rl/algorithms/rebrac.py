"""Revisited behaviour-regularised actor-critic."""

from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor, nn

from offline_rl.algorithms.base import Algorithm, Loss, Objective, Step, frozen
from offline_rl.algorithms.parts import Unit, require_continuous, smoothed, td_target
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks

_FIRST_SLOPE = 3e-3


class ReBRAC(Algorithm):
    """TD3 with layer normalisation in the critics, and a penalty for leaving the data in both actor and critic.

    The policy minimises β₁ |π(s) - a|² - Q(s, π(s)) / mean |Q|, and the next state's value is lowered by
    β₂ |π(s') - a'|². Tarasov et al. 2023, "Revisiting the Minimalist Approach to Offline Reinforcement Learning".
    """

    needs: ClassVar[frozenset[str]] = frozenset({"next_obs", "next_action"})

    actor_penalty: NonNegativeFloat = 0.05
    """β₁. It is the setting to tune: lower for broad data, higher for narrow."""
    critic_penalty: NonNegativeFloat = 0.01
    """β₂, in units of a typical reward."""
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

    def build(self, networks: Networks) -> Objective:
        return DoublyRegularisedTD3(self, networks)


def squared_distance(actions: Tensor, recorded: Tensor) -> Tensor:
    """[rows] from two of [rows, dimensions]."""
    return (actions - recorded).square().sum(dim=1)


class DoublyRegularisedTD3(Objective):
    def __init__(self, settings: ReBRAC, networks: Networks) -> None:
        super().__init__()
        self.settings, self.unit = settings, Unit()
        self.policy, self.critics = networks.deterministic_policy(), networks.critics(2, normalised=True)
        # A normalised layer's random slopes are steep, and the policy would climb them where no data corrects them.
        for head in self.critics.heads:
            nn.init.uniform_(head.get_parameter("output.weight"), -_FIRST_SLOPE, _FIRST_SLOPE)
        self.target_policy = self.target_of(self.policy, settings.target_rate)
        self.targets = self.target_of(self.critics, settings.target_rate)
        self.set_learning_rate(self.policy, settings.actor_learning_rate)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings, recorded, known = self.settings, batch["action"], batch["has_target"]
        unit, features = self.unit(batch["reward"], known, step), self.critics.trunk(batch["obs"])
        with torch.no_grad():
            after, noise = self.target_policy(batch["next_obs"]).greedy(), step.normal(recorded.shape[1])
            after = smoothed(after, noise, settings.target_noise, settings.noise_clip)
            strayed = squared_distance(after, batch["next_action"]) * batch["has_next_action"]
            next_values = self.targets(batch["next_obs"], after).amin(dim=0) - settings.critic_penalty * strayed
            targets = td_target(batch["reward"] / unit, batch["discount"], next_values)
        taken = self.critics.score(features, recorded)
        step.log("q", taken[0] * unit)
        losses = {"td": Loss((taken - targets).square().mean(dim=0), known)}
        if step.update % settings.actor_every == 0:
            actions = self.policy(batch["obs"]).greedy()
            with frozen(self.critics.heads):
                gain = self.critics.score(features.detach(), actions).amin(dim=0)
            losses["actor"] = Loss(-gain / (step.mean(gain.abs()) + 1e-8))
            losses["cloning"] = Loss(settings.actor_penalty * squared_distance(actions, recorded))
        return losses
