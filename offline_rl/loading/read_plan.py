"""Which data is read when: a pure function of the sizes, the seed, the budget, the batch and the learners."""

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
    window: int = 0
    batch: int = 0


class RankInfo(NamedTuple):
    """Which of how many learners this is."""

    rank: int = 0
    learners: int = 1

    def share_of(self, count: int) -> range:
        return range(count * self.rank // self.learners, count * (self.rank + 1) // self.learners)


class ShardSlice(NamedTuple):
    """A part, and which of its samples are served: all, unless another learner serves the rest."""

    part: int
    start: int
    stop: int


@dataclass(frozen=True)
class ReadPlan:
    part_bytes: tuple[int, ...]
    part_samples: tuple[int, ...]
    budget: int
    """Of each learner."""
    seat: RankInfo
    batch_samples: int
    """Of a whole batch. Each learner gets as much of the data as it has of that."""
    seed: int = 0

    def __post_init__(self) -> None:
        if not self.resident and 2 * max(self.part_bytes) > self.budget:
            needed = math.ceil(min(2 * max(self.part_bytes), sum(self.part_bytes)) / 1e6)
            raise InputError(
                f"A memory budget of {self.budget:,} bytes cannot hold two of this dataset's row groups. "
                f"Raise resources.memory to at least {needed}MB."
            )

    @cached_property
    def resident(self) -> bool:
        """Whether every learner's share is read once and stays."""
        seats = (self.seat._replace(rank=rank) for rank in range(self.seat.learners))
        return all(self._bytes(self._lasting_share(seat)) <= self.budget for seat in seats)

    def windows(self, epoch: int) -> list[list[ShardSlice]]:
        """This learner's share of an epoch, in groups that are pooled together."""
        if self.resident:
            return [sorted(self._lasting_share(self.seat))]
        limit = self.budget // 2
        order = self._order(np.random.default_rng([self.seed, 0, epoch]), math.ceil(sum(self.part_bytes) / limit))
        share = self._share(order, self.seat)
        sizes = np.array([self.part_bytes[portion.part] for portion in share])
        middles, count = (np.cumsum(sizes) - sizes / 2) / sizes.sum(), math.ceil(sizes.sum() / limit)
        # Windows of one size, since a small last one would be poorly mixed.
        while np.bincount(numbers := (middles * count).astype(int), sizes).max() > limit:
            count += 1 + count // 32
        firsts = np.unique(numbers, return_index=True)[1].tolist()
        return [share[start:stop] for start, stop in pairwise([*firsts, len(share)])]

    def batches(self, epoch: int, window: int, samples: int, batch_size: int) -> Array:
        """[batches, batch_size]: every sample of a window, shuffled. The last batch is filled up from the first."""
        order = np.random.default_rng([self.seed, 1, epoch, window, self.seat.rank]).permutation(samples)
        return np.resize(order, (math.ceil(samples / batch_size), batch_size))

    def _bytes(self, portions: list[ShardSlice]) -> int:
        return sum(self.part_bytes[portion.part] for portion in portions)

    def _lasting_share(self, seat: RankInfo) -> list[ShardSlice]:
        return self._share(self._order(np.random.default_rng(0), 1), seat)

    def _order(self, rng: np.random.Generator, jitter: int) -> Array:
        """An order of which every run is spread evenly over the stored one, however the data was sorted.

        Multiples of the golden ratio do that. Parts first swap places with their neighbours, to change their company.
        """
        count = len(self.part_bytes)
        nearly_stored = np.argsort(np.arange(count) + rng.uniform(0, jitter, count))
        return nearly_stored[np.argsort((np.arange(count) * _GOLDEN_RATIO + rng.random()) % 1)]

    def _share(self, order: Array, seat: RankInfo) -> list[ShardSlice]:
        """Shares are cut to the sample, or those of a small one would be drawn more often than the others."""
        samples, own = np.array(self.part_samples)[order], seat.share_of(self.batch_samples)
        bounds = (int(samples.sum()) * bound // self.batch_samples for bound in (own.start, own.stop))
        starts, stops = (np.clip(bound - (np.cumsum(samples) - samples), 0, samples) for bound in bounds)
        portions = [
            ShardSlice(int(order[at]), int(starts[at]), int(stops[at])) for at in np.flatnonzero(starts < stops)
        ]
        # A learner with no rows still needs some to stand in for them.
        return portions or [ShardSlice(0, 0, 0)]
