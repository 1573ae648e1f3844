"""The replay buffer: trajectories in flat tensors, from which windows of steps are gathered."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from offline_rl.connectors.window import Window, nested_window
from offline_rl.episodes.block import cut_by_size
from offline_rl.episodes.spaces import from_leaves, leaves
from offline_rl.loading.device_transfer import upload
from offline_rl.loading.packed_rows import PackedRows
from offline_rl.loading.read_plan import ShardSlice
from offline_rl.loading.row_decoding import RowFormat
from offline_rl.loading.shards import Shard
from offline_rl.storage.columns import from_binary

ROW_OVERHEAD_BYTES = 32
"""Memory per row beyond its stored columns: its returns, and its index in the shuffled order."""


class EpisodePool:
    """Row 0 is all zeros, and stands for every step outside a trajectory."""

    def __init__(
        self,
        tables: Iterable[pa.Table],
        slices: Sequence[ShardSlice],
        shards: Sequence[Shard],
        row_format: RowFormat,
        device: torch.device,
    ) -> None:
        """`tables` hold the decoded rows of `slices`, in order. The slices index into `shards`."""
        self._spaces = row_format.spaces
        self._agents = row_format.agents
        self.device = device
        self._offsets = list(accumulate((shards[shard_slice.shard_index].rows for shard_slice in slices), initial=1))
        self.rows = self._offsets[-1]
        self._layout = PackedRows(row_format.columns)
        records = np.zeros((self.rows, self._layout.size), np.uint8)
        wide = {
            name: np.zeros((self.rows, *shape), dtype)
            for name, (dtype, shape) in row_format.columns.items()
            if name not in self._layout
        }
        arrays = wide | {name: view.numpy() for name, view in self._layout.columns(torch.from_numpy(records)).items()}
        filled = 1
        for table in tables:
            for batch in table.to_batches():
                for name, (dtype, shape) in row_format.columns.items():
                    arrays[name][filled : filled + len(batch)] = from_binary(batch[name], dtype, shape)
                filled += len(batch)
        if filled != self.rows:
            raise RuntimeError(f"The read gave {filled - 1} rows where the index has {self.rows - 1}.")

        self.segment_offsets: dict[int, int] = {}
        """For each shard that is a segment: what to add to a step of its trajectory to get that step's row."""
        self._other_ranks_samples: list[slice] = []
        is_owned = np.zeros(self.rows, bool)
        row_arrays: dict[str, np.ndarray] = {"records": records, "is_owned": is_owned}
        samples = 0
        for shard_slice, offset in zip(slices, self._offsets, strict=False):
            shard = shards[shard_slice.shard_index]
            first_owned = offset - shard.loaded.start + shard.owned.start
            is_owned[first_owned : first_owned + len(shard.owned)] = True
            self._other_ranks_samples += [
                slice(samples, samples + shard_slice.start),
                slice(samples + shard_slice.stop, samples + shard.samples),
            ]
            samples += shard.samples
            if shard.is_segment:
                self.segment_offsets[shard_slice.shard_index] = offset - shard.loaded.start
            if shard.cut is not None:
                # The trajectory's tail directly follows the segment, so its end is nearer than `remaining` says.
                if "rows_to_end" not in row_arrays:
                    row_arrays["rows_to_end"] = arrays["remaining"].copy()
                row_arrays["rows_to_end"][offset : offset + shard.rows] = np.arange(shard.rows)[::-1]
        uploaded = upload(row_arrays, device)
        self._records = uploaded["records"]
        self.columns = upload(wide, device) | self._layout.columns(self._records)
        self.is_owned = uploaded["is_owned"]
        """bool [rows]: false for row 0, and for rows that are loaded only as a segment's context."""
        remaining = self.columns.pop("remaining")
        self._rows_to_end = uploaded.get("rows_to_end", remaining)

    def row_ranges(self, rows: int) -> Iterator[slice]:
        """Splits the pool at shard boundaries into ranges of about this many rows."""
        for start, stop in cut_by_size(np.array(self._offsets), rows):
            yield slice(self._offsets[start], self._offsets[stop])

    def starts(self, length: int) -> Tensor:
        """The first row of each of the sequences of `length` steps into which the trajectories are cut."""
        starts = torch.nonzero(self.is_owned & self.columns["acted"] & (self.columns["step"] % length == 0)).squeeze(1)
        excluded = [samples for samples in self._other_ranks_samples if samples.start < samples.stop]
        if not excluded:
            return starts
        served = torch.ones_like(starts, dtype=torch.bool)
        for samples in excluded:
            served[samples] = False
        return starts[served]

    def last_observed(self, rows: Tensor) -> Tensor:
        """For each row, the row of its trajectory's last known observation. Arbitrary if the trajectory terminated."""
        last_rows = rows + self._rows_to_end[rows]
        return last_rows - (~self.columns["mask"][last_rows]).long()

    def _rows_around(self, rows: Tensor, back: int, ahead: int) -> Tensor:
        """[rows, back + 1 + ahead], with 0 outside the trajectory."""
        index = rows[:, None]
        if back or ahead:
            shifts = torch.arange(-back, ahead + 1, device=self.device)
            centre = self._layout.columns(self._records.index_select(0, rows)[:, None])
            index = (index + shifts) * ((shifts >= -centre["step"]) & (shifts <= centre["remaining"]))
            if self.segment_offsets:
                # The outermost rows of a segment lack their neighbours. Nothing that is served depends on them.
                index = index.clamp(0, self.rows - 1)
        return index

    def action_chunks(self, rows: Tensor, steps: int, length: int) -> tuple[Any, Tensor]:
        """The `length` actions from each of the `steps` steps from each row on: [rows * steps, length, ...].

        Also returns which of them were taken. Past its end, a trajectory repeats its last action.
        """
        firsts = self._rows_around(rows, 0, steps - 1).flatten()
        remaining = self._layout.columns(self._records.index_select(0, firsts)[:, None])["remaining"]
        offsets = torch.arange(length, device=self.device)
        index = (firsts[:, None] + offsets.minimum((remaining - 1).clamp(min=0))).clamp(max=self.rows - 1)
        actions = {name: self.columns[name][index] for name in leaves(self._spaces.action, "action")}
        return from_leaves(self._spaces.action, actions, "action"), offsets < remaining

    def window(self, rows: Tensor, back: int, ahead: int) -> Window:
        """The steps from `back` before each row to `ahead` after it."""
        index = self._rows_around(rows, back, ahead)

        def gather(column: Tensor) -> Tensor:
            return column.index_select(0, index.flatten()).view(index.shape + column.shape[1:])

        narrow = self._layout.columns(gather(self._records))
        columns = {
            name: narrow[name].contiguous() if name in narrow else gather(column)
            for name, column in self.columns.items()
        }
        return nested_window(columns, self._spaces, self._agents)
