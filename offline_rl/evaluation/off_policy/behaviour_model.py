"""A model of the behaviour policy, which estimates propensities and support."""

import numpy as np
import torch
from torch import Tensor

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.action_gaps import POOL_ROWS, ActionGaps, sampled_rows
from offline_rl.evaluation.off_policy.mlp_ensemble import nearly_equal, standardized
from offline_rl.evaluation.off_policy.policy_outputs import PolicyOutputs
from offline_rl.evaluation.off_policy.progress_and_deadline import Tick
from offline_rl.evaluation.statistics import cross_fitting_splits
from offline_rl.learning.supervised import fit_clone
from offline_rl.models.behaviour_clone import BehaviourClone

_MAX_LOGITS_PER_CHUNK = 2**22


class BehaviourModel:
    """Two cross-fitted behaviour clones: each trains on half of the episodes, and scores only the other half."""

    def __init__(self, outputs: PolicyOutputs, lengths: Array) -> None:
        self._features = standardized(outputs.steps["features"])
        self._masks = outputs.steps.get("action_mask")
        self._logged = outputs.steps["logged"]
        self._layout = outputs.layout
        self._episodes = torch.from_numpy(np.repeat(np.arange(len(lengths)), lengths))
        self._choices, self._bounds = outputs.layout.choices, outputs.continuous_bounds
        self._first_half = torch.from_numpy(np.repeat(cross_fitting_splits(len(lengths))[0], lengths))
        self._clones = [BehaviourClone(self._features.shape[1], outputs.layout) for _ in range(2)]
        self._chunk_rows = max(1, _MAX_LOGITS_PER_CHUNK // (1 + sum(outputs.layout.choices)))

    def serves(self, outputs: PolicyOutputs) -> bool:
        """Whether another policy's outputs on the same episodes would give this same model."""
        return (
            self._choices == outputs.layout.choices
            and nearly_equal(self._logged, outputs.steps["logged"])
            and nearly_equal(self._features, standardized(outputs.steps["features"]))
        )

    def fit(self, tick: Tick, device: torch.device) -> None:
        """Each clone stops early on its held-out half, since overconfident propensities give extreme weights."""
        first, second = self._clones
        data = self._features, self._logged, self._masks
        fit_clone(first, *data, self._first_half, lambda share: tick(share / 2), device)
        fit_clone(second, *data, ~self._first_half, lambda share: tick((1 + share) / 2), device)

    @torch.no_grad()
    def log_probabilities(self, actions: Tensor, *, clipped: bool = False) -> Tensor:
        """[steps], for one action per step. If `clipped`, an action at its bound gets all the mass beyond it."""
        bounds = self._bounds if clipped else None
        chunks = []
        for rows in torch.arange(len(actions)).split(self._chunk_rows):
            inputs = self._features[rows], None if self._masks is None else self._masks[rows]
            first, second = (clone.forward(*inputs).log_prob(actions[rows], bounds) for clone in self._clones)
            chunks.append(torch.where(self._first_half[rows], second, first))
        return torch.cat(chunks)

    @torch.no_grad()
    def share_in_gaps(self, actions: Tensor) -> float:
        """For one action per step, the share that lies between the modes of the logged actions."""
        if not self._layout.dimensions:
            return 0.0
        rows = sampled_rows(len(actions), POOL_ROWS)
        features, masks = self._features[rows], None if self._masks is None else self._masks[rows]
        first, second = (self._layout.split(clone.forward(features, masks).greedy())[1] for clone in self._clones)
        means = torch.where(self._first_half[rows, None], second, first)
        logged, taken = (self._layout.split(values[rows])[1] for values in (self._logged, actions))
        gaps = ActionGaps(features, logged, means, self._episodes[rows])
        return gaps.share(features, taken - means, self._episodes[rows])
