"""The networks that algorithms are made of. Each takes a batch's observation entry as it is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import History
from offline_rl.episodes.spaces import Space, map_values
from offline_rl.models.attention import AttentionMemory
from offline_rl.models.distributions import ActionDistribution, per_choice
from offline_rl.models.encoders import make_encoder
from offline_rl.models.lstm import LSTMMemory
from offline_rl.models.mlp import MLP
from offline_rl.models.settings import LSTMSettings, ModelSettings

_LOG_STD_RANGE = (-5.0, 2.0)
_DETERMINISTIC_SPREAD = 0.1
_NARROW = 64
"""Up to this many features, repeating them for each action costs less than adding up two products."""


class Trunk(nn.Module):
    """The encoder and the memory: observations to [rows, size]."""

    def __init__(self, space: Space, settings: ModelSettings) -> None:
        super().__init__()
        self.encoder, self.size = make_encoder(space, settings.encoder, settings.one_hot_limit)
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
        self.head = MLP([self.trunk.size, *settings.hidden], sum(self._widths))
        self.log_std = nn.Parameter(torch.zeros(layout.dimensions)) if layout.dimensions and not squashed else None

    def forward(
        self, observations: Any, action_mask: Tensor | None = None, kept: Sequence[Tensor] = ()
    ) -> ActionDistribution:
        return self.distribution(self.trunk(observations), action_mask, kept)

    def distribution(
        self, features: Tensor, action_mask: Tensor | None, kept: Sequence[Tensor] = ()
    ) -> ActionDistribution:
        outputs = self.head(features, kept=kept)
        if not self.layout.dimensions:
            return ActionDistribution(
                self.layout, per_choice(outputs, self.layout.choices, action_mask), None, None, False
            )
        if self.log_std is not None and not self.layout.choices:
            return ActionDistribution(self.layout, None, outputs, self.log_std.clamp(*_LOG_STD_RANGE)[None], False)
        scores, mean, log_std = outputs.split(self._widths, dim=1)
        logits = per_choice(scores, self.layout.choices, action_mask) if self.layout.choices else None
        log_std = log_std if self.log_std is None else self.log_std.expand_as(mean)
        return ActionDistribution(self.layout, logits, mean, log_std.clamp(*_LOG_STD_RANGE), self.squashed)


class ValueNetwork(nn.Module):
    """Observations to one number per row."""

    def __init__(self, space: Space, settings: ModelSettings) -> None:
        super().__init__()
        self.trunk = Trunk(space, settings)
        self.head = MLP([self.trunk.size, *settings.hidden], 1)

    def forward(self, observations: Any) -> Tensor:
        values: Tensor = self.head(self.trunk(observations)).squeeze(1)
        return values


class _Critic(MLP):
    def score(self, features: Tensor, actions: Tensor) -> Tensor:
        """[rows, samples] for actions [rows, samples, width]."""
        if actions.shape[1] == 1 or features.shape[1] <= _NARROW:
            inputs = torch.cat([features[:, None].expand(-1, actions.shape[1], -1), actions], dim=2)
            return self.forward(inputs.flatten(0, 1)).view(actions.shape[:2])
        # A wide state's share of the first layer is computed once, not once per action.
        layer = cast(nn.Linear, self.hidden[0])
        for_state, for_action = layer.weight.split([features.shape[1], actions.shape[2]], dim=1)
        first = (
            nn.functional.linear(actions, for_action) + nn.functional.linear(features, for_state, layer.bias)[:, None]
        )
        return self.forward(first.relu_().flatten(0, 1), first_done=True).view(actions.shape[:2])


class Critics(nn.Module):
    """Q-functions that take the action as an input, a choice as one-hot. They share a trunk, and have a head each."""

    def __init__(
        self, space: Space, layout: ActionLayout, settings: ModelSettings, count: int, normalised: bool
    ) -> None:
        super().__init__()
        self.trunk, self._layout = Trunk(space, settings), layout
        sizes = [self.trunk.size + sum(layout.choices) + layout.dimensions, *settings.hidden]
        self.heads = nn.ModuleList(_Critic(sizes, 1, normalised=normalised) for _ in range(count))

    def forward(self, observations: Any, actions: Tensor) -> Tensor:
        """[critics, rows] for packed actions; [critics, rows, samples] for several in each row."""
        return self.score(self.trunk(observations), actions)

    def score(self, features: Tensor, actions: Tensor, first: int | None = None) -> Tensor:
        """As `forward`, from the trunk's features, and by only the `first` so many."""
        if self._layout.choices:
            choices, numbers = self._layout.split(actions)
            values = [torch.arange(count, device=actions.device) for count in self._layout.choices]
            actions = torch.cat(
                [*(choices[..., at, None] == own for at, own in enumerate(values)), numbers.float()], -1
            )
        heads = cast(list[_Critic], [*self.heads][:first])
        if actions.ndim == 3:
            return torch.stack([head.score(features, actions) for head in heads])
        inputs = torch.cat([features, actions], dim=1)
        return torch.cat([head.forward(inputs) for head in heads], dim=1).t()


@dataclass(frozen=True)
class Networks:
    """Makes networks for one module, as the job's `model` section describes them."""

    observation_space: Space
    actions: ActionLayout
    settings: ModelSettings

    def policy(self, *, squashed: bool = False) -> PolicyNetwork:
        return PolicyNetwork(self.observation_space, self.actions, self.settings, squashed)

    def deterministic_policy(self) -> PolicyNetwork:
        """A squashed one whose `greedy()` alone is trained. Asked to sample, it adds a little noise."""
        policy = self.policy(squashed=True)
        with torch.no_grad():
            policy.head.output.weight[-self.actions.dimensions :] = 0
            policy.head.output.bias[-self.actions.dimensions :] = math.log(_DETERMINISTIC_SPREAD)
        return policy

    def value(self) -> ValueNetwork:
        return ValueNetwork(self.observation_space, self.settings)

    def critics(self, count: int = 2, *, normalised: bool = False) -> Critics:
        return Critics(self.observation_space, self.actions, self.settings, count, normalised)
