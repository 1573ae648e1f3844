"""An immutable description of what one module trains on. Each learner makes a `DataLoader` of it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from offline_rl.connectors.action_chunk import SINGLE_ACTION, ActionChunk
from offline_rl.connectors.agent_mapping import matches
from offline_rl.connectors.batch import Sequences
from offline_rl.connectors.module_pipelines import Connectors, make_connectors
from offline_rl.connectors.piece import Setup
from offline_rl.connectors.pipeline import DEFAULTS
from offline_rl.distributed.engine import Engine
from offline_rl.episodes.spaces import AgentSpaces, Space
from offline_rl.errors import InputError
from offline_rl.loading.batching import BatchMaker
from offline_rl.loading.category_dropout import CategoryDropout
from offline_rl.loading.episode_selection import EpisodeSelection
from offline_rl.loading.read_plan import RankInfo
from offline_rl.loading.row_decoding import row_format
from offline_rl.loading.shard_reader import ShardReader
from offline_rl.loading.trajectory_sums import TrajectorySums
from offline_rl.storage.dataset import Dataset


@dataclass(frozen=True)
class DataSpec:
    """Holds no rows, so it can be sent to other processes. Fitting changes only the state inside the pieces."""

    agents: list[str]
    spaces: AgentSpaces
    connectors: Connectors
    batch_maker: BatchMaker
    reader: ShardReader
    sums: TrajectorySums

    @property
    def engine(self) -> str:
        return self.reader.engine

    @property
    def has_rewards(self) -> bool:
        return "reward" in self.reader.row_format.columns

    @property
    def has_action_masks(self) -> bool:
        return "action_mask" in self.reader.row_format.columns

    def samples_in(self, batch_size: int) -> int:
        """How many steps, or whole sequences, make a batch of at least this many rows."""
        return math.ceil(batch_size / self.batch_maker.length)

    def for_remote_learners(self, world_size: int) -> Self:
        return replace(self, reader=self.reader.for_remote_learners(world_size))


def describe_data(
    dataset: Dataset,
    *,
    connectors: Any,
    agents: str | Sequence[str],
    discount: float,
    sequences: Sequences | None,
    look_back: int,
    next_actions: bool = False,
    one_hot_up_to: int | None,
    engine: Engine,
    memory: int,
    selection: EpisodeSelection | None = None,
    trains_other: bool = False,
    input_action_space: Space | None = None,
    chunk: ActionChunk = SINGLE_ACTION,
) -> DataSpec:
    """Builds copies of the pieces, and checks all that can be checked without reading a data file.

    With `trains_other`, shuffled batches have category dropout. `input_action_space` is as for `Connectors.build`.
    """
    agents = _matching_agents(dataset, agents)
    selection = selection or EpisodeSelection(np.ones(len(dataset.index), bool))
    spaces = selection.spaces or dataset.spaces[agents[0]]
    pipelines = (
        Connectors(defaults=["learner"]) if connectors is None else make_connectors(connectors, spaces, DEFAULTS)
    )
    pool_format = row_format(dataset, agents, pipelines.reads, selection)
    if "reward" not in pool_format.columns:
        pipelines.drop_unneeded_targets(())
    shapes = {name: pool_format.columns[name][1] for name in pipelines.reads}
    setup = Setup(spaces.observation, spaces.action, agents, discount, shapes, one_hot_up_to, chunk)
    pipelines.build(setup, look_back, input_action_space)
    pipelines.requires_grad_(False)

    index = dataset.index.filter(selection.mask)
    ends = index.filter(pc.is_in(index["agent"], pa.array(agents)))["end"]
    if len(ends) == 0:
        raise InputError(f"None of the chosen episodes has the agent {agents[0]!r}.")
    has_open_ends = pc.any(pc.not_equal(ends, "terminated")).as_py()
    dropout = CategoryDropout(spaces) if trains_other and spaces.naming.other_codes() else None
    batch_maker = BatchMaker(pipelines, sequences, pool_format.row_bytes, has_open_ends, next_actions, dropout)
    reader = ShardReader.of(selection.apply_to(dataset), pool_format, batch_maker.context, memory, engine)
    # Raises now, before anything is read, if the memory budget is too small.
    reader.plan(RankInfo())
    return DataSpec(agents, spaces, pipelines, batch_maker, reader, TrajectorySums(batch_maker, reader.shards))


def _matching_agents(dataset: Dataset, patterns: str | Sequence[str]) -> list[str]:
    space_ids = dataset.manifest.agents
    matched = [agent for agent in space_ids if matches(agent, [patterns] if isinstance(patterns, str) else patterns)]
    if not matched:
        raise InputError(f"No agent of the dataset matches {patterns!r}. Its agents are: {', '.join(space_ids)}.")
    for agent in matched:
        if space_ids[agent] != space_ids[matched[0]]:
            raise InputError(
                f"The agents {matched[0]!r} and {agent!r} have different spaces, so they cannot share batches or a "
                "module. Choose agents that are alike."
            )
    return matched
