"""Finds the categories that occur in some of a dataset's trajectories."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.episodes.spaces import Array
from offline_rl.storage.dataset import Dataset


def seen_categories(dataset: Dataset, agents: Sequence[str], selected: Array) -> dict[str, list[str]]:
    """For each observed category column, the words at which these agents acted. `selected` masks the index."""
    vocabularies = dataset.spaces[agents[0]].naming.observed_vocabularies()
    if not vocabularies:
        return {}
    selected = selected & pc.is_in(dataset.index["agent"], pa.array(agents)).to_numpy()
    seen = {name: np.zeros(len(words), bool) for name, words in vocabularies.items()}
    for block in dataset.chosen_blocks(vocabularies, selected):
        for name, flags in seen.items():
            flags[np.delete(block.columns[name].values, block.closing_rows)] = True
    return {name: [words[code] for code in np.flatnonzero(seen[name])] for name, words in vocabularies.items()}
