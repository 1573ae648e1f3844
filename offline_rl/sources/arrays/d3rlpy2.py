"""The HDF5 files of d3rlpy 2.x, which have a set of arrays for each episode."""

from collections.abc import Mapping, Sequence
from itertools import count, takewhile
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError


class _Concatenated:
    """HDF5 datasets as one array, of which only the rows that are asked for are read."""

    def __init__(self, parts: Sequence[Any]) -> None:
        self._parts, self.starts = parts, np.cumsum([0, *map(len, parts)])
        self.shape = (int(self.starts[-1]), *parts[0].shape[1:])
        self.dtype = np.result_type(*{part.dtype for part in parts})

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(len(self))
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right") - 1
        pieces = [
            self._parts[number][max(start - self.starts[number], 0) : stop - self.starts[number]]
            for number in range(first, last + 1)
        ]
        return np.concatenate(pieces, dtype=self.dtype)


def joined_episodes(arrays: Mapping[str, Any], name: str) -> dict[str, Any]:
    """In D4RL's layout. The parts of a tuple observation are `observations/0` and so on."""
    episodes = range(int(arrays["num_episodes"][()]))
    if not episodes:
        raise InputError(f"{name} holds no episodes.")
    parts = takewhile(lambda part: f"observations_0_{part}" in arrays, count())
    stored = {f"observations/{part}": f"observations_{{}}_{part}" for part in parts}
    stored = (stored or {"observations": "observations_{}"}) | {"actions": "actions_{}", "rewards": "rewards_{}"}
    joined: dict[str, Any] = {}
    for key, pattern in stored.items():
        by_episode = [arrays[pattern.format(episode)] for episode in episodes]
        if len({array.shape[1:] for array in by_episode}) > 1:
            raise InputError(f"{name}: the episodes' {key} differ in shape.")
        joined[key] = _Concatenated(by_episode)
    starts = joined["actions"].starts
    lengths = {tuple(np.diff(array.starts - starts)) for array in joined.values()}
    if not lengths <= {(0,) * len(episodes), (1,) * len(episodes)} or not np.diff(starts).all():
        raise InputError(f"{name}: an episode is empty, or its arrays differ in length.")
    terminals, timeouts = np.zeros((2, starts[-1]), bool)
    terminals[starts[1:] - 1] = [arrays[f"terminated_{episode}"][()] for episode in episodes]
    timeouts[starts[1:] - 1] = True
    return joined | {"terminals": terminals, "timeouts": timeouts}
