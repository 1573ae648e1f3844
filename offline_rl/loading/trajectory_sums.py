"""Sums over the rest of a trajectory, such as returns-to-go, also where a pool holds only a segment of it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from offline_rl.connectors.piece import EpisodePiece
from offline_rl.loading.batching import BatchMaker
from offline_rl.loading.episode_pool import EpisodePool
from offline_rl.loading.shards import Shard

_ROWS_PER_PASS = 2**16
"""Summing takes many times a column's memory, so a pool is summed in ranges of about this many rows."""


@dataclass(frozen=True)
class TrajectorySums:
    """A segment's sums stop at its cut. Once the value at every cut is known, any segment can be read alone."""

    batch_maker: BatchMaker
    shards: Sequence[Shard]
    values_at_cuts: Mapping[int, Mapping[int, Mapping[str, float]]] = field(default_factory=dict)
    """By stage, then shard: each column's value at the shard's cut."""

    def with_cuts_of(self, stage: int, pools: Iterable[EpisodePool]) -> Self:
        """Adds one stage's values at the cuts. Stages up to it must be fitted, and `pools` must cover every segment."""
        partial_sums: dict[int, dict[str, float]] = {}
        for pool in pools:
            self.add_to(pool, range(stage))
            sums = self._sums(pool, stage)
            for index, offset in pool.segment_offsets.items():
                # The previous segment's cut lies inside this one.
                cut = self.shards[index - 1].cut if index > 0 else None
                if cut is not None:
                    partial_sums[index - 1] = {name: float(column[offset + cut]) for name, column in sums.items()}
        totals: dict[int, dict[str, float]] = {}
        for index in sorted(partial_sums, reverse=True):
            discount = partial_sums[index].pop("onward")
            later = totals.get(index + 1, {})
            totals[index] = {name: value + discount * later.get(name, 0) for name, value in partial_sums[index].items()}
        return replace(self, values_at_cuts={**self.values_at_cuts, stage: totals})

    def add_to(self, pool: EpisodePool, stages: range) -> None:
        """Adds to the pool the columns of every `EpisodePiece` among these stages."""
        for stage in stages:
            if not isinstance(self.batch_maker.stages[stage].piece, EpisodePiece):
                continue
            sums = self._sums(pool, stage)
            discounts = sums.pop("onward")
            for index, offset in pool.segment_offsets.items():
                rows = slice(offset + self.shards[index].loaded.start, offset + self.shards[index].loaded.stop)
                for name, value in self.values_at_cuts[stage].get(index, {}).items():
                    sums[name][rows] += discounts[rows] * value
            pool.columns |= sums

    def _sums(self, pool: EpisodePool, stage_index: int) -> dict[str, Tensor]:
        """One stage's sums for every row, up to the end of its trajectory or the cut of its segment."""
        earlier_stages = self.batch_maker.stages[:stage_index]
        piece = self.batch_maker.stages[stage_index].piece
        assert isinstance(piece, EpisodePiece)
        past_cut = torch.zeros(pool.rows, dtype=torch.bool, device=pool.device)
        for index, offset in pool.segment_offsets.items():
            shard = self.shards[index]
            if shard.cut is not None:
                past_cut[offset + shard.cut : offset + shard.loaded.stop] = True
        sums: dict[str, Tensor] = {}
        for rows in pool.row_ranges(_ROWS_PER_PASS):
            if any(stage.piece.pipeline == "learner" for stage in earlier_stages):
                windows = self.batch_maker.steps(
                    pool, torch.arange(rows.start, rows.stop, device=pool.device), earlier_stages
                )
                chunks = [{name: window[name][:, 0].clone() for name in piece.inputs} for window in windows]
                columns = {name: torch.cat([chunk[name] for chunk in chunks]) for name in piece.inputs}
            else:
                columns = {name: pool.columns[name][rows] for name in piece.inputs}
            for name, values in piece.over_trajectories(columns, past_cut[rows]).items():
                if name not in sums:
                    sums[name] = values.new_zeros(pool.rows)
                sums[name][rows] = values
        return sums
