"""Which data is read when: a pure function of the shard sizes, seed, memory budget, batch size and world size."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError

_GOLDEN_RATIO = (math.sqrt(5) - 1) / 2


class ReadPosition(NamedTuple):
    """The next batch to be served."""

    epoch: int = 0
    group: int = 0
    batch: int = 0


class RankInfo(NamedTuple):
    """A learner's rank, and the number of learners."""

    rank: int = 0
    world_size: int = 1

    def share_of(self, count: int) -> range:
        """This rank's contiguous share of `count` items."""
        return range(count * self.rank // self.world_size, count * (self.rank + 1) // self.world_size)


class ShardSlice(NamedTuple):
    """A shard, and the range of its samples that this rank serves: all, unless another rank serves the rest."""

    shard_index: int
    start: int
    stop: int


@dataclass(frozen=True)
class ReadPlan:
    shard_bytes: tuple[int, ...]
    shard_samples: tuple[int, ...]
    budget: int
    """Each learner's memory for pools, in bytes."""
    rank_info: RankInfo
    batch_samples: int
    """Samples per batch over all ranks. A rank's share of the data equals its share of these."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.resident and 2 * max(self.shard_bytes) > self.budget:
            needed = math.ceil(min(2 * max(self.shard_bytes), sum(self.shard_bytes)) / 1e6)
            raise InputError(
                f"A memory budget of {self.budget:,} bytes cannot hold two of this dataset's row groups. "
                f"Raise resources.memory to at least {needed}MB."
            )

    @cached_property
    def resident(self) -> bool:
        """Whether every learner's share is read once and stays."""
        ranks = (self.rank_info._replace(rank=rank) for rank in range(self.rank_info.world_size))
        return all(self._bytes(self._resident_share(rank_info)) <= self.budget for rank_info in ranks)

    def shard_groups(self, epoch: int) -> list[list[ShardSlice]]:
        """This rank's share of an epoch, split into groups of shards that are in memory together."""
        if self.resident:
            return [sorted(self._resident_share(self.rank_info))]
        limit = self.budget // 2
        order = self._order(np.random.default_rng([self.seed, 0, epoch]), math.ceil(sum(self.shard_bytes) / limit))
        share = self._share(order, self.rank_info)
        sizes = np.array([self.shard_bytes[shard_slice.shard_index] for shard_slice in share])
        midpoints = (np.cumsum(sizes) - sizes / 2) / sizes.sum()
        count = math.ceil(sizes.sum() / limit)
        # Groups of equal size, since a small last one would be poorly mixed.
        while True:
            group_indices = (midpoints * count).astype(int)
            if np.bincount(group_indices, sizes).max() <= limit:
                break
            count += 1 + count // 32
        group_starts = np.unique(group_indices, return_index=True)[1].tolist()
        return [share[start:stop] for start, stop in pairwise([*group_starts, len(share)])]

    def batches(self, epoch: int, group: int, samples: int, batch_size: int) -> Array:
        """[batches, batch_size]: every sample of a group, shuffled. The last batch is filled up from the first."""
        order = np.random.default_rng([self.seed, 1, epoch, group, self.rank_info.rank]).permutation(samples)
        return np.resize(order, (math.ceil(samples / batch_size), batch_size))

    def position_after(self, batches: int, batch_size: int) -> ReadPosition:
        epoch = 0
        while True:
            samples = [sum(stop - start for _, start, stop in group) for group in self.shard_groups(epoch)]
            # Beside other learners, a group without samples serves one batch of padding.
            counts = [max(math.ceil(count / batch_size), self.rank_info.world_size > 1) for count in samples]
            if self.resident:
                return ReadPosition(batches // counts[0], 0, batches % counts[0])
            for group, count in enumerate(counts):
                if batches < count:
                    return ReadPosition(epoch, group, batches)
                batches -= count
            epoch += 1

    def _bytes(self, slices: list[ShardSlice]) -> int:
        return sum(self.shard_bytes[shard_slice.shard_index] for shard_slice in slices)

    def _resident_share(self, rank_info: RankInfo) -> list[ShardSlice]:
        return self._share(self._order(np.random.default_rng(0), 1), rank_info)

    def _order(self, rng: np.random.Generator, jitter: int) -> Array:
        """A shard order in which any stretch is spread evenly over the stored order, however the data was sorted.

        Multiples of the golden ratio give that. The shards are first shuffled locally, by up to `jitter` places, so
        that different ones share a group in each epoch.
        """
        count = len(self.shard_bytes)
        nearly_stored = np.argsort(np.arange(count) + rng.uniform(0, jitter, count))
        return nearly_stored[np.argsort((np.arange(count) * _GOLDEN_RATIO + rng.random()) % 1)]

    def _share(self, order: Array, rank_info: RankInfo) -> list[ShardSlice]:
        """A rank's part of `order`. It is cut by sample and not by shard, or a smaller share would be oversampled."""
        samples = np.array(self.shard_samples)[order]
        batch_share = rank_info.share_of(self.batch_samples)
        bounds = (int(samples.sum()) * bound // self.batch_samples for bound in (batch_share.start, batch_share.stop))
        starts, stops = (np.clip(bound - (np.cumsum(samples) - samples), 0, samples) for bound in bounds)
        slices = [
            ShardSlice(int(order[position]), int(starts[position]), int(stops[position]))
            for position in np.flatnonzero(starts < stops)
        ]
        # A rank without samples still needs a shard from which to build its masked batches.
        return slices or [ShardSlice(0, 0, 0)]
