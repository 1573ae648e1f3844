"""The multilayer perceptron that every network's head is made of."""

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
        self.hidden = nn.ModuleList(nn.Linear(in_size, out_size) for in_size, out_size in pairwise(sizes))
        self.norms = nn.ModuleList(map(nn.LayerNorm, sizes[1:])) if normalised else None
        self.output = nn.Linear(sizes[-1], outputs)

    def forward(self, values: Tensor, skip_first: bool = False, dropout_masks: Sequence[Tensor] = ()) -> Tensor:
        """With `skip_first`, `values` are already the output of the first layer and its ReLU.

        `dropout_masks` holds a factor for the outputs of each hidden layer.
        """
        layers = cast(list[nn.Linear], [*self.hidden])
        if self.norms is None and not dropout_masks and fused_mlp.applies_to(values):
            remaining = layers[1:] if skip_first else layers
            return fused_mlp.forward(values, [*remaining, self.output])
        for index, layer in enumerate(layers):
            if index > 0 or not skip_first:
                values = layer(values).relu_()
            if self.norms is not None:
                values = self.norms[index](values)
            if dropout_masks:
                values = values * dropout_masks[index].to(values.dtype)
        low_precision = values.dtype != torch.float32 or (
            values.device.type != "meta" and torch.is_autocast_enabled(values.device.type)
        )
        with torch.autocast(values.device.type, enabled=False) if low_precision else nullcontext():
            outputs: Tensor = self.output(values.float())
        return outputs
