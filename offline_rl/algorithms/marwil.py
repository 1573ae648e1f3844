"""Monotonic advantage re-weighted imitation learning."""

from typing import ClassVar

import torch
from pydantic import Field, NonNegativeFloat
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, RewardAlgorithm, Step
from offline_rl.algorithms.common import advantage_weights
from offline_rl.algorithms.reward_scale import RewardScale
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks


class MARWIL(RewardAlgorithm):
    """Cloning that prefers the actions that did better than expected: minimises -exp(β A / c) log π(a|s).

    A = R - V(s), where R is the rest of the episode's discounted return and V is fitted to R. c is the running root
    mean square of A. Wang et al. 2018, "Exponentially Weighted Imitation Learning for Batched Historical Data".
    """

    needs: ClassVar[frozenset[str]] = frozenset({"returns"})

    beta: NonNegativeFloat = 1.0
    """How strongly better actions are preferred. 0 is BC."""
    max_weight: float = Field(default=20.0, ge=1)
    """The most that one step can weigh."""
    advantage_rate: float = Field(default=0.01, gt=0, le=1)
    """How fast the advantages' running mean square follows the batches."""

    def build(self, networks: Networks) -> Objective:
        return MARWILObjective(self, networks)


class MARWILObjective(Objective):
    mean_square: Tensor

    def __init__(self, settings: MARWIL, networks: Networks) -> None:
        super().__init__()
        self.settings, self.reward_scale = settings, RewardScale()
        self.policy = networks.policy()
        self.value = networks.value()
        self.register_buffer("mean_square", torch.ones(()))

    def phase(self, update: int) -> bool:
        return update == 0

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings, known, values = self.settings, batch["has_target"], self.value(batch["obs"])
        with torch.no_grad():
            # An episode that did not terminate is completed with the value of its last observation.
            beyond = self.value(batch["final_obs"]) if "final_obs" in batch else torch.zeros_like(values)
            returns = self.reward_scale.target(batch["returns"], batch["final_discount"], beyond)
            advantages = (returns - values) * known
            self.mean_square.lerp_(
                step.mean(advantages.square(), known), settings.advantage_rate if step.update else 1.0
            )
            weights = advantage_weights(advantages, self.mean_square, settings.beta, settings.max_weight)

        step.log("value", self.reward_scale.value(values))
        step.log("advantage_rms", self.reward_scale.unit * self.mean_square.sqrt())
        step.log("weight", weights)
        log_probabilities = self.policy(batch["obs"], batch.get("action_mask")).log_prob(batch["action"])
        return {
            "policy": Loss(-weights * log_probabilities),
            "value": Loss((values - returns).square(), known),
        }
