"""A part of a dataset's trajectories, as the loader sees it."""

import copy
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from offline_rl.episodes.spaces import AgentSpaces, Array
from offline_rl.storage.dataset import Dataset

NUMBER = "number"
"""A column that the loader adds to the index: a trajectory's place among the chosen ones, or -1."""


@dataclass(frozen=True)
class EpisodeSelection:
    chosen: Array
    """A flag per row of the index."""
    spaces: AgentSpaces | None = None
    """Into which the stored values are moved. They must cover the dataset's choices and words."""
    numbered: bool = False
    """Whether batches say, as `trajectory`, which of the chosen ones each row is from."""

    def of(self, dataset: Dataset) -> Dataset:
        view = copy.copy(dataset)
        view.index = dataset.index.append_column(
            NUMBER, pa.array(np.where(self.chosen, np.cumsum(self.chosen) - 1, -1))
        )
        return view
