"""Converts between `Episode` objects and `EpisodeBlock`s."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from offline_rl.episodes.block import Column, EpisodeBlock, label_table
from offline_rl.episodes.episode import ENDS, Episode, Labels, find_action_mask, flat_mask
from offline_rl.episodes.infos import columns_to_infos, infos_to_columns
from offline_rl.episodes.spaces import (
    AgentSpaces,
    Array,
    category_counts,
    from_leaves,
    leaves,
    map_values,
    shape_of,
    to_leaves,
)
from offline_rl.episodes.validation import as_leaf_values
from offline_rl.errors import InputError


def to_block(episode: Episode, spaces: AgentSpaces, agent: str, labels: Labels, episode_id: str) -> EpisodeBlock:
    """One trajectory as a block, with the labels of the episode that it is part of."""
    try:
        if episode.end not in ENDS:
            raise InputError(f"its end is {episode.end!r}, not one of {', '.join(ENDS)}.")
        columns = _columns(episode, spaces)
        tags = json.dumps(dict(labels.tags), default=_tag_to_json) if labels.tags else None
    except InputError as error:
        raise InputError(f"Episode {episode_id}, agent {agent!r}: {error}") from None
    table = label_table(
        episode_id=[episode_id],
        agent=[agent],
        group=[labels.group],
        start_time=[labels.start_time],
        end_time=[labels.end_time],
        tags=[tags],
    )
    return EpisodeBlock(spaces, columns, np.array([0, len(episode) + 1]), np.array([ENDS.index(episode.end)]), table)


def _tag_to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise InputError(f"tags must be JSON values, got a {type(value).__name__}.")


def _columns(episode: Episode, spaces: AgentSpaces) -> dict[str, Column]:
    steps = len(episode)
    if steps == 0:
        raise InputError("it has no steps.")
    columns: dict[str, Column] = {}

    def add(name: str, values: Any, row_counts: tuple[int, ...] = (steps,), shape: tuple[int, ...] | None = ()) -> None:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf" or array.ndim == 0:
            raise InputError(f"{name} must be an array of numbers.")
        if len(array) not in row_counts:
            raise InputError(f"{name} has {len(array)} rows; {steps} actions need {' or '.join(map(str, row_counts))}.")
        if shape is not None and array.shape[1:] != shape:
            raise InputError(f"each row of {name} has shape {array.shape[1:]}, not {shape}.")
        columns[name] = Column.scatter(steps + 1, slice(len(array)), array)

    observation_counts: tuple[int, ...] = (steps + 1, steps)
    observations = to_leaves(spaces.observation, episode.observations, "obs")
    for name, leaf in leaves(spaces.observation, "obs").items():
        add(name, as_leaf_values(name, leaf, observations[name]), observation_counts, shape_of(leaf))
        # The other leaves must have as many rows as the first.
        observation_counts = (len(observations[name]),)
    actions = to_leaves(spaces.action, episode.actions, "action")
    for name, leaf in leaves(spaces.action, "action").items():
        add(name, as_leaf_values(name, leaf, actions[name]), shape=shape_of(leaf))
    add("env_step", np.arange(steps) if episode.env_steps is None else np.asarray(episode.env_steps, np.int64))
    if episode.rewards is not None:
        add("reward", np.asarray(episode.rewards, np.float64))
    if episode.action_logps is not None:
        add("action_logp", np.asarray(episode.action_logps, np.float64))
    if (masks := _action_masks(episode, observation_counts[0])) is not None:
        add("action_mask", masks, (steps + 1, steps), (sum(category_counts(spaces.action)),))
    for name, values in episode.extras.items():
        add(f"extra.{name}", values, shape=None)
    if episode.infos is not None:
        if len(episode.infos) not in (steps, steps + 1):
            raise InputError(f"it has {len(episode.infos)} infos; {steps} actions need {steps + 1} or {steps}.")
        columns |= infos_to_columns(episode.infos, steps + 1)
    return columns


def _action_masks(episode: Episode, observation_count: int) -> Array | None:
    """The episode's masks, or else those in its infos or observations. A step without one allows every action."""
    if episode.action_masks is not None:
        return np.asarray(episode.action_masks).astype(bool)
    infos = list(episode.infos or [])
    observation_masks = find_action_mask(episode.observations, None)
    if not infos and observation_masks is None:
        return None
    masks = {}
    for row in range(observation_count):
        mask = find_action_mask(None, infos[row]) if row < len(infos) else None
        if mask is None and observation_masks is not None:
            mask = map_values(lambda values, row=row: values[row], observation_masks)
        if mask is not None:
            masks[row] = flat_mask(mask)
    if not masks:
        return None
    allow_all = np.ones_like(next(iter(masks.values())))
    return np.stack([masks.get(row, allow_all) for row in range(observation_count)])


def from_block(block: EpisodeBlock) -> Iterator[tuple[str, Episode]]:
    """Yields (agent, episode) for each trajectory of the block."""
    for index, labels in enumerate(block.labels.to_pylist()):
        trajectory = block.slice(index, index + 1)
        columns = {name: column for name, column in trajectory.columns.items() if column.present.any()}
        values = {name: column.values[column.present] for name, column in columns.items()}
        infos = {name: column for name, column in columns.items() if name.startswith("info.")}
        episode = Episode(
            observations=from_leaves(block.spaces.observation, values, "obs"),
            actions=from_leaves(block.spaces.action, values, "action"),
            rewards=values.get("reward"),
            end=ENDS[trajectory.ends[0]],
            action_logps=values.get("action_logp"),
            action_masks=values.get("action_mask"),
            infos=columns_to_infos(infos, trajectory.rows) if infos else None,
            extras={name.removeprefix("extra."): values[name] for name in values if name.startswith("extra.")},
            env_steps=values["env_step"],
            id=labels["episode_id"],
            group=labels["group"],
            start_time=labels["start_time"],
            end_time=labels["end_time"],
            tags=json.loads(labels["tags"] or "{}"),
        )
        yield labels["agent"], episode
