"""Trajectories in flat tensors, from which windows are gathered."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.connectors.window import Window, nested_window
from offline_rl.episodes.block import cut_by_size
from offline_rl.loading.device_transfer import upload
from offline_rl.loading.packed_rows import PackedRows
from offline_rl.loading.read_plan import ShardSlice
from offline_rl.loading.row_decoding import RowFormat
from offline_rl.loading.shards import Shard
from offline_rl.storage.columns import from_binary

ROW_OVERHEAD_BYTES = 32
"""What a row needs beside its stored columns: its returns, and its place in the shuffled order."""


class EpisodePool:
    """Row 0 is all zeros, and stands for every step outside a trajectory."""

    def __init__(
        self,
        tables: Iterable[pa.Table],
        portions: Sequence[ShardSlice],
        parts: Sequence[Shard],
        format: RowFormat,
        device: torch.device,
    ) -> None:
        self._spaces, self._agents, self.device = format.spaces, format.agents, device
        self._offsets = list(accumulate((parts[portion.part].rows for portion in portions), initial=1))
        self.rows = self._offsets[-1]
        self._layout = PackedRows(format.columns)
        records = np.zeros((self.rows, self._layout.size), np.uint8)
        wide = {
            name: np.zeros((self.rows, *shape), dtype)
            for name, (dtype, shape) in format.columns.items()
            if name not in self._layout
        }
        arrays = wide | {name: own.numpy() for name, own in self._layout.columns(torch.from_numpy(records)).items()}
        filled = 1
        for table in tables:
            for batch in table.to_batches():
                for name, (dtype, shape) in format.columns.items():
                    arrays[name][filled : filled + len(batch)] = from_binary(batch[name], dtype, shape)
                filled += len(batch)
        if filled != self.rows:
            raise RuntimeError(f"The read gave {filled - 1} rows where the index has {self.rows - 1}.")

        self.segments: dict[int, int] = {}
        """By part: what to add to a step of its trajectory to get that step's row."""
        self._others: list[slice] = []
        """The samples that other learners serve."""
        own, to_end, samples = np.zeros(self.rows, bool), arrays["remaining"], 0
        for portion, offset in zip(portions, self._offsets, strict=False):
            part = parts[portion.part]
            first = offset - part.loaded.start + part.own.start
            own[first : first + len(part.own)] = True
            self._others += [
                slice(samples, samples + portion.start),
                slice(samples + portion.stop, samples + part.samples),
            ]
            samples += part.samples
            if part.is_segment:
                self.segments[portion.part] = offset - part.loaded.start
            if part.cut is not None:
                to_end = to_end.copy() if to_end is arrays["remaining"] else to_end
                to_end[offset : offset + part.rows] = np.arange(part.rows)[::-1]
        marks = {"records": records, "own": own} | ({} if to_end is arrays["remaining"] else {"to_end": to_end})
        sent = upload(marks, device)
        self._records = sent["records"]
        self.columns = upload(wide, device) | self._layout.columns(self._records)
        self.own = sent["own"]
        """All rows but those that are only around a segment."""
        self._remaining = self.columns.pop("remaining")
        self._to_end = sent.get("to_end", self._remaining)

    def runs(self, rows: int) -> Iterator[slice]:
        """Runs of whole parts, each of about this many rows."""
        for start, stop in cut_by_size(np.array(self._offsets), rows):
            yield slice(self._offsets[start], self._offsets[stop])

    def starts(self, length: int) -> Tensor:
        """The first row of each of the sequences of `length` steps into which the trajectories are cut."""
        starts = torch.nonzero(self.own & self.columns["acted"] & (self.columns["step"] % length == 0)).squeeze(1)
        if not (others := [samples for samples in self._others if samples.start < samples.stop]):
            return starts
        served = torch.ones_like(starts, dtype=torch.bool)
        for samples in others:
            served[samples] = False
        return starts[served]

    def last_observed(self, rows: Tensor) -> Tensor:
        """For each row, the row of its trajectory's last known observation, unless that terminated."""
        closing = rows + self._to_end[rows]
        return closing - (~self.columns["mask"][closing]).long()

    def window(self, rows: Tensor, back: int, ahead: int) -> Window:
        """The steps from `back` before each row to `ahead` after it."""
        index = rows[:, None]
        if back or ahead:
            shifts = torch.arange(-back, ahead + 1, device=self.device)
            present = self._layout.columns(self._records.index_select(0, rows)[:, None])
            index = (index + shifts) * ((shifts >= -present["step"]) & (shifts <= present["remaining"]))
            if self.segments:
                # The outermost rows of a segment lack their neighbours. Nothing that is served depends on them.
                index = index.clamp(0, self.rows - 1)

        def gathered(column: Tensor) -> Tensor:
            return column.index_select(0, index.flatten()).view(index.shape + column.shape[1:])

        narrow = self._layout.columns(gathered(self._records))
        columns = {
            name: narrow[name].contiguous() if name in narrow else gathered(own) for name, own in self.columns.items()
        }
        return nested_window(columns, self._spaces, self._agents)
