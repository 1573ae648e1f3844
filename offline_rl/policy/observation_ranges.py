"""The lowest and highest value that a log has of each number in an observation."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium.spaces import Box

from offline_rl.connectors.feature_kinds import is_image
from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.space_merging import convert_block
from offline_rl.episodes.spaces import AgentSpaces, Array, leaves, to_leaves

Ranges = Mapping[str, Sequence[Sequence[float]]]
"""By leaf: its lowest values, then its highest, both flat."""


def ranges_in(blocks: Iterable[EpisodeBlock], spaces: AgentSpaces) -> Ranges:
    """In the column order of `spaces`. Categories and images have no range."""
    observation_leaves = leaves(spaces.observation, "obs")
    names = [name for name, leaf in observation_leaves.items() if isinstance(leaf, Box) and not is_image(leaf)]
    extremes: dict[str, Array] = {}
    for block in blocks:
        columns = (block if block.spaces == spaces else convert_block(block, spaces)).columns
        for name in names:
            values = columns[name].values[columns[name].present]
            values = values.reshape(len(values), -1)
            if name in extremes:
                values = np.concatenate([extremes[name], values])
            extremes[name] = np.stack([values.min(axis=0), values.max(axis=0)])
    return {name: bounds.tolist() for name, bounds in extremes.items()}


def outside_ranges(observations: Sequence[Any], spaces: AgentSpaces, ranges: Ranges) -> list[bool]:
    """For each valid observation, whether any of its numbers is outside its range."""
    observation_leaves = leaves(spaces.observation, "obs")
    rows = [to_leaves(spaces.observation, observation, "obs") for observation in observations]
    outside = np.zeros(len(rows), bool)
    for name, (low, high) in ranges.items():
        # In the stored type, or a logged extreme would be outside by a rounding error.
        values = np.stack([np.asarray(row[name], observation_leaves[name].dtype).reshape(-1) for row in rows])
        outside |= ((values < low) | (values > high)).any(axis=1)
    flags: list[bool] = outside.tolist()
    return flags
