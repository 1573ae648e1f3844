"""An ensemble of small MLPs, computed with batched matrix products. Each member is fitted to half of the episodes."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.evaluation.statistics import SPLITS

MEMBERS = 2 * SPLITS
BATCH_SIZE = 128
_HIDDEN = (64, 64)
_MAX_DENSE_CHOICES = 256
"""Up to this many, computing the outputs of all choices is cheaper than gathering the weights of a few."""


class Ensemble(nn.Module):
    """Maps [members, rows, inputs] to [members, rows, outputs]. The outputs start at zero.

    If `bounded`, it uses LayerNorm and ReLU, which keeps its outputs small on out-of-distribution inputs. Otherwise it
    uses SiLU and a linear skip connection, so it is smooth and extrapolates trends.
    """

    def __init__(self, inputs: int, outputs: int, *, bounded: bool) -> None:
        super().__init__()
        sizes = list(pairwise([inputs, *_HIDDEN, outputs]))
        self.weights = nn.ParameterList(
            torch.randn(MEMBERS, fan_in, fan_out) / math.sqrt(3 * fan_in if bounded else fan_in)
            for fan_in, fan_out in sizes
        )
        self.biases = nn.ParameterList(
            torch.randn(MEMBERS, 1, fan_out) / math.sqrt(3 * fan_in) for fan_in, fan_out in sizes
        )
        self.linear = None if bounded else nn.Parameter(torch.zeros(MEMBERS, inputs, outputs))
        nn.init.zeros_(self.weights[-1])
        nn.init.zeros_(self.biases[-1])

    def _hidden(self, inputs: Tensor) -> Tensor:
        values = inputs
        for weight, bias in list(zip(self.weights, self.biases, strict=True))[:-1]:
            values = torch.baddbmm(bias, values, weight)
            if self.linear is None:
                values = nn.functional.layer_norm(values, values.shape[2:]).relu()
            else:
                values = nn.functional.silu(values)
        return values

    def forward(self, inputs: Tensor) -> Tensor:
        values = torch.baddbmm(self.biases[-1], self._hidden(inputs), self.weights[-1])
        return values if self.linear is None else torch.baddbmm(values, inputs, self.linear)

    def of_choices(self, inputs: Tensor, choices: Tensor, width: int) -> Tensor:
        """[members, rows, samples, width]: the outputs for `choices` of a bounded ensemble with `width` per choice."""
        weight, bias = self.weights[-1], self.biases[-1]
        if weight.shape[2] <= _MAX_DENSE_CHOICES * width:
            all_outputs = torch.unflatten(self.forward(inputs), 2, (-1, width))
            return all_outputs.gather(2, choices[..., None].expand(-1, -1, -1, width))
        members = torch.arange(MEMBERS, device=inputs.device)[:, None, None]
        weights, biases = (tensor.unflatten(2, (-1, width))[members, :, choices] for tensor in (weight, bias))
        return torch.einsum("mrh,mrshw->mrsw", self._hidden(inputs), weights).add(biases[:, :, :, 0])


def action_vectors(layout: ActionLayout, actions: Tensor) -> Tensor:
    """Packed actions as a network's input, with choices one-hot."""
    choices, numbers = layout.split(actions)
    one_hots = [nn.functional.one_hot(choices[..., index], count) for index, count in enumerate(layout.choices)]
    return torch.cat([*one_hots, numbers.float()], dim=-1)


def nearly_equal(first: Tensor, second: Tensor) -> bool:
    """For standardised values, which two policies' pieces give alike but for rounding."""
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), atol=1e-3)


def standardized(values: Tensor) -> Tensor:
    deviation, mean = torch.std_mean(values, dim=0, correction=0)
    return (values - mean) / torch.where(deviation > 0, deviation, 1)
