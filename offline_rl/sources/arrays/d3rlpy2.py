"""The HDF5 files of d3rlpy 2.x, which have a set of arrays for each episode."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError


class _Concatenated:
    """A lazy concatenation of HDF5 datasets, which reads only the requested rows."""

    def __init__(self, datasets: Sequence[Any]) -> None:
        self._datasets = datasets
        self.starts = np.cumsum([0, *map(len, datasets)])
        self.shape = (int(self.starts[-1]), *datasets[0].shape[1:])
        self.dtype = np.result_type(*{dataset.dtype for dataset in datasets})

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right") - 1
        pieces = [
            self._datasets[index][max(start - self.starts[index], 0) : stop - self.starts[index]]
            for index in range(first, last + 1)
        ]
        return np.concatenate(pieces, dtype=self.dtype)


def joined_episodes(arrays: Mapping[str, Any], name: str) -> dict[str, Any]:
    """Concatenates the episodes into D4RL's layout. A tuple observation becomes `observations/0` and so on."""
    episodes = range(int(arrays["num_episodes"][()]))
    if not episodes:
        raise InputError(f"{name} holds no episodes.")
    positions = takewhile(lambda position: f"observations_0_{position}" in arrays, count())
    patterns = {f"observations/{position}": f"observations_{{}}_{position}" for position in positions}
    patterns = (patterns or {"observations": "observations_{}"}) | {"actions": "actions_{}", "rewards": "rewards_{}"}
    joined: dict[str, Any] = {}
    for key, pattern in patterns.items():
        by_episode = [arrays[pattern.format(episode)] for episode in episodes]
        if len({array.shape[1:] for array in by_episode}) > 1:
            raise InputError(f"{name}: the episodes' {key} differ in shape.")
        joined[key] = _Concatenated(by_episode)
    starts = joined["actions"].starts
    extra_rows = {tuple(np.diff(array.starts - starts)) for array in joined.values()}
    if not extra_rows <= {(0,) * len(episodes), (1,) * len(episodes)} or not np.diff(starts).all():
        raise InputError(f"{name}: an episode is empty, or its arrays differ in length.")
    terminals, timeouts = np.zeros((2, starts[-1]), bool)
    terminals[starts[1:] - 1] = [arrays[f"terminated_{episode}"][()] for episode in episodes]
    timeouts[starts[1:] - 1] = True
    return joined | {"terminals": terminals, "timeouts": timeouts}
