"""One immutable version of a dataset."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from offline_rl.episodes.conversion import from_block
from offline_rl.episodes.episode import SINGLE_AGENT, Episode, MultiAgentEpisode
from offline_rl.episodes.spaces import AgentSpaces, Array, describe
from offline_rl.storage.index import codes, episode_returns
from offline_rl.storage.manifest import INDEX, read_manifest
from offline_rl.storage.parquet import open_parquet
from offline_rl.storage.reader import ReadUnit, read_units


class Dataset:
    """A version's folder. It opens without the registry, and then has no name."""

    def __init__(self, path: Path | str, *, name: str | None = None, version: int | None = None) -> None:
        self.path = Path(path).resolve()
        self.name = name
        self.version = version
        self.manifest = read_manifest(self.path)

    def __repr__(self) -> str:
        counts = self.manifest.statistics
        return f"Dataset({self.reference!r}, episodes={counts.episodes}, steps={counts.steps})"

    @property
    def reference(self) -> str:
        """The text that opens exactly this version."""
        return str(self.path) if self.name is None else f"{self.name}@{self.version}"

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @cached_property
    def spaces(self) -> dict[str, AgentSpaces]:
        """By agent. The one agent of a single-agent dataset is called "agent"."""
        pairs = [AgentSpaces.from_json(pair) for pair in self.manifest.spaces]
        return {agent: pairs[number] for agent, number in self.manifest.agents.items()}

    @cached_property
    def index(self) -> pa.Table:
        """One row per agent's trajectory."""
        with open_parquet(self.path / INDEX) as parquet:
            return parquet.read()

    def returns(self) -> Array:
        """The return of each episode that has rewards, summed over its agents."""
        return episode_returns(self.index)

    def read_units(self) -> list[ReadUnit]:
        bounds = np.cumsum([0, *np.bincount(codes(self.index["file"]))])
        pairs = {number: self.spaces[agent] for agent, number in self.manifest.agents.items()}
        return [
            unit
            for file, start, stop in zip(self.manifest.files, bounds[:-1], bounds[1:], strict=True)
            for unit in read_units(self.path, file, pairs[file.spaces], self.index[start:stop])
        ]

    def episodes(self) -> Iterator[Episode | MultiAgentEpisode]:
        """Every episode, as soon as all of its agents' trajectories have been read."""
        trajectories = (pair for unit in self.read_units() for pair in from_block(unit.read()))
        if list(self.spaces) == [SINGLE_AGENT]:
            yield from (episode for _, episode in trajectories)
            return
        expected = Counter(self.index["episode_id"].to_pylist())
        gathering: dict[str | None, dict[str, Episode]] = {}
        for agent, own in trajectories:
            gathering.setdefault(own.id, {})[agent] = own
            if len(gathering[own.id]) == expected[own.id]:
                yield MultiAgentEpisode(
                    agents=gathering.pop(own.id),
                    id=own.id,
                    group=own.group,
                    start_time=own.start_time,
                    end_time=own.end_time,
                    tags=own.tags,
                )

    def summary(self) -> dict[str, Any]:
        """What `datasets show --json` prints."""
        manifest, counts = self.manifest, self.manifest.statistics
        return {
            "name": self.name,
            "version": self.version,
            "fingerprint": self.fingerprint,
            "path": str(self.path),
            "mean_return": None if counts.returns is None else counts.returns.mean,
            **counts.model_dump(),
            "agents": {
                agent: {"observation_space": describe(own.observation), "action_space": describe(own.action)}
                for agent, own in self.spaces.items()
            },
            "environment": None if manifest.environment is None else manifest.environment.model_dump(),
            "bytes": sum(file.bytes for file in manifest.files),
            "created": manifest.created,
            "origin": manifest.origin,
            "warnings": manifest.warnings,
        }
