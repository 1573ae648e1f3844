"""In states outside a running log's distribution, the policy falls back on a clone of the behaviour policy."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors.batch import History
from offline_rl.connectors.feature_kinds import as_vector, is_embedded, is_image, vector_size
from offline_rl.connectors.module_pipelines import Connectors
from offline_rl.episodes.spaces import Leaf, leaves, to_leaves
from offline_rl.models.behaviour_clone import BehaviourClone
from offline_rl.models.distributions import ActionDistribution
from offline_rl.models.seen_states import SeenStates


@dataclass(frozen=True)
class SwitchedDistribution:
    """The clone's distribution in the rows that are `outside`, and the learned one in the others."""

    outside: Tensor
    clone: ActionDistribution
    learned: ActionDistribution

    def _select(self, from_clone: Tensor, from_learned: Tensor) -> Tensor:
        outside = self.outside if from_clone.ndim == 1 else self.outside[:, None]
        return torch.where(outside, from_clone, from_learned)

    def greedy(self) -> Tensor:
        return self._select(self.clone.greedy(), self.learned.greedy())

    def sample(self, noise: Tensor) -> tuple[Tensor, Tensor]:
        actions, log_probabilities = map(self._select, self.clone.sample(noise), self.learned.sample(noise))
        return actions, log_probabilities

    def log_prob(self, actions: Tensor, bounds: tuple[Tensor, Tensor] | None = None) -> Tensor:
        return self._select(self.clone.log_prob(actions, bounds), self.learned.log_prob(actions, bounds))


def vector_leaves(connectors: Connectors) -> dict[str, Leaf]:
    """The leaves of the network's input that the out-of-distribution test uses: not images or embedded categories."""
    observation_leaves = leaves(connectors.network_spaces.observation, "obs")
    limit = connectors.setup.one_hot_up_to
    return {
        name: leaf for name, leaf in observation_leaves.items() if not is_image(leaf) and not is_embedded(leaf, limit)
    }


class Fallback(nn.Module):
    """The out-of-distribution test and the clone. Both see only the current step, after the input pieces."""

    def __init__(self, connectors: Connectors) -> None:
        super().__init__()
        self._space = connectors.network_spaces.observation
        self._leaves = vector_leaves(connectors)
        limit = connectors.setup.one_hot_up_to
        self._embedded = {name: leaf for name, leaf in leaves(self._space, "obs").items() if is_embedded(leaf, limit)}
        self.size = sum(map(vector_size, self._leaves.values()))
        self.seen = SeenStates(self.size)
        self.clone = BehaviourClone(self.size, connectors.chunk_layout, [*self._embedded.values()])

    def features(self, observations: Any) -> Tensor:
        """Flattens a batch's observation entry. Each row is `size` features, then the embedded categories' values."""
        values = observations.values if isinstance(observations, History) else observations
        tensors = to_leaves(self._space, values, "obs")
        vectors = [as_vector(leaf, tensors[name]).float() for name, leaf in self._leaves.items()]
        vectors += [tensors[name][..., None].flatten(vectors[0].ndim - 1).float() for name in self._embedded]
        features = torch.cat(vectors, dim=-1)
        if isinstance(observations, History):
            return features.take_along_dim(observations.at[..., None], dim=1).flatten(0, 1)
        return features

    def clone_inputs(self, features: Tensor) -> Tensor:
        states = self.seen.standardize(features[:, : self.size])
        return torch.cat([states, features[:, self.size :]], dim=1) if self._embedded else states

    def forward(
        self, observations: Any, action_mask: Tensor | None, learned: ActionDistribution
    ) -> SwitchedDistribution:
        features = self.features(observations)
        clone = self.clone(self.clone_inputs(features), action_mask)
        return SwitchedDistribution(self.seen.outside(features[:, : self.size]), clone, learned)
