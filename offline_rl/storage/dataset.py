"""One immutable version of a dataset."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import asdict
from functools import cached_property, partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from offline_rl.episodes.block import EpisodeBlock
from offline_rl.episodes.block_conversion import from_block
from offline_rl.episodes.episode import SINGLE_AGENT, Episode, MultiAgentEpisode
from offline_rl.episodes.outcomes import OUTCOME_PREFIX
from offline_rl.episodes.spaces import AgentSpaces, Array, describe
from offline_rl.errors import NotFound
from offline_rl.formatting import number
from offline_rl.fs.paths import AnyPath, locate
from offline_rl.notebook_display import card
from offline_rl.secret_redaction import hide_in_document
from offline_rl.storage.index import codes, episode_returns
from offline_rl.storage.manifest import MANIFEST, DataFile, read_manifest
from offline_rl.storage.parquet import open_parquet
from offline_rl.storage.reader import ReadUnit, read_units, readable_table
from offline_rl.storage.row_reader import stored_rows

if TYPE_CHECKING:
    import pandas
    import ray.data


class Dataset:
    """A version's folder. It opens without the registry, and then has no name."""

    def __init__(self, path: AnyPath | str, *, name: str | None = None, version: int | None = None) -> None:
        self.path = locate(path).resolve()
        self.name = name
        self.version = version
        self.manifest = read_manifest(self.path)

    def __repr__(self) -> str:
        statistics = self.manifest.statistics
        return f"Dataset({self.reference!r}, episodes={statistics.episodes}, steps={statistics.steps})"

    def _repr_html_(self) -> str:
        summary = self.summary()
        returns = summary["returns"]
        rows = [
            ("Episodes", f"{summary['episodes']:,}"),
            ("Steps", f"{summary['steps']:,}"),
            ("Mean return", number(returns["mean"]) if returns else "no rewards"),
            ("Ends", ", ".join(f"{count:,} {end}" for end, count in summary["ends"].items() if count)),
        ]
        for agent, spaces in summary["agents"].items():
            of_agent = f" of {agent}" if len(summary["agents"]) > 1 else ""
            rows.append((f"Observations{of_agent}", spaces["observation_space"]))
            rows.append((f"Actions{of_agent}", spaces["action_space"]))
        rows.append(("Outcomes", ", ".join(summary["outcomes"])))
        return card(f"Dataset {self.reference}", None, rows, summary["warnings"])

    @property
    def reference(self) -> str:
        """The string that opens exactly this version: `NAME@VERSION`, or the path if it has no name."""
        return str(self.path) if self.name is None else f"{self.name}@{self.version}"

    @property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint

    @cached_property
    def spaces(self) -> dict[str, AgentSpaces]:
        """The spaces of each agent. The one agent of a single-agent dataset is called "agent"."""
        pairs = [AgentSpaces.from_json(pair) for pair in self.manifest.spaces]
        return {agent: pairs[spaces_index] for agent, spaces_index in self.manifest.agents.items()}

    @property
    def outcomes(self) -> dict[str, str]:
        """The stored column of each outcome that every step has, by the outcome's name."""
        files = self.manifest.files
        return {
            column.removeprefix(OUTCOME_PREFIX): column
            for column in files[0].columns
            if column.startswith(OUTCOME_PREFIX) and all(column in file.columns for file in files)
        }

    @cached_property
    def index(self) -> pa.Table:
        """The episode index: one row per agent's trajectory."""
        tables = []
        for name in self.manifest.index_files():
            with open_parquet(self.path / name) as parquet:
                tables.append(parquet.read())
        return pa.concat_tables(tables).combine_chunks()

    def returns(self) -> Array:
        """The return of each episode that has rewards, summed over its agents."""
        return episode_returns(self.index)

    @property
    def decoded_bytes(self) -> int:
        return sum(file.decoded_bytes for file in self.manifest.files)

    def files(self) -> list[str]:
        """The paths of all the version's files, relative to its folder."""
        return [*(file.path for file in self.manifest.files), *self.manifest.index_files(), MANIFEST]

    def files_with_rows(self) -> list[tuple[DataFile, pa.Table]]:
        """Each data file, and its rows of the index."""
        bounds = pairwise(np.cumsum([0, *np.bincount(codes(self.index["file"]))]))
        return [(file, self.index[start:stop]) for file, (start, stop) in zip(self.manifest.files, bounds, strict=True)]

    def units_by_file(self) -> list[list[ReadUnit]]:
        pairs = {spaces_index: self.spaces[agent] for agent, spaces_index in self.manifest.agents.items()}
        return [read_units(self.path, file, pairs[file.spaces], rows) for file, rows in self.files_with_rows()]

    def read_units(self) -> list[ReadUnit]:
        return [unit for units in self.units_by_file() for unit in units]

    def step_values(self, columns: Collection[str], chosen: Array) -> dict[str, Array]:
        """Stored columns of one number per step, each as float64 [steps]. `chosen` masks the index.

        A step that lacks a column is left out of it.
        """
        chunks: dict[str, list[Array]] = {name: [np.zeros(0)] for name in columns}
        for block in self.chosen_blocks(columns, chosen):
            for name, column in block.columns.items():
                chunks[name].append(column.values[column.present])
        return {name: np.concatenate(values) for name, values in chunks.items()}

    def chosen_blocks(self, columns: Collection[str], chosen: Array) -> Iterator[EpisodeBlock]:
        """These columns of the trajectories that `chosen` flags in the index, in order."""
        start = 0
        for unit in self.read_units() if columns else []:
            flags = chosen[start : start + len(unit.trajectories)]
            start += len(flags)
            if flags.any():
                yield unit.read(columns).select(flags)

    def to_pandas(self) -> "pandas.DataFrame":
        """The stored rows, closing rows included, with categories as their words instead of their codes."""
        return pa.concat_tables(map(readable_table, self.units_by_file()), promote_options="permissive").to_pandas()

    def to_ray(self) -> "ray.data.Dataset":
        """The same rows as a lazy Ray Dataset. If Ray is not running, an embedded one is started and left on."""
        from offline_rl.distributed.ray_engine import persistent_ray_dataset

        return persistent_ray_dataset([partial(readable_table, units) for units in self.units_by_file()], [self.path])

    def episodes(self) -> Iterator[Episode | MultiAgentEpisode]:
        """Yields each episode as soon as all of its agents' trajectories have been read."""
        trajectories = (pair for unit in self.read_units() for pair in from_block(unit.read()))
        if list(self.spaces) == [SINGLE_AGENT]:
            yield from (episode for _, episode in trajectories)
            return
        agent_counts = Counter(self.index["episode_id"].to_pylist())
        incomplete: dict[str | None, dict[str, Episode]] = {}
        for agent, trajectory in trajectories:
            incomplete.setdefault(trajectory.id, {})[agent] = trajectory
            if len(incomplete[trajectory.id]) == agent_counts[trajectory.id]:
                yield MultiAgentEpisode(
                    agents=incomplete.pop(trajectory.id),
                    id=trajectory.id,
                    group=trajectory.group,
                    start_time=trajectory.start_time,
                    end_time=trajectory.end_time,
                    tags=trajectory.tags,
                )

    def rows(self, trajectory: int, start: int = 0, stop: int | None = None) -> list[dict[str, Any]]:
        """The stored rows of the trajectory at this position in the index. Its closing row is the last."""
        if not 0 <= trajectory < len(self.index):
            raise NotFound(f"{self.reference} has the trajectories 0 to {len(self.index) - 1:,}, and no {trajectory}.")
        entry = {key: self.index[key][trajectory].as_py() for key in ("row", "length", "file", "agent")}
        rows = range(entry["row"], entry["row"] + entry["length"] + 1)[start:stop]
        if not rows:
            return []
        file = next(data_file for data_file in self.manifest.files if data_file.path == entry["file"])
        return stored_rows(self.path, file, self.spaces[entry["agent"]], rows)

    def summary(self) -> dict[str, Any]:
        """What `datasets show --json` prints."""
        manifest = self.manifest
        statistics = manifest.statistics
        environment = None if manifest.environment is None else manifest.environment.model_dump()
        return {
            "name": self.name,
            "version": self.version,
            "fingerprint": self.fingerprint,
            "path": str(self.path),
            "mean_return": None if statistics.returns is None else statistics.returns.mean,
            **statistics.model_dump(),
            "agents": {
                agent: {
                    "observation_space": describe(spaces.observation, limit=8),
                    "action_space": describe(spaces.action, limit=8),
                    **asdict(spaces.naming),
                }
                for agent, spaces in self.spaces.items()
            },
            "outcomes": self.outcomes,
            "environment": hide_in_document(environment),
            "reference_scores": None if manifest.reference_scores is None else manifest.reference_scores.model_dump(),
            "bytes": sum(file.bytes for file in manifest.files),
            "created": manifest.created,
            "origin": hide_in_document(manifest.origin),
            "warnings": manifest.source_warnings + manifest.check_warnings,
        }
