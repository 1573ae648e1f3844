"""Buffers episodes that are added one at a time, and packs them into blocks."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.block_conversion import to_block
from offline_rl.episodes.episode import SINGLE_AGENT, Episode, MultiAgentEpisode, trajectories_of
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.episodes.validation import locate_by_episode, validate
from offline_rl.errors import InputError, suggestion
from offline_rl.storage.source_interface import PartContent


@dataclass
class _BlockGroup:
    """Trajectories that can share a file: the same spaces, and one type per column."""

    spaces: dict[str, Any]
    blocks: list[EpisodeBlock] = field(default_factory=list)
    kinds: dict[str, object] = field(default_factory=dict)

    def accepts(self, block: EpisodeBlock, spaces: dict[str, Any]) -> bool:
        same_kinds = all(self.kinds.get(name, column.kind) == column.kind for name, column in block.columns.items())
        return same_kinds and spaces == self.spaces


class EpisodeBuffer:
    def __init__(self, spaces: Mapping[str, AgentSpaces]) -> None:
        self._spaces = spaces
        self._spaces_json = {agent: agent_spaces.to_json() for agent, agent_spaces in spaces.items()}
        self._groups: list[_BlockGroup] = []
        self._ids: set[str] = set()
        self.nbytes = 0

    @property
    def added(self) -> int:
        return len(self._ids)

    def add(self, episode: Episode | MultiAgentEpisode) -> None:
        """Adds the whole episode, or raises and adds none of it."""
        if not isinstance(episode, Episode | MultiAgentEpisode):
            raise InputError(f"Item {self.added} is a {type(episode).__name__}, not an Episode or a MultiAgentEpisode.")
        episode_id = str(self.added if episode.id is None else episode.id)
        if episode_id in self._ids:
            raise InputError(f"Two episodes have the id {episode_id!r}. Give each its own, or give none.")
        if not trajectories_of(episode):
            raise InputError(f"Episode {episode_id} has no agents.")
        blocks = {}
        for agent, trajectory in trajectories_of(episode).items():
            if agent not in self._spaces:
                hint = suggestion(agent, self._spaces)
                raise InputError(f"Episode {episode_id}: agent {agent!r} has no spaces. {hint}")
            blocks[agent] = to_block(trajectory, self._spaces[agent], agent, episode, episode_id)
            validate(blocks[agent], locate_by_episode(blocks[agent]))
        self._ids.add(episode_id)
        for agent, block in blocks.items():
            spaces_json = self._spaces_json[agent]
            group = next((candidate for candidate in self._groups if candidate.accepts(block, spaces_json)), None)
            if group is None:
                group = _BlockGroup(spaces_json)
                self._groups.append(group)
            group.blocks.append(block)
            group.kinds |= {name: column.kind for name, column in block.columns.items()}
            self.nbytes += block.nbytes

    def take(self) -> PartContent:
        """Returns the buffered episodes as blocks, and empties the buffer."""
        blocks = [EpisodeBlock.concatenate(group.blocks) for group in self._groups]
        self._groups = []
        self.nbytes = 0
        return PartContent([(block, locate_by_episode(block)) for block in blocks])


def content_of(episodes: Iterable[Episode], spaces: AgentSpaces, source: object) -> PartContent:
    buffer = EpisodeBuffer({SINGLE_AGENT: spaces})
    try:
        for episode in episodes:
            buffer.add(episode)
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    return buffer.take()
