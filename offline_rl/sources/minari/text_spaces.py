"""Gymnasium's Text spaces, such as MiniGrid's mission, as categories."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Text, Tuple

from offline_rl.episodes.source_table_naming import TableNaming
from offline_rl.episodes.spaces import AgentSpaces, Space, child_name, from_leaves, to_leaves
from offline_rl.sources.tables.vocabularies import refuse_too_many

_KEYS = {"obs": "observations", "action": "actions"}


def with_categories(declared: AgentSpaces, episodes: Iterable[Mapping[str, Any]]) -> AgentSpaces:
    """Replaces each Text space with a Discrete one over its vocabulary. Reads `episodes` only if there is text."""
    vocabularies: dict[str, set[str]] = {}

    def converted(space: Space, name: str) -> Space:
        if isinstance(space, Dict):
            return Dict({key: converted(subspace, child_name(name, key)) for key, subspace in space.items()})
        if isinstance(space, Tuple):
            return Tuple(converted(subspace, child_name(name, position)) for position, subspace in enumerate(space))
        return Discrete(len(vocabularies.setdefault(name, set())) or 1) if isinstance(space, Text) else space

    def spaces() -> AgentSpaces:
        observation, action = converted(declared.observation, "obs"), converted(declared.action, "action")
        naming = TableNaming(vocabularies={name: sorted(vocabulary) for name, vocabulary in vocabularies.items()})
        return AgentSpaces(observation, action, naming)

    # This first conversion finds the Text leaves.
    structure = spaces()
    if not vocabularies:
        return structure
    for episode in episodes:
        values = _by_leaf(episode, structure)
        for name, vocabulary in vocabularies.items():
            vocabulary.update(map(_normalise, values[name]))
            refuse_too_many(name, vocabulary)
    return spaces()


def with_category_indices(episode: Mapping[str, Any], spaces: AgentSpaces) -> Mapping[str, Any]:
    """Replaces each text value with its index in the vocabulary."""
    if not spaces.naming.vocabularies:
        return episode
    values = _by_leaf(episode, spaces)
    for name, vocabulary in spaces.naming.vocabularies.items():
        values[name] = np.searchsorted(vocabulary, [*map(_normalise, values[name])])
    space_by_role = {"obs": spaces.observation, "action": spaces.action}
    return {**episode, **{key: from_leaves(space_by_role[role], values, role) for role, key in _KEYS.items()}}


def _by_leaf(episode: Mapping[str, Any], spaces: AgentSpaces) -> dict[str, Any]:
    observations = to_leaves(spaces.observation, episode["observations"], "obs")
    return observations | to_leaves(spaces.action, episode["actions"], "action")


def _normalise(text: str) -> str:
    """Normalises text in the same way as a policy does with its input."""
    return unicodedata.normalize("NFC", text.strip())
