"""Which data is read when: a pure function of the sizes, the seed, the budget and the number of learners."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from offline_rl.episodes.spaces import Array
from offline_rl.errors import InputError


class Position(NamedTuple):
    """The next batch to be served."""

    epoch: int = 0
    window: int = 0
    batch: int = 0


@dataclass(frozen=True)
class ReadPlan:
    unit_bytes: tuple[int, ...]
    budget: int
    seed: int = 0
    rank: int = 0
    learners: int = 1

    def __post_init__(self) -> None:
        if not self.resident and 2 * max(self.unit_bytes) > self.budget:
            needed = math.ceil(min(2 * max(self.unit_bytes), sum(self.unit_bytes)) / 1e6)
            raise InputError(
                f"A memory budget of {self.budget:,} bytes cannot hold two of this dataset's row groups. "
                f"Raise resources.memory to at least {needed}MB."
            )

    @property
    def resident(self) -> bool:
        """Whether the data is read once and stays."""
        return sum(self.unit_bytes) <= self.budget

    def windows(self, epoch: int) -> list[list[int]]:
        """This rank's units for an epoch, in groups that are pooled together."""
        order = np.random.default_rng([self.seed, 0, 0 if self.resident else epoch]).permutation(len(self.unit_bytes))
        # With fewer units than learners, some are dealt twice, so that no learner is left without data.
        share = np.resize(order, max(len(order), self.learners))[self.rank :: self.learners].tolist()
        if self.resident:
            return [sorted(share)]
        total, limit = sum(self.unit_bytes[unit] for unit in share), self.budget // 2
        even_size = total / math.ceil(total / limit)
        windows: list[list[int]] = [[]]
        size = 0
        for unit in share:
            if size >= even_size or size + self.unit_bytes[unit] > limit:
                windows.append([])
                size = 0
            windows[-1].append(unit)
            size += self.unit_bytes[unit]
        return windows

    def batches(self, epoch: int, window: int, samples: int, batch_size: int) -> Array:
        """[batches, batch_size]: every sample of a window, shuffled. The last batch is filled up from the first."""
        order = np.random.default_rng([self.seed, 1, epoch, window, self.rank]).permutation(samples)
        return np.resize(order, (math.ceil(samples / batch_size), batch_size))
