"""A model of the policy that made the log."""

import numpy as np
import torch
from torch import Tensor

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.ensemble import standardized
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_monitor import Tick
from offline_rl.evaluation.statistics import cross_fitting_splits
from offline_rl.learning.supervised import fit_clone
from offline_rl.models.behaviour_clone import BehaviourClone

_SCORES_AT_ONCE = 2**22


class BehaviourModel:
    """Two clones, each of one half of the episodes. Each is asked only about the other half."""

    def __init__(self, survey: PolicyOutputs, lengths: Array) -> None:
        self._features, self._masks = standardized(survey.steps["features"]), survey.steps.get("action_mask")
        self._logged, self._bounds = survey.steps["logged"], survey.number_bounds
        self._first_half = torch.from_numpy(np.repeat(cross_fitting_splits(len(lengths))[0], lengths))
        self._clones = [BehaviourClone(self._features.shape[1], survey.layout) for _ in range(2)]
        self._rows_at_once = max(1, _SCORES_AT_ONCE // (1 + sum(survey.layout.choices)))

    def fit(self, tick: Tick) -> None:
        """Each stops where its unseen half is predicted best, since an overconfident model makes wild weights."""
        first, second = self._clones
        data = self._features, self._logged, self._masks
        fit_clone(first, *data, self._first_half, lambda share: tick(share / 2))
        fit_clone(second, *data, ~self._first_half, lambda share: tick((1 + share) / 2))

    @torch.no_grad()
    def log_probabilities(self, actions: Tensor, *, clipped: bool = False) -> Tensor:
        """[steps], of one action per step. If `clipped`, a number at its bound has the mass beyond it."""
        bounds, chunks = self._bounds if clipped else None, []
        for rows in torch.arange(len(actions)).split(self._rows_at_once):
            inputs = self._features[rows], None if self._masks is None else self._masks[rows]
            first, second = (clone.forward(*inputs).log_prob(actions[rows], bounds) for clone in self._clones)
            chunks.append(torch.where(self._first_half[rows], second, first))
        return torch.cat(chunks)
