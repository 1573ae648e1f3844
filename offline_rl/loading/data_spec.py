"""An immutable description of what one module trains on. Each learner makes a `DataLoader` of it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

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
from offline_rl.episodes.spaces import AgentSpaces, Array, Space
from offline_rl.errors import InputError
from offline_rl.loading.batching import BatchMaker
from offline_rl.loading.category_dropout import CategoryDropout
from offline_rl.loading.episode_selection import EpisodeSelection
from offline_rl.loading.read_plan import RankInfo
from offline_rl.loading.row_decoding import RowFormat, common_format, row_format
from offline_rl.loading.shard_reader import ShardReader
from offline_rl.loading.shards import SampleContext
from offline_rl.loading.trajectory_sums import TrajectorySums
from offline_rl.storage.dataset import Dataset


class MixedDataset(NamedTuple):
    """A dataset that is drawn from beside the first, whose own weight is 1."""

    dataset: Dataset
    weight: float
    rows: Array
    """A mask of the rows of its index that are trained on."""


class MixedPart(NamedTuple):
    weight: float
    reader: ShardReader
    sums: TrajectorySums


@dataclass(frozen=True)
class DataSpec:
    """Holds no rows, so it can be sent to other processes. Fitting changes only the state inside the pieces."""

    agents: list[str]
    spaces: AgentSpaces
    connectors: Connectors
    batch_maker: BatchMaker
    reader: ShardReader
    sums: TrajectorySums
    mixed: tuple[MixedPart, ...] = ()
    """The other datasets. They go through the same pieces."""

    @property
    def weights(self) -> list[float]:
        return [1.0, *(part.weight for part in self.mixed)]

    def parts(self) -> list[Self]:
        """A spec of each dataset alone."""
        others = [replace(self, reader=part.reader, sums=part.sums, mixed=()) for part in self.mixed]
        return [replace(self, mixed=()), *others]

    def map_parts(self, change: Callable[[Self], Self]) -> Self:
        first, *others = map(change, self.parts())
        weights = self.weights[1:]
        mixed = (MixedPart(weight, other.reader, other.sums) for weight, other in zip(weights, others, strict=True))
        return replace(first, mixed=tuple(mixed))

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
        return self.map_parts(lambda part: replace(part, reader=part.reader.for_remote_learners(world_size)))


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
    mixed: Sequence[MixedDataset] = (),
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
    sources = [(dataset, selection)]
    sources += [(other.dataset, EpisodeSelection(other.rows, spaces)) for other in mixed]
    pool_format = common_format([row_format(source, agents, pipelines.reads, chosen) for source, chosen in sources])
    if "reward" not in pool_format.columns:
        pipelines.drop_unneeded_targets(())
    shapes = {name: pool_format.columns[name][1] for name in pipelines.reads}
    setup = Setup(spaces.observation, spaces.action, agents, discount, shapes, one_hot_up_to, chunk)
    pipelines.build(setup, look_back, input_action_space)
    pipelines.requires_grad_(False)

    has_open_ends = any(_has_open_ends(source, chosen, agents) for source, chosen in sources)
    dropout = CategoryDropout(spaces) if trains_other and spaces.naming.other_codes() else None
    batch_maker = BatchMaker(pipelines, sequences, pool_format.row_bytes, has_open_ends, next_actions, dropout)
    views = [chosen.apply_to(source) for source, chosen in sources]
    reader, *others = _readers(views, pool_format, batch_maker.context, memory, engine)
    parts = tuple(
        MixedPart(weight, other, TrajectorySums(batch_maker, other.shards))
        for (_, weight, _), other in zip(mixed, others, strict=True)
    )
    return DataSpec(agents, spaces, pipelines, batch_maker, reader, TrajectorySums(batch_maker, reader.shards), parts)


def _has_open_ends(dataset: Dataset, selection: EpisodeSelection, agents: list[str]) -> bool:
    index = dataset.index.filter(selection.mask)
    ends = index.filter(pc.is_in(index["agent"], pa.array(agents)))["end"]
    if len(ends) == 0:
        raise InputError(f"None of the chosen episodes has the agent {agents[0]!r}.")
    return bool(pc.any(pc.not_equal(ends, "terminated")).as_py())


def _readers(
    datasets: Sequence[Dataset], pool_format: RowFormat, context: SampleContext, memory: int, engine: Engine
) -> list[ShardReader]:
    """They share the memory equally, except that the small ones leave what they do not need to the others."""
    readers: dict[int, ShardReader] = {}
    for number, dataset in sorted(enumerate(datasets), key=lambda entry: entry[1].manifest.statistics.steps):
        budget = memory // (len(datasets) - len(readers))
        readers[number] = reader = ShardReader.of(dataset, pool_format, context, budget, engine)
        # Raises now, before anything is read, if the memory budget is too small.
        memory -= min(budget, sum(reader.plan(RankInfo()).shard_bytes))
    return [readers[number] for number in range(len(datasets))]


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
