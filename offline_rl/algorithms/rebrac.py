"""Revisited behaviour-regularised actor-critic."""

from typing import ClassVar

from pydantic import NonNegativeFloat
from torch import Tensor, nn

from offline_rl.algorithms.base import Loss, Objective, Step
from offline_rl.algorithms.td3_base import TD3Objective, TD3Settings
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks

_OUTPUT_INIT_RANGE = 3e-3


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
        policy = networks.deterministic_policy()
        critics = networks.critics(2, normalised=True)
        # After layer normalisation, default weights give Q steep random slopes, which the actor would follow to
        # actions where no data corrects them.
        for head in critics.heads:
            nn.init.uniform_(head.get_parameter("output.weight"), -_OUTPUT_INIT_RANGE, _OUTPUT_INIT_RANGE)
        super().__init__(settings, policy, critics)
        self.actor_penalty, self.critic_penalty = settings.actor_penalty, settings.critic_penalty

    def next_values(self, batch: Batch, actions: Tensor) -> Tensor:
        distance: Tensor = squared_distance(actions, batch["next_action"]) * batch["has_next_action"]
        return super().next_values(batch, actions) - self.critic_penalty * distance

    def policy_losses(self, features: Tensor, actions: Tensor, recorded: Tensor, step: Step) -> dict[str, Loss]:
        q_values = self.critics.score(features, actions).amin(dim=0)
        return {
            "actor": Loss(-self.normalise_q(q_values, step)),
            "cloning": Loss(self.actor_penalty * squared_distance(actions, recorded)),
        }
