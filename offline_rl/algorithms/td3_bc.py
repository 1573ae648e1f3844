"""TD3 with a term that clones the data."""

from typing import ClassVar, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from offline_rl.algorithms.base import Algorithm, Loss, Objective, Step, frozen
from offline_rl.algorithms.parts import Unit, require_continuous, smoothed, td_target
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks


class TD3BC(Algorithm):
    """A deterministic policy that minimises (π(s) - a)² - alpha Q(s, π(s)) / mean |Q|.

    Fujimoto and Gu 2021, "A Minimalist Approach to Offline Reinforcement Learning".
    """

    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    alpha: NonNegativeFloat = 2.5
    """The weight of Q against cloning. 0 is BC."""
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
        return RegularisedTD3(self, networks)


class RegularisedTD3(Objective):
    def __init__(self, settings: TD3BC, networks: Networks) -> None:
        super().__init__()
        self.settings, self.unit = settings, Unit()
        self.policy, self.critics = networks.deterministic_policy(), networks.critics(2)
        self.target_policy = self.target_of(self.policy, settings.target_rate)
        self.targets = self.target_of(self.critics, settings.target_rate)
        self.set_learning_rate(self.policy, settings.actor_learning_rate)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings, recorded, known = self.settings, batch["action"], batch["has_target"]
        unit, features = self.unit(batch["reward"], known, step), self.critics.trunk(batch["obs"])
        with torch.no_grad():
            after, noise = self.target_policy(batch["next_obs"]).greedy(), step.normal(recorded.shape[1])
            after = smoothed(after, noise, settings.target_noise, settings.noise_clip)
            next_values = self.targets(batch["next_obs"], after).amin(dim=0)
            targets = td_target(batch["reward"] / unit, batch["discount"], next_values)
        taken = self.critics.score(features, recorded)
        step.log("q", taken[0] * unit)
        losses = {"td": Loss((taken - targets).square().mean(dim=0), known)}
        if step.update % settings.actor_every == 0:
            actions = self.policy(batch["obs"]).greedy()
            with frozen(self.critics.heads):
                gain = self.critics.score(features.detach(), actions, first=1)[0]
            losses["actor"] = Loss(-settings.alpha * gain / (step.mean(gain.abs()) + 1e-8))
            losses["cloning"] = Loss((actions - recorded).square().mean(dim=1))
        return losses
