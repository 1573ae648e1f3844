"""Converts a wide table's numeric columns between one packed vector and one leaf each, as format 1 stored them."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Dict

from offline_rl.episodes.block import Column, EpisodeBlock
from offline_rl.episodes.source_table_naming import PACKED, PACKED_LEAF
from offline_rl.episodes.spaces import AgentSpaces, child_name


def packed_like(reference: AgentSpaces, spaces: AgentSpaces) -> AgentSpaces:
    """`spaces`, packed or unpacked to match `reference`.

    They are unchanged unless exactly one of the two is packed, and the other has a leaf for each packed column.
    """
    reference_keys, keys = reference.naming.packed, spaces.naming.packed
    reference_observation, observation = reference.observation, spaces.observation
    if bool(reference_keys) == bool(keys):
        return spaces
    if not (isinstance(reference_observation, Dict) and isinstance(observation, Dict)):
        return spaces
    unpacked = (observation if reference_keys else reference_observation).spaces
    packed_keys = reference_keys or keys
    if not all(isinstance(unpacked.get(key), Box) and unpacked[key].shape == (1,) for key in packed_keys):
        return spaces
    replaced_keys = {PACKED, *reference_keys, *keys}
    subspaces = {key: subspace for key, subspace in observation.items() if key not in replaced_keys}
    subspaces |= {key: subspace for key, subspace in reference_observation.items() if key in replaced_keys}
    return AgentSpaces(Dict(subspaces), spaces.action, replace(spaces.naming, packed=reference_keys))


def repacked(block: EpisodeBlock, spaces: AgentSpaces) -> dict[str, Column]:
    """The block's columns, packed or unpacked to match `spaces`."""
    columns = dict(block.columns)
    stored_keys, target_keys = block.spaces.naming.packed, spaces.naming.packed
    if stored_keys and not target_keys:
        vector = columns.pop(PACKED_LEAF)
        for position, key in enumerate(stored_keys):
            columns[child_name("obs", key)] = Column(vector.values[:, [position]], vector.present)
    elif target_keys and not stored_keys:
        unpacked = [columns.pop(child_name("obs", key)) for key in target_keys]
        columns[PACKED_LEAF] = Column(np.hstack([column.values for column in unpacked]), unpacked[0].present)
    return columns
