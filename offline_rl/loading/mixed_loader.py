"""Batches that draw a fixed share of their rows from each of several datasets."""

import itertools
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from operator import itemgetter

import numpy as np
import torch

from offline_rl.connectors.batch import Batch, concatenate_batches, map_tensors
from offline_rl.connectors.window import Window
from offline_rl.errors import InputError
from offline_rl.loading.batch_feed import BatchFeed, Chunk
from offline_rl.loading.data_loader import DataLoader
from offline_rl.loading.data_spec import DataSpec
from offline_rl.loading.read_plan import RankInfo, ReadPosition

_SINGLE_LEARNER = RankInfo()


def loader_for(
    spec: DataSpec, device: torch.device, rank_info: RankInfo = _SINGLE_LEARNER, batch_size: int = 1
) -> DataLoader:
    return (MixedLoader if spec.mixed else DataLoader)(spec, device, rank_info, batch_size)


def samples_by_dataset(weights: Sequence[float], samples: int, world_size: int) -> list[int]:
    """Each dataset's part of a batch. All but the first are split evenly over the learners, so their shares add up."""
    others = [round(samples * weight / sum(weights) / world_size) * world_size for weight in weights[1:]]
    counts = [samples - sum(others), *others]
    if min(counts) < 1:
        raise InputError(
            f"A batch of {samples:,} samples is too small to give each dataset of `mix` its share. "
            "Raise training.batch_size, or make the weights less uneven."
        )
    return counts


class MixedLoader(DataLoader):
    """Each dataset is shuffled and streamed on its own. Passes over all the data ignore the weights."""

    def __init__(
        self, spec: DataSpec, device: torch.device, rank_info: RankInfo = _SINGLE_LEARNER, batch_size: int = 1
    ) -> None:
        super().__init__(spec, device, rank_info, batch_size)
        self._world_size = rank_info.world_size
        # A lone learner has all the data, whatever its batch.
        sizes = self._batch_sizes(batch_size) if self._world_size > 1 else [1] * len(spec.parts())
        self._loaders = [
            DataLoader(part, device, rank_info, size) for part, size in zip(spec.parts(), sizes, strict=True)
        ]

    def _batch_sizes(self, batch_size: int) -> list[int]:
        counts = samples_by_dataset(self.spec.weights, self.spec.samples_in(batch_size), self._world_size)
        return [count * self.spec.batch_maker.length for count in counts]

    @property
    def resident(self) -> bool:
        return all(loader.resident for loader in self._loaders)

    @property
    def streams_through_ray(self) -> bool:
        return any(loader.streams_through_ray for loader in self._loaders)

    def preload(self) -> None:
        for loader in self._loaders:
            loader.preload()

    def every_step(self, stages: int | None = None) -> Iterator[Window]:
        return itertools.chain.from_iterable(loader.every_step(stages) for loader in self._loaders)

    def every_action_chunk(self, stages: int) -> Iterator[Window]:
        return itertools.chain.from_iterable(loader.every_action_chunk(stages) for loader in self._loaders)

    def in_order(self, dropout_seed: int | None = None) -> Iterator[Batch]:
        return itertools.chain.from_iterable(loader.in_order(dropout_seed) for loader in self._loaders)

    def chunks(self, batch_size: int, seed: int, start: ReadPosition, epochs: int | None = None) -> Generator[Chunk]:
        """Without end. A position only counts batches, from which each dataset's own follows."""
        assert epochs is None
        per_chunk = self.batches_per_chunk(self.spec.samples_in(batch_size))
        # A resumed run gets the same chunks, since a batch's place in memory can change how sums round.
        first = start.batch - start.batch % per_chunk
        with ExitStack() as stack:
            feeds = []
            for number, (loader, size) in enumerate(zip(self._loaders, self._batch_sizes(batch_size), strict=True)):
                part_seed = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
                if loader.samples_of_rank(size):
                    position = loader.position_after(first, size, part_seed)
                    chunks = stack.enter_context(closing(loader.chunks(size, part_seed, position)))
                    feeds.append(BatchFeed(chunks, position))
            for served in itertools.count(first, per_chunk):
                batches = concatenate_batches([_take(feed, per_chunk) for feed in feeds], axis=1)
                skipped = max(start.batch - served, 0)
                positions = [ReadPosition(batch=served + offset + 1) for offset in range(skipped, per_chunk)]
                yield Chunk(map_tensors(itemgetter(slice(skipped, None)), batches), positions)


def _take(feed: BatchFeed, count: int) -> Batch:
    taken = []
    while count:
        ready = min(feed.ready(), count)
        taken.append(feed.take(ready))
        count -= ready
    return concatenate_batches(taken, axis=0)
