"""Out-of-distribution detection: whether a state lies outside those in the log."""

import torch
from torch import Tensor, nn

_PROTOTYPES = 1024
_NEIGHBOURS = 8
_CALIBRATION_ROWS = 8192
_FEATURES_AT_FULL_TAIL = 5
"""With more features, the quantile that bounds each one's range shrinks in proportion, to keep false alarms rare."""
_TOLERANCE = 1e-3


class SeenStates(nn.Module):
    """A state is outside the log if any feature is out of the logged range, or if its nearest neighbours are far away.

    The range test finds one drifting feature among many. The distance test finds combinations that never occurred.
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

    def fit(self, features: Tensor, outlier_fraction: float, generator: torch.Generator) -> None:
        """`features` is [rows, size]. Each test is calibrated to flag about `outlier_fraction` of these states."""
        deviation, mean = torch.std_mean(features, dim=0, correction=0)
        self.mean.copy_(mean)
        self.deviation.copy_(torch.where(deviation > 0, deviation, 1))
        states = self.standardize(features)
        tail = outlier_fraction / 2 * min(1, _FEATURES_AT_FULL_TAIL / states.shape[1])
        ordered = states.sort(dim=0).values
        tail_rows = int(tail * len(states))
        self.low.copy_(ordered[tail_rows] - _TOLERANCE)
        self.high.copy_(ordered[-1 - tail_rows] + _TOLERANCE)
        # The radius is calibrated on held-out rows, since a prototype is its own nearest neighbour.
        candidates, held_out = states[torch.randperm(len(states), generator=generator)].tensor_split(2)
        self.prototypes.copy_(candidates[torch.arange(_PROTOTYPES) % len(candidates)])
        calibration = held_out[:_CALIBRATION_ROWS] if len(held_out) else candidates
        self.radius.copy_(self._squared_distance(calibration).quantile(1 - outlier_fraction) + _TOLERANCE)

    def standardize(self, features: Tensor) -> Tensor:
        return (features - self.mean) / self.deviation

    def _squared_distance(self, states: Tensor) -> Tensor:
        """The mean squared distance to the nearest prototypes, [rows]."""
        cross = self.prototypes.square().sum(dim=1) - 2 * states @ self.prototypes.T
        return cross.topk(_NEIGHBOURS, dim=1, largest=False).values.mean(dim=1) + states.square().sum(dim=1)

    def outside(self, features: Tensor) -> Tensor:
        """Which states are outside the log, bool [rows]."""
        states = self.standardize(features)
        out_of_range = torch.maximum(self.low - states, states - self.high).amax(dim=1) > 0
        return out_of_range | (self._squared_distance(states) > self.radius)
