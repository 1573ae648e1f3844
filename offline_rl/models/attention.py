"""Memory as a gated Transformer-XL (Parisotto et al. 2020, "Stabilizing Transformers for Reinforcement Learning")."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from offline_rl.models.settings import AttentionSettings

_GATE_BIAS = 2.0
"""Gates start nearly closed, so that a new layer passes its input through."""


class _Gate(nn.Module):
    """A GRU-style gate in place of a residual connection."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.from_update = nn.Linear(size, 3 * size)
        self.from_stream = nn.Linear(size, 2 * size, bias=False)
        self.from_reset_stream = nn.Linear(size, size, bias=False)

    def forward(self, stream: Tensor, update: Tensor) -> Tensor:
        reset, opening, candidate = self.from_update(update.relu()).chunk(3, dim=-1)
        stream_reset, stream_opening = self.from_stream(stream).chunk(2, dim=-1)
        candidate = torch.tanh(candidate + self.from_reset_stream(torch.sigmoid(reset + stream_reset) * stream))
        gated: Tensor = stream + torch.sigmoid(opening + stream_opening - _GATE_BIAS) * (candidate - stream)
        return gated


class _Layer(nn.Module):
    distances: Tensor

    def __init__(self, settings: AttentionSettings) -> None:
        super().__init__()
        size, self.heads, self.context = settings.size, settings.heads, settings.context
        self.attention_norm, self.feed_norm = nn.LayerNorm(size), nn.LayerNorm(size)
        self.query, self.key_value = nn.Linear(size, size, bias=False), nn.Linear(size, 2 * size, bias=False)
        self.position, self.merge = nn.Linear(2 * size, size, bias=False), nn.Linear(size, size)
        self.content_bias = nn.Parameter(torch.zeros(self.heads, 1, size // self.heads))
        self.position_bias = nn.Parameter(torch.zeros(self.heads, 1, size // self.heads))
        self.feed = nn.Sequential(nn.Linear(size, 2 * size), nn.ReLU(), nn.Linear(2 * size, size))
        self.attention_gate, self.feed_gate = _Gate(size), _Gate(size)
        angles = torch.arange(self.context + 1)[:, None] * torch.logspace(0, -3, size)
        self.register_buffer("distances", torch.cat([angles.sin(), angles.cos()], dim=1), persistent=False)

    def remember(self, inputs: Tensor) -> Tensor:
        """The keys and values by which later steps attend to these: [..., 2 * size]."""
        keys_and_values: Tensor = self.key_value(self.attention_norm(inputs))
        return keys_and_values

    def forward(self, inputs: Tensor, remembered: Tensor, exists: Tensor) -> Tensor:
        """`inputs` [n, steps, size] are the last steps of `remembered` and `exists`, [n, context + steps, ...]."""
        steps = inputs.shape[1]
        queries = self._by_head(self.query(self.attention_norm(inputs)))
        keys, values = (self._by_head(half) for half in remembered.chunk(2, dim=-1))
        positions = torch.arange(self.context + steps, device=inputs.device)
        distance = positions[self.context :, None] - positions
        by_distance = (queries + self.position_bias) @ self._by_head(self.position(self.distances)[None]).mT
        relative = by_distance.gather(-1, distance.clamp(0, self.context).expand(inputs.shape[0], self.heads, -1, -1))
        scores = ((queries + self.content_bias) @ keys.mT + relative) / math.sqrt(queries.shape[-1])
        # A step always sees itself, so that padding does not attend to nothing.
        visible = ((distance > 0) & (distance <= self.context) & exists[:, None, None]) | (distance == 0)
        attended = scores.masked_fill(~visible, -math.inf).softmax(dim=-1) @ values
        stream = self.attention_gate(inputs, self.merge(attended.transpose(1, 2).flatten(2)))
        outputs: Tensor = self.feed_gate(stream, self.feed(self.feed_norm(stream)))
        return outputs

    def _by_head(self, values: Tensor) -> Tensor:
        by_head: Tensor = values.unflatten(-1, (self.heads, -1)).transpose(1, 2)
        return by_head


class AttentionMemory(nn.Module):
    """Each layer attends to the present step and the `context` before it, by content and by distance."""

    def __init__(self, settings: AttentionSettings) -> None:
        super().__init__()
        self.context = settings.context
        self.layers = nn.ModuleList(_Layer(settings) for _ in range(settings.layers))
        self.state_shape = (settings.layers, settings.context, 2 * settings.size + 1)
        """Per layer and remembered step: its key, its value, and whether it exists."""

    def forward(self, inputs: Tensor, mask: Tensor, at: Tensor) -> Tensor:
        """All steps in one pass. Each layer uses up `context` steps of the burn-in."""
        for layer in cast(list[_Layer], self.layers):
            inputs = layer(inputs[:, self.context :], layer.remember(inputs), mask)
            mask, at = mask[:, self.context :], at - self.context
        return inputs.take_along_dim(at[..., None], dim=1)

    def step(self, inputs: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """One step for [rows, size], with a state [rows, *state_shape] that starts as zeros."""
        inputs, after = inputs[:, None], []
        for layer, earlier in zip(cast(list[_Layer], self.layers), state.unbind(1), strict=True):
            known = torch.cat([earlier, nn.functional.pad(layer.remember(inputs), (0, 1), value=1)], dim=1)
            inputs = layer(inputs, known[..., :-1], known[..., -1] > 0)
            after.append(known[:, 1:])
        return inputs[:, 0], torch.stack(after, dim=1)
