"""The HDF5 files of d3rlpy 2.x, which have a set of arrays for each episode."""

from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np
from gymnasium.spaces import Tuple

from offline_rl.episodes.block import cut_by_size
from offline_rl.episodes.episode import SINGLE_AGENT, Episode
from offline_rl.episodes.spaces import AgentSpaces, from_leaves, leaves, shape_of, to_leaves
from offline_rl.errors import InputError
from offline_rl.sources.files import SourceFile
from offline_rl.sources.hdf5 import open_hdf5
from offline_rl.sources.in_memory import content_of
from offline_rl.sources.options import ImportOptions
from offline_rl.sources.screening import screen_arrays
from offline_rl.sources.spaces import action_leaf, observation_leaf, settle_spaces
from offline_rl.storage.source import FILE_BYTES, Content, Source


def read_d3rlpy2(arrays: Any, file: SourceFile, options: ImportOptions) -> Source:
    options.refuse_all_but(["placeholders"], "d3rlpy's files")
    if not (actions := [arrays[f"actions_{number}"][()] for number in range(int(arrays["num_episodes"][()]))]):
        raise InputError(f"{file.name} holds no episodes.")
    if len({own.shape[1:] for own in actions}) > 1:
        raise InputError(f"{file.name}: the episodes' actions differ in shape.")
    doubts = screen_arrays(_screened(arrays, len(actions)), file.name, options)
    first, joined = _observations(arrays, 0), np.concatenate(actions)
    parts = [observation_leaf(own.dtype, own.shape[1:]) for own in (first if isinstance(first, tuple) else [first])]
    # d3rlpy itself takes any column of whole numbers for a choice, whatever its type.
    whole = joined[0].size == 1 and (joined % 1 == 0).all() and np.abs(joined).max() < 2 * len(np.unique(joined))
    found = AgentSpaces(
        Tuple(parts) if isinstance(first, tuple) else parts[0],
        action_leaf(joined, joined.dtype.kind in "biu" or bool(whole)),
    )
    spaces, warnings = settle_spaces(options, found)

    decoded_bytes = sum(own.nbytes for own in arrays.values())
    runs = cut_by_size(np.cumsum([0, *map(len, actions)]), FILE_BYTES * len(joined) // decoded_bytes)
    readers = [partial(_read_part, file, spaces, range(*run)) for run in runs]
    return Source(
        readers, decoded_bytes, {"format": "d3rlpy"}, warnings=doubts + warnings, spaces={SINGLE_AGENT: spaces}
    )


def _screened(arrays: Any, episodes: int) -> Iterator[tuple[str, str, Any]]:
    for number in range(episodes):
        observations = _observations(arrays, number)
        parts = observations if isinstance(observations, tuple) else (observations,)
        columns = {f"obs.{at}": part for at, part in enumerate(parts)}
        columns |= {"action": arrays[f"actions_{number}"], "reward": arrays[f"rewards_{number}"]}
        for name, array in columns.items():
            yield name, array.name.lstrip("/"), array


def _observations(arrays: Any, number: int) -> Any:
    if (key := f"observations_{number}") in arrays:
        return arrays[key]
    return tuple(arrays[own] for own in takewhile(arrays.__contains__, (f"{key}_{part}" for part in count())))


def _read_part(file: SourceFile, spaces: AgentSpaces, numbers: range) -> Content:
    def shaped(space: Any, value: Any, name: str) -> Any:
        found = to_leaves(space, value, name)
        arrays = {key: found[key][()].reshape(-1, *shape_of(leaf)) for key, leaf in leaves(space, name).items()}
        return from_leaves(space, arrays, name)

    with open_hdf5(file.path) as arrays:
        episodes = (
            Episode(
                observations=shaped(spaces.observation, _observations(arrays, number), "obs"),
                actions=shaped(spaces.action, arrays[f"actions_{number}"], "action"),
                rewards=arrays[f"rewards_{number}"][()].ravel(),
                end="terminated" if arrays[f"terminated_{number}"][()] else "truncated",
                id=str(number),
            )
            for number in numbers
        )
        return content_of(episodes, spaces, file.name)
