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
    """Advantage-weighted behaviour cloning: minimises -exp(β A / c) log π(a|s).

    A = R - V(s), where R is the discounted return-to-go and V is fitted to R. c is the running root mean square of A.
    Wang et al. 2018, "Exponentially Weighted Imitation Learning for Batched Historical Data".
    """

    purpose: ClassVar[str] = "Copies the better of the recorded actions. Quick, and stays close to the log."
    needs: ClassVar[frozenset[str]] = frozenset({"returns"})

    beta: NonNegativeFloat = 1.0
    """Inverse temperature β of the advantage weights. 0 gives BC."""
    max_weight: float = Field(default=20.0, ge=1)
    """Advantage weights are clipped to this value."""
    advantage_rate: float = Field(default=0.01, gt=0, le=1)
    """Update rate of the moving average of the squared advantages."""

    def build(self, networks: Networks) -> Objective:
        return MARWILObjective(self, networks)


class MARWILObjective(Objective):
    mean_square: Tensor

    def __init__(self, settings: MARWIL, networks: Networks) -> None:
        super().__init__()
        self.settings = settings
        self.reward_scale = RewardScale()
        self.policy = networks.policy()
        self.value = networks.value()
        self.register_buffer("mean_square", torch.ones(()))

    def phase(self, update: int) -> bool:
        return update == 0

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        settings = self.settings
        has_target = batch["has_target"]
        values = self.value(batch["obs"])
        with torch.no_grad():
            # An episode that did not terminate bootstraps from the value of its last observation.
            final_values = self.value(batch["final_obs"]) if "final_obs" in batch else torch.zeros_like(values)
            returns = self.reward_scale.target(batch["returns"], batch["final_discount"], final_values)
            advantages = (returns - values) * has_target
            # The first batch initialises the running mean.
            rate = 1.0 if step.update == 0 else settings.advantage_rate
            self.mean_square.lerp_(step.mean(advantages.square(), has_target), rate)
            weights = advantage_weights(advantages, self.mean_square, settings.beta, settings.max_weight)

        step.log("value", self.reward_scale.value(values))
        step.log("advantage_rms", self.reward_scale.unit * self.mean_square.sqrt())
        step.log("weight", weights)
        log_probabilities = self.policy(batch["obs"], batch.get("action_mask")).log_prob(batch["action"])
        return {
            "policy": Loss(-weights * log_probabilities),
            "value": Loss((values - returns).square(), has_target),
        }
