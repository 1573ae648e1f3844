"""The networks that algorithms are made of. Each takes a batch's observation entry as it is."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import History
from offline_rl.episodes.spaces import Space, map_values
from offline_rl.models.attention import AttentionMemory
from offline_rl.models.distributions import ActionDistribution, per_choice
from offline_rl.models.encoders import make_encoder
from offline_rl.models.lstm import LSTMMemory
from offline_rl.models.settings import LSTMSettings, ModelSettings

_LOG_STD_RANGE = (-5.0, 2.0)


class Trunk(nn.Module):
    """The encoder and the memory: observations to [rows, size]."""

    def __init__(self, space: Space, settings: ModelSettings) -> None:
        super().__init__()
        self.encoder, self.size = make_encoder(space, settings.encoder)
        self.memory: LSTMMemory | AttentionMemory | None = None
        if (memory := settings.memory) is not None:
            self.embedding = nn.Linear(self.size, memory.size)
            self.memory = LSTMMemory(memory) if isinstance(memory, LSTMSettings) else AttentionMemory(memory)
            # The present step's features also bypass the memory, which then need only learn what they lack.
            self.size += memory.size

    def forward(self, observations: Any) -> Tensor:
        if self.memory is None:
            features: Tensor = self.encoder(observations)
            return features
        assert isinstance(observations, History)
        features = self.encoder(map_values(lambda leaf: leaf.flatten(0, 1), observations.values))
        features = features.reshape(*observations.mask.shape, -1)
        recalled = self.memory(self.embedding(features), observations.mask, observations.at)
        return torch.cat([features.take_along_dim(observations.at[..., None], dim=1), recalled], dim=2).flatten(0, 1)

    def step(self, observations: Any, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """As `forward`, for one live step of each trajectory."""
        features = self.encoder(observations)
        if self.memory is None or state is None:
            return features, None
        recalled, state = self.memory.step(self.embedding(features), state)
        return torch.cat([features, recalled], dim=1), state


class Perceptron(nn.Module):
    """ReLU layers, then a linear one that stays in float32 at any precision."""

    def __init__(self, sizes: Sequence[int], outputs: int) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(sizes))
        self.output = nn.Linear(sizes[-1], outputs)

    def forward(self, values: Tensor) -> Tensor:
        for layer in self.hidden:
            values = layer(values).relu_()
        with nullcontext() if values.dtype == torch.float32 else torch.autocast(values.device.type, enabled=False):
            outputs: Tensor = self.output(values.float())
        return outputs


class PolicyNetwork(nn.Module):
    """Observations to a distribution over actions.

    A squashed policy keeps real numbers within [-1, 1] by tanh, with a spread that depends on the state. A plain one
    has one learned spread per dimension, so that fitting its mean is least squares.
    """

    def __init__(self, space: Space, layout: ActionLayout, settings: ModelSettings, squashed: bool) -> None:
        super().__init__()
        self.layout, self.squashed = layout, squashed
        self.trunk = Trunk(space, settings)
        self._widths = [sum(layout.choices), layout.dimensions, layout.dimensions * squashed]
        self.head = Perceptron([self.trunk.size, *settings.hidden], sum(self._widths))
        self.log_std = nn.Parameter(torch.zeros(layout.dimensions)) if layout.dimensions and not squashed else None

    def forward(self, observations: Any, action_mask: Tensor | None = None) -> ActionDistribution:
        return self.distribution(self.trunk(observations), action_mask)

    def distribution(self, features: Tensor, action_mask: Tensor | None) -> ActionDistribution:
        outputs = self.head(features)
        if not self.layout.dimensions:
            return ActionDistribution(
                self.layout, per_choice(outputs, self.layout.choices, action_mask), None, None, False
            )
        scores, mean, log_std = outputs.split(self._widths, dim=1)
        logits = per_choice(scores, self.layout.choices, action_mask) if self.layout.choices else None
        log_std = log_std if self.log_std is None else self.log_std.expand_as(mean)
        return ActionDistribution(self.layout, logits, mean, log_std.clamp(*_LOG_STD_RANGE), self.squashed)


class ValueNetwork(nn.Module):
    """Observations to one number per row."""

    def __init__(self, space: Space, settings: ModelSettings) -> None:
        super().__init__()
        self.trunk = Trunk(space, settings)
        self.head = Perceptron([self.trunk.size, *settings.hidden], 1)

    def forward(self, observations: Any) -> Tensor:
        values: Tensor = self.head(self.trunk(observations)).squeeze(1)
        return values


class _Critic(nn.Module):
    def __init__(self, features: int, dimensions: int, hidden: Sequence[int]) -> None:
        super().__init__()
        self.first = nn.Linear(features + dimensions, hidden[0])
        self.rest = Perceptron(hidden, 1)

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        # The state's share of the first layer is computed once, not once per action.
        for_state, for_action = self.first.weight.split([features.shape[1], actions.shape[2]], dim=1)
        state_share = nn.functional.linear(features, for_state, self.first.bias)
        first = (nn.functional.linear(actions, for_action) + state_share[:, None]).relu_()
        values: Tensor = self.rest(first.flatten(0, 1)).view(actions.shape[:2])
        return values


class Critics(nn.Module):
    """Q-functions of continuous actions. They share a trunk, and have a head each."""

    def __init__(self, space: Space, layout: ActionLayout, settings: ModelSettings, count: int) -> None:
        super().__init__()
        self.trunk = Trunk(space, settings)
        self.heads = nn.ModuleList(_Critic(self.trunk.size, layout.dimensions, settings.hidden) for _ in range(count))

    def forward(self, observations: Any, actions: Tensor) -> Tensor:
        """[critics, rows] for actions [rows, dimensions]; [critics, rows, samples] for [rows, samples, dimensions]."""
        return self.score(self.trunk(observations), actions)

    def score(self, features: Tensor, actions: Tensor) -> Tensor:
        """As `forward`, from the trunk's features."""
        if actions.ndim == 2:
            return self.score(features, actions[:, None]).squeeze(2)
        return torch.stack([head(features, actions) for head in self.heads])


@dataclass(frozen=True)
class Networks:
    """Makes networks for one module, as the job's `model` section describes them."""

    observation_space: Space
    actions: ActionLayout
    settings: ModelSettings

    def policy(self, *, squashed: bool = False) -> PolicyNetwork:
        return PolicyNetwork(self.observation_space, self.actions, self.settings, squashed)

    def value(self) -> ValueNetwork:
        return ValueNetwork(self.observation_space, self.settings)

    def critics(self, count: int = 2) -> Critics:
        return Critics(self.observation_space, self.actions, self.settings, count)
