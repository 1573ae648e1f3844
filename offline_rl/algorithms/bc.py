"""Behaviour cloning."""

from typing import ClassVar

from offline_rl.algorithms.base import Algorithm, Loss, Objective, Step
from offline_rl.algorithms.common import recorded_elements
from offline_rl.connectors.batch import Batch
from offline_rl.models.networks import Networks


class BC(Algorithm):
    """Imitates the recorded actions, by minimising -log π(a|s). It needs no rewards."""

    purpose: ClassVar[str] = "Copies the recorded behaviour."
    takes_chunks: ClassVar[bool] = True
    needs: ClassVar[frozenset[str]] = frozenset()
    # BC ignores rewards. A ClassVar removes the inherited field from its settings.
    discount: ClassVar[float] = 1.0  # type: ignore[misc]

    def build(self, networks: Networks) -> Objective:
        return BCObjective(networks)


class BCObjective(Objective):
    def __init__(self, networks: Networks) -> None:
        super().__init__()
        self.policy = networks.policy()

    def losses(self, batch: Batch, step: Step) -> dict[str, Loss]:
        distribution = self.policy(batch["obs"], batch.get("action_mask"))
        if "chunk_mask" not in batch:
            return {"policy": Loss(-distribution.log_prob(batch["action"]))}
        log_densities = distribution.log_densities(batch["action"]) * recorded_elements(batch)
        return {"policy": Loss(-log_densities.sum(dim=1) / batch["chunk_mask"].shape[1])}
