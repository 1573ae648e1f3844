"""Outside the states that a running log has seen, a policy does as a clone of the log would."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import History
from offline_rl.connectors.features import as_vector, is_image, vector_size
from offline_rl.episodes.spaces import Leaf, Space, leaves, to_leaves
from offline_rl.models.clone import Clone
from offline_rl.models.distributions import ActionDistribution
from offline_rl.models.seen_states import SeenStates


@dataclass(frozen=True)
class SwitchedDistribution:
    """The clone's distribution in the rows that are `outside`, and the learned one in the others."""

    outside: Tensor
    clone: ActionDistribution
    learned: ActionDistribution

    def _pick(self, of_clone: Tensor, of_learned: Tensor) -> Tensor:
        return torch.where(self.outside if of_clone.ndim == 1 else self.outside[:, None], of_clone, of_learned)

    def greedy(self) -> Tensor:
        return self._pick(self.clone.greedy(), self.learned.greedy())

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probabilities = map(self._pick, self.clone.sample(noise), self.learned.sample(noise))
        return actions, log_probabilities

    def log_prob(self, actions: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        return self._pick(self.clone.log_prob(actions, bounds), self.learned.log_prob(actions, bounds))


def vector_leaves(space: Space) -> dict[str, Leaf]:
    """The parts of an observation by which a state is recognised: all but images."""
    return {name: leaf for name, leaf in leaves(space, "obs").items() if not is_image(leaf)}


class Fallback(nn.Module):
    """It sees the present step as the input pieces leave it, and has no memory."""

    def __init__(self, space: Space, layout: ActionLayout) -> None:
        super().__init__()
        self._space, self._leaves = space, vector_leaves(space)
        size = sum(map(vector_size, self._leaves.values()))
        self.seen, self.clone = SeenStates(size), Clone(size, layout)

    def features(self, observations: Any) -> Tensor:
        """[rows, size], from a batch's observation entry."""
        values = observations.values if isinstance(observations, History) else observations
        tensors = to_leaves(self._space, values, "obs")
        features = torch.cat([as_vector(leaf, tensors[name]) for name, leaf in self._leaves.items()], dim=-1).float()
        if isinstance(observations, History):
            return features.take_along_dim(observations.at[..., None], dim=1).flatten(0, 1)
        return features

    def forward(
        self, observations: Any, action_mask: Tensor | None, learned: ActionDistribution
    ) -> SwitchedDistribution:
        features = self.features(observations)
        clone = self.clone(self.seen.standardize(features), action_mask)
        return SwitchedDistribution(self.seen.outside(features), clone, learned)
