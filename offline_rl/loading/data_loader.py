"""One learner's share of the data, as shuffled and prefetched batches on its device."""

import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter

import torch

from offline_rl.connectors.batch import Batch, map_tensors, stack_batches
from offline_rl.connectors.window import Window
from offline_rl.distributed.ray_session import ensure_ray
from offline_rl.loading.batch_feed import Chunk
from offline_rl.loading.batching import CHUNK_BYTES
from offline_rl.loading.data_spec import DataSpec
from offline_rl.loading.device_transfer import CAPTURE_LOCK, upload
from offline_rl.loading.episode_pool import EpisodePool
from offline_rl.loading.prefetch import prefetched
from offline_rl.loading.read_plan import RankInfo, ReadPlan, ReadPosition, ShardSlice

_MAX_BATCHES_PER_CHUNK = 64
_MAX_ROWS_IN_ORDER = 4096
_SINGLE_LEARNER = RankInfo()


class DataLoader:
    """Reads, shuffles and batches. It moves the connector pieces to its device; `fit_pieces` must have fitted them."""

    def __init__(
        self, spec: DataSpec, device: torch.device, rank_info: RankInfo = _SINGLE_LEARNER, batch_size: int = 1
    ) -> None:
        """Each learner gets the same share of the data as it has of a batch of `batch_size` rows."""
        self.spec = spec
        self.device = device
        self._batch_maker = spec.batch_maker
        self._plan = spec.reader.plan(rank_info, spec.samples_in(batch_size))
        self._resident_pool: EpisodePool | None = None
        self._stages_in_pool = 0
        spec.connectors.to(device)

    @property
    def resident(self) -> bool:
        """Whether the data is read once and stays in memory."""
        return self._plan.resident

    @property
    def streams_through_ray(self) -> bool:
        return self.spec.engine == "ray" and not self.resident

    def preload(self) -> None:
        """Reads resident data now, rather than with the first batch."""
        if self.resident:
            self._read(self._plan.shard_groups(0)[0], len(self._batch_maker.stages))

    def _read(self, slices: Sequence[ShardSlice], stages: int) -> EpisodePool:
        """A pool with the columns that the first `stages` stages add."""
        if not self.resident:
            pool = self.spec.reader.read(slices, self.device)
            self.spec.sums.add_to(pool, range(stages))
            return pool
        if self._resident_pool is None:
            self._resident_pool = self.spec.reader.read(slices, self.device)
        self.spec.sums.add_to(self._resident_pool, range(self._stages_in_pool, stages))
        self._stages_in_pool = max(self._stages_in_pool, stages)
        return self._resident_pool

    def every_step(self, stages: int | None = None) -> Iterator[Window]:
        """Every step after the first `stages` pipeline stages: by default all of them, and with 0 as recorded."""
        applied = self._batch_maker.stages[:stages]
        next_stage = self._batch_maker.stages[len(applied)] if len(applied) < len(self._batch_maker.stages) else None
        return self._over_all_rows(
            len(applied), partial(self._batch_maker.steps, stages=applied, next_stage=next_stage)
        )

    def every_action_chunk(self, stages: int) -> Iterator[Window]:
        """The chunk of actions from every step, as the action piece after the first `stages` stages gets it."""
        applied = self._batch_maker.stages[:stages]
        return self._over_all_rows(stages, partial(self._batch_maker.action_chunks, stages=applied))

    def _over_all_rows(
        self, stages: int, windows: Callable[[EpisodePool, torch.Tensor], Iterator[Window]]
    ) -> Iterator[Window]:
        for slices in self._plan.shard_groups(0):
            pool = self._read(slices, stages)
            yield from windows(pool, torch.nonzero(pool.is_owned).squeeze(1))
            del pool

    def in_order(self, dropout_seed: int | None = None) -> Iterator[Batch]:
        """Every step exactly once, in batches of no particular size. With a seed, categories are dropped out."""
        samples = max(
            1, min(CHUNK_BYTES // self._batch_maker.sample_bytes, _MAX_ROWS_IN_ORDER // self._batch_maker.length)
        )
        for group, slices in enumerate(self._plan.shard_groups(0)):
            pool = self._read(slices, len(self._batch_maker.stages))
            for index, rows in enumerate(pool.starts(self._batch_maker.length).split(samples)):
                if len(rows):
                    entropy = None if dropout_seed is None else [dropout_seed, 3, group, index]
                    yield self._batch_maker.gather(pool, rows, entropy)

    def chunks(self, batch_size: int, seed: int, start: ReadPosition, epochs: int | None = None) -> Generator[Chunk]:
        """The batches from `start` on, several at a time."""
        # Start Ray here, since an embedded Ray would die with a prefetch thread that started it.
        if self.streams_through_ray:
            ensure_ray()
        self.preload()
        plan = replace(self._plan, seed=seed)
        chunks = self._chunks(plan, self.samples_of_rank(batch_size), start, epochs)
        yield from prefetched(chunks, ahead=2, device=self.device)

    def samples_of_rank(self, batch_size: int) -> int:
        return len(self._plan.rank_info.share_of(self.spec.samples_in(batch_size)))

    def batches_per_chunk(self, samples: int) -> int:
        return min(max(1, CHUNK_BYTES // (samples * self._batch_maker.sample_bytes)), _MAX_BATCHES_PER_CHUNK)

    def position_after(self, batches: int, batch_size: int, seed: int) -> ReadPosition:
        """Where `chunks` is once it has served so many, worked out without reading."""
        return replace(self._plan, seed=seed).position_after(batches, self.samples_of_rank(batch_size))

    def _pools(
        self, plan: ReadPlan, start: ReadPosition, epochs: int | None
    ) -> Generator[tuple[int, int, EpisodePool]]:
        """Yields (epoch, group index, pool), from `start` on."""
        resident_groups = plan.shard_groups(0) if self.resident else None
        epoch_numbers = itertools.count(start.epoch) if epochs is None else range(start.epoch, epochs)
        for epoch in epoch_numbers:
            for group, slices in enumerate(resident_groups or plan.shard_groups(epoch)):
                if (epoch, group) >= (start.epoch, start.group):
                    yield epoch, group, self._read(slices, len(self._batch_maker.stages))

    def _chunks(self, plan: ReadPlan, samples: int, start: ReadPosition, epochs: int | None) -> Generator[Chunk]:
        pools = self._pools(plan, start, epochs)
        starts = None
        with closing(pools if self.resident else prefetched(pools, ahead=1, device=self.device)) as ready_pools:
            for epoch, group, pool in ready_pools:
                # Finding the starts synchronises the GPU, so for a resident pool it is done once.
                if starts is None or not self.resident:
                    starts = pool.starts(self._batch_maker.length)
                # A rank without data runs fully masked batches without end, so that the all-reduce does not hang.
                if not samples:
                    yield from itertools.repeat(Chunk(stack_batches(self._batch_maker.padding(pool, 1), 1), [start]))
                position = start if (epoch, group) == (start.epoch, start.group) else ReadPosition(epoch, group)
                if len(starts):
                    yield from self._chunks_of_pool(pool, starts, plan, samples, position)
                elif plan.rank_info.world_size > 1 and position.batch == 0:
                    yield Chunk(
                        stack_batches(self._batch_maker.padding(pool, samples), 1), [position._replace(batch=1)]
                    )
                del pool

    def _chunks_of_pool(
        self, pool: EpisodePool, starts: torch.Tensor, plan: ReadPlan, samples: int, position: ReadPosition
    ) -> Iterator[Chunk]:
        """All batches of a chunk are gathered, and go through the pieces, in one call."""
        epoch, group, served = position
        per_chunk = self.batches_per_chunk(samples)
        order = upload({"order": plan.batches(epoch, group, len(starts), samples)}, self.device)["order"]
        # A resumed run gets the same chunks, since a batch's place in memory can change how sums round.
        for first in range(served - served % per_chunk, len(order), per_chunk):
            sample_indices = order[first : first + per_chunk]
            skipped = max(served - first, 0)
            if skipped >= len(sample_indices):
                continue
            # A function of the position, like the order, so that a resumed run drops out the same categories.
            entropy = [plan.seed, 2, epoch, group, plan.rank_info.rank, first]
            with CAPTURE_LOCK if sample_indices.is_cuda else nullcontext():
                batches = stack_batches(
                    self._batch_maker.gather(pool, starts.take(sample_indices.flatten()), entropy), len(sample_indices)
                )
            positions = [
                ReadPosition(epoch, group, first + offset + 1) for offset in range(skipped, len(sample_indices))
            ]
            yield Chunk(map_tensors(itemgetter(slice(skipped, None)), batches), positions)
