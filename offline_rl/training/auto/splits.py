"""Which episodes train the candidates, which pick among them, and which give the verdict."""

from dataclasses import dataclass

import numpy as np

from offline_rl.connectors.action_layout import ActionLayout
from offline_rl.episodes.spaces import Array
from offline_rl.evaluation.off_policy.holdout import Holdout, episode_positions, split_holdout
from offline_rl.storage.dataset import Dataset

HOLDOUT = 0
"""The number of the fold that gives the verdict."""
_PICKING_FOLDS = 4
_CROSS_FITTING_FOLDS = 3
_RARE_SHARE = 0.2
_ENOUGH_REWARDS_PER_ACTION = 100


@dataclass(frozen=True)
class Splits:
    folds: Array
    """The fold of each row of the dataset's index."""
    picking: tuple[int, ...]
    """The folds that candidates are scored on, each by candidates that were trained without it."""

    @property
    def cross_fitted(self) -> bool:
        return len(self.picking) > 1

    def rows_without(self, folds: frozenset[int]) -> Array:
        return np.asarray(~np.isin(self.folds, list(folds)))


def has_discrete_actions(dataset: Dataset) -> bool:
    return not any(ActionLayout(spaces.action).dimensions for spaces in dataset.spaces.values())


def has_several_agents(dataset: Dataset) -> bool:
    return len(dataset.index) > dataset.manifest.statistics.episodes or len(dataset.manifest.spaces) > 1


def has_single_choices(dataset: Dataset) -> bool:
    """Whether every episode is one decision among discrete actions."""
    return dataset.manifest.statistics.lengths.max == 1 and has_discrete_actions(dataset)


def split_episodes(dataset: Dataset, holdout: Holdout, picks_by_log: bool) -> Splits:
    """An episode's fold depends on its id alone, so it is the same in every later version of the dataset."""
    trained = split_holdout(dataset, holdout)[0]
    if not picks_by_log:
        return Splits(trained.astype(int), ())
    cross_fitted = has_single_choices(dataset) and _has_rare_rewards(dataset, trained)
    count = _CROSS_FITTING_FOLDS if cross_fitted else _PICKING_FOLDS
    folds = np.where(trained, 1 + (count * episode_positions(dataset, salt=b"picking")).astype(int), HOLDOUT)
    return Splits(folds, tuple(range(1, count + 1)) if cross_fitted else (1,))


def _has_rare_rewards(dataset: Dataset, trained: Array) -> bool:
    """Whether most decisions pay the same, and one fold would hold few of the others for each action."""
    rewards = dataset.index["return"].filter(trained).drop_null().to_numpy()
    unusual = np.count_nonzero(rewards != np.median(rewards))
    actions = max(np.prod(ActionLayout(spaces.action).choices, dtype=float) for spaces in dataset.spaces.values())
    is_scarce = unusual / _PICKING_FOLDS < _ENOUGH_REWARDS_PER_ACTION * actions
    return bool(unusual < _RARE_SHARE * len(rewards) and is_scarce)
