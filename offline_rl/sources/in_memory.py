"""Episodes that a program or a recording hands over."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.conversion import to_block
from offline_rl.episodes.episode import Episode, MultiAgentEpisode, trajectories_of
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.episodes.validation import Locate, by_episode
from offline_rl.errors import InputError, suggestion
from offline_rl.storage.manifest import EnvironmentSpec
from offline_rl.storage.source import FILE_BYTES, Source


@dataclass
class _Bin:
    """Trajectories that can share a file: the same spaces, and one type per column."""

    spaces: dict[str, Any]
    blocks: list[EpisodeBlock] = field(default_factory=list)
    kinds: dict[str, object] = field(default_factory=dict)
    nbytes: int = 0

    def takes(self, block: EpisodeBlock, spaces: dict[str, Any]) -> bool:
        alike = all(self.kinds.get(name, column.kind) == column.kind for name, column in block.columns.items())
        return self.nbytes < FILE_BYTES and alike and spaces == self.spaces

    def add(self, block: EpisodeBlock) -> None:
        self.blocks.append(block)
        self.kinds |= {name: column.kind for name, column in block.columns.items()}
        self.nbytes += block.nbytes


def episodes_source(
    episodes: Iterable[Episode | MultiAgentEpisode],
    spaces: Mapping[str, AgentSpaces],
    origin: dict[str, Any],
    environment: EnvironmentSpec | None,
) -> Source:
    encoded = {agent: pair.to_json() for agent, pair in spaces.items()}
    bins: list[_Bin] = []
    ids: set[str] = set()
    for number, episode in enumerate(episodes):
        if not isinstance(episode, Episode | MultiAgentEpisode):
            raise InputError(f"Item {number} is a {type(episode).__name__}, not an Episode or a MultiAgentEpisode.")
        episode_id = str(number if episode.id is None else episode.id)
        if episode_id in ids:
            raise InputError(f"Two episodes have the id {episode_id!r}. Give each its own, or give none.")
        ids.add(episode_id)
        if not trajectories_of(episode):
            raise InputError(f"Episode {episode_id} has no agents.")
        for agent, own in trajectories_of(episode).items():
            if agent not in spaces:
                raise InputError(f"Episode {episode_id}: agent {agent!r} has no spaces. {suggestion(agent, spaces)}")
            block = to_block(own, spaces[agent], agent, episode, episode_id)
            home = next((each for each in reversed(bins) if each.takes(block, encoded[agent])), None)
            if home is None:
                bins.append(home := _Bin(encoded[agent]))
            home.add(block)
    parts = [partial(_part, EpisodeBlock.concatenate(each.blocks)) for each in bins]
    return Source(parts, sum(each.nbytes for each in bins), origin, environment)


def _part(block: EpisodeBlock) -> tuple[EpisodeBlock, Locate]:
    return block, by_episode(block)
