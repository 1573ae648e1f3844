"""Implicit Q-learning."""

from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step
from offline_rl.algorithms.common import advantage_weights
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks

_ADVANTAGE_RATE = 0.01
_RETURN_SHARE = 0.3
"""Over a long horizon Q can end up a hundred TD errors above the level, too far for critics that learn slowly."""


class IQL(RewardAlgorithm):
    """Q-learning that never asks about an unseen action, then cloning weighted by exp(β (Q - V) / c).

    V is fitted to an upper expectile of Q over the recorded actions, and Q to r + discount V(s'). c is the running root
    mean square of Q - V. Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning".
    """

    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    learning_rate: PositiveFloat = 3e-4
    """The step size of Q and V."""
    actor_learning_rate: PositiveFloat = 1e-3
    """The policy's step size."""
    expectile: float = Field(default=0.8, ge=0.5, lt=1)
    """0.5 values the recorded behaviour; nearer 1, the best recorded actions."""
    beta: NonNegativeFloat = 5.0
    """How strongly better actions are preferred. 0 is BC."""
    normalize_advantages: bool = True
    """Divides advantages by their running root mean square. The paper does not."""
    max_weight: float = Field(default=100.0, ge=1)
    """The most that one step can weigh."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """In the policy's hidden layers. The weights leave it few steps to learn from, which it would learn by heart."""
    target_rate: float = Field(default=0.02, gt=0, le=1)
    """The share of the way that the target networks move at every update."""

    def build(self, networks: Networks) -> Objective:
        return IQLObjective(self, networks)


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """[rows] from errors [rows], each a target less its prediction."""
    return torch.where(errors > 0, expectile, 1 - expectile) * errors.square()


def dropout_factors(noise: Tensor, share: float) -> Tensor:
    """From noise in [-1, 1): zero for a share of it, and one on average."""
    return (noise >= 2 * share - 1) / (1 - share)


class IQLObjective(Objective):
    mean_square: Tensor

    def __init__(self, settings: IQL, networks: Networks) -> None:
        super().__init__()
        self.settings, self.reward_scale = settings, RewardScale(return_share=_RETURN_SHARE)
        self.policy, self.value, self.critics = networks.policy(), networks.value(), networks.critics(2)
        self.widths = networks.settings.hidden if settings.dropout else []
        self.targets = self.target_of(self.critics, settings.target_rate)
        self.set_learning_rate(self.policy, settings.actor_learning_rate)
        self.register_buffer("mean_square", torch.ones(()))

    def phase(self, update: int) -> bool:
        return update == 0

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings, known, observations, actions = self.settings, batch["has_target"], batch["obs"], batch["action"]
        values = self.value(observations)
        with torch.no_grad():
            taken = self.targets(observations, actions).amin(dim=0)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], self.value(batch["next_obs"]))
            advantages = (taken - values) * known
            self.mean_square.lerp_(step.mean(advantages.square(), known), _ADVANTAGE_RATE if step.update else 1.0)
            mean_square = self.mean_square if settings.normalize_advantages else torch.ones_like(self.mean_square)
            weights = advantage_weights(advantages, mean_square, settings.beta, settings.max_weight)
        kept = [dropout_factors(step.uniform(width), settings.dropout) for width in self.widths]
        policy = self.policy(observations, batch.get("action_mask"), kept)
        step.log("q", self.reward_scale.value(taken))
        step.log("weight", weights)
        return {
            "td": Loss((self.critics(observations, actions) - targets).square().mean(dim=0), known),
            "value": Loss(expectile_loss(taken - values, settings.expectile), known),
            "policy": Loss(-weights * policy.log_prob(actions)),
        }
