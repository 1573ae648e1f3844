"""Memory as a gated Transformer-XL (Parisotto et al. 2020, "Stabilizing Transformers for Reinforcement Learning")."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from offline_rl.models.settings import AttentionSettings

_GATE_BIAS = 2.0
"""Gates start nearly closed, so that an untrained layer is close to the identity."""


class _Gate(nn.Module):
    """A GRU-style gate in place of a residual connection."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.from_update = nn.Linear(size, 3 * size)
        self.from_stream = nn.Linear(size, 2 * size, bias=False)
        self.from_reset_stream = nn.Linear(size, size, bias=False)

    def forward(self, stream: Tensor, update: Tensor) -> Tensor:
        reset, gate, candidate = self.from_update(update.relu()).chunk(3, dim=-1)
        stream_reset, stream_gate = self.from_stream(stream).chunk(2, dim=-1)
        candidate = torch.tanh(candidate + self.from_reset_stream(torch.sigmoid(reset + stream_reset) * stream))
        gated: Tensor = stream + torch.sigmoid(gate + stream_gate - _GATE_BIAS) * (candidate - stream)
        return gated


class _Layer(nn.Module):
    distances: Tensor
    """Sinusoidal encodings of the relative positions 0 to `context`."""

    def __init__(self, settings: AttentionSettings) -> None:
        super().__init__()
        size = settings.size
        self.heads, self.context = settings.heads, settings.context
        self.attention_norm, self.feed_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.query = nn.Linear(size, size, bias=False)
        self.key_value = nn.Linear(size, 2 * size, bias=False)
        self.position = nn.Linear(2 * size, size, bias=False)
        self.merge = nn.Linear(size, size)
        self.content_bias = nn.Parameter(torch.zeros(self.heads, 1, size // self.heads))
        self.position_bias = nn.Parameter(torch.zeros(self.heads, 1, size // self.heads))
        self.feed = nn.Sequential(nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size))
        self.attention_gate, self.feed_gate = _Gate(size), _Gate(size)
        angles = torch.arange(self.context + 1)[:, None] * torch.logspace(0, -3, size)
        self.register_buffer("distances", torch.cat([angles.sin(), angles.cos()], dim=1), persistent=False)

    def keys_and_values(self, inputs: Tensor) -> Tensor:
        """[..., size] to concatenated keys and values, [..., 2 * size]."""
        projected: Tensor = self.key_value(self.attention_norm(inputs))
        return projected

    def forward(self, inputs: Tensor, keys_and_values: Tensor, mask: Tensor) -> Tensor:
        """`inputs` [n, steps, size] are the last steps of `keys_and_values` and `mask`, [n, context + steps, ...]."""
        steps = inputs.shape[1]
        queries = self._split_heads(self.query(self.attention_norm(inputs)))
        keys, values = (self._split_heads(half) for half in keys_and_values.chunk(2, dim=-1))
        positions = torch.arange(self.context + steps, device=inputs.device)
        distance = positions[self.context :, None] - positions
        position_scores = (queries + self.position_bias) @ self._split_heads(self.position(self.distances)[None]).mT
        relative = position_scores.gather(
            -1, distance.clamp(0, self.context).expand(inputs.shape[0], self.heads, -1, -1)
        )
        scores = ((queries + self.content_bias) @ keys.mT + relative) / math.sqrt(queries.shape[-1])
        # A step always attends to itself, or the softmax of a padding step would be NaN.
        visible = ((distance > 0) & (distance <= self.context) & mask[:, None, None]) | (distance == 0)
        attended = scores.masked_fill(~visible, -math.inf).softmax(dim=-1) @ values
        stream = self.attention_gate(inputs, self.merge(attended.transpose(1, 2).flatten(2)))
        outputs: Tensor = self.feed_gate(stream, self.feed(self.feed_norm(stream)))
        return outputs

    def _split_heads(self, values: Tensor) -> Tensor:
        heads: Tensor = values.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return heads


class AttentionMemory(nn.Module):
    """Each layer attends to the current step and the `context` steps before it, by content and relative position."""

    def __init__(self, settings: AttentionSettings) -> None:
        super().__init__()
        self.context = settings.context
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))
        self.state_shape = (settings.layers, settings.context, 2 * settings.size + 1)
        """The key-value cache. Per layer and past step: its key, its value, and a flag that the step exists."""

    def forward(self, inputs: Tensor, mask: Tensor, positions: Tensor) -> Tensor:
        """The outputs at `positions`, from all steps in one pass. Each layer consumes `context` burn-in steps."""
        for layer in cast(list[_Layer], self.layers):
            inputs = layer(inputs[:, self.context :], layer.keys_and_values(inputs), mask)
            mask, positions = mask[:, self.context :], positions - self.context
        return inputs.take_along_dim(positions[..., None], dim=1)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step for [rows, size], with a state [rows, *state_shape] that starts as zeros."""
        inputs = inputs[:, None]
        next_state = []
        for layer, past in zip(cast(list[_Layer], self.layers), state.unbind(1), strict=True):
            cache = torch.cat([past, nn.functional.pad(layer.keys_and_values(inputs), (0, 1), value=1)], dim=1)
            inputs = layer(inputs, cache[..., :-1], cache[..., -1] > 0)
            next_state.append(cache[:, 1:])
        return inputs[:, 0], torch.stack(next_state, dim=1)
