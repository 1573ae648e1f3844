"""Policy, value and critic networks. Each takes a batch's observation entry directly."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_chunk import SINGLE_ACTION, ActionChunk
from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.connectors.batch import History
from offline_rl.episodes.spaces import Space, map_values
from offline_rl.models.attention import AttentionMemory
from offline_rl.models.distributions import ActionDistribution, ImplicitDistribution, per_choice
from offline_rl.models.encoders import make_encoder
from offline_rl.models.lstm import LSTMMemory
from offline_rl.models.mlp import MLP
from offline_rl.models.settings import LSTMSettings, ModelSettings

_LOG_STD_RANGE = (-5.0, 2.0)
_DETERMINISTIC_STD = 0.1
BELOW_ONE = 1 - 1e-6
MIN_ACTION_STD = 0.01
"""A flow can still learn to move an action that was constant in the data that it began with."""
_TIME_SCALE = math.sqrt(3)
"""Gives uniform times the variance of a flow's other inputs, 1."""
_MAX_REPEATED_FEATURES = 64
"""Up to this many features, repeating them for each action is cheaper than splitting the first layer's matmul."""


class Trunk(nn.Module):
    """The encoder and the memory: observations to [rows, size]."""

    def __init__(self, space: Space, settings: ModelSettings) -> None:
        super().__init__()
        self.encoder, self.size = make_encoder(space, settings.encoder, settings.one_hot_limit)
        self.memory: LSTMMemory | AttentionMemory | None = None
        memory = settings.memory
        if memory is not None:
            self.embedding = nn.Linear(self.size, memory.size)
            self.memory = LSTMMemory(memory) if isinstance(memory, LSTMSettings) else AttentionMemory(memory)
            # The current step's features skip the memory too, so that it need only learn what they lack.
            self.size += memory.size

    def forward(self, observations: Any) -> Tensor:
        if self.memory is None:
            features: Tensor = self.encoder(observations)
            return features
        assert isinstance(observations, History)
        features = self.encoder(map_values(lambda leaf: leaf.flatten(0, 1), observations.values))
        features = features.reshape(*observations.mask.shape, -1)
        memory_output = self.memory(self.embedding(features), observations.mask, observations.at)
        return torch.cat([features.take_along_dim(observations.at[..., None], dim=1), memory_output], dim=2).flatten(
            0, 1
        )

    def step(self, observations: Any, state: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """As `forward`, for one live step of each trajectory."""
        features = self.encoder(observations)
        if self.memory is None or state is None:
            return features, None
        memory_output, state = self.memory.step(self.embedding(features), state)
        return torch.cat([features, memory_output], dim=1), state


class PolicyNetwork(nn.Module):
    """Observations to a distribution over actions.

    A squashed policy maps continuous actions into [-1, 1] by tanh, and its standard deviation depends on the state.
    An unsquashed one learns one standard deviation per dimension, so that fitting its mean is least squares.

    A `rescaled` squashed policy began from one with narrower bounds, which no change of the weights before a tanh
    could keep. Its greedy action lies within `mean_range`, which starts at those bounds and is trained.
    """

    def __init__(
        self, space: Space, layout: ActionLayout, settings: ModelSettings, squashed: bool, rescaled: bool = False
    ) -> None:
        super().__init__()
        self.layout, self.squashed = layout, squashed
        self.trunk = Trunk(space, settings)
        # The head's outputs are logits, means and log standard deviations.
        self._output_sizes = [sum(layout.choices), layout.dimensions, layout.dimensions if squashed else 0]
        self.head = MLP([self.trunk.size, *settings.hidden], sum(self._output_sizes))
        self.log_std = nn.Parameter(torch.zeros(layout.dimensions)) if layout.dimensions and not squashed else None
        ends = torch.tensor([[-1.0], [1.0]]).repeat(1, layout.dimensions)
        self.mean_range = nn.Parameter(ends) if squashed and rescaled else None

    def forward(
        self, observations: Any, action_mask: Tensor | None = None, dropout_masks: Sequence[Tensor] = ()
    ) -> ActionDistribution:
        return self.distribution(self.trunk(observations), action_mask, dropout_masks)

    def distribution(
        self, features: Tensor, action_mask: Tensor | None, dropout_masks: Sequence[Tensor] = ()
    ) -> ActionDistribution:
        return self.from_outputs(self.head(features, dropout_masks=dropout_masks), action_mask)

    def from_outputs(self, outputs: Tensor, action_mask: Tensor | None) -> ActionDistribution:
        if not self.layout.dimensions:
            return ActionDistribution(
                self.layout, per_choice(outputs, self.layout.choices, action_mask), None, None, squashed=False
            )
        if self.log_std is not None and not self.layout.choices:
            log_std = self.log_std.clamp(*_LOG_STD_RANGE)[None]
            return ActionDistribution(self.layout, None, outputs, log_std, squashed=False)
        scores, mean, log_std = outputs.split(self._output_sizes, dim=1)
        logits = per_choice(scores, self.layout.choices, action_mask) if self.layout.choices else None
        if self.log_std is not None:
            log_std = self.log_std.expand_as(mean)
        if self.mean_range is not None:
            low, high = self.mean_range.clamp(-1, 1)
            mean = ((high + low) / 2 + (high - low) / 2 * mean.tanh()).clamp(-BELOW_ONE, BELOW_ONE).atanh()
        return ActionDistribution(self.layout, logits, mean, log_std.clamp(*_LOG_STD_RANGE), self.squashed)


class FlowNetwork(PolicyNetwork):
    """A policy that carries standard normal noise to an action, by `steps` Euler steps along a velocity field.

    The flow runs in standardised actions, so that the noise is of their size whatever their bounds.
    """

    action_mean: Tensor
    action_std: Tensor

    def __init__(self, space: Space, layout: ActionLayout, settings: ModelSettings, steps: int) -> None:
        super().__init__(space, layout, settings, squashed=False)
        self.steps = steps
        # In place of the Gaussian, the head gives the velocity from the features, the position and the time.
        self.head = MLP([self.trunk.size + layout.dimensions + 1, *settings.hidden], layout.dimensions)
        self.log_std = None
        self.register_buffer("action_mean", torch.zeros(layout.dimensions))
        self.register_buffer("action_std", torch.ones(layout.dimensions))

    def set_action_moments(self, mean: Tensor, deviation: Tensor) -> None:
        self.action_mean.copy_(mean)
        self.action_std.copy_(deviation.clamp(min=MIN_ACTION_STD))

    def standardize(self, actions: Tensor) -> Tensor:
        return (actions - self.action_mean) / self.action_std

    def velocity(self, features: Tensor, positions: Tensor, times: Tensor) -> Tensor:
        """[rows, dimensions], at standardised positions of that shape and times [rows, 1] from 0 to 1."""
        velocities: Tensor = self.head(torch.cat([features, positions, _TIME_SCALE * (2 * times - 1)], dim=1))
        return velocities

    def generate(self, features: Tensor, noise: Tensor) -> Tensor:
        """Packed actions, not clipped, from the trunk's features and noise [rows, dimensions]."""
        positions = noise
        for step in range(self.steps):
            times = torch.full_like(noise[:, :1], step / self.steps)
            positions = positions + self.velocity(features, positions, times) / self.steps
        return self.action_mean + self.action_std * positions

    def distribution(
        self, features: Tensor, action_mask: Tensor | None, dropout_masks: Sequence[Tensor] = ()
    ) -> ActionDistribution:
        return ImplicitDistribution(self.layout, features, self.generate)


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
        """Q-values [rows, samples] for actions [rows, samples, width]."""
        if actions.shape[1] == 1 or features.shape[1] <= _MAX_REPEATED_FEATURES:
            inputs = torch.cat([features[:, None].expand(-1, actions.shape[1], -1), actions], dim=2)
            return self.forward(inputs.flatten(0, 1)).view(actions.shape[:2])
        # With many features, their term of the first layer is computed once per state, not once per action.
        layer = cast(nn.Linear, self.hidden[0])
        state_weight, action_weight = layer.weight.split([features.shape[1], actions.shape[2]], dim=1)
        hidden = nn.functional.linear(actions, action_weight)
        hidden = hidden + nn.functional.linear(features, state_weight, layer.bias)[:, None]
        return self.forward(hidden.relu_().flatten(0, 1), skip_first=True).view(actions.shape[:2])


class Critics(nn.Module):
    """Q-functions that take the action as an input, with choices one-hot. They share a trunk, and have a head each."""

    def __init__(
        self, space: Space, layout: ActionLayout, settings: ModelSettings, count: int, normalised: bool
    ) -> None:
        super().__init__()
        self.trunk = Trunk(space, settings)
        self.layout = layout
        sizes = [self.trunk.size + sum(layout.choices) + layout.dimensions, *settings.hidden]
        self.heads = nn.ModuleList(_Critic(sizes, 1, normalised=normalised) for _ in range(count))

    def forward(self, observations: Any, actions: Tensor) -> Tensor:
        """Q-values [critics, rows] for packed actions, or [critics, rows, samples] for several actions per row."""
        return self.score(self.trunk(observations), actions)

    def score(self, features: Tensor, actions: Tensor, count: int | None = None) -> Tensor:
        """As `forward`, from the trunk's features. With `count`, only the first `count` critics are evaluated."""
        if self.layout.choices:
            choices, continuous = self.layout.split(actions)
            one_hots = [
                choices[..., index, None] == torch.arange(size, device=actions.device)
                for index, size in enumerate(self.layout.choices)
            ]
            actions = torch.cat([*one_hots, continuous.float()], -1)
        heads = cast(list[_Critic], [*self.heads][:count])
        if actions.ndim == 3:
            return torch.stack([head.score(features, actions) for head in heads])
        inputs = torch.cat([features, actions], dim=1)
        return torch.cat([head.forward(inputs) for head in heads], dim=1).t()


@dataclass(frozen=True)
class Networks:
    """Makes networks for one module, as the job's `model` section describes them."""

    observation_space: Space
    actions: ActionLayout
    """Those of one step."""
    settings: ModelSettings
    rescaled: bool = False
    """Whether the policy will start from one that had narrower action bounds."""
    chunk: ActionChunk = SINGLE_ACTION
    """A policy puts out all the actions of a chunk. Critics take those that are executed."""

    def policy(self, *, squashed: bool = False) -> PolicyNetwork:
        layout = self.actions.repeated(self.chunk.length)
        return PolicyNetwork(self.observation_space, layout, self.settings, squashed, self.rescaled)

    def flow_policy(self, steps: int) -> FlowNetwork:
        return FlowNetwork(self.observation_space, self.actions.repeated(self.chunk.length), self.settings, steps)

    def deterministic_policy(self) -> PolicyNetwork:
        """A squashed policy of which only `greedy()` is trained. Sampling from it adds a little fixed noise."""
        policy = self.policy(squashed=True)
        with torch.no_grad():
            policy.head.output.weight[-policy.layout.dimensions :] = 0
            policy.head.output.bias[-policy.layout.dimensions :] = math.log(_DETERMINISTIC_STD)
        return policy

    def value(self) -> ValueNetwork:
        return ValueNetwork(self.observation_space, self.settings)

    def critics(self, count: int = 2, *, normalised: bool = False) -> Critics:
        layout = self.actions.repeated(self.chunk.executed)
        return Critics(self.observation_space, layout, self.settings, count, normalised)
