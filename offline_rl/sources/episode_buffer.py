"""Episodes that are handed over one by one."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.block_conversion import to_block
from offline_rl.episodes.episode import SINGLE_AGENT, Episode, MultiAgentEpisode, trajectories_of
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.episodes.validation import by_episode, validate
from offline_rl.errors import InputError, suggestion
from offline_rl.storage.source import PartContent


@dataclass
class _Bin:
    """Trajectories that can share a file: the same spaces, and one type per column."""

    spaces: dict[str, Any]
    blocks: list[EpisodeBlock] = field(default_factory=list)
    kinds: dict[str, object] = field(default_factory=dict)

    def takes(self, block: EpisodeBlock, spaces: dict[str, Any]) -> bool:
        alike = all(self.kinds.get(name, column.kind) == column.kind for name, column in block.columns.items())
        return alike and spaces == self.spaces


class EpisodeBuffer:
    def __init__(self, spaces: Mapping[str, AgentSpaces]) -> None:
        self._spaces, self._encoded = spaces, {agent: pair.to_json() for agent, pair in spaces.items()}
        self._bins: list[_Bin] = []
        self._ids: set[str] = set()
        self.nbytes = 0

    @property
    def added(self) -> int:
        return len(self._ids)

    def add(self, episode: Episode | MultiAgentEpisode) -> None:
        """Takes the whole episode or, with an error, none of it."""
        if not isinstance(episode, Episode | MultiAgentEpisode):
            raise InputError(f"Item {self.added} is a {type(episode).__name__}, not an Episode or a MultiAgentEpisode.")
        episode_id = str(self.added if episode.id is None else episode.id)
        if episode_id in self._ids:
            raise InputError(f"Two episodes have the id {episode_id!r}. Give each its own, or give none.")
        if not trajectories_of(episode):
            raise InputError(f"Episode {episode_id} has no agents.")
        blocks = {}
        for agent, own in trajectories_of(episode).items():
            if agent not in self._spaces:
                hint = suggestion(agent, self._spaces)
                raise InputError(f"Episode {episode_id}: agent {agent!r} has no spaces. {hint}")
            blocks[agent] = to_block(own, self._spaces[agent], agent, episode, episode_id)
            validate(blocks[agent], by_episode(blocks[agent]))
        self._ids.add(episode_id)
        for agent, block in blocks.items():
            home = next((each for each in self._bins if each.takes(block, self._encoded[agent])), None)
            if home is None:
                self._bins.append(home := _Bin(self._encoded[agent]))
            home.blocks.append(block)
            home.kinds |= {name: column.kind for name, column in block.columns.items()}
            self.nbytes += block.nbytes

    def take(self) -> PartContent:
        """Empties the buffer."""
        blocks = [EpisodeBlock.concatenate(each.blocks) for each in self._bins]
        self._bins, self.nbytes = [], 0
        return PartContent([(block, by_episode(block)) for block in blocks])


def content_of(episodes: Iterable[Episode], spaces: AgentSpaces, source: object) -> PartContent:
    buffer = EpisodeBuffer({SINGLE_AGENT: spaces})
    try:
        for episode in episodes:
            buffer.add(episode)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return buffer.take()
