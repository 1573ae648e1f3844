"""Tells the states that a log has seen from those that it has not."""

import torch
from torch import Tensor, nn

_PROTOTYPES, _NEIGHBOURS, _CALIBRATION_ROWS = 1024, 8, 8192
_FEATURES_AT_FULL_TAIL = 5
_ROUNDING = 1e-3


class SeenStates(nn.Module):
    """A state is outside the log if one feature is beyond the log's range, or if all are far from the logged states.

    The range finds one drifting feature among many. The distance finds combinations that never occurred.
    """

    mean: Tensor
    deviation: Tensor
    low: Tensor
    high: Tensor
    prototypes: Tensor
    radius: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("deviation", torch.ones(size))
        for name in ("mean", "low", "high"):
            self.register_buffer(name, torch.zeros(size))
        self.register_buffer("prototypes", torch.zeros(_PROTOTYPES, size))
        self.register_buffer("radius", torch.zeros(()))

    def fit(self, features: Tensor, rare: float, generator: torch.Generator) -> None:
        """`features` is [rows, size]. By each test, about the share `rare` of the log's own states is outside."""
        deviation, mean = torch.std_mean(features, dim=0, correction=0)
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(deviation > 0, deviation, 1))
        states = self.standardize(features)
        tail = rare / 2 * min(1, _FEATURES_AT_FULL_TAIL / states.shape[1])
        ordered, cut = states.sort(dim=0).values, int(tail * len(states))
        self.low.copy_(ordered[cut] - _ROUNDING)
        self.high.copy_(ordered[-1 - cut] + _ROUNDING)
        # The radius is measured on other rows than the prototypes, each of which is its own nearest neighbour.
        first, second = states[torch.randperm(len(states), generator=generator)].tensor_split(2)
        self.prototypes.copy_(first[torch.arange(_PROTOTYPES) % len(first)])
        others = second[:_CALIBRATION_ROWS] if len(second) else first
        self.radius.copy_(self._squared_distance(others).quantile(1 - rare) + _ROUNDING)

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation

    def _squared_distance(self, states: Tensor) -> Tensor:
        """[rows]: the mean over the nearest prototypes."""
        cross = self.prototypes.square().sum(dim=1) - 2 * states @ self.prototypes.T
        return cross.topk(_NEIGHBOURS, dim=1, largest=False).values.mean(dim=1) + states.square().sum(dim=1)

    def outside(self, features: Tensor) -> Tensor:
        """bool [rows]."""
        states = self.standardize(features)
        beyond = torch.maximum(self.low - states, states - self.high).amax(dim=1) > 0
        return beyond | (self._squared_distance(states) > self.radius)
