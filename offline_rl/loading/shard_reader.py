"""Divides one module's data into shards, and reads any of them into an episode pool."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal, Self

import torch

from offline_rl.distributed.engine import choose_engine, find_placement, run_tasks
from offline_rl.distributed.task_types import Placement
from offline_rl.fs.paths import AnyPath
from offline_rl.loading.episode_pool import ROW_OVERHEAD_BYTES, EpisodePool
from offline_rl.loading.read_plan import RankInfo, ReadPlan, ShardSlice
from offline_rl.loading.row_decoding import RowFormat, decode
from offline_rl.loading.shards import SampleContext, Shard, split_into_segments, whole_shard
from offline_rl.storage.dataset import Dataset

_TASK_BYTES = 16 * 2**20
_SEGMENTS_PER_BUDGET = 128
_MAX_CONCURRENT_READS = 8


@dataclass(frozen=True)
class ShardReader:
    path: AnyPath
    row_format: RowFormat
    shards: tuple[Shard, ...]
    budget: int
    """Each learner's memory for pools, in bytes."""
    engine: Literal["local", "ray"]
    placement: Placement | None = None
    """The nodes on which reads run. If None, they are looked up for each read."""

    @classmethod
    def of(cls, dataset: Dataset, row_format: RowFormat, context: SampleContext, budget: int, engine: str) -> Self:
        """Long trajectories are split into segments only if the data does not fit in the budget."""
        row_bytes = row_format.row_bytes + ROW_OVERHEAD_BYTES
        shards = [whole_shard(unit, row_format.lengths_in(unit), context) for unit in dataset.read_units()]
        shards = [shard for shard in shards if shard.rows]
        rows = sum(shard.rows for shard in shards)
        if rows * row_bytes > budget:
            segment_rows = budget // (_SEGMENTS_PER_BUDGET * row_bytes)
            shards = [segment for shard in shards for segment in split_into_segments(shard, segment_rows, context)]
        return cls(dataset.path, row_format, tuple(shards), budget, choose_engine(engine, rows * row_format.row_bytes))

    @property
    def has_segments(self) -> bool:
        return any(shard.is_segment for shard in self.shards)

    def plan(self, rank_info: RankInfo, batch_samples: int = 1) -> ReadPlan:
        sizes = tuple(shard.rows * (self.row_format.row_bytes + ROW_OVERHEAD_BYTES) for shard in self.shards)
        return ReadPlan(sizes, tuple(shard.samples for shard in self.shards), self.budget, rank_info, batch_samples)

    def for_remote_learners(self, world_size: int) -> Self:
        """A learner's node may not see the files, so the job's process decides where they are read."""
        return replace(self, placement=self._find_placement(world_size))

    def _find_placement(self, world_size: int) -> Placement:
        """Reads reserve no CPU, since learners may have reserved them all."""
        placement = find_placement(self.engine, [self.path])
        return replace(placement, unreserved_tasks=min(max(placement.cpus // world_size, 1), _MAX_CONCURRENT_READS))

    def segment_pools(self, device: torch.device) -> Iterator[EpisodePool]:
        """Every segment once, in pools that fit in the budget."""
        for group in self.plan(RankInfo()).shard_groups(0):
            segments = [shard_slice for shard_slice in group if self.shards[shard_slice.shard_index].is_segment]
            if segments:
                yield self.read(segments, device)

    def read(self, slices: Sequence[ShardSlice], device: torch.device) -> EpisodePool:
        shards = [self.shards[shard_slice.shard_index] for shard_slice in slices]
        size = sum(shard.rows for shard in shards) * self.row_format.row_bytes
        per_task = math.ceil(len(shards) / math.ceil(size / _TASK_BYTES))
        starts = range(0, len(shards), per_task)
        tasks = [partial(decode, shards[start : start + per_task], self.row_format) for start in starts]
        tables = run_tasks(self.engine, tasks, self.placement or self._find_placement(1))
        return EpisodePool(tables, slices, self.shards, self.row_format, device)
