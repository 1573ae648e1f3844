"""Behaviour cloning by flow matching."""

from typing import ClassVar, Self

from pydantic import PositiveInt
from torch import Tensor

from offline_rl.algorithms.base import Algorithm, Loss, Objective, Step
from offline_rl.algorithms.common import recorded_elements, require_continuous
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import FlowNetwork, Networks


class FlowBC(Algorithm):
    """Imitates the whole distribution of the recorded actions, by minimising |v(s, (1 - t) z + t a, t) - (a - z)|².

    z is standard normal and t uniform in [0, 1]. The policy draws z, and follows v from t = 0 to 1. It needs no
    rewards. Lipman et al. 2023, "Flow Matching for Generative Modeling".
    """

    purpose: ClassVar[str] = "Copies demonstrations that do a task in several ways, without averaging them."
    takes_chunks: ClassVar[bool] = True
    needs: ClassVar[frozenset[str]] = frozenset()
    # It ignores rewards. A ClassVar removes the inherited field from its settings.
    discount: ClassVar[float] = 1.0  # type: ignore[misc]

    flow_steps: PositiveInt = 10
    """Euler steps from the noise to an action. With 1, the policy is the mean action."""

    def for_actions(self, actions: ActionLayout) -> Self:
        require_continuous(self, actions)
        return self

    def build(self, networks: Networks) -> Objective:
        return FlowBCObjective(self, networks)


def flow_matching_loss(flow: FlowNetwork, features: Tensor, batch: Batch, step: Step) -> Tensor:
    """The velocity's mean squared error [rows], at a random point on the line from noise to the recorded action."""
    actions = flow.standardize(batch["action"])
    noise = step.normal(actions.shape[1])
    times = (step.uniform(1) + 1) / 2
    errors = flow.velocity(features, noise + times * (actions - noise), times) - (actions - noise)
    return (errors.square() * recorded_elements(batch)).mean(dim=1)


class FlowBCObjective(Objective):
    policy: FlowNetwork

    def __init__(self, settings: FlowBC, networks: Networks) -> None:
        super().__init__()
        self.policy = networks.flow_policy(settings.flow_steps)

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        return {"flow": Loss(flow_matching_loss(self.policy, self.policy.trunk(batch["obs"]), batch, step))}
