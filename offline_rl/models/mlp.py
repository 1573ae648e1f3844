"""Fully connected layers."""

from collections.abc import Sequence
from contextlib import nullcontext
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor, nn

from offline_rl.models import fused_mlp


class MLP(nn.Module):
    """ReLU layers, then a linear one that stays in float32 at any precision."""

    def __init__(self, sizes: Sequence[int], outputs: int, *, normalised: bool = False) -> None:
        super().__init__()
        self.hidden = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(sizes))
        self.norms = nn.ModuleList(map(nn.LayerNorm, sizes[1:])) if normalised else None
        self.output = nn.Linear(sizes[-1], outputs)

    def forward(self, values: Tensor, first_done: bool = False, kept: Sequence[Tensor] = ()) -> Tensor:
        """With `first_done`, `values` have been through the first layer and its ReLU.

        `kept` is for dropout: what to multiply each hidden layer's outputs by.
        """
        layers = cast(list[nn.Linear], [*self.hidden])
        if self.norms is None and not kept and fused_mlp.applies_to(values):
            return fused_mlp.forward(values, [*layers[first_done:], self.output])
        for number, layer in enumerate(layers):
            values = values if first_done and not number else layer(values).relu_()
            values = values if self.norms is None else self.norms[number](values)
            values = values * kept[number].to(values.dtype) if kept else values
        lowered = values.dtype != torch.float32 or (
            values.device.type != "meta" and torch.is_autocast_enabled(values.device.type)
        )
        with torch.autocast(values.device.type, enabled=False) if lowered else nullcontext():
            outputs: Tensor = self.output(values.float())
        return outputs
