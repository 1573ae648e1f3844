"""Revisited behaviour-regularised actor-critic."""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.algorithms.common import layer_norm_critics, normalise_q
from offline_rl.algorithms.td3_base import TD3Objective, TD3Settings
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks


class ReBRAC(TD3Settings):
    """TD3 with layer normalisation in the critics, and a behaviour-cloning penalty in both actor and critic.

    The policy minimises β₁ |π(s) - a|² - Q(s, π(s)) / mean |Q|, and the next state's value is lowered by
    β₂ |π(s') - a'|². Tarasov et al. 2023, "Revisiting the Minimalist Approach to Offline Reinforcement Learning".
    """

    purpose: ClassVar[str] = "Improves continuous actions near the recorded ones, if you can tune its penalty."
    needs: ClassVar[frozenset[str]] = frozenset({"next_obs", "next_action"})

    actor_penalty: NonNegativeFloat = 0.05
    """Weight β₁ of the actor's BC penalty. Tune this first: lower for diverse data, higher for narrow data."""
    critic_penalty: NonNegativeFloat = 0.01
    """Weight β₂ of the BC penalty in the critics' target, in normalised value units."""

    def build(self, networks: Networks) -> Objective:
        return ReBRACObjective(self, networks)


def squared_distance(actions: Tensor, recorded: Tensor) -> Tensor:
    """The squared Euclidean distance [rows] between actions [rows, dimensions]."""
    return (actions - recorded).square().sum(dim=1)


class ReBRACObjective(TD3Objective):
    def __init__(self, settings: ReBRAC, networks: Networks) -> None:
        super().__init__(settings, networks.deterministic_policy(), layer_norm_critics(networks))
        self.actor_penalty, self.critic_penalty = settings.actor_penalty, settings.critic_penalty

    def next_values(self, batch: Batch, actions: Tensor) -> Tensor:
        distance: Tensor = squared_distance(actions, batch["next_action"]) * batch["has_next_action"]
        return super().next_values(batch, actions) - self.critic_penalty * distance

    def policy_losses(self, features: Tensor, actions: Tensor, recorded: Tensor, step: Step) -> dict[str, Loss]:
        q_values = self.critics.score(features, actions).amin(dim=0)
        return {
            "actor": Loss(-normalise_q(q_values, self.reward_scale, step)),
            "cloning": Loss(self.actor_penalty * squared_distance(actions, recorded)),
        }
