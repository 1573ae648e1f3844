"""Cross-fitting: each ensemble member trains on half of the episodes, so every step has members that never saw it."""

import numpy as np
import torch
from torch import Tensor

from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.mlp_ensemble import BATCH_SIZE, MEMBERS
from offline_rl.evaluation.statistics import SPLITS, cross_fitting_splits


class Folds:
    """Which ensemble member trains on which episodes and steps. Only `usable` steps are drawn."""

    def __init__(self, lengths: Array, usable: Tensor | None = None) -> None:
        self.episodes = cross_fitting_splits(len(lengths))
        """bool [members, episodes]"""
        self.steps = torch.from_numpy(np.repeat(self.episodes, lengths, axis=1))
        """bool [members, steps]"""
        trainable = self.steps if usable is None else self.steps & usable
        self._counts = trainable.sum(dim=1, keepdim=True)
        self._rows = trainable.byte().argsort(dim=1, descending=True, stable=True).int()

    def draw(self, count: int = BATCH_SIZE, *, unseen: bool = False) -> Tensor:
        """[members, count]: random steps from each member's training half, or if `unseen` from its held-out half."""
        rows = self._rows.gather(1, (torch.rand(MEMBERS, count, dtype=torch.float64) * self._counts).long()).long()
        return rows.roll(SPLITS, dims=0) if unseen else rows
