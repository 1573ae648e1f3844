"""Writes a dataset episode by episode."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, Self

from pydantic_core import to_jsonable_python

from offline_rl.distributed.engine import Engine
from offline_rl.episodes.episode import SINGLE_AGENT, Episode, MultiAgentEpisode
from offline_rl.episodes.spaces import AgentSpaces
from offline_rl.errors import InputError
from offline_rl.registry.drafts import Draft
from offline_rl.sources.episode_buffer import EpisodeBuffer
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.manifest import EnvironmentSpec
from offline_rl.storage.source_interface import FILE_BYTES, PartContent, Source


class DatasetWriter:
    """Writes episodes as they come, and registers them as the next version of `name` when it is closed.

    With several agents, `spaces` has an entry for each. If the `with` block ends in an exception, the episodes that
    were added are registered all the same.
    """

    def __init__(
        self,
        name: str,
        *,
        spaces: AgentSpaces | Mapping[str, AgentSpaces],
        env: str | None = None,
        env_args: Mapping[str, Any] | None = None,
        engine: Engine = "auto",
    ) -> None:
        if env is None and env_args:
            raise InputError("env_args were given without the env that they are for.")
        spaces_by_agent = spaces if isinstance(spaces, Mapping) else {SINGLE_AGENT: spaces}
        if not all(isinstance(agent_spaces, AgentSpaces) for agent_spaces in spaces_by_agent.values()):
            raise InputError("spaces must be offline_rl.AgentSpaces(observation, action), or a dict of those by agent.")
        arguments = to_jsonable_python(dict(env_args or {}), fallback=repr)
        self._buffer = EpisodeBuffer(spaces_by_agent)
        self.source = Source(
            origin={"format": "episodes"}, environment=EnvironmentSpec(id=env, args=arguments) if env else None
        )
        self._draft: Draft | None = Draft(name, engine)
        self.dataset: Dataset | None = None
        """Set once the writer is closed."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type | None, *exception: object) -> None:
        if self._draft is not None and (exception_type is None or self._buffer.added):
            self.close()
        self.discard()

    def __len__(self) -> int:
        return self._buffer.added

    def add(self, episode: Episode | MultiAgentEpisode) -> None:
        """Adds one episode. If it is refused, the writer is unchanged and can still be used."""
        draft = self._open_draft()
        self._buffer.add(episode)
        if self._buffer.nbytes >= FILE_BYTES:
            self._flush(draft)

    def close(self) -> Dataset:
        if self.dataset is None:
            try:
                draft = self._open_draft()
                self._flush(draft)
                self.dataset = draft.commit(self.source)
            finally:
                self.discard()
        return self.dataset

    def discard(self) -> None:
        """Closes the writer without registering anything more."""
        if self._draft is not None:
            self._draft.close()
        self._draft = None

    def _open_draft(self) -> Draft:
        if self._draft is None:
            raise InputError("This writer is closed. Make a new one for the next version.")
        return self._draft

    def _flush(self, draft: Draft) -> None:
        if size := self._buffer.nbytes:
            content = self._buffer.take()
            draft.writer.write([partial(PartContent, content.blocks)], size)

    def add_all(self, episodes: Iterable[Episode | MultiAgentEpisode]) -> Dataset:
        """Adds the episodes and closes the writer. If any of them fails, nothing is registered."""
        try:
            for episode in episodes:
                self.add(episode)
            return self.close()
        finally:
            self.discard()


def create_dataset(
    episodes: Iterable[Episode | MultiAgentEpisode],
    *,
    name: str,
    spaces: AgentSpaces | Mapping[str, AgentSpaces],
    env: str | None = None,
    env_args: Mapping[str, Any] | None = None,
    engine: Engine = "auto",
) -> Dataset:
    """Stores episodes as the next version of `name`. With several agents, `spaces` has an entry for each."""
    return DatasetWriter(name, spaces=spaces, env=env, env_args=env_args, engine=engine).add_all(episodes)
