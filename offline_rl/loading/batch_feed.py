"""Hands a learner its batches one at a time, or many at once."""

from collections.abc import Iterator
from typing import NamedTuple

from offline_rl.connectors.batch import Batch, map_tensors, unstack_batch
from offline_rl.loading.read_plan import ReadPosition


class Chunk(NamedTuple):
    batches: Batch
    """Several batches, stacked along a new first axis."""
    positions: list[ReadPosition]
    """The read position after each batch."""


class BatchFeed:
    def __init__(self, chunks: Iterator[Chunk], position: ReadPosition) -> None:
        self._chunks = chunks
        self._chunk = Chunk({}, [])
        self._used = 0
        self._unstacked: list[Batch] = []
        self.position = position
        """The read position of the next batch."""

    def ready(self) -> int:
        """Waits for batches, and says how many can be taken at once."""
        if self._used == len(self._chunk.positions):
            self._chunk = next(self._chunks)
            self._used = 0
            self._unstacked = []
        return len(self._chunk.positions) - self._used

    def take(self, count: int) -> Batch:
        """The next `count` batches, stacked. `count` must not exceed `ready()`."""
        span = slice(self._used, self._used + count)
        self.position = self._chunk.positions[span.stop - 1]
        self._used = span.stop
        return map_tensors(lambda tensor: tensor[span], self._chunk.batches)

    def take_one(self) -> Batch:
        self.ready()
        if not self._unstacked:
            self._unstacked = unstack_batch(self._chunk.batches)
        self.position = self._chunk.positions[self._used]
        self._used += 1
        return self._unstacked[self._used - 1]
