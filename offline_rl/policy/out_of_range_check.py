"""Flags observations that have a number outside the range that the log had of it."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from offline_rl.episodes.spaces import AgentSpaces, leaves, to_leaves

Ranges = Mapping[str, Sequence[Sequence[float]]]
"""By leaf: its lowest values, then its highest, both flat."""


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
