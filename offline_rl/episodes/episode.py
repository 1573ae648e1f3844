"""The episode classes that users create and read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError

End = Literal["terminated", "truncated", "unfinished"]
ENDS: tuple[End, ...] = ("terminated", "truncated", "unfinished")
SINGLE_AGENT = "agent"
"""The name of the one agent in a single-agent dataset or environment."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Labels:
    """An episode's metadata."""

    id: str | None = None
    """Generated from the episode's position in the dataset when not given."""
    group: str | None = None
    start_time: datetime | None = None
    end_time: datetime | None = None
    tags: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True, eq=False)
class Episode(Labels):
    """One agent's T steps. Nested observations and actions are dicts and tuples of arrays, time first."""

    observations: Any
    """T + 1 rows, or T where the final observation is not known."""
    actions: Any
    """T rows, in the environment's units."""
    rewards: Array | None = None
    """Reward t follows action t. None for demonstrations."""
    end: End = "unfinished"
    action_logps: Array | None = None
    """The log-probability of each action under the policy that took it."""
    action_masks: Array | None = None
    """One row per observation, true for the actions that were allowed."""
    infos: Sequence[Mapping[str, Any]] | None = None
    """One per observation: the first is the reset's."""
    extras: Mapping[str, Array] = field(default_factory=dict)
    """Further columns of T rows, such as a model's outputs."""
    env_steps: Array | None = None
    """The environment's step count at each action, where that is not 0, 1, 2, ..."""

    def __len__(self) -> int:
        actions = self.actions
        while isinstance(actions, dict | tuple):
            actions = next(iter(actions.values())) if isinstance(actions, dict) else actions[0]
        return len(actions)

    @property
    def total_reward(self) -> float | None:
        return None if self.rewards is None else float(np.sum(self.rewards, dtype=np.float64))


@dataclass(frozen=True, kw_only=True, eq=False)
class MultiAgentEpisode(Labels):
    """The trajectories of the agents that took part in one episode."""

    agents: Mapping[str, Episode]

    def __len__(self) -> int:
        """The number of environment steps."""
        return max(
            len(trajectory) if trajectory.env_steps is None else int(trajectory.env_steps[-1]) + 1
            for trajectory in self.agents.values()
        )

    @property
    def total_reward(self) -> float | None:
        """The undiscounted return, summed over the agents."""
        totals = [total for trajectory in self.agents.values() if (total := trajectory.total_reward) is not None]
        return sum(totals) if totals else None


def trajectories_of(episode: Episode | MultiAgentEpisode) -> Mapping[str, Episode]:
    return episode.agents if isinstance(episode, MultiAgentEpisode) else {SINGLE_AGENT: episode}


def find_action_mask(observation: Any, info: Mapping[str, Any] | None) -> Any:
    """The `action_mask` entry of the info, or else of the observation, or None."""
    for container in (info, observation):
        if isinstance(container, Mapping) and "action_mask" in container:
            return container["action_mask"]
    return None


def flat_mask(mask: Any) -> Array:
    """One step's mask as a vector. Gymnasium gives one array per part of a composite action."""
    if isinstance(mask, Mapping):
        mask = tuple(mask[key] for key in sorted(mask))
    if isinstance(mask, tuple) and not np.isscalar(mask[0]):
        return np.concatenate([flat_mask(part) for part in mask if part is not None])
    flags = np.asarray(mask)
    # As a flag, the text "false" would be true.
    if flags.dtype.kind in "USO" and not all(
        isinstance(flag, int | float | np.bool_ | np.number) for flag in flags.flat
    ):
        raise InputError(f"An action mask holds flags or the numbers 0 and 1, unlike {str(mask)[:60]}.")
    return flags.astype(bool).ravel()
