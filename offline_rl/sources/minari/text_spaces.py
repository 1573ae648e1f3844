"""Gymnasium's Text spaces, such as MiniGrid's mission, as categories."""

import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete, Text, Tuple

from offline_rl.episodes.spaces import AgentSpaces, Space, child_name, from_leaves, to_leaves
from offline_rl.episodes.table_naming import TableNaming
from offline_rl.sources.tables.partitioning import check_vocabulary

_KEYS = {"obs": "observations", "action": "actions"}


def with_categories(declared: AgentSpaces, episodes: Iterable[Mapping[str, Any]]) -> AgentSpaces:
    """The episodes are only read if there is text."""
    words: dict[str, set[str]] = {}

    def converted(space: Space, name: str) -> Space:
        if isinstance(space, Dict):
            return Dict({key: converted(part, child_name(name, key)) for key, part in space.items()})
        if isinstance(space, Tuple):
            return Tuple(converted(part, child_name(name, place)) for place, part in enumerate(space))
        return Discrete(len(words.setdefault(name, set())) or 1) if isinstance(space, Text) else space

    def spaces() -> AgentSpaces:
        observation, action = converted(declared.observation, "obs"), converted(declared.action, "action")
        return AgentSpaces(observation, action, TableNaming(vocabularies={name: sorted(words[name]) for name in words}))

    outline = spaces()
    for episode in episodes if words else ():
        values = _by_leaf(episode, outline)
        for name, known in words.items():
            known.update(map(_word, values[name]))
            check_vocabulary(name, known)
    return spaces()


def with_numbered_words(episode: Mapping[str, Any], spaces: AgentSpaces) -> Mapping[str, Any]:
    if not spaces.naming.vocabularies:
        return episode
    values = _by_leaf(episode, spaces)
    for name, words in spaces.naming.vocabularies.items():
        values[name] = np.searchsorted(words, [*map(_word, values[name])])
    parts = {"obs": spaces.observation, "action": spaces.action}
    return {**episode, **{key: from_leaves(parts[role], values, role) for role, key in _KEYS.items()}}


def _by_leaf(episode: Mapping[str, Any], spaces: AgentSpaces) -> dict[str, Any]:
    observations = to_leaves(spaces.observation, episode["observations"], "obs")
    return observations | to_leaves(spaces.action, episode["actions"], "action")


def _word(text: str) -> str:
    """As a policy reads the words that it is given."""
    return unicodedata.normalize("NFC", text.strip())
