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
"""Enlarges the unit. Over a long horizon Q can lie a hundred TD errors above the level, too far for slow critics."""


class IQL(RewardAlgorithm):
    """Implicit Q-learning: fits Q on recorded actions only, and clones them with weights exp(β (Q - V) / c).

    V is fitted to an upper expectile of Q over the recorded actions, and Q to r + discount V(s'). c is the running root
    mean square of Q - V. Kostrikov et al. 2021, "Offline Reinforcement Learning with Implicit Q-Learning".
    """

    purpose: ClassVar[str] = "Pieces good steps together from mixed or poor data."
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs"})

    learning_rate: PositiveFloat = 3e-4
    """Learning rate of the Q and V networks."""
    actor_learning_rate: PositiveFloat = 1e-3
    """The actor's learning rate."""
    expectile: float = Field(default=0.8, ge=0.5, lt=1)
    """Expectile τ of the value loss. At 0.5, V is the behaviour policy's value; nearer 1, that of its best actions."""
    beta: NonNegativeFloat = 5.0
    """Inverse temperature β of the advantage weights. 0 gives BC."""
    normalize_advantages: bool = True
    """Divides advantages by their running root mean square. The paper does not."""
    max_weight: float = Field(default=100.0, ge=1)
    """Advantage weights are clipped to this value."""
    dropout: float = Field(default=0.1, ge=0, lt=1)
    """Actor dropout. Advantage weighting concentrates on few transitions, so the actor can overfit."""
    target_rate: float = Field(default=0.02, gt=0, le=1)
    """Polyak averaging coefficient of the target networks, applied at every update."""

    def build(self, networks: Networks) -> Objective:
        return IQLObjective(self, networks)


def expectile_loss(errors: Tensor, expectile: float) -> Tensor:
    """The asymmetric squared loss [rows] of errors [rows], each a target minus its prediction."""
    return torch.where(errors > 0, expectile, 1 - expectile) * errors.square()


def dropout_mask(noise: Tensor, probability: float) -> Tensor:
    """An inverted-dropout mask from uniform noise in [-1, 1): zero with this probability, and one on average."""
    return (noise >= 2 * probability - 1) / (1 - probability)


class IQLObjective(Objective):
    mean_square: Tensor

    def __init__(self, settings: IQL, networks: Networks) -> None:
        super().__init__()
        self.settings = settings
        self.reward_scale = RewardScale(return_share=_RETURN_SHARE)
        self.policy = networks.policy()
        self.value = networks.value()
        self.critics = networks.critics(2)
        self.dropout_sizes = networks.settings.hidden if settings.dropout else []
        self.targets = self.target_of(self.critics, settings.target_rate)
        self.set_learning_rate(self.policy, settings.actor_learning_rate)
        self.register_buffer("mean_square", torch.ones(()))

    def phase(self, update: int) -> bool:
        return update == 0

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings = self.settings
        observations, actions, has_target = batch["obs"], batch["action"], batch["has_target"]
        values = self.value(observations)
        with torch.no_grad():
            q_data = self.targets(observations, actions).amin(dim=0)
            targets = self.reward_scale.target(batch["reward"], batch["discount"], self.value(batch["next_obs"]))
            advantages = (q_data - values) * has_target
            # The first batch initialises the running mean.
            rate = 1.0 if step.update == 0 else _ADVANTAGE_RATE
            self.mean_square.lerp_(step.mean(advantages.square(), has_target), rate)
            mean_square = self.mean_square if settings.normalize_advantages else torch.ones_like(self.mean_square)
            weights = advantage_weights(advantages, mean_square, settings.beta, settings.max_weight)
        dropout_masks = [dropout_mask(step.uniform(size), settings.dropout) for size in self.dropout_sizes]
        distribution = self.policy(observations, batch.get("action_mask"), dropout_masks)
        step.log("q", self.reward_scale.value(q_data))
        step.log("weight", weights)
        return {
            "td": Loss((self.critics(observations, actions) - targets).square().mean(dim=0), has_target),
            "value": Loss(expectile_loss(q_data - values, settings.expectile), has_target),
            "policy": Loss(-weights * distribution.log_prob(actions)),
        }
