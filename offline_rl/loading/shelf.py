"""One module's share of a dataset as it lies in storage, and how any of it becomes a pool."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from offline_rl.loading.parts import Context, Part, cut_up, whole
from offline_rl.loading.plan import Portion, ReadPlan, Seat
from offline_rl.loading.pool import ROW_OVERHEAD_BYTES, Pool
from offline_rl.loading.rows import RowFormat, decode
from offline_rl.storage.dataset import Dataset
from offline_rl.storage.engine import Placement, choose_engine, placement, run_tasks

_TASK_BYTES = 16 * 2**20
_SEGMENTS_PER_BUDGET = 128
_MOST_READS_AT_ONCE = 8


class Shelf:
    def __init__(self, dataset: Dataset, format: RowFormat, context: Context, budget: int, engine: str) -> None:
        self._path, self._format, self._budget = dataset.path, format, budget
        self._row_bytes = format.row_bytes + ROW_OVERHEAD_BYTES
        units = (whole(unit, format.lengths_in(unit), context) for unit in dataset.read_units())
        self.parts: list[Part] = [part for part in units if part.rows]
        total = sum(part.rows for part in self.parts)
        if total * self._row_bytes > budget:
            wanted = budget // (_SEGMENTS_PER_BUDGET * self._row_bytes)
            self.parts = [segment for part in self.parts for segment in cut_up(part, wanted, context)]
        self.engine = choose_engine(engine, total * format.row_bytes)
        self._placement: Placement | None = None

    def plan(self, seat: Seat, batch_samples: int = 1) -> ReadPlan:
        sizes = tuple(part.rows * self._row_bytes for part in self.parts)
        return ReadPlan(sizes, tuple(part.samples for part in self.parts), self._budget, seat, batch_samples)

    def ready_to_travel(self, learners: int) -> None:
        """A learner may be on a node that cannot see the files, so where to read them is settled here."""
        self._placement = self._find_placement(learners)

    def _find_placement(self, learners: int) -> Placement:
        """Reads reserve no CPU, since learners may have reserved them all."""
        found = placement(self.engine, [self._path])
        return replace(found, unreserved=min(max(found.cpus // learners, 1), _MOST_READS_AT_ONCE))

    def pools_of_segments(self, device: torch.device) -> Iterator[Pool]:
        if any(part.is_segment for part in self.parts):
            for window in self.plan(Seat()).windows(0):
                if segments := [portion for portion in window if self.parts[portion.part].is_segment]:
                    yield self.read(segments, device)

    def read(self, portions: Sequence[Portion], device: torch.device) -> Pool:
        parts = [self.parts[portion.part] for portion in portions]
        size = sum(part.rows for part in parts) * self._format.row_bytes
        per_task = math.ceil(len(parts) / math.ceil(size / _TASK_BYTES))
        tasks = [partial(decode, parts[at : at + per_task], self._format) for at in range(0, len(parts), per_task)]
        tables = run_tasks(self.engine, tasks, self._placement or self._find_placement(1))
        return Pool(tables, portions, self.parts, self._format, device)
