"""A policy's spaces beside those of a dataset that has more categories or choices."""

from collections.abc import Mapping
from dataclasses import replace

from gymnasium.spaces import Box, Discrete

from offline_rl.episodes.source_table_naming import OTHER
from offline_rl.episodes.space_merging import covering_leaf
from offline_rl.episodes.spaces import AgentSpaces, Leaf, Space, leaves, map_space


def _with_leaves(spaces: AgentSpaces, changed: Mapping[str, Leaf]) -> AgentSpaces:
    def rebuilt(space: Space, role: str) -> Space:
        new_leaves = (changed.get(name, leaf) for name, leaf in leaves(space, role).items())
        return map_space(lambda _: next(new_leaves), space)

    return AgentSpaces(rebuilt(spaces.observation, "obs"), rebuilt(spaces.action, "action"), spaces.naming)


def with_vocabularies(spaces: AgentSpaces, vocabularies: Mapping[str, list[str]]) -> AgentSpaces:
    """Replaces these leaves' vocabularies, and resizes the leaves."""
    naming = replace(spaces.naming, vocabularies={**spaces.naming.vocabularies, **vocabularies})
    resized = {name: Discrete(len(words)) for name, words in vocabularies.items()}
    return _with_leaves(replace(spaces, naming=naming), resized)


def with_choices_of(spaces: AgentSpaces, other: AgentSpaces, prefix: str = "") -> AgentSpaces:
    """Extends the discrete leaves whose names start with `prefix` to cover `other`'s. Known values keep their codes."""
    other_leaves, other_vocabularies = other.columns(), other.naming.vocabularies
    covering, vocabularies = {}, {}
    for name, leaf in spaces.columns().items():
        counterpart = other_leaves.get(name)
        is_alike = type(counterpart) is type(leaf) and other_leaves[name].shape == leaf.shape
        if not name.startswith(prefix) or isinstance(leaf, Box) or not is_alike:
            continue
        if name in spaces.naming.vocabularies:
            words = [*spaces.naming.vocabularies[name], *other_vocabularies.get(name, ())]
            vocabularies[name] = list(dict.fromkeys(words))
        else:
            covering[name] = covering_leaf(leaf, other_leaves[name])
    return with_vocabularies(_with_leaves(spaces, covering), vocabularies)


def without_other(spaces: AgentSpaces) -> AgentSpaces:
    """The spaces without the "other" category, which no environment has."""
    vocabularies = spaces.naming.vocabularies
    known = {name: [word for word in vocabularies[name] if word != OTHER] for name in spaces.naming.other_codes()}
    return with_vocabularies(spaces, known)
