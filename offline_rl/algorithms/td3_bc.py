"""TD3 with a behaviour-cloning term in the actor's loss."""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.algorithms.common import normalise_q
from offline_rl.algorithms.td3_base import TD3Objective, TD3Settings
from offline_rl.models.networks import Networks


class TD3BC(TD3Settings):
    """A deterministic policy that minimises (π(s) - a)² - alpha Q(s, π(s)) / mean |Q|.

    Fujimoto and Gu 2021, "A Minimalist Approach to Offline Reinforcement Learning".
    """

    purpose: ClassVar[str] = "Improves continuous actions, and stays near the recorded ones."

    alpha: NonNegativeFloat = 2.5
    """Weight of the Q term against the behaviour-cloning term. 0 gives BC."""

    def build(self, networks: Networks) -> Objective:
        return TD3BCObjective(self, networks)


class TD3BCObjective(TD3Objective):
    def __init__(self, settings: TD3BC, networks: Networks) -> None:
        super().__init__(settings, networks.deterministic_policy(), networks.critics(2))
        self.alpha = settings.alpha

    def policy_losses(self, features: Tensor, actions: Tensor, recorded: Tensor, step: Step) -> dict[str, Loss]:
        q_values = self.critics.score(features, actions, count=1)[0]
        return {
            "actor": Loss(-self.alpha * normalise_q(q_values, self.reward_scale, step)),
            "cloning": Loss((actions - recorded).square().mean(dim=1)),
        }
