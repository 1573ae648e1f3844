"""The subset of a dataset's trajectories that the loader reads, such as the training split."""

import copy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from offline_rl.episodes.spaces import AgentSpaces, Array
from offline_rl.storage.dataset import Dataset

TRAJECTORY_NUMBER = "number"
"""A column that the loader adds to the index: a trajectory's position among the selected ones, or -1."""


@dataclass(frozen=True)
class EpisodeSelection:
    mask: Array
    """For each row of the dataset's index, whether that trajectory is selected."""
    spaces: AgentSpaces | None = None
    """The spaces to which stored values are converted. They must cover the dataset's choices and vocabularies."""
    numbered: bool = False
    """Whether batches get a `trajectory` column, with each row's position among the selected trajectories."""

    def apply_to(self, dataset: Dataset) -> Dataset:
        view = copy.copy(dataset)
        numbers = np.where(self.mask, np.cumsum(self.mask) - 1, -1)
        view.index = dataset.index.append_column(TRAJECTORY_NUMBER, pa.array(numbers))
        if _has_only_lone_decisions(dataset):
            # Left open-ended, no step would have a target, and nothing would be learned from the rewards.
            ends = pa.repeat("terminated", len(numbers)).cast(dataset.index["end"].type)
            view.index = view.index.set_column(view.index.column_names.index("end"), "end", ends)
        return view


def _has_only_lone_decisions(dataset: Dataset) -> bool:
    """Whether every episode is one step with no next observation, as in a bandit log that has ids but no end flag."""
    statistics = dataset.manifest.statistics
    without_next = statistics.steps_without_successor + statistics.ends["terminated"]
    return statistics.lengths.max == 1 and without_next == statistics.agent_steps
