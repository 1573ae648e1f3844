"""Finds continuous actions that fall between the modes of the behaviour policy, where a Gaussian has its peak."""

import torch
from torch import Tensor

POOL_ROWS = 8192
_TESTED_ROWS = 1024
_NEIGHBOURS = 48
_MIN_MODE = 5
"""How many neighbours make a mode. Fewer may be exploration or outliers."""
_MIN_DISTANCE = 0.3
"""In standard deviations of the actions. Models can interpolate across less, such as between rounded setpoints."""
_USUAL_QUANTILE, _TIMES_USUAL = 0.95, 1.5


def sampled_rows(count: int, most: int) -> Tensor:
    """Always the same ones, so that the check leaves the estimators' random numbers alone."""
    return torch.randperm(count, generator=torch.Generator().manual_seed(0))[:most]


class ActionGaps:
    """A nearest-neighbour test of each action dimension: similar states have values on both sides, but none near.

    Actions are given as residuals from a behaviour clone's mean, which takes out how they vary among those states.
    """

    def __init__(self, states: Tensor, actions: Tensor, means: Tensor, episodes: Tensor) -> None:
        """Each has a row per logged step, for a sample of `POOL_ROWS`. `episodes` has the number of each step's."""
        deviation = actions.std(dim=0, correction=0)
        self._scale = torch.where(deviation > 0, deviation, 1)
        self._states, self._residuals, self._episodes = states, actions - means, episodes
        distances, _ = self._measure(states, self._residuals, episodes)
        self._max_distance = (_TIMES_USUAL * distances.quantile(_USUAL_QUANTILE, dim=0)).clamp(min=_MIN_DISTANCE)

    def share(self, states: Tensor, residuals: Tensor, episodes: Tensor | None = None) -> float:
        """The share of these actions that lie in a gap. Give `episodes` if the states are logged ones."""
        if len(self._states) < _NEIGHBOURS or not len(states):
            return 0.0
        distances, fewer = self._measure(states, residuals, episodes)
        return float(((distances > self._max_distance) & (fewer >= _MIN_MODE)).any(dim=1).float().mean())

    def _measure(self, states: Tensor, residuals: Tensor, episodes: Tensor | None) -> tuple[Tensor, Tensor]:
        """For a sample, [rows, dimensions]: the distance to the neighbours' values, and how few lie on one side."""
        rows = sampled_rows(len(states), _TESTED_ROWS)
        state_distances = torch.cdist(states[rows], self._states)
        if episodes is not None:
            # An episode's adjacent steps are alike, and would make every logged action look well supported.
            state_distances[episodes[rows, None] == self._episodes] = torch.inf
        neighbours = state_distances.topk(min(_NEIGHBOURS, len(self._states)), largest=False).indices
        offsets = (self._residuals[neighbours] - residuals[rows, None]) / self._scale
        # The second nearest, since one stray action does not fill a gap.
        distances = offsets.abs().kthvalue(min(2, offsets.shape[1]), dim=1).values
        return distances, torch.minimum((offsets < 0).sum(dim=1), (offsets > 0).sum(dim=1))
