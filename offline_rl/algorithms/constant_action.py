"""The best constant action: a baseline among the candidates of `auto`."""

import copy
from typing import ClassVar

from torch import nn

from offline_rl.algorithms.base import Objective, TargetPair
from offline_rl.algorithms.reward_model import RewardModel, RewardModelObjective
from offline_rl.connectors.batch import Batch
from offline_rl.models.distributions import ActionDistribution
from offline_rl.models.networks import Networks

_LEARNING_RATE = 1e-2


class ConstantAction(RewardModel):
    """`RewardModel`, with a policy that ignores the state."""

    purpose: ClassVar[str] = "Takes one action everywhere, the best on the whole: a baseline."

    def build(self, networks: Networks) -> Objective:
        return _ConstantObjective(self, networks)


class _ConstantObjective(RewardModelObjective):
    """Trains a layer on zero inputs, so only its bias moves. The policy's last layer is kept a copy of it."""

    def __init__(self, settings: ConstantAction, networks: Networks) -> None:
        super().__init__(settings, networks)
        self.output = copy.deepcopy(self.policy.head.output)
        nn.init.zeros_(self.output.weight)
        nn.init.zeros_(self.output.bias[: sum(networks.actions.choices) + self.dimensions])
        self.set_learning_rate(self.output, _LEARNING_RATE)
        self.policy.requires_grad_(False)
        self.target_pairs.append(TargetPair(self.policy.head.output, self.output, rate=1.0, every=1))

    def distribution(self, batch: Batch) -> ActionDistribution:
        zeros = self.output.bias.new_zeros(len(batch["action"]), self.output.in_features)
        return self.policy.from_outputs(self.output(zeros), batch.get("action_mask"))
