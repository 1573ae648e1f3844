"""Between a wide table's numbers as one vector, and as a leaf each, which is how format 1 stored them."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Dict

from offline_rl.episodes.block import Column, EpisodeBlock
from offline_rl.episodes.spaces import AgentSpaces, child_name
from offline_rl.episodes.table_naming import PACKED, PACKED_LEAF


def packed_like(model: AgentSpaces, spaces: AgentSpaces) -> AgentSpaces:
    """If only one of the two is packed, and the other has those numbers, the spaces in the model's form."""
    ours, theirs, wanted, given = model.naming.packed, spaces.naming.packed, model.observation, spaces.observation
    if bool(ours) == bool(theirs) or not (isinstance(wanted, Dict) and isinstance(given, Dict)):
        return spaces
    loose = (given if ours else wanted).spaces
    if not all(isinstance(loose.get(key), Box) and loose[key].shape == (1,) for key in ours or theirs):
        return spaces
    replaced = {PACKED, *ours, *theirs}
    parts = {key: part for key, part in given.items() if key not in replaced}
    parts |= {key: part for key, part in wanted.items() if key in replaced}
    return AgentSpaces(Dict(parts), spaces.action, replace(spaces.naming, packed=ours))


def repacked(block: EpisodeBlock, spaces: AgentSpaces) -> dict[str, Column]:
    """The block's columns, with its numbers in the form that the spaces have."""
    columns, stored, wanted = dict(block.columns), block.spaces.naming.packed, spaces.naming.packed
    if stored and not wanted:
        vector = columns.pop(PACKED_LEAF)
        for place, key in enumerate(stored):
            columns[child_name("obs", key)] = Column(vector.values[:, [place]], vector.present)
    elif wanted and not stored:
        numbers = [columns.pop(child_name("obs", key)) for key in wanted]
        columns[PACKED_LEAF] = Column(np.hstack([column.values for column in numbers]), numbers[0].present)
    return columns
