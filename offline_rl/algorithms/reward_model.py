"""Regression of the reward on the state and the action, for logs of single decisions."""

from typing import ClassVar, Self

import torch
from pydantic import NonNegativeFloat
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step, frozen
from offline_rl.algorithms.common import require_bounds, require_unmixed
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.distributions import MASKED_SCORE, ActionDistribution, gather_choices
from offline_rl.models.networks import BELOW_ONE, Networks

_PRIOR_ADVANTAGE = -0.5
"""What an action that the log never tried is taken to lose, in standard deviations of the reward."""
_SATURATION_WEIGHT = 0.05
"""An early, nearly linear critic drives the actions deep into their tanh, where no gradient could bring them back."""


class RewardModel(RewardAlgorithm):
    """Fits r(s, a) = V(s) + A(s, a) by regularised least squares, and takes the action with the highest A.

    A prior pulls A below zero for every action, and only the data can lift it, so a rarely tried action is not chosen
    for one lucky reward. In episodes of several steps it fits the return-to-go, and improves on the log by one step.
    """

    purpose: ClassVar[str] = "Takes the action with the highest predicted reward, for single decisions."
    single_decisions: ClassVar[bool] = True
    needs: ClassVar[frozenset[str]] = frozenset({"returns"})

    prior_weight: NonNegativeFloat = 0.03
    """Weight of the pessimistic prior, as a share of the log's rows, spread evenly over the actions."""
    weight_decay: NonNegativeFloat = 1.0
    """Decoupled weight decay of the model's weight matrices."""

    def for_actions(self, actions: ActionLayout) -> Self:
        require_unmixed(self, actions)
        require_bounds(self, actions)
        return self

    def build(self, networks: Networks) -> Objective:
        return RewardModelObjective(self, networks)


class RewardModelObjective(Objective):
    """With discrete actions the policy's logits are A. With continuous ones a critic is A, and the policy climbs it."""

    def __init__(self, settings: RewardModel, networks: Networks) -> None:
        super().__init__()
        self.prior_weight = settings.prior_weight
        self.dimensions = networks.actions.dimensions
        self.reward_scale = RewardScale()
        self.value = networks.value()
        self.policy = networks.deterministic_policy() if self.dimensions else networks.policy()
        self.critic = networks.critics(1) if self.dimensions else None
        model_parameters = [*self.value.parameters(), *(self.critic or self.policy).parameters()]
        self.weight_decays = {weight: settings.weight_decay for weight in model_parameters if weight.ndim > 1}

    def distribution(self, batch: Batch) -> ActionDistribution:
        return self.policy.forward(batch["obs"], batch.get("action_mask"))

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        has_target = batch["has_target"]
        values = self.value(batch["obs"])
        with torch.no_grad():
            final_values = self.value(batch["final_obs"]) if "final_obs" in batch else torch.zeros_like(values)
            returns = self.reward_scale.target(batch["returns"], batch["final_discount"], final_values)
        step.log("value", self.reward_scale.value(values))
        losses = {"value": Loss((values - returns).square(), has_target)}
        if self.critic is None:
            scores = self.distribution(batch).logits
            advantages, prior = gather_choices(scores, batch["action"]), discrete_prior(scores)
        else:
            features = self.critic.trunk(batch["obs"])
            actions = torch.stack([batch["action"], step.uniform(self.dimensions)], dim=1)
            advantages, at_random = self.critic.score(features, actions)[0].unbind(1)
            prior = (at_random - _PRIOR_ADVANTAGE).square()
            with frozen(self.critic.heads):
                chosen = self.distribution(batch).greedy()
                saturation = chosen.clamp(-BELOW_ONE, BELOW_ONE).atanh().square().mean(dim=1)
                losses["policy"] = Loss(
                    _SATURATION_WEIGHT * saturation - self.critic.score(features.detach(), chosen)[0]
                )
        return losses | {
            "reward": Loss((advantages - (returns - values.detach())).square(), has_target),
            "prior": Loss(self.prior_weight * prior),
        }


def discrete_prior(scores: Tensor) -> Tensor:
    """The mean squared distance [rows] from the prior, over the allowed entries of `scores` [rows, choices, values]."""
    allowed = scores > MASKED_SCORE
    distances = torch.where(allowed, scores - _PRIOR_ADVANTAGE, 0)
    return distances.square().sum(dim=(1, 2)) / allowed.sum(dim=(1, 2)).clamp(min=1)
