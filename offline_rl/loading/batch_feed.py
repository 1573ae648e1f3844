"""Hands a learner its batches one at a time, or many at once."""

from collections.abc import Iterator
from typing import NamedTuple

from offline_rl.connectors.batch import Batch, map_tensors, unstack_batch
from offline_rl.loading.read_plan import ReadPosition


class Chunk(NamedTuple):
    batches: Batch
    """Its tensors have a first axis with one entry for each batch."""
    positions: list[ReadPosition]
    """The one that follows each batch."""


class BatchFeed:
    def __init__(self, chunks: Iterator[Chunk], position: ReadPosition) -> None:
        self._chunks, self._chunk, self._used = chunks, Chunk({}, []), 0
        self._single: list[Batch] = []
        self.position = position
        """Of the next batch."""

    def ready(self) -> int:
        """Waits for batches, and says how many can be taken at once."""
        if self._used == len(self._chunk.positions):
            self._chunk, self._used, self._single = next(self._chunks), 0, []
        return len(self._chunk.positions) - self._used

    def take(self, count: int) -> Batch:
        """Stacked. It must not be more than are `ready`."""
        taken = slice(self._used, self._used + count)
        self._used, self.position = taken.stop, self._chunk.positions[taken.stop - 1]
        return map_tensors(lambda tensor: tensor[taken], self._chunk.batches)

    def take_one(self) -> Batch:
        self.ready()
        self._single = self._single or unstack_batch(self._chunk.batches)
        self._used, self.position = self._used + 1, self._chunk.positions[self._used]
        return self._single[self._used - 1]
