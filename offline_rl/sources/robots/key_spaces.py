"""The spaces of a recording, once it has been surveyed."""

from dataclasses import replace

import numpy as np
from gymnasium.spaces import Box, Discrete

from offline_rl.episodes.source_table_naming import TableNaming
from offline_rl.episodes.spaces import AgentSpaces, Leaf
from offline_rl.formatting import listing
from offline_rl.sources.files import natural_order
from offline_rl.sources.robots.episode_reader import EpisodeReader
from offline_rl.sources.robots.images import holds_bytes, resized_shape
from offline_rl.sources.robots.key_layout import KeyLayout
from offline_rl.sources.robots.survey import Survey
from offline_rl.sources.space_inference import action_leaf, observation_leaf, resolve_spaces
from offline_rl.sources.tables.table_spaces import nest
from offline_rl.sources.tables.vocabularies import refuse_too_many, within_limit

_MAX_CHOICES_PER_ELEMENT = 100
"""A vector of whole numbers that go beyond this is taken for measurements, such as a servo's ticks."""


def with_image_shapes(layout: KeyLayout, first: EpisodeReader) -> KeyLayout:
    """Takes each camera's type and size from its first frame, since declared ones are often stale or transposed."""
    keys = dict(layout.keys)
    for name in layout.columns.values():
        if not keys[name].is_image:
            continue
        first.length(name)
        (frame,) = first.frames(name, range(1))
        # Diffusion Policy's buffers hold colours from 0 to 255 as floats.
        is_colour = frame.dtype.kind == "f" and 3 in frame.shape and frame.max() > 1 and holds_bytes(frame)
        size = layout.options.image_shape
        shape = frame.shape if size is None else resized_shape(frame.shape, size)
        keys[name] = replace(keys[name], dtype=np.dtype(np.uint8) if is_colour else frame.dtype, shape=shape)
    return replace(layout, keys=keys)


def recording_spaces(layout: KeyLayout, survey: Survey, parent: AgentSpaces | None) -> tuple[AgentSpaces, list[str]]:
    """Returns the spaces, and warnings. When appending, `parent` decides whether an action is discrete."""
    leaves: dict[str, Leaf] = {}
    vocabularies = {}
    warnings = []
    for column, name in layout.leaves("obs", "action").items():
        key = layout.keys[name]
        is_action = column.startswith("action")
        if name in layout.categorical:
            if is_action:
                refuse_too_many(name, survey.words[name])
            stored = [] if parent is None else parent.naming.vocabularies.get(column, [])
            words, limit_warnings = within_limit(name, survey.words[name], stored)
            warnings += limit_warnings
            vocabularies[column] = sorted(words, key=lambda word: (natural_order(word), word))
            leaves[column] = Discrete(len(words))
        elif is_action:
            extremes = np.array(survey.extremes[name]).reshape(-1, *key.shape)
            are_choices = extremes[0].size == 1 or np.abs(extremes).max() <= _MAX_CHOICES_PER_ELEMENT
            discrete = key.dtype.kind in "biu" and bool(are_choices)
            if parent is not None and column in parent.columns():
                discrete = not isinstance(parent.columns()[column], Box)
            leaves[column] = action_leaf(extremes, discrete)
        else:
            leaves[column] = observation_leaf(key.dtype, key.shape)
    if categories := [f"{layout.columns[column]} ({len(words)} values)" for column, words in vocabularies.items()]:
        warnings.append(f"These keys are read as categories: {listing(categories)}.")
    naming = TableNaming(vocabularies=vocabularies)
    spaces, guesses = resolve_spaces(layout.options, AgentSpaces(nest(leaves, "obs"), nest(leaves, "action"), naming))
    return spaces, warnings + guesses
