"""Finds the range that a dataset has of each number in an observation."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from gymnasium.spaces import Box

from offline_rl.connectors.feature_kinds import is_image
from offline_rl.episodes.sentinel_values import PlaceholderCounter, placeholder_mask
from offline_rl.episodes.space_merging import convert_block
from offline_rl.episodes.spaces import AgentSpaces, Array, leaves
from offline_rl.policy.out_of_range_check import Ranges
from offline_rl.storage.dataset import Dataset


def ranges_in(dataset: Dataset, agents: Sequence[str], spaces: AgentSpaces) -> Ranges:
    """Of these agents' observations, in the column order of `spaces`. Categories, images and placeholders have none."""
    counters: defaultdict[str, PlaceholderCounter] = defaultdict(PlaceholderCounter)
    for name, values in _numbers_in(dataset, agents, spaces):
        counters[name].add(values, str, str)
    extremes: dict[str, Array] = {}
    for name, values in _numbers_in(dataset, agents, spaces):
        readings = np.where(placeholder_mask(values, counters[name].placeholders()), np.nan, values)
        if name in extremes:
            readings = np.concatenate([extremes[name], readings])
        extremes[name] = np.stack([np.fmin.reduce(readings), np.fmax.reduce(readings)])
    return {name: bounds.tolist() for name, bounds in extremes.items()}


def _numbers_in(dataset: Dataset, agents: Sequence[str], spaces: AgentSpaces) -> Iterator[tuple[str, Array]]:
    """Each numeric leaf's name, with some of its rows as [rows, elements]."""
    observation_leaves = leaves(spaces.observation, "obs")
    names = [name for name, leaf in observation_leaves.items() if isinstance(leaf, Box) and not is_image(leaf)]
    for unit in dataset.read_units():
        is_theirs = np.isin(unit.trajectories["agent"].to_pylist(), agents)
        if not is_theirs.any():
            continue
        rows = np.repeat(is_theirs, unit.trajectories["length"].to_numpy() + 1)
        block = unit.read(unit.spaces.columns())
        columns = (block if block.spaces == spaces else convert_block(block, spaces)).columns
        for name in names:
            values = columns[name].values[rows & columns[name].present]
            yield name, values.reshape(len(values), -1)
